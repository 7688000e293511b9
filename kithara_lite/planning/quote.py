"""How long a job takes on a slice and what that costs, and the slices ranked by both."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from kithara_lite.config.schema import MeshConfig
from kithara_lite.console import say
from kithara_lite.planning.advice import slices_that_fit
from kithara_lite.planning.hardware import CHIPS, Slice
from kithara_lite.planning.job import Job
from kithara_lite.planning.memory import with_remat_chosen
from kithara_lite.planning.prices import DATE, LIST_PRICES
from kithara_lite.planning.timing import StepTime, step_time
from kithara_lite.planning.workload import Workload
from kithara_lite.reporting.records import format_duration

_SLICES_A_GENERATION = 4  # from the smallest that fits
_SHOWN = 5


@dataclass(frozen=True)
class Quote:
    tpu: Slice
    job: Job  # as it is laid out there
    time: StepTime
    updates: int | None
    price: float  # dollars for a chip and an hour

    @classmethod
    def of(cls, job: Job, tpu: Slice, workload: Workload, prices: Mapping[str, float]) -> "Quote":
        job, price = with_remat_chosen(job, tpu.chip.hbm_bytes), {**LIST_PRICES, **prices}[tpu.generation]
        assert job.rows, "it is laid out"
        return cls(tpu, job, step_time(job, tpu), workload.updates(job.rows), price)

    @property
    def tokens(self) -> int:
        """Of an update, with padding."""
        return (self.job.rows or 0) * self.job.row_length

    @property
    def hours(self) -> float:
        """Of the run. If its length isn't known, of a billion tokens."""
        return (self.updates or 1e9 / self.tokens) * self.time.seconds / 3600

    @property
    def dollars(self) -> float:
        return self.hours * self.tpu.chips * self.price

    def values(self) -> dict[str, Any]:
        totals = {"updates": self.updates, "hours": self.hours, "dollars": self.dollars}
        return {
            "tpu": str(self.tpu),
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

    def show(self, is_list_price: bool) -> None:
        time = self.time
        say(
            f"Modelled, not measured: {time.seconds:.3g} s an update of {self.tokens:,} tokens "
            f"({time.compute:.3g} computing, {time.attention:.3g} in attention, {time.waiting:.3g} waiting "
            "for other chips)."
        )
        if time.generating:
            say(f"Writing the answers is {time.generating:.3g} s of that, if each runs to its limit.")
        length = f"{self.updates:,} updates" if self.updates else "A billion tokens"
        source = f"the list price in {DATE}; --price changes it" if is_list_price else "from --price"
        say(f"{length}: {self._totals()}, at ${self.price:.2f} a chip and hour ({source}).")
        say("Expect more: start-up, compiling, evaluation and saving come on top.")

    def _totals(self) -> str:
        return f"{format_duration(math.ceil(self.hours * 3600))} and ${self.dollars:,.2f}"


def quotes(workload: Workload, mesh: MeshConfig, prices: Mapping[str, float]) -> list[Quote]:
    """For each generation, its smallest slices that fit."""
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
            say(f"  {quote.tpu!s:<14}{quote._totals()}, with {quote.job.rows} row(s) an update")
    return {f"by_{name}": [quote.values() for quote in ranked] for name, ranked in rankings.items()}
