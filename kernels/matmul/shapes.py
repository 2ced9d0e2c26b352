"""Tile sizes: measured ones where there are any, sound defaults for the rest. Nothing is tuned while serving."""

from typing import Literal, NamedTuple

from shardline.kernels.platform import Platform

# A matmul takes the tiles of the first bucket that holds its tokens, or else of the last.
TOKEN_BUCKETS = (1, 2, 3, 4, 16, 32, 64, 128, 256, 1024, 8192)
GEMV_TOKENS = 4  # The buckets up to here are the one-row kernels', which use no matrix units.
SMALL_M_TOKENS = 256  # Up to this many, reading the weights takes about as long as multiplying by them, or longer.

Role = Literal["linear", "norm_linear", "gate_up", "router", "experts_gate_up", "experts_down"]
Arithmetic = Literal["16-bit", "32-bit", "fp8", "fp8-widened", "fp8-widened-32"]


class Matmul(NamedTuple):
    """All that a matrix matmul's best tiles depend on."""

    role: Role
    arithmetic: Arithmetic
    outputs: int  # Of one expert; of the gate alone if gated.
    inputs: int
    tokens: int  # One of TOKEN_BUCKETS.
    group: int = 0  # FP8: the inputs that share a scale.
    output_group: int = 0  # The outputs that share a scale, if they are quantised for the next matmul.
    experts: int = 1  # On all ranks. Shared ones count here and in `top_k`.
    top_k: int = 1
    row_scales: bool = False  # FP8: each output has a scale of its own.
    in_parts: bool = False  # Splits are left for the next op to sum: see Matrix.in_parts.

    @property
    def gated(self) -> bool:
        return self.role.endswith("gate_up")

    @property
    def is_gemv(self) -> bool:
        return self.tokens <= GEMV_TOKENS


class MatmulTiles(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int = 1
    splits: int = 1  # Programs that share one tile's inputs.


LIBRARY = MatmulTiles(0, 0, 0, 0)  # Leave the matmul to cuBLAS or hipBLAS.
_OPERAND_BYTES = {
    "fp8": (1, 1, 0),
    "fp8-widened": (1, 2, 2),
    "fp8-widened-32": (1, 4, 4),
    "16-bit": (2, 2, 0),
    "32-bit": (4, 4, 0),
}


def default_tiles(matmul: Matmul, platform: Platform) -> MatmulTiles:
    fp8 = matmul.arithmetic.startswith("fp8")
    if matmul.is_gemv:
        if matmul.role == "experts_down":
            return MatmulTiles(1, 2, 256, 4)
        rows = 4 if fp8 or matmul.role != "linear" else 2
        if matmul.tokens > 1 and matmul.experts == 1 and matmul.role != "router":
            rows *= 2  # Every program reads all the tokens, so there are fewer.
        inputs, threads = (2048, 128) if matmul.inputs >= 2048 else (512, 64)
        return MatmulTiles(1, rows // (1 + matmul.gated), inputs, threads // (64 if platform.vendor == "amd" else 32))
    if not fp8 and matmul.role in ("linear", "norm_linear", "gate_up"):
        return LIBRARY
    per_expert = matmul.tokens * matmul.top_k // matmul.experts
    large = per_expert > 256 and platform.shared_memory_bytes >= 160 * 1024 and "32" not in matmul.arithmetic
    tokens = 16 if per_expert <= 16 else 32 if per_expert <= 32 else 128 if large else 64
    inputs = matmul.group or (32 if matmul.arithmetic == "32-bit" else 64)
    outputs = matmul.output_group or (32 if matmul.role == "router" else 128 if large else 64)
    weights = inputs * outputs * (1 + matmul.gated)
    # Widening takes room for one copy of the weights beside the stages.
    weight_bytes, token_bytes, copy_bytes = _OPERAND_BYTES[matmul.arithmetic]
    room = platform.shared_memory_bytes - 4096 - copy_bytes * weights // (1 + matmul.gated)
    stages = max(1, min(4, platform.max_stages, room // (weight_bytes * weights + token_bytes * inputs * tokens)))
    splits = 1
    if matmul.role in ("linear", "norm_linear", "router"):
        programs = -(-matmul.tokens // tokens) * -(-matmul.outputs // outputs)
        while splits < 8 and programs * splits < platform.sms and matmul.inputs >= 8 * splits * inputs:
            splits *= 2
    return MatmulTiles(tokens, outputs, inputs, 8 if large else 4, stages, splits)
