"""Successive halving (Jamieson and Talwalkar, 2016): which trial trains how far, and what the scores show.

Every trial follows its whole run's schedule, so a pause costs nothing, and the winner is an ordinary run.
Early scores are biased in two ways. At first the larger rate leads, as it has moved further. Later the
smaller one does, as the larger one's noise goes only when the schedule decays. So the first cut is wide, and
the last is made only halfway, when a cosine or linear schedule has come down to half its peak.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from kithara_lite.config.evaluation_schema import ranking
from kithara_lite.config.schema import Config
from kithara_lite.config.sweep import Settings, spelled, value_of
from kithara_lite.reporting.records import STDERR, Record, format_loss, is_number

RUNGS = (1 / 8, 1 / 4, 1 / 2)  # the shares of a run after which trials are dropped
STEPS_AT_PEAK = 5  # no trial is judged sooner than this after its warm-up


@dataclass(eq=False)
class Trial:
    number: int  # from 1
    settings: Settings
    config: Config
    steps: int
    warmup_steps: int
    # Trials race only within a heat. Part of the way through, other lengths or schedules don't compare.
    heat: Hashable
    # By the step of each rung so far: the `steps` made, and an evaluation's record or why it `diverged`.
    scores: dict[str, Record] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"trial {self.number} ({spelled(self.settings)})"

    @property
    def last_rung(self) -> str:
        return max(self.scores, key=int)

    @property
    def latest(self) -> Record:
        return self.scores[self.last_rung]

    @property
    def metric(self) -> str:
        """The key in an evaluation's record that it is ranked by."""
        return "eval_" + self.config.evaluation.criterion.removeprefix("-").removeprefix("eval_")

    def rank(self, rung: str) -> tuple[float, float]:
        """Lower is better. The loss breaks a metric's ties, which are common early on."""
        scores = {key.removeprefix("eval_"): value for key, value in self.scores[rung].items()}
        first, second = (ranking(scores, one) for one in (self.config.evaluation.criterion, "eval_loss"))
        return math.inf if first is None else first, math.inf if second is None else second

    def shown(self) -> str:
        """Its latest figure, with the standard error."""
        value, error = self.latest.get(self.metric), self.latest.get(self.metric + STDERR)
        return "-" if value is None else format_loss(value) + (f" ± {format_loss(error)}" if error else "")


def find_best(
    trials: Sequence[Trial], train: Callable[[Trial, int], None], drop: Callable[[Trial], None]
) -> Trial | None:
    """`train` takes a trial to a step, and adds to its `scores`. None if all diverged.

    Every choice follows from the scores alone, so a resumed sweep makes the same ones.
    """

    def race(entered: list[Trial], share: float, kept: int, failed: set[Trial]) -> list[Trial]:
        rungs = {one: str(min(one.steps, math.ceil(round(share * one.steps, 6)))) for one in entered}
        for one, rung in rungs.items():
            if rung not in one.scores:
                train(one, int(rung))
        failed.update(one for one in entered if "diverged" in one.scores[rungs[one]])
        ranked = sorted((one for one in entered if one not in failed), key=lambda one: one.rank(rungs[one]))
        for one in entered:
            if one not in ranked[:kept] and one.last_rung == rungs[one]:
                drop(one)
        return [one for one in entered if one in ranked[:kept]]

    def winner(heat: list[Trial]) -> list[Trial]:
        earliest, failed = max((one.warmup_steps + STEPS_AT_PEAK) / one.steps for one in heat), set[Trial]()
        # If all the leaders diverge, the heat is run again without them, from the scores that it has.
        while left := [one for one in heat if one not in failed]:
            for number, share in enumerate(RUNGS, 1):
                # Each rung keeps about the same fraction: of six trials, three, two and one.
                kept = max(2, round(len(heat) ** (1 - number / len(RUNGS)))) if number < len(RUNGS) else 1
                left = race(left, max(share, earliest), kept, failed) if len(left) > kept else left
            if left := race(left, 1, 1, failed):
                break
        return left

    heats = dict.fromkeys(one.heat for one in trials)
    finalists = [one for heat in heats for one in winner([one for one in trials if one.heat == heat])]
    return next(iter(race(finalists, 1, 1, set())), None)


def is_within_error(trial: Trial, best: Trial) -> bool | None:
    """Whether it was last seen within one standard error of the best trial, at the same share of their runs.
    None if that can't be told."""
    share = int(trial.last_rung) / trial.steps
    same = min(best.scores, key=lambda one: abs(int(one) / best.steps - share))
    if "diverged" in trial.latest or not is_number(error := best.scores[same].get(best.metric + STDERR)):
        return None
    return trial.rank(trial.last_rung)[0] - best.rank(same)[0] <= error


def edges(trials: Sequence[Trial], best: Trial) -> dict[str, str]:
    """The numeric keys whose best value is the smallest or the largest that was tried, and which of the two.
    Nothing lies beyond 0, and seeds have no order."""
    found = {}
    for key in best.settings:
        own, values = value_of(best.config, key), [value_of(one.config, key) for one in trials]
        is_numeric = all(type(one) in (int, float) for one in values)
        if own and is_numeric and key != "train.seed" and own in (min(values), max(values)):
            found[key] = "smallest" if own == min(values) else "largest"
    return found


def remarks(trials: Sequence[Trial], best: Trial) -> Iterator[str]:
    yield f"The best is {best}, with an {best.metric} of {best.shown()}."
    for key, end in edges(trials, best).items():
        yield f"Its {key} is at the edge: the {end} that was tried. A better value may lie beyond."
    if not is_number(best.latest.get(best.metric + STDERR)):
        yield "That figure has no standard error here, so the differences may be chance."
    elif close := [str(one) for one in trials if one is not best and is_within_error(one, best)]:
        yield f"The difference was within the error, when last compared, for {', '.join(close)}."
