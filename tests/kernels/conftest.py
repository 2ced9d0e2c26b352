import pytest
import torch

from tests.kernels.cases import fused_ops


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def fused():
    return fused_ops()
