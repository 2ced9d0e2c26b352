"""`shardline doctor`: for real on the CPU, and against a stand-in for NVIDIA's driver."""

import json
import os
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from shardline.doctor import host
from shardline.doctor.driver import examine_driver
from shardline.doctor.examination import run_check
from shardline.doctor.findings import Finding
from shardline.errors import ConfigError
from shardline.kernels.platform import Platform
from shardline.worker.collectives.rendezvous import RankInfo
from shardline.worker.collectives.table import BACKEND, ONE_SHOT, TWO_SHOT
from shardline.worker.collectives.trial import Outcome
from shardline.worker.tools.doctor import judge_working_gpu
from shardline.worker.tools.doctor_gang import judge_gang
from tests.commands import invoke
from tests.fake_nvml import install_fake_nvml

COMMAND = [sys.executable, "-m", "shardline", "doctor"]
SMALL = ["--device", "cpu", "--hidden-size", "64"]
FAULTS = str(Path(__file__).parent / "faults")
INFO = RankInfo(0, 2, "", "cuda:0", 4096, "bfloat16")
HUNG = Outcome("backend", "it hung for 90 s")


def doctor(*flags, **env):
    result = subprocess.run([*COMMAND, "--json", *flags], capture_output=True, text=True, env=os.environ | env)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1) and "Traceback" not in result.stderr
    return {finding["check"]: Finding(**finding) for finding in report["findings"]}, result


@pytest.mark.full
def test_two_cpu_ranks_are_timed_at_every_size(tmp_path):
    found, _ = doctor(*SMALL, SHARDLINE_CACHE_DIR=str(tmp_path))
    assert found["peer access"].status == found["all-reduce"].status == "ok"
    timings = found["all-reduce"].timings
    assert [row["tokens"] for row in timings] == [1, 8, 64, 512]
    assert all(row["shared memory"] > 0 and row["gloo"] > 0 for row in timings)
    assert "shared memory, us" in str(found["all-reduce"]) and not list(tmp_path.iterdir())


@pytest.mark.full
def test_hanging_peer_access_is_a_warning_and_the_backend_is_still_timed():
    # The timeout also covers importing torch, which takes seconds on a busy machine, so only the trial's is cut.
    found, _ = doctor(*SMALL, PYTHONPATH=FAULTS, TEST_STAGE_SECONDS="3")
    assert (found["peer access"].status, found["peer access"].text) == (
        "warning",
        "Peer access failed: it hung for 3 s.",
    )
    assert [list(row) for row in found["all-reduce"].timings] == [["tokens", "gloo"]] * 4


@pytest.mark.full
def test_a_backend_that_cannot_connect_is_an_error():
    found, result = doctor(*SMALL, GLOO_SOCKET_IFNAME="no-such-interface")
    assert found["all-reduce"].status == "error" and "gloo cannot sum over 2 ranks" in result.stderr


