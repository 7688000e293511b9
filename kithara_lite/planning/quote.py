"""How long a job takes on some hardware and what that costs, and the TPU slices ranked by both."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kithara_lite.config.schema import MeshConfig
from kithara_lite.console import say
from kithara_lite.errors import UserError
from kithara_lite.planning.advice import slices_that_fit
from kithara_lite.planning.gpus import CARDS, card_named
from kithara_lite.planning.hardware import CHIPS, Hardware
from kithara_lite.planning.job import Job
from kithara_lite.planning.memory import with_remat_chosen
from kithara_lite.planning.timing import StepTime, product_seconds, step_time
from kithara_lite.planning.workload import Workload
from kithara_lite.reporting.records import format_duration

# US dollars for a chip and an hour, on demand. Cards that are mostly bought and not rented have none.
LIST_PRICES = {"v4": 3.22, "v5e": 1.20, "v5p": 4.20, "v6e": 2.70, "tpu7x": 12.00} | {
    "t4": 0.59, "l4": 0.80, "a10": 1.10, "l40s": 1.95, "a100-40gb": 2.10, "a100": 2.50, "h100": 3.95,
    "h200": 4.54, "b200": 6.25,
}  # fmt: skip
_PRICE_SOURCES = {
    "tpu": "Google's US list price as others quoted it in September 2026 (v4: January 2025), unconfirmed",
    "gpu": "one provider's list price (Modal's, from SkyPilot's catalogue, undated); others differ widely",
}
_SLICES_A_GENERATION = 4  # from the smallest that fits
_SHOWN = 5


@dataclass(frozen=True)
class Quote:
    hardware: Hardware
    job: Job  # as it is laid out there
    time: StepTime
    updates: int | None
    price: float | None  # dollars for a chip and an hour
    tower_seconds: float = 0  # for a frozen vision tower's one pass over the images

    @classmethod
    def of(cls, job: Job, hardware: Hardware, workload: Workload, prices: Mapping[str, float]) -> "Quote":
        job = with_remat_chosen(job, hardware.chip.hbm_bytes)
        assert job.rows, "it is laid out"
        price = {**LIST_PRICES, **prices}.get(hardware.generation)
        tower = product_seconds(workload.tower_flops * workload.share_seen(job.rows), job, hardware)
        return cls(hardware, job, step_time(job, hardware), workload.updates(job.rows), price, tower)

    @property
    def tokens(self) -> int:
        """Of an update, with padding."""
        return (self.job.rows or 0) * self.job.row_length

    @property
    def hours(self) -> float:
        """Of the run. If its length isn't known, of a billion tokens."""
        return ((self.updates or 1e9 / self.tokens) * self.time.seconds + self.tower_seconds) / 3600

    @property
    def dollars(self) -> float | None:
        return None if self.price is None else self.hours * self.hardware.chips * self.price

    def values(self) -> dict[str, Any]:
        totals = {"updates": self.updates, "hours": self.hours, "dollars": self.dollars}
        return {
            "tpu": str(self.hardware),
            "mesh": dict(self.job.mesh),
            "remat": self.job.remat,
            "batch_size": self.job.rows,
            "per_device_batch_size": self.job.rows_per_device,
            "micro_batches": self.job.micro_batches,
            "tokens_per_update": self.tokens,
            "step_seconds": self.time.seconds,
            "step_parts": asdict(self.time),
            "dollars_per_chip_hour": self.price,
        } | (totals if self.updates else {})

    def totals(self) -> str:
        cost = "" if self.dollars is None else f" and ${self.dollars:,.2f}"
        return format_duration(math.ceil(self.hours * 3600)) + cost

    def show(self, is_list_price: bool, is_compiled: bool) -> dict[str, Any]:
        """Print the time and the cost. Returns what each rests on, as JSON values."""
        time = self.time
        say(
            f"Modelled, not measured: {time.seconds:.3g} s an update of {self.tokens:,} tokens "
            f"({time.compute:.3g} computing, {time.attention:.3g} in attention, {time.waiting:.3g} waiting "
            "for other chips)."
        )
        if time.generating:
            say(
                f"Writing the answers is {time.generating:.3g} s of that, with its traffic between chips, if "
                "each runs to its limit."
            )
        length = f"{self.updates:,} updates" if self.updates else "A billion tokens"
        rate = "" if self.price is None else f", at ${self.price:.2f} a chip and hour"
        say(f"{length}: {self.totals()}{rate}.")
        if self.tower_seconds:
            say(f"The frozen vision tower's one pass over the images is {self.tower_seconds:.3g} s of that.")
        price = f"The price is {_PRICE_SOURCES[self.hardware.platform]}. --price changes it."
        if self.price is None:
            price = "This card has no list price here. --price gives a cost."
        basis = {
            "time": self._time_basis(is_compiled),
            "price": price if is_list_price else "The price is from --price.",
        }
        for sentence in basis.values():
            say(sentence, style="dim")
        say("Expect more: start-up, compiling, evaluation and saving come on top.")
        return {"basis": basis}

    def _time_basis(self, is_compiled: bool) -> str:
        chip, on_tpu = self.hardware.chip, self.hardware.platform == "tpu"
        work = (
            "the compiler's count of cycles"
            if is_compiled and on_tpu
            else f"the published peak of {chip.flops / 1e12:,.0f} TFLOP/s and "
            f"{chip.hbm_bandwidth / 1e9:,.0f} GB/s of memory a device, with overheads fitted to the TPU "
            "compiler's estimates"
        )
        traffic = "the compiled program's traffic" if is_compiled else "the layout's traffic"
        links = f", and on {traffic} at an assumed {self.hardware.bandwidth / 1e9:,.0f} GB/s"
        return (
            f"The time rests on {work}{links * (self.job.devices > 1)}. It has never been compared with a "
            f"run on a {self.hardware.platform.upper()}."
        )


