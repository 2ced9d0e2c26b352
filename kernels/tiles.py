"""Tile sizes: measured ones where there are any, sound defaults for the rest. Nothing is tuned while serving."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardline.kernels.selection import Platform

# A product takes the tiles of the first bucket that holds its tokens, or else of the last.
TOKEN_BUCKETS = (1, 2, 3, 4, 16, 32, 64, 128, 256, 1024, 8192)
FEW_TOKENS = 4  # The buckets up to here are the one-row kernels', which use no matrix units.
SHORT_STEP_TOKENS = 256  # Up to this many, reading the weights takes about as long as multiplying by them, or longer.

Role = Literal["linear", "norm_linear", "gate_up", "router", "experts_gate_up", "experts_down"]
Arithmetic = Literal["16-bit", "32-bit", "fp8", "fp8-widened", "fp8-widened-32"]


class Product(NamedTuple):
    """All that a matrix product's best tiles depend on."""

    role: Role
    arithmetic: Arithmetic
    outputs: int  # Of one expert; of the gate alone if gated.
    inputs: int
    tokens: int  # One of TOKEN_BUCKETS.
    group: int = 0  # FP8: the inputs that share a scale.
    output_group: int = 0  # The outputs that share a scale, if they are quantised for the next product.
    experts: int = 1  # On all ranks. Shared ones count here and in `top_k`.
    top_k: int = 1
    row_scales: bool = False  # FP8: each output has a scale of its own.
    in_parts: bool = False  # Splits are left for the next op to sum: see Matrix.in_parts.

    @property
    def gated(self) -> bool:
        return self.role.endswith("gate_up")

    @property
    def has_few_tokens(self) -> bool:
        return self.tokens <= FEW_TOKENS


