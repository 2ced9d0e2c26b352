"""Gated DeltaNet (GDN): all that lies between its projections, and the replay of verified drafts."""

from dataclasses import dataclass

from shardline.kernels.dispatch import first_over_limit, triton_op


@dataclass(frozen=True)
class GdnShape:
    """A rank's share of a layer. Not a named tuple, so that a Triton kernel can take it as one constant."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def keys(self) -> int:
        """The width of a token's keys, and of its queries."""
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.keys + self.values


def _over_limit(shape: GdnShape) -> str | None:
    """One program holds a head's state in its registers."""
    if odd := {shape.key_dim, shape.value_dim} - {16, 32, 64, 128}:
        return f"a head of {max(odd)} is not 16, 32, 64 or 128 wide"
    return first_over_limit(value_dim=(shape.value_dim, 2 * shape.key_dim))


GATED_DELTA_NET = triton_op("gdn.recurrent", "gated_delta_net", _over_limit)
REPLAY_GDN = triton_op("gdn.recurrent", "replay_gdn", _over_limit)
