"""The floors against figures worked out independently, which live beside the repository with the models' configs."""

from pathlib import Path

import pytest

from shardline.bench.workloads import WORKLOADS
from shardline.models.spec import load_model_spec, parse_model_spec
from shardline.planning.roofline import Ceilings, floor
from tests.configs import GLM_5

SHARED = Path(__file__).parents[3] / "shared"
H100 = Ceilings(bytes_per_second=3.05e12, flops=798e12, value_bytes=2, cache_bytes=2)


@pytest.mark.skipif(not (SHARED / "benchmarks.md").exists(), reason="needs ../shared")
@pytest.mark.parametrize(
    "model", ["Qwen3-0.6B", "Qwen3-8B", "Qwen3-8B-FP8", "Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8", "GLM-4.7-Flash"]
)
def test_floors_match_the_table(model):
    row = next(line for line in (SHARED / "benchmarks.md").read_text().splitlines() if line.startswith(f"| {model} |"))
    spec = load_model_spec(SHARED / "configs" / model, {})
    for workload, cell in zip(WORKLOADS.values(), row.split("|")[2:-1], strict=True):
        # The table has three digits, and starts from weights rounded to 0.1 GB.
        assert floor(workload, spec, H100) == pytest.approx(
            float(cell.split("/")[-1].replace(",", "")), rel=0.01, abs=0.5 * (workload.unit == "ms")
        )


def test_a_sparse_model_reads_its_index_keys_and_only_the_chosen_rows():
    chat, long = (floor(WORKLOADS[name], parse_model_spec(GLM_5), H100) for name in ("chat", "long"))
    more_values = 78 * ((30000 - 128) * 128 + (2048 - 256) * 576)
    assert long - chat == pytest.approx(1e3 * 2 * more_values / H100.bytes_per_second, rel=0.01)
