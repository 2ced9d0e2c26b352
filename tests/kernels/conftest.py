import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.kernels.cases import FP8, fused_ops


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fused():
    return fused_ops()


@pytest.fixture(autouse=True)
def interpreter_rounds_fp8_right(monkeypatch):
    """Triton's interpreter drops the carry when rounding to FP8 overflows the mantissa, and halves the value."""
    convert = interpreter._convert_float

    def with_carry(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", with_carry)
