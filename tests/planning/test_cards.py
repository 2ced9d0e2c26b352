import pytest

from shardline.errors import ConfigError
from shardline.kernels.platform import Platform
from shardline.planning.cards import CATALOGUE, GIB, parse_gpus


@pytest.mark.parametrize(
    ("text", "count", "name"),
    [
        ("8xL40S", 8, "L40S"),
        (" 8 X l40 ", 8, "L40"),
        ("2\u00d7RTX 4090", 2, "RTX-4090"),
        ("rtx4090", 1, "RTX-4090"),
        ("4x4090", 4, "RTX-4090"),
        ("A100:4", 4, "A100-80GB"),
        ("h100x8", 8, "H100"),
        ("8xMI300X", 8, "MI300X"),
        ("mi300x", 1, "MI300X"),
        ("72xGB200", 72, "GB200"),
        # As drivers name them.
        ("NVIDIA B300 SXM6 AC", 1, "B300"),
        ("AMD Instinct MI355X", 1, "MI355X"),
        ("NVIDIA H100 80GB HBM3", 1, "H100"),
        ("NVIDIA H100 PCIe", 1, "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", 1, "A100-40GB"),
        ("NVIDIA A100-PCIE-40GB", 1, "A100-40GB-PCIe"),
        ("NVIDIA A100 80GB PCIe", 1, "A100-80GB-PCIe"),
        ("NVIDIA RTX 6000 Ada Generation", 1, "RTX-6000-Ada"),
        ("Tesla T4", 1, "T4"),
    ],
)
def test_spellings(text, count, name):
    assert [card.name for card in parse_gpus(text)] == [name] * count


def test_every_card_answers_to_its_name_and_agrees_with_the_selector():
    for card in CATALOGUE:
        assert parse_gpus(f"2x{card.name}") == [card, card]
        assert card.has_fp8 == Platform(card.vendor, card.name, card.capability).has_fp8


def test_a_card_by_its_memory():
    sizes = [parse_gpus(text)[0].memory_bytes for text in ("2x48GB", "23.5 GiB", "81559MiB")]
    assert sizes == [48 * 10**9, 23.5 * GIB, 81559 * 2**20]


@pytest.mark.parametrize("text", ["", "8", "8x", "8xH1000", "2x0GB", "2xH100,2xA100", "-1xH100", "1.5xH100"])
def test_an_unknown_card_lists_the_known(text):
    with pytest.raises(ConfigError, match=r"8x48GB\. Known cards: B300, .*L40S"):
        parse_gpus(text)


@pytest.mark.parametrize("text", ["0xH100", "999999xH100"])
def test_a_bad_count(text):
    with pytest.raises(ConfigError, match="from 1 to 1024"):
        parse_gpus(text)
