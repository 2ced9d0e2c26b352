"""What a mixer states if it keeps a recurrent state instead of keys and values."""

from abc import abstractmethod
from typing import NamedTuple

from shardline.models.sublayer import Scope, Sublayer


class StateShape(NamedTuple):
    """One layer's state for one request on one rank, in float32."""

    rows: int  # State rows, those of a convolution's window included.
    width: int  # Of a state row.
    record_width: int  # What verifying a draft records of one token, from which the state is advanced later.


class Recurrent(Sublayer):
    """All of a model's recurrent layers have the same state shape."""

    @abstractmethod
    def state_shape(self, scope: Scope) -> StateShape: ...

    def state_bytes(self, scope: Scope) -> int:
        rows, width, _ = self.state_shape(scope)
        return 4 * rows * width
