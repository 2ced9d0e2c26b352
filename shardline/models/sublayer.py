"""What every kind of sublayer (attention, MLA, MLP, MoE) states about itself, for one rank."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear, Part, Plain, Rows, Tensors
from shardline.models.sharding import Shard


class Scope(NamedTuple):
    """A module of the checkpoint, as one rank sees it. Its methods take names relative to that module."""

    prefix: str  # Empty, or with its final dot.
    shard: Shard
    inventory: Inventory
    hidden: int
    vocab: int
    norm_eps: float
    # For random weights: scales a sublayer's output, so that all of them together do not drown the embedding.
    # Attention averages tokens, so with larger outputs they all drift to one direction and choose the same experts.
    dummy_output_gain: float
    uniform_experts: bool = False  # For sizes only: an MoE declares one routed expert, which stands for all.
    zero_centred_norms: bool = False  # See Family.

    def within(self, module: str) -> "Scope":
        return self._replace(prefix=f"{self.prefix}{module}.")

    def first_stored(self, *names: str) -> str | None:
        return next((name for name in names if self.prefix + name in self.inventory.stored), None)

    def replicated(self, name: str, rows: int, *columns: int, dummy_deviation: float = 0.02) -> Plain:
        return Plain({self.prefix + name: (rows, range(rows))}, columns, dummy_deviation, replicated=True)

    def norm(self, name: str, width: int | None = None, dummy_deviation: float = 0) -> Plain:
        weight = self.replicated(f"{name}.weight", width or self.hidden, dummy_deviation=dummy_deviation)
        if self.zero_centred_norms:  # In 16 bits, adding the 1 would round away the weight's low bits.
            weight = weight._replace(offset=1, float32=True)
        return weight._replace(norm_eps=self.norm_eps)

    def projection(self, name: str, inputs: int, outputs: int, held: range | None = None) -> Part:
        """The `held` outputs of a linear layer, or all of them."""
        rows = range(outputs) if held is None else held
        return Part(f"{self.prefix}{name}.weight", (outputs, inputs), rows, range(inputs))

    def column_parallel(self, outputs: dict[str, Rows], bias: bool = False) -> Linear:
        """Several projections of the hidden state as one matmul, of which each rank has some outputs."""
        parts = [self.projection(name, self.hidden, *rows) for name, rows in outputs.items()]
        biases = Plain({f"{self.prefix}{name}.bias": rows for name, rows in outputs.items()})
        return Linear([parts], bias=biases if bias else None)

    def row_parallel(self, name: str, inputs: int, held: range, bias: bool = False) -> Linear:
        """A projection back to the hidden size, of which each rank has some inputs. Rank 0 alone adds the bias."""
        part = self.projection(name, inputs, self.hidden)._replace(columns=held)
        biases = Plain({f"{self.prefix}{name}.bias": (self.hidden, range(0 if self.shard.rank else self.hidden))})
        return Linear([[part]], bias=biases if bias else None, dummy_gain=self.dummy_output_gain)


class Values(NamedTuple):
    """A count of weights or of cached values."""

    quantisable: float = 0  # Held in the weight format, or in --kv-cache-dtype.
    plain: float = 0  # Always in the model's dtype.

    def bytes(self, quantisable_bytes: float, plain_bytes: float) -> float:
        return self.quantisable * quantisable_bytes + self.plain * plain_bytes


class StepSize(NamedTuple):
    """What a step's scratch memory depends on."""

    tokens: int
    context: int
    eager: bool  # Or else in a CUDA graph.
    value_bytes: int
    input_bytes: int  # Of a value that a GEMM reads, which may be quantised.


class Sublayer(ABC):
    """A frozen dataclass, so that equal layers are costed once. `scope` is that of its layer."""

    @abstractmethod
    def tensors(self, scope: Scope) -> Tensors: ...

    @abstractmethod
    def scratch_bytes(self, scope: Scope, step: StepSize) -> int: ...

    def weights_read(self, scope: Scope, tokens: int) -> Values:
        """The matmul weights that a step is expected to read. A token does two FLOPs for each that it reads alone."""
        return Values(sum(math.prod(each.shape) for each in self.tensors(scope).values() if isinstance(each, Linear)))

    def cache(self, scope: Scope) -> Values:
        """What it caches of one token."""
        return Values()

    def cache_read(self, scope: Scope, context: float) -> Values:
        """What one decoding token reads of the cache."""
        return Values(*(context * values for values in self.cache(scope)))

    def attention_flops(self, scope: Scope, prompt: int) -> float:
        """Of a whole prompt, besides those of the weights."""
        return 0
