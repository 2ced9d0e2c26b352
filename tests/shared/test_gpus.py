import pytest
import torch

from shardline.system import gpus
from shardline.system.gpus import Gpu, find_gpus, why_torch_cannot_use
from tests.fake_nvml import install_fake_nvml

MIB = 2**20


def test_memory_is_what_programs_can_have(monkeypatch):
    install_fake_nvml(monkeypatch)
    assert find_gpus()[3] == Gpu(3, "GPU-ab30-ffff", "NVIDIA L40S", "nvidia", 89, 45468 * MIB, 22734 * MIB)


@pytest.mark.parametrize(
    ("listed", "indices"),
    [
        ("2,1", [2, 1]),
        (" 3 , 0", [3, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,4,2", [1]),
        ("GPU-ab20-ffff,GPU-ab0", [2, 0]),
        ("GPU-ab", []),  # It could be any of them.
        ("1,1", []),
        ("", []),
        ("none", []),
        ("9" * 5000, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_visible_devices_follow_cudas_rules(monkeypatch, listed, indices):
    install_fake_nvml(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert [gpu.index for gpu in find_gpus()] == indices


def test_a_mig_instance_has_its_own_memory(monkeypatch):
    install_fake_nvml(monkeypatch, "mig")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-ab50-ffff")
    assert [(gpu.index, gpu.memory_bytes) for gpu in find_gpus()] == [(0, 10000 * MIB)]


def test_a_broken_driver_means_no_gpus(monkeypatch):
    install_fake_nvml(monkeypatch, "mismatched")
    assert find_gpus() == []


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that is built for CUDA")
def test_an_old_driver_lists_gpus_that_torch_cannot_use(monkeypatch):
    install_fake_nvml(monkeypatch)
    assert why_torch_cannot_use(find_gpus()[0]) is None
    monkeypatch.setenv("FAKE_NVML", "old")
    assert why_torch_cannot_use(find_gpus()[0]).endswith("the driver runs only CUDA 11")


def test_amd_gpus_come_from_sysfs(monkeypatch, tmp_path):
    install_fake_nvml(monkeypatch, "mismatched")
    for node, simds in enumerate([0, 1216, 1216, 1216]):  # A CPU, then GPUs.
        bank = tmp_path / f"nodes/{node}/mem_banks/0"
        bank.mkdir(parents=True)
        (bank / "properties").write_text(f"heap_type 1\nsize_in_bytes {node * MIB}\n")
        facts = f"simd_count {simds}\ngfx_target_version 90402\ndrm_render_minor {900 + node}\nunique_id {node}\n"
        (bank.parent.parent / "properties").write_text(facts)
    for given in (900, 901, 903):
        (tmp_path / f"renderD{given}").touch()
    monkeypatch.setattr(gpus, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(gpus, "_AMD_DEVICES", tmp_path)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert find_gpus() == [Gpu(1, "GPU-0000000000000003", "AMD gfx942", "amd", 94, 3 * MIB, 3 * MIB)]


@pytest.mark.gpu
def test_the_driver_and_torch_agree():
    found = find_gpus()
    assert len(found) == torch.cuda.device_count() and why_torch_cannot_use(found[0]) is None
    assert found[0].memory_bytes == pytest.approx(torch.cuda.mem_get_info(0)[1], rel=0.002)
