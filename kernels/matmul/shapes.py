"""A matmul's shape as the dispatcher and tuned tables know it, and default tiles for the shapes that no table has."""

from functools import cache
from typing import Literal, NamedTuple

from shardline.kernels.platform import Platform
from shardline.models.activations import Activation

# M, the number of tokens, is rounded up to one of these, or down to the last.
TOKEN_BUCKETS = (1, 2, 3, 4, 16, 32, 64, 128, 192, 256, 1024, 8192)
GEMV_TOKENS = 4  # The buckets up to here are the GEMV's, which uses no tensor cores.
SMALL_M_TOKENS = 256  # Up to here a GEMM is bound by reading its weights.
TABLE_FIELDS = 11  # Of Matmul, from the first: the key of a tuned table.

Role = Literal["linear", "norm_linear", "gate_up", "router", "experts_gate_up", "experts_down"]
Arithmetic = Literal["16-bit", "32-bit", "fp8", "w8a16", "w8a32", "w4a16", "w4a32"]  # "fp8" is W8A8.

# The bytes of a weight, of an activation, and of a weight's dequantised copy in shared memory.
# A 4-bit weight counts as one, with its scale.
_OPERAND_BYTES = {
    "16-bit": (2, 2, 0), "32-bit": (4, 4, 0), "fp8": (1, 1, 0),
    "w8a16": (1, 2, 2), "w8a32": (1, 4, 4), "w4a16": (1, 2, 2), "w4a32": (1, 4, 4),
}  # fmt: skip


class Matmul(NamedTuple):
    role: Role
    arithmetic: Arithmetic
    outputs: int  # N. Of one expert; of the gate alone if gated.
    inputs: int  # K.
    tokens: int  # M: one of TOKEN_BUCKETS.
    group: int = 0  # The inputs that share a scale, if the weights are quantised.
    output_group: int = 0  # The outputs that share a scale, if they are quantised for the next matmul.
    experts: int = 1  # On all ranks. Shared ones count here and in `top_k`.
    top_k: int = 1
    row_scales: bool = False  # FP8: each output has a scale of its own.
    partials: bool = False  # Split-K partial sums may be left for the next op to add up.
    # The rest decide which implementations can run, but hardly change their speed.
    dtype: str = "bfloat16"
    activation: Activation = "silu"
    bias: bool = False
    square_blocks: bool = False  # FP8: the scales are contiguous, for blocks of 128 x 128.
    ragged: bool = False  # With those: M is large, and no multiple of 4.
    scale_dtype: str = "float16"  # Of 4-bit weights; uint8 is FP4's.
    zero_points: bool = False
    # Of a GEMV's fused norm. They change its registers, so `tune` must time the same variant.
    norm_bytes: int = 2  # Of one of its weights; 0 for none.
    adds_residual: bool = True

    @property
    def table_key(self) -> "Matmul":
        return Matmul._make((*self[:TABLE_FIELDS], *(self._field_defaults[f] for f in self._fields[TABLE_FIELDS:])))

    @property
    def gated(self) -> bool:
        return self.role.endswith("gate_up")

    @property
    def grouped(self) -> bool:
        return self.role.startswith("experts")

    @property
    def rows(self) -> int:
        """Of the weights."""
        return self.outputs * (1 + self.gated)

    @property
    def weight_itemsize(self) -> int:
        return _OPERAND_BYTES[self.arithmetic][0]

    @property
    def is_w4(self) -> bool:
        return self.arithmetic.startswith("w4")

    @property
    def fp8_group(self) -> int:
        """Triton's FP8 GEMM steps through its inputs one group at a time."""
        return 0 if self.is_w4 else self.group

    @property
    def is_gemv(self) -> bool:
        return self.tokens <= GEMV_TOKENS

    @property
    def suits_blas(self) -> bool:
        return not (self.is_gemv or self.group or self.grouped or self.role == "router")


class MatmulTiles(NamedTuple):
    """Of the Triton GEMV and GEMM."""

    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int = 1
    splits: int = 1  # Split-K: the programs that share one tile's inputs.