@pytest.mark.full
def test_nothing_outlives_a_killed_doctor():
    with subprocess.Popen([*COMMAND, *SMALL], env=os.environ | {"PYTHONPATH": FAULTS}) as process:
        while len(children := psutil.Process(process.pid).children(recursive=True)) < 4:  # Ranks and their probes.
            assert process.poll() is None
            time.sleep(0.1)
        process.kill()
    assert [child for child in psutil.wait_procs(children, 10)[1] if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would find the real GPU")
def test_gpus_that_torch_cannot_use_are_an_error(monkeypatch):
    install_fake_nvml(monkeypatch, "old")
    found, result = doctor()
    assert found["driver"].text == "NVIDIA 580.65.06, for CUDA up to 11.4."
    assert "Serving could not work. torch cannot use a GPU" in result.stderr and "all-reduce" not in found


def test_a_hung_driver_is_killed_and_reported(monkeypatch):
    install_fake_nvml(monkeypatch, "hanging")
    before = psutil.Process().children()
    (finding,) = run_check("driver", "shardline.doctor.driver", [[]], 0.5)
    assert (finding.status, finding.text) == ("error", "The check hung for 0.5 s.")
    assert set(psutil.Process().children()) <= set(before)


def test_any_ranks_crash_ends_the_check_with_its_last_words(monkeypatch):
    install_fake_nvml(monkeypatch, "hanging")
    (finding,) = run_check("driver", "shardline.doctor.driver", [[], ["one too many"]], 300)
    assert finding.status == "error" and "status 1: TypeError" in finding.text


def test_topology_and_occupancy(monkeypatch):
    install_fake_nvml(monkeypatch)
    statuses = {finding.text: finding.status for finding in examine_driver()}
    assert statuses["NVLink between 0-1."] == statuses["One PCIe switch between 2-3."] == "ok"
    assert [text for text, status in statuses.items() if status != "ok"] == [
        "GPU 3: NVIDIA L40S, 44.4 GiB, 22.2 in use.",
        "GPU 3: PCIe 4.0 x4.",
        "PCIe across CPU sockets between 0-2, 0-3, 1-2, 1-3.",
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES='7' hides all 4" in list(examine_driver())[-1].text
    monkeypatch.setenv("FAKE_NVML", "mismatched")
    assert [(finding.status, "mismatch" in finding.text) for finding in examine_driver()] == [("error", True)]


def test_a_containers_defaults_get_advice(monkeypatch, tmp_path):
    assert "missing" in next(host.examine_host(tmp_path / "absent")).text
    monkeypatch.setattr(host.shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(2**26, 2**26))
    monkeypatch.setattr(host.resource, "getrlimit", lambda _: (1024, 1024))
    memory, files, *_ = host.examine_host(tmp_path)
    assert memory.status == files.status == "warning" and "--shm-size" in memory.advice and "nofile" in files.advice


def test_a_hopper_that_cannot_build_the_cuda_kernels_is_a_warning():
    gpus = [Platform("nvidia", capability=sm, has_nvrtc=has) for sm, has in ((90, True), (90, False), (89, False))]
    assert [judge_working_gpu("cuda:0", gpu).status for gpu in gpus] == ["ok", "warning", "ok"]


def test_nccl_that_works_only_without_peer_transport():
    timed = Outcome("timing", seconds=[{ONE_SHOT: 5e-6, TWO_SHOT: 8e-6, BACKEND: 20e-6}])
    transport, peers, times = judge_gang(INFO, None, Mock(side_effect=[HUNG, HUNG, timed]), shared=False)
    assert "NCCL_P2P_DISABLE=1" in transport.advice and peers.status == "ok"
    assert times.timings == [{"tokens": 1, ONE_SHOT: 5, TWO_SHOT: 8, "NCCL": 20}]


def test_nccl_that_never_works_is_an_error():
    (finding,) = judge_gang(INFO, None, lambda _: HUNG, shared=False)
    assert (finding.status, finding.text) == ("error", "NCCL cannot sum over 2 ranks: it hung for 90 s.")


def test_a_trial_that_did_not_start_blames_no_collective():
    (finding,) = judge_gang(INFO, None, lambda _: Outcome("start", "it hung for 1 s"), shared=False)
    assert finding.status == "warning" and "--timeout" in finding.advice


def test_nccl_is_timed_where_ours_is_ruled_out():
    peers, times = judge_gang(INFO, "no peer access", lambda _: Outcome("backend", seconds=[{BACKEND: 1e-5}]), False)
    assert peers.text == "Not tried: no peer access." and times.timings == [{"tokens": 1, "NCCL": 10}]


@pytest.mark.parametrize(
    "flags", [["--ranks", "0"], ["--timeout", "nan"], ["--hidden-size", "-1"], ["--device", "tpu"]]
)
def test_bad_flags(flags):
    error = invoke(["doctor", *flags]).exception
    assert isinstance(error, ConfigError) and str(error).startswith(f"{flags[0]} is ")


@pytest.mark.gpu
def test_two_ranks_on_the_gpus():
    found, _ = doctor("--ranks", "2", SHARDLINE_SHARE_GPUS="1")
    assert found["kernel"].status == found["peer access"].status == "ok"
    assert [list(row) for row in found["all-reduce"].timings] == [["tokens", ONE_SHOT, TWO_SHOT, "NCCL"]] * 9
