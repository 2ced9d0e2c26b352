"""RDMA as a folder of files: no real adapter has been tried."""

import os
from types import SimpleNamespace

import pytest

from shardline.doctor.host import examine_host
from shardline.system import rdma
from shardline.worker.collectives import Group


@pytest.fixture
def adapter(monkeypatch, tmp_path):
    """The paths of a working adapter's device and port state."""
    device, state = tmp_path / "dev" / "uverbs0", tmp_path / "sys" / "mlx5_0" / "ports" / "1" / "state"
    for file in (device, state):
        file.parent.mkdir(parents=True)
        file.write_text("4: ACTIVE\n")
    monkeypatch.setattr(rdma, "DEVICES", device.parent)
    monkeypatch.setattr(rdma, "ADAPTERS", tmp_path / "sys")
    monkeypatch.setattr(rdma, "VERBS_LIBRARY", "libc.so.6")
    monkeypatch.setattr(os, "environ", {})
    return device, state


def network():
    (finding,) = [finding for finding in examine_host() if finding.check == "network"]
    return f"{finding.status}: {finding.text}"


def test_the_doctor_names_what_would_make_nccl_fall_back(adapter, monkeypatch, tmp_path):
    device, state = adapter
    assert network() == "ok: Ranks on several hosts can use RDMA."
    faults = {
        "libibverbs1": lambda: monkeypatch.setattr(rdma, "VERBS_LIBRARY", str(tmp_path / "absent.so")),
        "active port": lambda: state.write_text("1: DOWN\n"),
        "device plugin": device.unlink,
        "NCCL_NET": lambda: os.environ.update(NCCL_NET="Socket"),
        "NCCL_IB_DISABLE": lambda: os.environ.update(NCCL_IB_DISABLE="1"),
    }
    for fix, cause in faults.items():
        cause()
        assert network().startswith("warning: Ranks on several hosts would fall back to TCP") and fix in network()
    os.environ.clear()
    monkeypatch.setattr(rdma, "ADAPTERS", tmp_path / "absent")
    assert network().startswith("ok: Ranks on several hosts would fall back to TCP: no InfiniBand")


def test_the_log_goes_by_the_devices_that_every_rank_holds_open(adapter):
    group, other = Group(0, 2), ["b", None]
    assert group.describe_network() is None
    group._spans_hosts, group._info = True, SimpleNamespace(on_gpu=True)
    group.exchange = lambda value: [value, other]
    assert "fallen back to TCP" in group.describe_network() and "NCCL_IB_HCA" in group.describe_network()
    with adapter[0].open():
        assert group.describe_network() == "Between hosts, NCCL uses RDMA."
        other[1] = "no adapter has an active port."
        assert group.describe_network().endswith("On b, no adapter has an active port.")
