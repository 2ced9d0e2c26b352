import json
from pathlib import Path

import pytest

from shardline.errors import ConfigError
from shardline.kernels.dispatch import Dispatcher, Tuned
from shardline.kernels.matmul import MATMUL
from shardline.kernels.matmul.shapes import Matmul, MatmulTiles
from shardline.kernels.platform import Platform
from shardline.kernels.tuning.tables import SHIPPED, load_tables, read_table, table_path, write_table

H100 = Platform("nvidia", "NVIDIA H100 80GB HBM3", 90, 227 * 1024, 132)
RELEASED = Path(__file__).parents[1] / "stored" / "tuned-table-v1.json"
VERSION_1 = """{"version": 1, "products": [
[["linear", "16-bit", 64, 32, 16, 0, 0, 1, 1, false], [0, 0, 0, 0, 1, 1]],
[["experts_gate_up", "fp8", 768, 2048, 64, 128, 128, 128, 8, false], [16, 128, 128, 4, 3, 1]]]}"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE_DIR", str(tmp_path))
    table_path(H100).parent.mkdir()
    return table_path(H100)


def test_version_1_reads_and_writes(path):
    path.write_text(VERSION_1)
    expected = {
        Matmul(role="linear", arithmetic="16-bit", outputs=64, inputs=32, tokens=16): Tuned(None, None),
        Matmul("experts_gate_up", "fp8", 768, 2048, 64, group=128, output_group=128, experts=128, top_k=8): (
            Tuned(None, MatmulTiles(tokens=16, outputs=128, inputs=128, warps=4, stages=3, splits=1))
        ),
    }
    assert read_table(path) == expected
    write_table(path, expected)
    assert read_table(path) == expected


def test_a_table_without_split_k_partials_still_serves_them(path):
    path.write_text(VERSION_1.replace("[0, 0, 0, 0, 1, 1]", "[16, 32, 32, 4, 5, 3]"))
    matmul = Matmul("linear", "16-bit", 64, 32, 16, partials=True)
    assert Dispatcher(H100, load_tables(H100)).resolve(MATMUL, matmul).tiles == (16, 32, 32, 4, 5, 3)


def test_a_table_written_by_the_first_release_opens_whole(path):
    """Its entries were never timed against the CUDA kernels, so those keep what they took then, and nothing more."""
    path.write_bytes(RELEASED.read_bytes())
    stored, dispatcher = json.loads(path.read_text())["products"], Dispatcher(H100, load_tables(H100))
    for key, tiles in stored:
        for tokens in (192, 256) if key[4] == 256 else (key[4],):
            choice = dispatcher.resolve(MATMUL, Matmul(*key)._replace(tokens=tokens))
            assert list(choice.tiles or (0, 0, 0, 0, 1, 1)) == tiles
    chosen = {shape[:5]: choice.implementation.name for (_, shape), choice in dispatcher.choices.items()}
    assert chosen["linear", "16-bit", 4096, 4096, 64] == "Triton GEMM"
    assert chosen["linear", "16-bit", 4096, 12288, 64] == "CUDA small-M GEMM"
    assert chosen["linear", "16-bit", 4096, 4096, 192] == "BLAS"


def test_the_users_table_wins_over_the_shipped_one(path):
    shipped = read_table(table_path(H100, SHIPPED))
    own = {next(iter(shipped)): Tuned("Triton GEMV", MatmulTiles(1, 1, 64, 1))}
    write_table(path, own)
    assert load_tables(H100) == shipped | own != shipped


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (VERSION_1.replace('"version": 1', '"version": 3'), "has format 3"),
        (VERSION_1.replace("16, 128, 128, 4", "16, 100, 128, 4"), "impossible tiles"),
        (VERSION_1.replace("16, 128, 128, 4", '16, "128", 128, 4'), "impossible tiles"),
        (VERSION_1.replace("16, 128, 128, 4", "0, 0, 0, 0"), "impossible tiles"),  # BLAS has no grouped GEMM.
        ('{"version": 1, "products": [[1]]}', "not a table of tiles"),
        (VERSION_1[:-5], "not valid JSON"),
    ],
)
def test_a_damaged_table_is_named_and_left_alone(path, text, complaint):
    path.write_text(text)
    with pytest.raises(ConfigError, match=complaint) as raised:
        load_tables(H100)
    assert str(path) in str(raised.value) and path.read_text() == text
