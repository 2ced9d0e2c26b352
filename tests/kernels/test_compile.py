import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.compile_for import TARGETS
from tests.serving import full

ROOT = Path(__file__).parents[2]


def compile_for(target, *flags):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for", target, *flags]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = json.loads(done.stdout.splitlines()[-1])
    assert [kernel for kernel in kernels if kernel[1] > TARGETS[target].shared_memory_bytes] == []
    # With more, the one-token kernel is passing its weights through shared memory: see _RUNS_AXIS.
    assert [kernel for kernel in kernels if kernel[0] == "_gemv" and kernel[1] > 1024] == []
    return {name for name, _ in kernels}


@pytest.mark.parametrize("target", [t if t == "sm_90" else full(t) for t in TARGETS])
def test_every_kernel_compiles_and_fits(target):
    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    launched = set(re.findall(r"gpu\.launch\(\s*(\w+)", source))
    assert launched - compile_for(target) == (set() if TARGETS[target].has_fp8 else {"_quantise"})


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
def test_attention_fits_for_other_heads_and_dtypes(target):
    assert {"_prefill", "_decode"} <= compile_for(target, "--wide")


@pytest.mark.full
def test_shipped_tiles_fit_with_this_triton():
    assert {"_gemm", "_gemv"} <= compile_for("sm_90", "--tuned")
