import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import triton

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.kernels.platform import Platform
from shardline.models.defaults import choose_dtype
from shardline.system import cgroups
from shardline.system.host_memory import GIB, free_host_bytes, total_host_bytes
from shardline.system.process import child_environment
from shardline.worker.device import check_triton_toolchain, count_gpus, usable_cores
from shardline.worker.step import memory
from shardline.worker.step.memory import Memory
from tests.fake_nvml import install_fake_nvml


def test_auto_dtype_suits_the_device():
    platforms = [Platform("cpu"), Platform("nvidia", "T4", 75), Platform("nvidia", "A100", 80)]
    assert [choose_dtype("auto", "bfloat16", platform) for platform in platforms] == ["float32", "float16", "bfloat16"]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that is built for CUDA")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("old", "the driver runs only CUDA 11. Update the driver, or install a matching torch"),
        ("mismatched", "does not answer: .*mismatch.* restart the machine"),
        ("", "cannot start CUDA on the NVIDIA L40S.* Fabric Manager"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(monkeypatch, fault, message):
    install_fake_nvml(monkeypatch, fault)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for device in ("auto", "cuda"):
        with pytest.raises(ConfigError, match=f"{message}.* --device cpu"):
            count_gpus(device, 1)
    assert count_gpus("cpu", 1) == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_gpus("auto", 1) == 0


def test_a_cpu_only_torch_beside_a_gpu_is_refused(monkeypatch):
    install_fake_nvml(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("runpy.run_path", lambda _: {"__version__": "2.14.1+cpu", "cuda": None, "hip": None})
    with pytest.raises(ConfigError, match=r"2.14.1\+cpu is not built for NVIDIA GPUs. Install a matching torch"):
        count_gpus("auto", 1)


@pytest.mark.parametrize("version", ["3.5.1", "3.9.0", "3.60.0", "4.0.0+git1"])
def test_an_untested_triton_is_refused(monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", "3.7.0+rocm7.1")
    check_triton_toolchain()
    monkeypatch.setattr(triton, "__version__", version)
    with pytest.raises(ConfigError, match=r"needs 3\.6 to 3\.8"):
        check_triton_toolchain()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "350000 100000"}),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "300000 100000"}),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}),
        ("3:cpu:/job", {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}),
    ],
)
def test_usable_cores_are_within_any_quota(monkeypatch, tmp_path, membership, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    write(tmp_path, {"membership": membership, "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert usable_cores(tmp_path) == 64
    write(tmp_path, files)
    assert usable_cores(tmp_path) == 3


def test_a_ranks_openmp_threads_do_not_spin(monkeypatch):
    library = next(Path(torch.__file__).parent.glob("lib/libgomp*"), None) or pytest.skip("needs GNU OpenMP")
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    command = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library]
    shown = subprocess.run(command, env=child_environment() | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True)
    assert b"GOMP_SPINCOUNT = '0'" in shown.stderr


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ConfigError, match="Install gcc"):
        check_triton_toolchain()


def test_missing_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    with pytest.raises(ConfigError, match="python3-dev"):
        check_triton_toolchain()


def test_an_unwritable_cache_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert triton.knobs.cache.dir.startswith(str(tmp_path))
    with pytest.raises(ConfigError, match="Set TRITON_CACHE_DIR"):
        check_triton_toolchain()


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\nshmem 200\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_rss 1200\ntotal_cache 3000\n"},
        {"job/memory.max": "5000", "job/memory.stat": "anon 1200", "job/step/memory.max": "max"},
        {"memory/job/memory.limit_in_bytes": "5000", "memory/job/memory.stat": "total_rss 1200"},
    ],
)
def test_free_memory_is_what_the_container_has_left(monkeypatch, tmp_path, files):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    write(tmp_path, {"membership": "4:memory:/job\n0::/job/step"})
    assert free_host_bytes(tmp_path) > 5000
    write(tmp_path, files)
    assert (free_host_bytes(tmp_path), total_host_bytes(tmp_path)) == (3800, 5000)


def test_an_override_lifts_the_cap_on_a_cpu_pool(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 21 * GIB)
    pools = [
        Memory(torch.device("cpu"), Settings("", num_gpu_blocks_override=blocks)).pool_bytes(None, GIB, GIB)
        for blocks in (None, 1)
    ]
    assert pools == [4 * GIB, 10 * GIB]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2 GiB"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        OSError("cuMemcpyHtoDAsync_v2 gave CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_every_kind_of_full_gpu_gets_the_same_advice(error):
    with pytest.raises(ConfigError, match="free the GPU of other programs"), memory.explaining_out_of_memory():
        raise error


def test_other_errors_are_not_taken_for_a_full_gpu():
    with pytest.raises(RuntimeError, match="illegal"), memory.explaining_out_of_memory():
        raise RuntimeError("an illegal memory access was encountered")