class Partition(NamedTuple):
    """How the small-M GEMM cuts a matmul among the SMs."""

    rows: int  # Of weights, for each block.
    splits: int  # Split-K.
    rounds: int = 1  # The tiles that a block takes, one after another.


@cache
def small_m_partition(matmul: Matmul, sms: int) -> Partition | None:
    """The one that keeps most SMs busy. None if none fills two thirds of them."""
    blocks = {}
    # FP8 takes half as many registers again.
    for rows in (96, 128) if matmul.group and matmul.tokens > 192 else (96, 128, 192):
        tiles, rest = divmod(matmul.rows, rows)
        if rest or not tiles or rows // (1 + matmul.gated) % 32:
            continue
        if tiles <= sms:
            splits = min(4, sms // tiles) if matmul.partials else 1
            blocks[Partition(rows, splits)] = tiles * splits
        elif matmul.group and matmul.tokens <= 128 and tiles <= 4 * sms:  # Triton's last wave would be nearly empty.
            rounds = -(-tiles // sms)
            blocks[Partition(rows, 1, rounds)] = -(-tiles // rounds)
    ways = (way for way in blocks if 3 * blocks[way] >= 2 * sms)
    return max(ways, key=lambda way: (way.rounds == 1, blocks[way]), default=None)


def default_tiles(matmul: Matmul, platform: Platform) -> MatmulTiles | None:
    """None where BLAS is the better default."""
    if matmul.is_gemv:
        if matmul.role == "experts_down":
            return MatmulTiles(1, 2, 1024 if matmul.is_w4 else 256, 4)
        if matmul.is_w4:  # A thread's 16 bytes are 32 inputs, and it needs several rows to pay for reading those.
            wavefronts = platform.vendor == "amd"
            inputs = 2048 if wavefronts or matmul.inputs % 2048 == 0 else 1024
            return MatmulTiles(1, 4 // (1 + matmul.gated), inputs, 1 if wavefronts else inputs // 1024)
        rows = 4 if matmul.group or matmul.role != "linear" else 2
        if matmul.tokens > 1 and matmul.experts == 1 and matmul.role != "router":
            rows *= 2  # Every program reads all the tokens, so there are fewer.
        inputs, threads = (2048, 128) if matmul.inputs >= 2048 else (512, 64)
        return MatmulTiles(1, rows // (1 + matmul.gated), inputs, threads // (64 if platform.vendor == "amd" else 32))
    if matmul.suits_blas:
        return None
    per_expert = matmul.tokens * matmul.top_k // matmul.experts
    large = per_expert > 256 and platform.shared_memory_bytes >= 160 * 1024 and "32" not in matmul.arithmetic
    tokens = 16 if per_expert <= 16 else 32 if per_expert <= 32 else 128 if large else 64
    inputs = matmul.fp8_group or (32 if matmul.arithmetic == "32-bit" else 64)
    outputs = matmul.output_group or (32 if matmul.role == "router" else 128 if large else 64)
    warps, resident = 8 if large else 4, 1
    if matmul.arithmetic == "w4a16" and tokens <= 32:  # Many small programs hide each other's dequantising.
        inputs, outputs, warps, resident = 128, 32, 2, 4
    elif matmul.role == "experts_down" and tokens == 16 and platform.is_hopper and "32" not in matmul.arithmetic:
        outputs, warps = 128, 8  # Its few inputs would make smaller programs too short.
    weights = inputs * outputs * (1 + matmul.gated)
    # Dequantising takes room for one copy of the weights beside the stages.
    weight_bytes, token_bytes, copy_bytes = _OPERAND_BYTES[matmul.arithmetic]
    room = platform.shared_memory_bytes - 4096 - copy_bytes * weights // (1 + matmul.gated)
    stages = max(1, min(4, platform.max_stages, room // (weight_bytes * weights + token_bytes * inputs * tokens)))
    splits = 1
    if matmul.role in ("linear", "norm_linear", "router"):
        programs = -(-matmul.tokens // tokens) * -(-matmul.outputs // outputs)
        while splits < 8 and programs * splits < resident * platform.sms and matmul.inputs >= 8 * splits * inputs:
            splits *= 2
    return MatmulTiles(tokens, outputs, inputs, warps, stages, splits)
