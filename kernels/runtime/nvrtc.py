"""Compiling, caching and launching the CUDA kernels. NVRTC and its bindings come with torch."""

import ctypes
import hashlib
import os
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FOLDER = Path(__file__).parents[1]
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


class CudaKernel(NamedTuple):
    source: str  # Under kernels/, without the suffix. The file is named as its kernel.
    dtype: torch.dtype
    constants: tuple[tuple[str, float | str], ...]
    threads: int = 384  # One producer warpgroup and two consumers.
    shared_bytes: int = 227 * 1024
    headers: tuple[str, ...] = ()  # Likewise, besides runtime/common.

    @property
    def name(self) -> str:
        return Path(self.source).name


@cache
def is_usable() -> bool:
    """torch's builds for CUDA 12.8 and older may lack the bindings."""
    if find_spec("cuda") is None or find_spec("cuda.bindings") is None:
        return False
    from cuda.bindings import nvrtc

    try:
        major, _ = _checked(nvrtc.nvrtcVersion())
    except RuntimeError:  # The library is missing.
        return False
    # A newer one than torch's own could need a newer driver.
    return str(major) == (torch.version.cuda or "").partition(".")[0]


@cache
def compile_kernel(kernel: CudaKernel) -> bytes:
    """Any thread may call this. Binaries are cached with Triton's, so that one folder holds all kernels."""
    import triton
    from cuda.bindings import nvrtc

    files = (*(f"{header}.cuh" for header in ("runtime/common", *kernel.headers)), f"{kernel.source}.cu")
    source = "".join((_FOLDER / name).read_text() for name in files)
    constants = (*kernel.constants, ("TYPE", f'"{_TYPES[kernel.dtype]}"'), ("SHARED_BYTES", kernel.shared_bytes))
    options = ["--gpu-architecture=sm_90a", "--std=c++17", *(f"-D{name}={value}" for name, value in constants)]
    digest = hashlib.sha256(repr((source, options, _checked(nvrtc.nvrtcVersion()))).encode()).hexdigest()
    file = Path(triton.knobs.cache.dir, "shardline", f"{kernel.name}-{digest[:32]}")
    with suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:  # The driver trusts a binary's own sizes.
            return stored[32:]

    (unit,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), kernel.name.encode(), 0, [], []))
    if nvrtc.nvrtcCompileProgram(unit, len(options), [option.encode() for option in options])[0]:
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(unit))[0])
        nvrtc.nvrtcGetProgramLog(unit, log)
        raise RuntimeError(f"NVRTC cannot compile {kernel.name}: {log.decode()}")
    binary = bytes(_checked(nvrtc.nvrtcGetCUBINSize(unit))[0])
    _checked(nvrtc.nvrtcGetCUBIN(unit, binary))
    _checked(nvrtc.nvrtcDestroyProgram(unit))
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_bytes(hashlib.sha256(binary).digest() + binary)
        draft.replace(file)
    return binary


def launch_cuda(kernel: CudaKernel, blocks: int, args: tuple[Any, ...]) -> None:
    """Launch with PDL. Arguments are tensors, None, ints, floats and `TensorMap`."""
    from cuda.bindings import driver

    function, config = _load(kernel, torch.cuda.current_device())
    config.gridDimX, config.hStream = blocks, driver.CUstream(torch.cuda.current_stream().cuda_stream)
    _checked(driver.cuLaunchKernelEx(config, function, tuple(zip(*map(_argument, args), strict=True)), 0))


class TensorMap(NamedTuple):
    """A contiguous [planes, rows, columns], which TMA reads in boxes of `planes` x `rows` x `row_bytes`."""

    tensor: Tensor
    rows: int
    row_bytes: int = 128
    swizzled: bool = True  # Then `row_bytes` is 64 or 128.
    planes: int = 1


def _argument(value: Any) -> tuple[Any, Any]:
    if isinstance(value, TensorMap):
        tensor = value.tensor
        return _tensor_map(tensor.data_ptr(), tensor.shape, tensor.itemsize, *value[1:]), None
    if value is None or isinstance(value, Tensor):
        return 0 if value is None else value.data_ptr(), ctypes.c_void_p
    return value, ctypes.c_float if isinstance(value, float) else ctypes.c_int


@lru_cache(maxsize=4096)
def _tensor_map(
    address: int, shape: tuple[int, int, int], itemsize: int, box_rows: int, box_bytes: int, swizzled: bool,
    box_planes: int,
) -> Any:  # fmt: skip
    from cuda.bindings import driver

    planes, rows, columns = shape
    kinds = driver.CUtensorMapDataType
    encoded = driver.cuTensorMapEncodeTiled(
        kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8 if itemsize == 1 else kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        address,
        [driver.cuuint64_t(size) for size in (columns, rows, planes)],
        [driver.cuuint64_t(stride * itemsize) for stride in (columns, rows * columns)],
        [driver.cuuint32_t(size) for size in (box_bytes // itemsize, box_rows, box_planes)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{box_bytes}B' if swizzled else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return _checked(encoded)[0]


@cache
def _load(kernel: CudaKernel, device: int) -> tuple[Any, Any]:
    from cuda.bindings import driver

    (module,) = _checked(driver.cuModuleLoadData(compile_kernel(kernel)))
    (function,) = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, most_shared, kernel.shared_bytes))
    pdl = driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = kernel.threads, kernel.shared_bytes
    config.attrs, config.numAttrs = [pdl], 1
    return function, config


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The bindings return a status, then their values."""
    if result[0]:
        raise RuntimeError(f"CUDA failed: {result[0].name.lower().replace('_', ' ')}")
    return result[1:]
