"""Gated DeltaNet (GDN): linear attention whose state is a matrix for each value head, behind a short convolution.

Ranks split the key heads, each with the value heads that read it.
"""

from dataclasses import dataclass

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Linear, Part, Plain, Tensors
from shardline.models.recurrent import Recurrent, StateShape
from shardline.models.sharding import head_rows, split
from shardline.models.sublayer import Scope, StepSize

_TILE = 64  # Tokens that the chunked prefill takes at a time.


@dataclass(frozen=True)
class GatedDeltaNet(Recurrent):
    key_heads: int
    value_heads: int
    key_dim: int  # Of a head's queries and keys.
    value_dim: int
    taps: int  # Of the convolution.
    grouped: bool = False  # Qwen3-Next's layout: `in_proj_qkvz` and `in_proj_ba`, with their rows grouped by key head.
    module: str = "linear_attn"

    def held(self, scope: Scope) -> tuple[range, range]:
        """A rank's key heads and value heads, which may be none."""
        keys, group = split(self.key_heads, scope.shard.ranks, 1)[scope.shard.rank], self.value_heads // self.key_heads
        return keys, range(keys.start * group, keys.stop * group)

    def tensors(self, scope: Scope) -> Tensors:
        """In either layout, `qkvz` and `ba` come out as their names say: all queries, then all keys, and so on."""
        scope, (keys, values) = scope.within(self.module), self.held(scope)
        group = self.value_heads // self.key_heads
        qkv, z = [self.key_dim, self.key_dim, group * self.value_dim], [group * self.value_dim]
        if self.grouped:
            qkvz, ba = self._parts(scope, "in_proj_qkvz", qkv + z), self._parts(scope, "in_proj_ba", [group, group])
        else:
            qkvz = self._parts(scope, "in_proj_qkv", qkv) + self._parts(scope, "in_proj_z", z)
            ba = self._parts(scope, "in_proj_b", [group]) + self._parts(scope, "in_proj_a", [group])
        tensors: Tensors = {
            "qkvz": Linear([qkvz]),
            "ba": Linear([ba], quantisable=False, dequantised=True),
            "norm": scope._replace(zero_centred_norms=False).norm("norm", self.value_dim),
            "output": scope.row_parallel("out_proj", *head_rows(self.value_heads, values, self.value_dim)),
        }
        for name, rows in zip("qkv", self._runs(keys, qkv), strict=True):
            stored = {f"{scope.prefix}conv1d.weight": (self.key_heads * sum(qkv), rows)}
            tensors[f"conv_{name}"] = Plain(stored, (1, self.taps), dummy_deviation=self.taps**-0.5)
        for name in ("A_log", "dt_bias"):
            tensors[name] = Plain({scope.prefix + name: (self.value_heads, values)}, float32=True)
        return tensors

    def state_shape(self, scope: Scope) -> StateShape:
        """kernels/gdn/reference.py lays out a state and a record. Both are padded, so that all layers' are aligned."""
        keys, values = map(len, self.held(scope))
        channels = 2 * keys * self.key_dim + values * self.value_dim
        record = channels + keys * self.key_dim + values * (self.value_dim + 1)
        rows = values * self.key_dim + -(-self.taps * channels // self.value_dim)
        return StateShape(rows + -rows % self.key_dim, self.value_dim, record + -record % 16)

    def attention_flops(self, scope: Scope, prompt: int) -> float:
        """The recurrence's: the state is read with the key and the query, and updated."""
        return 6 * prompt * len(self.held(scope)[1]) * self.key_dim * self.value_dim

    def scratch_bytes(self, scope: Scope, step: StepSize) -> int:
        keys, values = map(len, self.held(scope))
        # The projections before and after the convolution, the output, and the prefill's two matrices a tile.
        width = 4 * keys * self.key_dim + values * (4 * self.value_dim + 2 * _TILE)
        return step.tokens * width * step.value_bytes

    def _runs(self, keys: range, widths: list[int]) -> list[range]:
        """The rows of the key heads `keys` in a tensor of several sections, given the rows that a head has in each."""
        firsts = (self.key_heads * sum(widths[:index]) for index in range(len(widths)))
        return [range(at + keys.start * each, at + keys.stop * each) for at, each in zip(firsts, widths, strict=True)]

    def _parts(self, scope: Scope, name: str, widths: list[int]) -> list[Part]:
        keys, each = self.held(scope)[0], sum(widths)
        runs = self._runs(keys, widths)
        if self.grouped and keys:
            edges = [(sum(widths[:index]), sum(widths[: index + 1])) for index in range(len(widths))]
            runs = [range(head * each + start, head * each + stop) for start, stop in edges for head in keys]
        return [scope.projection(name, scope.hidden, self.key_heads * each, run) for run in runs]


def read_gdn(config: Fields, grouped: bool = False) -> GatedDeltaNet:
    key_heads, value_heads = config.get("linear_num_key_heads", int), config.get("linear_num_value_heads", int)
    if value_heads % key_heads:
        raise config.refuse("linear_num_key_heads", f"it must divide linear_num_value_heads ({value_heads})")
    if config.get("output_gate_type", str, "silu") not in ("silu", "swish"):
        raise config.refuse("output_gate_type", "only silu, also called swish, is supported")
    key_dim, value_dim = config.get("linear_key_head_dim", int), config.get("linear_value_head_dim", int)
    return GatedDeltaNet(key_heads, value_heads, key_dim, value_dim, config.get("linear_conv_kernel_dim", int), grouped)
