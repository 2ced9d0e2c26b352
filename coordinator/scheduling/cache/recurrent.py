"""Recurrent states. One cannot be cut back to a shorter prefix, so a hit needs a snapshot at exactly its length."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from shardline.coordinator.scheduling.cache.group import Found, Group
from shardline.coordinator.scheduling.cache.paged import Paged
from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.request import Holding, Request
from shardline.v1 import worker_pb2

_AT_EDGE, _INSIDE = b"edge", b"inside"


@dataclass(eq=False)
class Recurrent(Group):
    """A snapshot is keyed by the full blocks before it. One that lies inside a block, as at a reply's end, also keeps
    the partial blocks of the `paged` groups. There is one of those for a prefix: the latest. Its first block's note
    is its length, and the content of its last tokens.
    """

    state_blocks: int
    paged: Sequence[Paged]

    def find(self, request: Request, most: int) -> Found:
        for column in reversed(range(most // self.block_size + 1) if most else ()):
            edge = column * self.block_size
            if blocks := self._find(request, column, _INSIDE):
                tokens, tail = self.pool.notes[blocks[0]]
                if tokens <= most and request.content(edge, tokens + self.lookahead) == tail:
                    return Found(tokens, copied=blocks)
            if blocks := self._find(request, column, _AT_EDGE):
                return Found(edge, copied=blocks)
        return Found()

    def needs_to_start(self, request: Request, found: Found) -> int:
        return self.state_blocks

    def start(self, plan: StepPlan, request: Request, found: Found) -> None:
        """After the paged groups have reserved the block in which the request goes on."""
        blocks = [self.pool.allocate() for _ in range(self.state_blocks)]
        request.holdings[self] = Holding(blocks)
        plan.new_rows[-1].state_blocks = array("i", blocks).tobytes()
        if found.copied:
            for pair in zip(found.copied, blocks + self._partial_blocks(request, found.tokens), strict=True):
                plan.copies += pair

    def longest_chunk(self, request: Request) -> int:
        """A pass writes one snapshot of a row, so a chunk stops short of a second."""
        ahead = [point for point in request.resume_points if point > request.computed]
        return (ahead[1] - self.block_size if len(ahead) > 1 else len(request.tokens)) - request.computed

    def plan_snapshot(self, plan: StepPlan, request: Request, tokens: int) -> Found | None:
        """Save the state at a resume point in the next `tokens`, if there is room. The caller then holds the blocks."""
        point = next((point for point in request.resume_points if 0 < point - request.computed <= tokens), 0)
        if not point or self.pool.free < self.state_blocks:
            return None
        blocks = [self.pool.allocate() for _ in range(self.state_blocks)]
        plan.snapshots.append(worker_pb2.Snapshot(row=request.row, tokens=point, blocks=array("i", blocks).tobytes()))
        return Found(point, copied=blocks)

    def publish(self, request: Request, tokens: int, blocks: Sequence[int]) -> None:
        """Make held blocks the snapshot of the request's first `tokens`."""
        column, past_edge = divmod(tokens, self.block_size)
        keys = self._keys(request, column, _INSIDE if past_edge else _AT_EDGE)
        self.pool.forget(keys)  # All of a snapshot must come from one state.
        for block, key in zip(blocks, keys, strict=True):
            self.pool.cache(block, key)
        if past_edge:
            self.pool.notes[blocks[0]] = tokens, request.content(tokens - past_edge, tokens + self.lookahead)

    def release(self, request: Request) -> None:
        """Before the paged groups."""
        blocks = request.holdings[self].blocks
        for point in request.resume_points:
            keys = self._keys(request, point // self.block_size, _AT_EDGE)
            (self.pool.forget if request.not_finite else self.pool.refresh)(keys)
        # Only a row that has frozen is known not to have gone on in the steps in flight.
        if self.caching and request.finish_reason:
            tokens = len(request.tokens) - 1
            self.publish(request, tokens, blocks + self._partial_blocks(request, tokens))
        self.pool.release(blocks)

    def check(self, request: Request) -> None:
        assert len(request.holdings[self].blocks) == self.state_blocks

    def _partial_blocks(self, request: Request, tokens: int) -> list[int]:
        groups = self.paged if tokens % self.block_size else ()
        return [block for group in groups for block in group.blocks_at(request, tokens)]

    def _find(self, request: Request, column: int, kind: bytes) -> list[int]:
        if self._prefix_key(request, column) + kind + bytes(4) not in self.pool:
            return []
        keys = self._keys(request, column, kind)
        blocks = self.pool.find_prefix(keys)
        return blocks if len(blocks) == len(keys) else []

    def _keys(self, request: Request, column: int, kind: bytes) -> list[bytes]:
        count = self.state_blocks + (self.paged[0].all_tables if kind == _INSIDE else 0)
        prefix = self._prefix_key(request, column) + kind
        return [prefix + index.to_bytes(4) for index in range(count)]

    def _prefix_key(self, request: Request, column: int) -> bytes:
        if not column:
            return request.root_key
        return next(request.block_keys(column - 1, column, self.block_size, self.lookahead))
