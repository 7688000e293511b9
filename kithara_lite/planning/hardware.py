"""The TPU chips, the slices that they are sold in, and which TPUs or GPUs a run's devices are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from kithara_lite.errors import UserError, suggest
from kithara_lite.planning.gpus import Card, Gpus, card_named, parse_gpus

LANES, SUBLANES = 128, 8  # an array's last two dimensions are padded to multiples of these
# With this, maintenance sends SIGTERM and waits five minutes. Only `gcloud alpha` has the flag.
AUTOCHECKPOINT = "--autocheckpoint-enabled"
_GIB = 2**30
_FLAT_SHAPES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC_SHAPES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16")


@dataclass(frozen=True)
class Chip:
    """Memory and speeds are those of one JAX device, which is a whole chip unless `devices` says more."""

    generation: str
    hbm_bytes: int
    """What the compiler lets a program use, which is a little less than what is sold."""
    sold_gigabytes: int
    flops: float
    """Peak bfloat16 operations a second."""
    hbm_bandwidth: float
    """Bytes a second."""
    clock_hz: float
    link_bandwidth: float
    """Bytes a second, one way over one link to another chip."""
    device_kinds: tuple[str, ...]
    """What JAX calls it."""
    topologies: tuple[str, ...]
    """From the smallest slice to the largest."""
    name_prefix: str
    counted_per_chip: int
    """Google's names count cores on some generations, and chips on others."""
    runtime_version: str | None
    """Of a TPU VM. None where the Cloud TPU API doesn't offer the chip."""
    machine_family: str
    gke_accelerator: str
    devices: int = 1


CHIPS = {
    chip.generation: chip
    for chip in (
        Chip(
            generation="v4",
            hbm_bytes=int(30.75 * _GIB),
            sold_gigabytes=32,
            flops=275e12,
            hbm_bandwidth=1230e9,
            clock_hz=1.05e9,
            link_bandwidth=45e9,
            device_kinds=("TPU v4",),
            topologies=_CUBIC_SHAPES,
            name_prefix="v4",
            counted_per_chip=2,
            runtime_version="tpu-ubuntu2204-base",
            machine_family="ct4p-hightpu",
            gke_accelerator="tpu-v4-podslice",
        ),
        Chip(
            generation="v5e",
            hbm_bytes=int(15.75 * _GIB),
            sold_gigabytes=16,
            flops=197e12,
            hbm_bandwidth=820e9,
            clock_hz=1.5e9,
            link_bandwidth=45e9,
            device_kinds=("TPU v5 lite", "TPU v5e"),
            topologies=_FLAT_SHAPES,
            name_prefix="v5litepod",
            counted_per_chip=1,
            runtime_version="v2-alpha-tpuv5-lite",
            machine_family="ct5lp-hightpu",
            gke_accelerator="tpu-v5-lite-podslice",
        ),
        Chip(
            generation="v5p",
            hbm_bytes=95 * _GIB,
            sold_gigabytes=96,
            flops=459e12,
            hbm_bandwidth=2460e9,
            clock_hz=1.75e9,
            link_bandwidth=90e9,
            device_kinds=("TPU v5", "TPU v5p"),
            topologies=(*_CUBIC_SHAPES, "16x16x16", "16x16x24"),
            name_prefix="v5p",
            counted_per_chip=2,
            runtime_version="v2-alpha-tpuv5",
            machine_family="ct5p-hightpu",
            gke_accelerator="tpu-v5p-slice",
        ),
        Chip(
            generation="v6e",
            hbm_bytes=int(31.25 * _GIB),
            sold_gigabytes=32,
            flops=918e12,
            hbm_bandwidth=1640e9,
            clock_hz=1.75e9,
            link_bandwidth=90e9,
            device_kinds=("TPU v6 lite", "TPU v6e"),
            topologies=_FLAT_SHAPES,
            name_prefix="v6e",
            counted_per_chip=1,
            runtime_version="v2-alpha-tpuv6e",
            machine_family="ct6e-standard",
            gke_accelerator="tpu-v6e-slice",
        ),
        Chip(
            generation="tpu7x",
            hbm_bytes=int(94.74 * _GIB),
            sold_gigabytes=192,
            flops=2307e12 / 2,
            hbm_bandwidth=7400e9 / 2,
            clock_hz=2.2e9,
            link_bandwidth=90e9,
            device_kinds=("TPU7x",),
            topologies=(*_CUBIC_SHAPES, "16x16x16"),
            name_prefix="tpu7x",
            counted_per_chip=2,
            runtime_version=None,
            machine_family="tpu7x-standard",
            gke_accelerator="tpu7x",
            devices=2,
        ),
    )
}


