"""Exact sums and expired waits between real processes, on the CPU."""

import pytest
import torch

from tests.worker.all_reduce_ranks import run_ranks


def test_shared_memory():
    run_ranks("host", "2,96,float32", "3,97,bfloat16", "4,1,float16", "8,256,float32")


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernel is compiled")
@pytest.mark.parametrize(
    "cases", [("2,64,float32", "3,97,float16"), pytest.param(("4,96,float32", "8,40,float16"), marks=pytest.mark.full)]
)
def test_the_kernel_in_the_interpreter(cases):
    run_ranks("interpreter", *cases)
