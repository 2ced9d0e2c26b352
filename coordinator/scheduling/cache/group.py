"""What each kind of cache group does for a request."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardline.coordinator.scheduling.block_pool import BlockPool
from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.request import Request


class Found(NamedTuple):
    """A cached prefix. Its blocks are not held yet."""

    tokens: int = 0
    shared: Sequence[int] = ()  # The request would hold these as they are.
    copied: Sequence[int] = ()  # It would go on in copies of these.


@dataclass(eq=False)
class Group(ABC):
    pool: BlockPool
    block_size: int
    lookahead: int  # A block's content depends on the tokens up to this far past its end.
    caching: bool

    @abstractmethod
    def find(self, request: Request, most: int) -> Found:
        """The longest prefix, of at most so many tokens, from which the group could go on."""

    @abstractmethod
    def needs_to_start(self, request: Request, found: Found) -> int:
        """The new blocks that it takes to get through the request's tokens."""

    @abstractmethod
    def start(self, plan: StepPlan, request: Request, found: Found) -> None:
        """Give the request its Holding. The caller has already taken a reference to the found blocks."""

    @abstractmethod
    def release(self, request: Request) -> None:
        """Give the request's blocks back to the pool, where those worth keeping can be found again."""

    @abstractmethod
    def check(self, request: Request) -> None:
        """Assert that a running request holds what its next step reads."""
