"""Planted faults, none of which would change a result in the interpreter."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from shardline.kernels.runtime.launcher import await_inputs
from tests.kernels.cases import ON_GPU, make_launcher

pytestmark = pytest.mark.skipif(ON_GPU, reason="only the interpreter is watched")


@triton.jit
def _copy(source, target, first, WAIT: tl.constexpr, PDL: tl.constexpr):
    """Waits before its read if WAIT is 0, before its write if 1, and after both if 2."""
    index = tl.arange(0, 4)
    await_inputs(PDL and WAIT == 0)
    values = tl.load(source + first + index)
    await_inputs(PDL and WAIT == 1)
    tl.store(target + index, values)
    await_inputs(PDL and WAIT == 2)


@triton.jit
def _count(counter, first):
    tl.atomic_add(counter + first, 1)


@triton.jit
def _idle(PDL: tl.constexpr):
    pass


def copy(launcher, source, target, first=0, wait=0):
    launcher.launch(_copy, (1,), source, target, first, WAIT=wait)


def caught(fault):
    return pytest.raises((InterpreterError, AssertionError), match=fault)


@pytest.mark.parametrize(("first", "room"), [(-1, 4), (1, 4), (0, 3)])
def test_one_element_outside_a_view_is_caught(first, room):
    with caught("outside the kernel's tensors"):
        copy(make_launcher(), torch.ones(12)[4:8], torch.zeros(8)[:room], first)


def test_a_read_between_the_rows_of_a_slice_is_caught():
    columns = torch.ones(4, 8)[:, :4]
    copy(make_launcher(), columns, torch.zeros(4), first=8)
    with caught("outside the kernel's tensors"):
        copy(make_launcher(), columns, torch.zeros(4), first=9)


def test_a_stray_atomic_is_caught():
    with caught("outside the kernel's tensors"):
        make_launcher().launch(_count, (1,), torch.zeros(2)[:1], 1)


def test_an_early_write_is_caught():
    with caught("a write before await_inputs"):
        copy(make_launcher(), torch.ones(4), torch.zeros(4), wait=2)


def test_a_kernel_that_never_waits_is_caught():
    with caught("no program waits"):
        make_launcher().launch(_idle, (2,))


def test_an_early_read_is_caught_until_a_launch_without_overlap_has_followed_its_writer():
    launcher, weights, written, out = make_launcher(), torch.ones(4), torch.zeros(8), torch.zeros(4)
    copy(launcher, weights, written, wait=1)
    copy(launcher, written, out, first=4, wait=1)  # Nothing wrote this half.
    with caught("a read before await_inputs"):
        copy(launcher, written, out, wait=1)
    launcher.launch(_count, (1,), torch.zeros(1), 0)
    copy(launcher, written, out, wait=1)
    assert torch.equal(out, weights)
