"""Linear layers. `linear.py` builds them around the `matmul` op, whose GEMV and GEMM kernels are listed here."""

from collections.abc import Callable, Iterator
from typing import Any

from shardline.kernels.dispatch import Implementation, Op, Table, Tuned, triton_op
from shardline.kernels.elementwise import over_norm_limit
from shardline.kernels.matmul.gemv_tiles import choose_gemv, gemv_shared_bytes
from shardline.kernels.matmul.shapes import SMALL_M_TOKENS, Matmul, default_tiles, small_m_partition
from shardline.kernels.platform import Platform

PLAIN_OPS = tuple(triton_op("matmul.linear", name) for name in ("linear", "output_projection"))
NORMED_OPS = tuple(triton_op("matmul.linear", name, over_norm_limit) for name in ("norm_linear", "gated_mlp"))


def _sm90_reads(matmul: Matmul, platform: Platform) -> bool:
    """The CUDA kernels read 16-bit weights, or FP8 in blocks of 128 x 128, in steps of 128 bytes a row."""
    is_known = matmul.arithmetic == "16-bit" or (matmul.arithmetic == "fp8" and matmul.square_blocks)
    is_plain = matmul.dtype != "float32" and not (matmul.bias or matmul.is_gemv or matmul.role == "router")
    return platform.runs_sm90 and is_known and is_plain and matmul.inputs * matmul.weight_itemsize % 128 == 0


def _small_m_supports(matmul: Matmul, platform: Platform) -> bool:
    is_small_m = matmul.tokens <= SMALL_M_TOKENS and not matmul.grouped
    return is_small_m and _sm90_reads(matmul, platform) and small_m_partition(matmul, platform.sms) is not None


def _small_m_preferred(matmul: Matmul, platform: Platform) -> bool:
    """On an H100, the Triton GEMM is as fast with fewer weights."""
    return matmul.rows * matmul.inputs * matmul.weight_itemsize >= 16 * 2**20


def _sm90_supports(matmul: Matmul, platform: Platform) -> bool:
    can_quantise = not (matmul.group and matmul.gated) or matmul.output_group == 128
    # A half-filled last tile, where there are enough whole ones to outweigh it.
    has_tail = matmul.role == "experts_gate_up" and not matmul.group and matmul.outputs in range(576, 2**20, 128)
    fits = (matmul.rows % 256 == 0 or has_tail) and matmul.experts <= 1024  # Their counts are held in shared memory.
    return _sm90_reads(matmul, platform) and can_quantise and fits


def _sm90_preferred(matmul: Matmul, platform: Platform) -> bool:
    """On an H100, Triton is as fast with fewer tokens, and cuBLAS is faster where there is no gate to fuse."""
    early = matmul.group and (matmul.grouped or matmul.outputs >= 8192)
    return (matmul.grouped or matmul.gated) and matmul.tokens > (128 if early else SMALL_M_TOKENS)


def _w4_sm90_reads(matmul: Matmul, platform: Platform) -> bool:
    is_16_bit = matmul.arithmetic == "w4a16" and matmul.scale_dtype != "float32"
    return platform.runs_sm90 and is_16_bit and matmul.outputs % 16 == 0 and matmul.experts <= 1024


def _sm90_gemv_supports(matmul: Matmul, platform: Platform) -> bool:
    is_known = matmul.arithmetic == "16-bit" or (matmul.square_blocks and matmul.dtype != "float32")
    is_whole = matmul.outputs % 16 == matmul.inputs % 16 == 0 and matmul.role != "router"
    if not (_w4_sm90_reads(matmul, platform) or (platform.runs_sm90 and is_known and is_whole)):
        return False
    return gemv_shared_bytes(matmul, choose_gemv(matmul, platform.sms), platform.sms) <= platform.shared_memory_bytes


def _sm90_gemv_preferred(matmul: Matmul, platform: Platform) -> bool:
    return bool(matmul.group)


def _w4_gemm_supports(matmul: Matmul, platform: Platform) -> bool:
    return _w4_sm90_reads(matmul, platform) and not matmul.is_gemv


def _cublas_fp8_supports(matmul: Matmul, platform: Platform) -> bool:
    """It needs whole blocks, and rows of scales that are multiples of 16 bytes. Small M is faster in our kernels."""
    has_blocks = matmul.arithmetic == "fp8" and matmul.square_blocks and matmul.inputs % 512 == 0
    is_plain = matmul.dtype == "bfloat16" and not (matmul.bias or matmul.grouped or matmul.ragged)
    return platform.is_hopper and has_blocks and is_plain and matmul.tokens > SMALL_M_TOKENS


def _look_up(matmul: Matmul, table: Table, platform: Platform) -> Tuned:
    key = matmul.table_key
    twin = table.get(key._replace(partials=not key.partials))  # Its tiles are nearly as good.
    return table.get(key) or Tuned(None, twin.tiles if twin else default_tiles(matmul, platform))


def _summarise(matmuls: list[Matmul]) -> str:
    formats = {
        "W4A16" if each.is_w4 else "W8A8" if each.arithmetic == "fp8" and not each.is_gemv else "W8A16"
        for each in matmuls
        if each.group
    }
    return f"({', '.join([*sorted(formats), f'M {_span([each.tokens for each in matmuls])}'])})"


def _span(sizes: list[int]) -> str:
    return f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else str(sizes[0])


def _gemvs(
    name: str, module: str, supports: Callable[[Matmul, Platform], bool], **options: Any
) -> Iterator[Implementation[Matmul]]:
    """The experts' down projection has an entry point of its own, since it also sums over the choices."""
    for function, down in (("gemv", False), ("gemv_experts_down", True)):

        def takes(matmul: Matmul, platform: Platform, down: bool = down) -> bool:
            return matmul.is_gemv and (matmul.role == "experts_down") == down and supports(matmul, platform)

        yield Implementation(name, f"matmul.{module}:{function}", takes, **options)


GEMV, GEMV_EXPERTS_DOWN = _gemvs("Triton GEMV", "gemv", lambda matmul, _: True, needs_tiles=True)
GEMVS_SM90 = tuple(_gemvs("CUDA GEMV", "gemv_sm90", _sm90_gemv_supports, preferred=_sm90_gemv_preferred))
W4_GEMM_SM90 = Implementation("CUDA 4-bit GEMM", "matmul.w4_sm90:gemm", _w4_gemm_supports)
GEMM = Implementation[Matmul]("Triton GEMM", "matmul.gemm:gemm", lambda matmul, _: not matmul.is_gemv, needs_tiles=True)
SMALL_M_SM90 = Implementation(
    "CUDA small-M GEMM", "matmul.small_m_sm90:small_m_gemm", _small_m_supports, _small_m_preferred
)
GEMM_SM90 = Implementation("CUDA GEMM", "matmul.gemm_sm90:gemm_sm90", _sm90_supports, _sm90_preferred)
CUBLAS_FP8 = Implementation(
    "cuBLAS FP8", "matmul.blas:cublas_fp8", _cublas_fp8_supports, self_test="matmul.blas:cublas_fp8_works"
)
BLAS = Implementation[Matmul]("BLAS", "matmul.blas:blas", lambda matmul, _: matmul.suits_blas)  # cuBLAS or hipBLAS.

MATMUL = Op(
    "matmul",
    (*GEMVS_SM90, W4_GEMM_SM90, GEMV, GEMV_EXPERTS_DOWN, SMALL_M_SM90, GEMM_SM90, CUBLAS_FP8, GEMM, BLAS),
    look_up=_look_up,
    summarise=_summarise,
)