def given_prices(flags: Sequence[str], hardware: Hardware | None) -> dict[str, float]:
    """Read each `--price`: `v6e=1.35`, or with `--tpu` or `--gpu` the number alone."""
    prices = {}
    for flag in flags:
        name, _, number = flag.lower().rpartition("=")
        named = card_named(name) if name else hardware
        generation = named.generation if named else name
        try:
            price = float(number)
        except ValueError:
            price = math.nan
        if generation not in {*CHIPS, *CARDS} or not 0 <= price < math.inf:
            raise UserError(
                f"--price is {flag!r}. Give dollars for a chip and an hour, such as v6e=1.35, or with --tpu "
                f"or --gpu the number alone. The TPU generations are {', '.join(CHIPS)}."
            )
        prices[generation] = price
    return prices


def quotes(workload: Workload, mesh: MeshConfig, prices: Mapping[str, float]) -> list[Quote]:
    """For each TPU generation, its smallest slices that fit."""
    return [
        Quote.of(job, tpu, workload, prices)
        for chip in CHIPS.values()
        for tpu, job in itertools.islice(slices_that_fit(workload.job, mesh, chip), _SLICES_A_GENERATION)
    ]


def show_rankings(found: list[Quote]) -> dict[str, Any]:
    rankings = {
        "cost": sorted(found, key=lambda quote: (quote.dollars, quote.hours)),
        "time": sorted(found, key=lambda quote: (quote.hours, quote.dollars)),
    }
    for name, ranked in rankings.items() if found else ():
        say(
            f"By modelled {name}, for {'the run' if ranked[0].updates else 'a billion tokens'}:", style="bold"
        )
        for quote in ranked[:_SHOWN]:
            say(f"  {quote.hardware!s:<14}{quote.totals()}, with {quote.job.rows} row(s) an update")
    return {f"by_{name}": [quote.values() for quote in ranked] for name, ranked in rankings.items()}
