"""The pytest plugin of scripts/sanitize."""

import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardline.kernels.formats import Fp8Matrix

# One lane frees a ring's buffer for its whole warp. The assembler drops the __syncwarp before that where the warp is
# sure to be together, and racecheck then takes the other lanes' reads for races. With these edits each frees its own.
EVERY_LANE = {
    "expect_arrivals(READERS * blocks)": "expect_arrivals(32 * READERS * blocks)",
    "if (threadIdx.x % 32 == 0) emptied[": "emptied[",
    "if (threadIdx.x % 32 < 2) emptied[turn % DEPTH].arrive_in(threadIdx.x % 32)": (
        "for (u32 block = 0; block < 2; block++) emptied[turn % DEPTH].arrive_in(block)"
    ),
}


class Float32Matmuls(TorchDispatchMode):
    """Told to pass over cuBLAS's 16-bit and FP8 kernels, racecheck crashes in some, even if nothing else runs."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        aten, options = torch.ops.aten, kwargs or {}
        if function is aten._scaled_mm.default:  # From cublas_fp8.
            left, right, left_scales, right_scales, _, _, dtype = args[:7]
            weights = Fp8Matrix(right.T, right_scales.T, block_rows=128).dequantise(torch.float32)
            return (Fp8Matrix(left, left_scales).dequantise(torch.float32) @ weights.T).to(dtype)
        if function.overloadpacket not in (aten.mm, aten.bmm, aten.addmm, aten.addmm_):
            return function(*args, **options)
        product = args[-2].float() @ args[-1].float()
        result = (product + args[0] if len(args) == 3 else product).to(args[0].dtype)
        target = args[0] if function.overloadpacket is aten.addmm_ else options.get("out")
        return result if target is None else target.copy_(result)


def pytest_addoption(parser):
    parser.addoption("--for-racecheck", action="store_true", help="leave out what racecheck cannot follow")


@pytest.fixture(autouse=True, scope="session")
def sanitizable(request, tmp_path_factory):
    from shardline.kernels.runtime import nvrtc

    torch.backends.cuda.enable_cudnn_sdp(False)  # The references would take it, and it aborts under memcheck.
    if not request.config.getoption("--for-racecheck"):
        yield
        return
    nvrtc._FOLDER = shutil.copytree(nvrtc._FOLDER, tmp_path_factory.mktemp("sources") / "kernels")
    header = nvrtc._FOLDER / "runtime/common.cuh"
    source = header.read_text()
    for old, new in EVERY_LANE.items():
        assert source.count(old) == 1, f"common.cuh no longer has: {old}"
        source = source.replace(old, new)
    header.write_text(source)
    with Float32Matmuls():
        yield