@dataclass(frozen=True)
class Slice:
    chip: Chip
    topology: str
    platform: ClassVar[str] = "tpu"

    @property
    def generation(self) -> str:
        return self.chip.generation

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(side) for side in self.topology.split("x"))

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def bandwidth(self) -> float:
        """Bytes a second into a device. A corner has one link a dimension, or two if it wraps round."""
        sides = [side for side in self.shape if side > 1]
        is_torus = len(sides) == 3 and not any(side % 4 for side in sides)
        links = sum(2 if is_torus or side == 16 else 1 for side in sides)
        return max(links, 1) * self.chip.link_bandwidth / self.chip.devices

    @property
    def hosts(self) -> int:
        """A host has four chips, but flat slices of up to eight are one machine."""
        return 1 if len(self.shape) == 2 and self.chips <= 8 else self.chips // 4

    @property
    def chips_per_host(self) -> int:
        return self.chips // self.hosts

    @property
    def name(self) -> str:
        """Google's name, such as `v5litepod-4`."""
        return f"{self.chip.name_prefix}-{self.chips * self.chip.counted_per_chip}"

    @property
    def runtime_version(self) -> str | None:
        return self.chip.runtime_version

    @property
    def machine_type(self) -> str:
        return f"{self.chip.machine_family}-{self.chips_per_host}t"

    def __str__(self) -> str:
        return f"{self.generation}:{self.topology}"


Hardware = Slice | Gpus


def slices_of(chip: Chip | Card) -> list[Hardware]:
    """From the smallest to the largest. For a GPU, the powers of two."""
    if isinstance(chip, Card):
        return [parse_gpus(f"{chip.generation}:{2**power}") for power in range(11)]
    return [Slice(chip, topology) for topology in chip.topologies]


def parse_slice(text: str) -> Slice:
    """Read `v5e:2x2` (generation:topology) or one of Google's names, such as `v5litepod-4`."""
    written = text.strip().lower()
    prefix, _, size = written.partition(":" if ":" in written else "-")
    prefix = "tpu7x" if prefix in ("7x", "v7x", "ironwood") else prefix
    by_prefix = CHIPS | {chip.name_prefix: chip for chip in CHIPS.values()}
    if prefix not in by_prefix:
        raise UserError(
            f"{text!r} is not a TPU slice. Write one like v5e:2x2 or v5litepod-4. {suggest(prefix, CHIPS)}"
        )
    slices = [Slice(by_prefix[prefix], topology) for topology in by_prefix[prefix].topologies]
    for candidate in slices:
        if size in (candidate.topology, candidate.name.partition("-")[2]):
            return candidate
    choices = ", ".join(f"{candidate} ({candidate.name})" for candidate in slices)
    raise UserError(f"There is no TPU slice {text!r}. Choose from: {choices}.")


def chip_for_device_kind(device_kind: str) -> Chip | Card | None:
    """The TPU or GPU behind a JAX device's `device_kind`, or None if it is not one that is known here."""
    chips = (chip for chip in CHIPS.values() if device_kind in chip.device_kinds)
    return next(chips, None) or card_named(device_kind)


def hardware_of(devices: Sequence[Any]) -> Hardware | None:
    """The GPUs or the slice that these JAX devices make, or each of their slices. None if unknown."""
    if (chip := chip_for_device_kind(devices[0].device_kind)) is None:
        return None
    if isinstance(chip, Card):
        return Gpus(chip, len(devices), len({device.process_index for device in devices}))
    sold, count = slices_of(chip), len(devices) // slice_count(devices)
    return next((tpu for tpu in sold if tpu.devices >= count), sold[-1])


def slice_count(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def create_command(tpu: Slice, name: str = "kithara", zone: str = "ZONE", spot: bool = False) -> list[str]:
    """The gcloud command that creates a slice. `shlex.join` makes it a line to print."""
    if tpu.runtime_version is None:  # a GKE node pool. One of several hosts takes its shape from a policy
        command = ["gcloud", "container", "node-pools", "create", name, "--cluster=CLUSTER"]
        command += [
            f"--node-locations={zone}",
            f"--machine-type={tpu.machine_type}",
            f"--num-nodes={tpu.hosts}",
        ]
        return command + ["--placement-policy=WORKLOAD_POLICY"] * (tpu.hosts > 1) + ["--spot"] * spot
    command = ["gcloud", "alpha", "compute", "tpus", "tpu-vm", "create", name, f"--zone={zone}"]
    command += [f"--accelerator-type={tpu.name}", f"--version={tpu.runtime_version}", AUTOCHECKPOINT]
    return [*command, "--spot"] if spot else command
