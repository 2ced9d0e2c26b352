"""Kinds of GPU: a catalogue of common ones, and reading `--gpus`."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardline.errors import ConfigError
from shardline.system.gpus import Gpu

GIB = 2**30
MOST_GPUS = 1024
GPUS_IN_A_HOST = 8
_UNITS = {"g": 10**9, "gb": 10**9, "gib": GIB, "mib": 2**20}
_FILLER = re.compile(r"nvidia|amd|geforce|tesla|instinct|generation|rtx|[^a-z0-9]")


class Interconnect(NamedTuple):
    """The link between two GPUs. The figures are estimates; `shardline doctor` measures a real machine."""

    name: str
    hop_seconds: float  # Of an all-reduce with next to no data, for each doubling of the ranks.
    bytes_per_second: float  # That one GPU can send.


PCIE = Interconnect("PCIe", 10e-6, 20e9)
NVLINK = Interconnect("NVLink", 3e-6, 250e9)
NVLINK_5 = Interconnect("NVLink 5", 3e-6, 500e9)
FABRIC = Interconnect("Infinity Fabric", 6e-6, 250e9)
NETWORK = Interconnect("a network", 25e-6, 20e9)


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    memory_bytes: int  # As CUDA reports it, which is less than the number on the box.
    bytes_per_second: float | None = None  # This and the next are the maker's figures.
    flops: float | None = None  # Dense, 16-bit, summed in 32 bits.
    link: Interconnect = PCIE
    vendor: Literal["nvidia", "amd"] = "nvidia"
    taken_bytes: int = 0  # By other programs.
    gpus_in_a_host: int = GPUS_IN_A_HOST
    network: Interconnect = NETWORK  # Between hosts.

    @property
    def has_fp8(self) -> bool:
        return self.capability in (94, 95) if self.vendor == "amd" else self.capability >= 89

    @property
    def host_bytes_per_second(self) -> float:
        """From pinned memory, over 16 lanes of its generation's PCIe. Only an H100's is measured."""
        return 50e9 if self.capability >= 90 else 25e9 if self.capability >= 80 else 12e9


def _card(
    name: str, capability: int, gib: float, gb_per_second: int, teraflops: int, link: Interconnect = PCIE
) -> Card:
    vendor: Literal["nvidia", "amd"] = "amd" if link is FABRIC else "nvidia"
    return Card(name, capability, int(gib * GIB), gb_per_second * 1e9, teraflops * 1e12, link, vendor)


# Each card, with a pattern for its spellings and the driver's name for it, once _FILLER is removed.
CATALOGUE = {
    _card("B300", 103, 267.7, 7700, 2250, NVLINK_5): "b300(sxm6?)?(ac|288gb?)?",
    # In an NVL72 rack, NVLink joins the hosts too.
    replace(_card("GB200", 100, 184.3, 8000, 2500, NVLINK_5), gpus_in_a_host=4, network=NVLINK_5): "gb200(nvl72)?",
    _card("B200", 100, 178.3, 7700, 2250, NVLINK_5): "b200(sxm6?)?(180gb?)?",
    _card("H200", 90, 139.8, 4800, 989, NVLINK): "h200(sxm5?)?(141gb?)?",
    _card("H100", 90, 79.2, 3350, 989, NVLINK): "h100(sxm5?)?(80gb?)?(hbm3|sxm5?)?",
    _card("H100-PCIe", 90, 79.1, 2000, 756): "h100(80gb?)?pcie(80gb?)?",
    _card("H100-NVL", 90, 93.1, 3900, 835): "h100nvl(94gb?)?",
    _card("H20", 90, 95.0, 4000, 148, NVLINK): "h20(96gb?)?",
    _card("A100-80GB", 80, 79.2, 2039, 312, NVLINK): "a100(sxm4?)?(80(gb?)?)?(sxm4?)?",
    _card("A100-80GB-PCIe", 80, 79.2, 1935, 312): "a100(80gb?)?pcie(80gb?)?",
    _card("A100-40GB", 80, 39.4, 1555, 312, NVLINK): "a100(sxm4?)?40(gb?)?(sxm4?)?",
    _card("A100-40GB-PCIe", 80, 39.4, 1555, 312): "a100(40gb?pcie|pcie40gb?)",
    _card("L40S", 89, 44.4, 864, 362): "l40s(48gb?)?",
    _card("L40", 89, 44.4, 864, 181): "l40(48gb?)?",
    _card("L4", 89, 22.0, 300, 121): "l4(24gb?)?",
    _card("A40", 86, 44.4, 696, 150): "a40(48gb?)?",
    _card("A10", 86, 22.0, 600, 125): "a10(24gb?)?",
    _card("A10G", 86, 22.0, 600, 70): "a10g(24gb?)?",
    _card("T4", 75, 14.6, 320, 65): "t4(16gb?)?",
    _card("RTX-PRO-6000", 120, 95.0, 1792, 504): "pro6000(blackwell.*)?",
    _card("RTX-6000-Ada", 89, 47.4, 960, 364): "6000ada",
    _card("RTX-A6000", 86, 47.4, 768, 155): "a6000",
    _card("RTX-5090", 120, 31.4, 1792, 210): "5090",
    _card("RTX-4090", 89, 23.5, 1008, 165): "4090",
    _card("RTX-3090", 86, 23.6, 936, 71): "3090",
    _card("MI300X", 94, 192.0, 5300, 1307, FABRIC): "mi300x(oam|vf)?",
    _card("MI325X", 94, 256.0, 6000, 1307, FABRIC): "mi325x(oam|vf)?",
    _card("MI355X", 95, 288.0, 8000, 2516, FABRIC): "mi355x(oam|vf)?",
}


def parse_gpus(text: str) -> list[Card]:
    """Such as 8xL40S, h100, "2 x RTX 4090", A100:4, or 4x48GB for a card that is not in the catalogue."""
    count, name = "1", text.strip()
    if match := re.fullmatch(r"(?P<count>\d{1,9}) *[x*\u00d7] *(?P<name>.+)", name, re.I) or re.fullmatch(
        r"(?P<name>.+?) *[x*:\u00d7] *(?P<count>\d{1,2})", name, re.I
    ):
        count, name = match["count"], match["name"]
    if not 1 <= int(count) <= MOST_GPUS:
        raise ConfigError(f"--gpus is {text!r}; the count must be from 1 to {MOST_GPUS}.")
    if card := _look_up(name):
        return [card] * int(count)
    size = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) *(gb?|gib|mib)", name.lower())
    if size and float(size[1]):
        return [Card(f"{name} sm_80", 80, int(float(size[1]) * _UNITS[size[2]]))] * int(count)
    raise ConfigError(
        f"--gpus is {text!r}, which names no known card. Give a count and a card, such as 8xL40S, or a count and "
        f"each card's memory, such as 8x48GB. Known cards: {', '.join(card.name for card in CATALOGUE)}."
    )


def on_hosts(card: Card, gpus: int, hosts: int | None, link: str | None, network_gbps: float | None) -> Card:
    """With what `plan`'s flags say of the machines. What they leave out is as is usual for the card."""
    if hosts and gpus % hosts:
        raise ConfigError(f"--hosts is {hosts}, but {gpus} GPUs cannot be split evenly over them. --gpus counts all.")
    return replace(
        card,
        gpus_in_a_host=gpus // hosts if hosts else card.gpus_in_a_host,
        link={"pcie": PCIE, "nvlink": NVLINK_5 if card.capability >= 100 else NVLINK, None: card.link}[link],
        network=NETWORK._replace(bytes_per_second=network_gbps * 1e9 / 8) if network_gbps else card.network,
    )


def card_of(gpu: Gpu) -> Card:
    """The driver's facts, with the catalogue's speeds if it has them."""
    return replace(
        _look_up(gpu.name) or Card("", 0, 0),
        name=gpu.name,
        vendor=gpu.vendor,
        capability=gpu.capability,
        memory_bytes=gpu.memory_bytes,
        taken_bytes=max(0, gpu.memory_bytes - gpu.free_bytes),
    )


def _look_up(name: str) -> Card | None:
    bare = _FILLER.sub("", name.lower())
    return next((card for card, spellings in CATALOGUE.items() if re.fullmatch(spellings, bare)), None)
