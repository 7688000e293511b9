"""Common NVIDIA cards, and a number of them as a job's hardware."""

import math
import os
import re
from dataclasses import dataclass
from typing import ClassVar

from kithara_lite.errors import UserError, suggest

MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
GPUS_A_HOST = 8
_SOLD_GIGABYTES = (11, 12, 16, 24, 32, 40, 48, 80, 141, 180)
NETWORK_BANDWIDTH = 25e9  # bytes a second for each GPU between hosts: 200 Gb/s is assumed


@dataclass(frozen=True)
class Card:
    """With the same names as `hardware.Chip` has for what the planner reads of either."""

    generation: str
    device_kind: str  # what JAX and nvidia-smi call it
    compute_capability: str
    mebibytes: int  # as nvidia-smi reports
    cores: int  # streaming multiprocessors
    flops: float  # dense 16-bit operations a second, summed in float32
    hbm_bandwidth: float
    link_bandwidth: float  # bytes a second, one way: NVLink where the card's servers have it, else PCIe
    devices: ClassVar[int] = 1

    @property
    def sold_gigabytes(self) -> int:
        """Error correction and the driver take up to a sixteenth of that."""
        return next(size for size in _SOLD_GIGABYTES if size * 1024 >= self.mebibytes)

    @property
    def hbm_bytes(self) -> int:
        """What JAX takes of the card's memory."""
        return int(self.mebibytes * 2**20 * memory_fraction())


CARDS = {
    card.generation: card
    for card in (
        Card("2080ti", "NVIDIA GeForce RTX 2080 Ti", "7.5", 11264, 68, 54e12, 616e9, 16e9),
        Card("3060", "NVIDIA GeForce RTX 3060", "8.6", 12288, 28, 25e12, 360e9, 32e9),
        Card("t4", "Tesla T4", "7.5", 15360, 40, 65e12, 320e9, 16e9),
        Card("v100", "Tesla V100-SXM2-16GB", "7.0", 16384, 80, 125e12, 900e9, 150e9),
        Card("l4", "NVIDIA L4", "8.9", 23034, 58, 121e12, 300e9, 32e9),
        Card("a10", "NVIDIA A10", "8.6", 23028, 72, 125e12, 600e9, 32e9),
        Card("a10g", "NVIDIA A10G", "8.6", 23028, 80, 70e12, 600e9, 32e9),
        Card("3090", "NVIDIA GeForce RTX 3090", "8.6", 24576, 82, 71e12, 936e9, 32e9),
        Card("4090", "NVIDIA GeForce RTX 4090", "8.9", 24564, 128, 165e12, 1008e9, 32e9),
        Card("5090", "NVIDIA GeForce RTX 5090", "12.0", 32607, 170, 210e12, 1792e9, 64e9),
        Card("v100-32gb", "Tesla V100-SXM2-32GB", "7.0", 32768, 80, 125e12, 900e9, 150e9),
        Card("a100-40gb", "NVIDIA A100-SXM4-40GB", "8.0", 40960, 108, 312e12, 1555e9, 300e9),
        Card("l40s", "NVIDIA L40S", "8.9", 46068, 142, 362e12, 864e9, 32e9),
        Card("a40", "NVIDIA A40", "8.6", 46068, 84, 150e12, 696e9, 32e9),
        Card("a6000", "NVIDIA RTX A6000", "8.6", 49140, 84, 155e12, 768e9, 32e9),
        Card("a100", "NVIDIA A100-SXM4-80GB", "8.0", 81920, 108, 312e12, 2039e9, 300e9),
        Card("h100-pcie", "NVIDIA H100 PCIe", "9.0", 81559, 114, 756e12, 2000e9, 64e9),
        Card("h100", "NVIDIA H100 80GB HBM3", "9.0", 81559, 132, 989e12, 3350e9, 450e9),
        Card("h200", "NVIDIA H200", "9.0", 143771, 132, 989e12, 4800e9, 450e9),
        Card("b200", "NVIDIA B200", "10.0", 183359, 148, 2250e12, 7700e9, 900e9),
    )
}


@dataclass(frozen=True)
class Gpus:
    """With the same names as `hardware.Slice` has for what the planner reads of either."""

    chip: Card
    devices: int
    hosts: int
    platform: ClassVar[str] = "gpu"

    @property
    def generation(self) -> str:
        return self.chip.generation

    @property
    def chips(self) -> int:
        return self.devices

    @property
    def bandwidth(self) -> float:
        """Bytes a second into a device. Over several hosts, a ring for each of a host's GPUs shares the work,
        and each ring crosses the network."""
        network = NETWORK_BANDWIDTH * self.devices / self.hosts if self.hosts > 1 else math.inf
        return min(self.chip.link_bandwidth, network)

    @property
    def name(self) -> str:
        return f"{self.devices} x {self.chip.device_kind}"

    def __str__(self) -> str:
        return f"{self.generation}:{self.devices}"


def card_named(name: str) -> Card | None:
    """Case, separators, the maker and the card's own size are ignored: `RTX_4090`, `A100-80GB`."""

    def plain(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm3e?|[-_ ]", "", text.lower())

    for card in CARDS.values():
        spellings = (card.generation, f"{card.generation}-{card.sold_gigabytes}gb", card.device_kind)
        if plain(name) in map(plain, spellings):
            return card
    return None


def parse_card(name: str) -> Card:
    if (card := card_named(name)) is None:
        raise UserError(f"{name!r} is not a GPU that is known here. {suggest(name.lower(), CARDS)}")
    return card


def parse_gpus(text: str) -> Gpus:
    """Read `h100:8` (card:count), or a card alone for one."""
    name, has_count, number = text.strip().partition(":")
    card, count = parse_card(name), (int(number) if number.isdecimal() else 0) if has_count else 1
    if count < 1 or (count > GPUS_A_HOST and count % GPUS_A_HOST):
        raise UserError(
            f"{text!r} needs a count of GPUs from 1 to {GPUS_A_HOST}, or a multiple of {GPUS_A_HOST} for "
            f"several hosts, as in {card.generation}:8."
        )
    return Gpus(card, count, math.ceil(count / GPUS_A_HOST))


def memory_fraction() -> float:
    """The share of a card's memory that JAX takes: three quarters, unless the environment says otherwise."""
    written = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(MEMORY_FRACTION) or "0.75"
    if not re.fullmatch(r"\d*\.?\d+", written) or not float(written):
        raise UserError(f"{MEMORY_FRACTION} is {written!r}. Give a share of the memory, such as 0.9.")
    return float(written)
