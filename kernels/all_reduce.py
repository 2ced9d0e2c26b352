"""All-reduce over peer memory, fused with the residual add and RMSNorm that follow it.

A rank stores its rows into mailboxes in its peers' buffers and polls only its own, so nothing waits for a round
trip over PCIe. An empty mailbox is all one bits, a NaN that is never sent. Each element thus announces itself:
there are no flags, fences or remote atomics, and stores may arrive in any order.

The receiver empties a mailbox after reading it, and each row alternates between two sets of mailboxes. A sender
can come back to a set only after a sum that needed the receiver's next launch, so it always finds the set empty.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from shardline.kernels.layouts import Norm
from shardline.kernels.runtime.launcher import Launcher, await_inputs, power_of_two

EMPTY_BYTE = 0xFF
_EMPTY = tl.constexpr(-1)
_HEADER = tl.constexpr(256)  # In bytes. The first element is the alarm: empty until any rank's wait expires.
_ARRIVED, _WAITING, _GAVE_UP = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Mailboxes(NamedTuple):
    """One rank's view of the gang's buffers. Each has `buffer_bytes`, and starts as EMPTY_BYTE throughout."""

    rank: int
    buffers: Tensor  # [ranks] int64: their addresses in this process.
    turns: Tensor  # [rows] int32, zero at first: the set of mailboxes that each row uses next.
    patience: Tensor  # [1] int64: the longest wait in nanoseconds. On the device, so that graphs see it change.


def buffer_bytes(ranks: int, rows: int, hidden: int, dtype: torch.dtype) -> int:
    """The header, then [rows, 2 sets, senders, hidden]."""
    return int(_HEADER.value) + rows * 2 * ranks * hidden * dtype.itemsize


def reduce_add_norm(
    gpu: Launcher, mail: Mailboxes, x: Tensor, residual: Tensor | None, norm: Norm, two_shot: bool
) -> tuple[Tensor, Tensor]:
    """Sum x over the ranks, in float32 and in rank order, round to its dtype, then add_rms_norm.

    In one shot, every rank receives and sums every row. In two, row i goes to rank i % ranks, which sends its sum
    back: one more hop, for 2 / ranks of the traffic. The results are undefined once the alarm is raised.
    """
    tokens, hidden = x.shape
    assert x.is_contiguous() and (residual is None or residual.is_contiguous()) and tokens <= len(mail.turns)
    normed, summed = torch.empty_like(x), torch.empty_like(x)
    # An element for every thread: two threads that polled the same one could see different values.
    span = power_of_two(max(64, hidden))
    # Programs wait for their peers' programs, so all of them must be resident at once.
    programs = min(tokens, gpu.platform.sms)
    gpu.launch(
        _reduce_add_norm, (programs,), x, residual, norm.weight, normed, summed, norm.eps, *mail, tokens, int(two_shot),
        RANKS=len(mail.buffers), HIDDEN=hidden, SPAN=span, BITS=tl.int32 if x.itemsize == 4 else tl.int16,
        HAS_CLOCK=gpu.platform.vendor == "nvidia", num_warps=min(16, max(1, span // 256)),
    )  # fmt: skip
    return normed, summed


def sum_floats(gpu: Launcher, mail: Mailboxes, x: Tensor, mailbox_bytes: int) -> Tensor:
    """Sum a few float32 values a token over the ranks, in one shot, through the same mailboxes as whole rows."""
    tokens, width = x.shape
    assert x.is_contiguous() and x.dtype == torch.float32 and tokens <= len(mail.turns)
    assert mailbox_bytes % 4 == 0 and width <= min(64, mailbox_bytes // 4)
    out = torch.empty_like(x)
    gpu.launch(
        _sum_floats, (min(tokens, gpu.platform.sms),), x, out, *mail, tokens, RANKS=len(mail.buffers), WIDTH=width,
        STRIDE=mailbox_bytes // 4, HAS_CLOCK=gpu.platform.vendor == "nvidia", num_warps=1,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rank", "tokens", "two_shot"])
def _reduce_add_norm(
    x: tl.tensor, residual: tl.tensor, norm_weight: tl.tensor, normed: tl.tensor, summed: tl.tensor, eps: tl.tensor,
    rank: tl.tensor, buffers: tl.tensor, turns: tl.tensor, patience: tl.tensor, tokens: tl.tensor,
    two_shot: tl.tensor, RANKS: tl.constexpr, HIDDEN: tl.constexpr, SPAN: tl.constexpr, BITS: tl.constexpr,
    HAS_CLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, SPAN)
    inside = column < HIDDEN
    norm_weights = tl.load(norm_weight + column, inside, other=0.0).to(tl.float32)
    await_inputs(PDL)
    own = _buffer(buffers, rank, BITS)
    longest_wait = tl.load(patience)
    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        at = row * HIDDEN + column
        owner = row % RANKS
        turn = tl.load(turns + row)
        mailboxes = 8 * _HEADER // BITS.primitive_bitwidth + (row * 2 + turn) * RANKS * HIDDEN + column
        # After the alarm, this rank's rows are garbage.
        trusted = tl.load(own, volatile=True) == _EMPTY
        part = tl.load(x + at, inside, other=0.0)
        if residual is not None:
            stream = tl.load(residual + at, inside, other=0.0).to(tl.float32)
        for peer in tl.static_range(RANKS):
            wanted = trusted & ((two_shot == 0) | (owner == peer))
            _send(_buffer(buffers, peer, BITS) + rank * HIDDEN + mailboxes, part, inside & wanted)

        from_all = (two_shot == 0) | (owner == rank)
        wide, state = _receive(
            own, mailboxes, inside, from_all, owner, longest_wait, x.dtype.element_ty, RANKS, HIDDEN, HAS_CLOCK
        )
        total = wide.to(x.dtype.element_ty)
        for peer in tl.static_range(RANKS):
            theirs = _buffer(buffers, peer, BITS)
            wanted = (state == _ARRIVED) & (two_shot != 0) & (owner == rank) & (rank != peer)
            _send(theirs + rank * HIDDEN + mailboxes, total, inside & wanted)
            tl.store(theirs, 0, state == _GAVE_UP)
        tl.store(turns + row, 1 - turn)

        if residual is not None:
            total = (total.to(tl.float32) + stream).to(x.dtype.element_ty)
        tl.store(summed + at, total, inside)
        wide = total.to(tl.float32)
        tl.store(normed + at, wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * norm_weights, inside)


@triton.jit(do_not_specialize=["rank", "tokens"])
def _sum_floats(
    x: tl.tensor, out: tl.tensor, rank: tl.tensor, buffers: tl.tensor, turns: tl.tensor, patience: tl.tensor,
    tokens: tl.tensor, RANKS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, HAS_CLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, 64)  # An element for every thread.
    inside = column < WIDTH
    await_inputs(PDL)
    own, longest_wait = _buffer(buffers, rank, tl.int32), tl.load(patience)
    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        turn = tl.load(turns + row)
        mailboxes = _HEADER // 4 + (row * 2 + turn) * RANKS * STRIDE + column
        trusted = tl.load(own, volatile=True) == _EMPTY
        part = tl.load(x + row * WIDTH + column, inside, other=0.0)
        for peer in tl.static_range(RANKS):
            _send(_buffer(buffers, peer, tl.int32) + rank * STRIDE + mailboxes, part, inside & trusted)
        total, state = _receive(
            own, mailboxes, inside, inside, rank, longest_wait, tl.float32, RANKS, STRIDE, HAS_CLOCK
        )
        for peer in tl.static_range(RANKS):
            tl.store(_buffer(buffers, peer, tl.int32), 0, state == _GAVE_UP)
        tl.store(turns + row, 1 - turn)
        tl.store(out + row * WIDTH + column, total, inside)


@triton.jit
def _buffer(buffers: tl.tensor, rank: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(buffers + rank).to(tl.pointer_type(BITS)), 16)


@triton.jit
def _send(mailbox: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    bits = values.to(mailbox.dtype.element_ty, bitcast=True)
    tl.store(mailbox, tl.where(bits == _EMPTY, bits - 1, bits), mask)  # One less is a NaN too.


@triton.jit
def _receive(
    own: tl.tensor, mailboxes: tl.tensor, inside: tl.tensor, from_all: tl.tensor, owner: tl.tensor,
    longest_wait: tl.tensor, DTYPE: tl.constexpr, RANKS: tl.constexpr, HIDDEN: tl.constexpr, HAS_CLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Wait for a row from all ranks or from its owner, and empty their mailboxes. Returns (float32 sum, state)."""
    polls = tl.zeros((), tl.int64)
    deadline = _nanoseconds(polls, HAS_CLOCK) + longest_wait
    total = tl.zeros(inside.shape, tl.float32)
    state = tl.full((), _WAITING, tl.int32)
    while state == _WAITING:
        hopeless = (_nanoseconds(polls, HAS_CLOCK) > deadline) | (tl.load(own, volatile=True) != _EMPTY)
        total = tl.zeros(inside.shape, tl.float32)
        missing = tl.zeros(inside.shape, tl.int1)
        for sender in tl.static_range(RANKS):
            expected = inside & (from_all | (owner == sender))
            bits = tl.load(own + sender * HIDDEN + mailboxes, expected, other=0, volatile=True)
            missing |= bits == _EMPTY
            total += bits.to(DTYPE, bitcast=True).to(tl.float32)
        # Threads read the clock and the alarm at different moments. The reduction makes them all leave together.
        state = tl.max(tl.where(missing, _WAITING + hopeless.to(tl.int32), _ARRIVED))
        polls += 1
    for sender in tl.static_range(RANKS):
        tl.store(own + sender * HIDDEN + mailboxes, _EMPTY, inside & (from_all | (owner == sender)))
    return total, state


@triton.jit
def _nanoseconds(polls: tl.tensor, HAS_CLOCK: tl.constexpr) -> tl.tensor:
    """The time in nanoseconds. Without a clock, a poll counts as a microsecond."""
    return globaltimer() if HAS_CLOCK else polls * 1000
