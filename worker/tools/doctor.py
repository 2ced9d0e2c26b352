"""The doctor's check of torch and Triton: their versions, and one of our kernels on every GPU."""

import platform
from collections.abc import Iterator

import torch

from shardline.doctor.findings import Finding, run_as_check
from shardline.errors import ConfigError
from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.elementwise import reference
from shardline.kernels.layouts import Norm
from shardline.kernels.platform import Platform
from shardline.system.gpus import explain_unusable_gpus
from shardline.system.host_memory import GIB, free_host_bytes
from shardline.worker.device import check_triton_toolchain, describe_device, usable_cores
from shardline.worker.failures import headline

_WIDTH = 1024


def examine_software(device: str) -> Iterator[Finding]:
    build = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    yield Finding(
        "software", "ok", f"Python {platform.python_version()}, torch {torch.__version__} for {build or 'CPUs'}."
    )
    yield Finding("cpu", "ok", f"{usable_cores()} usable cores, {free_host_bytes() / GIB:.1f} GiB of memory free.")
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return
    if not torch.cuda.is_available():
        advice = f"{explain_unusable_gpus() or 'Check the driver with nvidia-smi.'} For the CPU, pass --device cpu."
        yield Finding("software", "error", "torch cannot use a GPU.", advice)
        return
    try:
        check_triton_toolchain()
    except ConfigError as error:
        yield Finding("software", "error", "Triton cannot build kernels.", str(error))
        return
    import triton

    nccl = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    yield Finding(
        "software", "ok", f"NCCL {nccl}. Triton {triton.__version__}, with a C compiler, headers and a cache."
    )
    for index in range(torch.cuda.device_count()):
        try:
            yield _try_kernel(torch.device("cuda", index))
        except Exception as error:
            advice = "If it is full or reserved, free it. Otherwise leave it out of CUDA_VISIBLE_DEVICES."
            yield Finding("kernel", "error", f"cuda:{index} cannot run a kernel: {headline(error)}.", advice)


def _try_kernel(device: torch.device) -> Finding:
    from shardline.kernels.elementwise import rms_norm
    from shardline.kernels.runtime.launcher import Launcher

    torch.cuda.set_device(device)
    x, residual = torch.randn(2, 4, _WIDTH, device=device)
    norm = Norm(x[0], 1e-5)
    expected = reference.add_rms_norm(x, residual, norm)[0]
    gpu = describe_device(device)
    if reason := gpu.triton_obstacle:
        advice = "Serving works, with plain torch and no CUDA graphs, which is much slower."
        return Finding("kernel", "warning", f"{device} cannot run our kernels: {reason}.", advice)
    normed, _ = rms_norm.add_rms_norm(Launcher(Dispatcher(gpu), device), x, residual, norm)
    if not torch.allclose(normed, expected, 1e-3, 1e-3):
        advice = "Reinstall torch and Triton. If it stays so, the card may be faulty."
        return Finding("kernel", "error", f"{device} got a wrong result from a Triton kernel.", advice)
    return judge_working_gpu(str(device), gpu)


def judge_working_gpu(device: str, gpu: Platform) -> Finding:
    text = f"{device} built a Triton kernel and got the right result."
    if gpu.is_hopper and not gpu.has_nvrtc:
        advice = "Serving works, with Triton's alone. torch's builds for CUDA 13 bring NVRTC and cuda-bindings."
        return Finding("kernel", "warning", f"{text} It cannot build our faster CUDA kernels.", advice)
    return Finding("kernel", "ok", text)


if __name__ == "__main__":
    run_as_check(examine_software)