class ProductTiles(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int = 1
    splits: int = 1  # Programs that share one tile's inputs.


LIBRARY = ProductTiles(0, 0, 0, 0)  # Leave the product to cuBLAS or hipBLAS.
_OPERAND_BYTES = {
    "fp8": (1, 1, 0),
    "fp8-widened": (1, 2, 2),
    "fp8-widened-32": (1, 4, 4),
    "16-bit": (2, 2, 0),
    "32-bit": (4, 4, 0),
}


def default_tiles(product: Product, platform: Platform) -> ProductTiles:
    fp8 = product.arithmetic.startswith("fp8")
    if product.has_few_tokens:
        if product.role == "experts_down":
            return ProductTiles(1, 2, 256, 4)
        rows = 4 if fp8 or product.role != "linear" else 2
        if product.tokens > 1 and product.experts == 1 and product.role != "router":
            rows *= 2  # Every program reads all the tokens, so there are fewer.
        inputs, threads = (2048, 128) if product.inputs >= 2048 else (512, 64)
        return ProductTiles(1, rows // (1 + product.gated), inputs, threads // (64 if platform.vendor == "amd" else 32))
    if not fp8 and product.role in ("linear", "norm_linear", "gate_up"):
        return LIBRARY
    per_expert = product.tokens * product.top_k // product.experts
    large = per_expert > 256 and platform.shared_memory_bytes >= 160 * 1024 and "32" not in product.arithmetic
    tokens = 16 if per_expert <= 16 else 32 if per_expert <= 32 else 128 if large else 64
    inputs = product.group or (32 if product.arithmetic == "32-bit" else 64)
    outputs = product.output_group or (32 if product.role == "router" else 128 if large else 64)
    weights = inputs * outputs * (1 + product.gated)
    # Widening takes room for one copy of the weights beside the stages.
    weight_bytes, token_bytes, copy_bytes = _OPERAND_BYTES[product.arithmetic]
    room = platform.shared_memory_bytes - 4096 - copy_bytes * weights // (1 + product.gated)
    stages = max(1, min(4, platform.max_stages, room // (weight_bytes * weights + token_bytes * inputs * tokens)))
    splits = 1
    if product.role in ("linear", "norm_linear", "router"):
        programs = -(-product.tokens // tokens) * -(-product.outputs // outputs)
        while splits < 8 and programs * splits < platform.processors and product.inputs >= 8 * splits * inputs:
            splits *= 2
    return ProductTiles(tokens, outputs, inputs, 8 if large else 4, stages, splits)


@dataclass(frozen=True)
class AttentionTiles:
    queries: int  # Rows of (token, head) a program.
    keys: int
    warps: int
    stages: int
    programs_per_processor: int = 1  # Decode only.
    copy_engine: bool = False  # Load keys and values by TMA. A tile must then lie within a block.


def prefill_tiles(platform: Platform, head_bytes: int, block_size: int, plain_pages: bool) -> AttentionTiles:
    """`plain_pages`: keys and values are in the queries' 16-bit dtype, and their widths are powers of two."""
    if platform.is_hopper and head_bytes <= 256:
        if block_size >= 64 and plain_pages:
            return AttentionTiles(128, 64, 4, 2, copy_engine=True)
        return AttentionTiles(128, 64, 8, 5)
    roomy = platform.shared_memory_bytes >= 160 * 1024
    return _fit_heads(AttentionTiles(128, 64, 8, 3) if roomy else AttentionTiles(64, 32, 4, 2), head_bytes)


def decode_tiles(platform: Platform, head_bytes: int, tokens: int) -> AttentionTiles:
    if platform.is_hopper and head_bytes <= 256:
        # A lone context is cut into fewer, deeper shares, which leaves less to merge.
        return AttentionTiles(16, 128, 4, 5) if tokens == 1 else AttentionTiles(16, 128, 4, 3, 2)
    return _fit_heads(AttentionTiles(16, 64, 4, 2 if platform.vendor == "amd" else 3, 2), head_bytes)


def _fit_heads(tiles: AttentionTiles, head_bytes: int) -> AttentionTiles:
    """Tiles are sized for 16-bit heads of 128. Shrink them for larger ones, so that they still fit shared memory."""
    excess = head_bytes // 256
    if excess <= 1:
        return tiles
    queries, keys = max(16, tiles.queries // excess), max(16, tiles.keys // excess)
    return replace(tiles, queries=queries, keys=keys, warps=4, stages=2 if excess < 4 else 1)


def absorbed_tiles(platform: Platform, heads: int, itemsize: int) -> AttentionTiles:
    """A latent row has 576 values, so few fit shared memory."""
    if itemsize > 2:
        return AttentionTiles(16, 16, 4, 1)
    if platform.is_hopper and heads > 16:
        return AttentionTiles(64, 32, 8, 3)
    if platform.shared_memory_bytes >= 160 * 1024:
        return AttentionTiles(16, 64, 8, 2)
    return AttentionTiles(16, 32, 4, 2)


def expanded_tiles(platform: Platform, head_bytes: int) -> AttentionTiles:
    if head_bytes > 512:
        return AttentionTiles(32, 16, 4, 1)
    if platform.is_hopper:
        return AttentionTiles(128, 64, 8, 2)
    return AttentionTiles(64, 32, 4, 2) if platform.vendor == "nvidia" else AttentionTiles(64, 16, 4, 2)


class ProjectionTiles(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int


def projection_tiles(platform: Platform, tokens: int, inputs: int, itemsize: int) -> ProjectionTiles:
    """For each head's product with its key or value matrix, in absorbed latent attention."""
    stages = 2 if platform.vendor == "amd" or itemsize > 2 else 4
    whole = max(16, 1 << (inputs - 1).bit_length())
    if tokens <= 16 and itemsize == 2:
        # Bound by reading the matrices: many small programs each load all of theirs while they wait.
        return ProjectionTiles(16, 64 if platform.is_hopper else 32, whole, stages)
    if 32 < tokens <= 64 and itemsize == 2 and platform.is_hopper:
        return ProjectionTiles(64, 32, whole, stages)
    return ProjectionTiles(32 if tokens <= 64 else 64, 64 if tokens <= 256 else 128, 128 // itemsize, stages)
