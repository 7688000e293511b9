"""Keep a resumed run's best on one scale, when the functions that score it have changed.

A user's function may change through its own code, a module that it imports, a file or a judge, so no hash can
tell. Instead the best checkpoint is scored again, and its figure is compared with the stored one.
"""

import math
from collections.abc import Callable

from kithara_lite.checkpointing.checkpointer import Checkpointer
from kithara_lite.config.evaluation_schema import ranking
from kithara_lite.console import warn
from kithara_lite.reporting.records import Record, finite_or_null
from kithara_lite.training.history import History


def rescore(checkpointer: Checkpointer, history: History, scores_of: Callable[[int], Record | None]) -> None:
    """`scores_of` evaluates a checkpoint now, and gives None if it is damaged."""
    stored, best_by, tally = checkpointer.evaluations(), history.best_by, history.tally
    best = next(iter(stored), None)
    if best is None or (best_by == "eval_loss" and "reward" not in stored[best]):
        return  # a loss, which no user's function has a part in

    def rank(scores: Record | None) -> float:
        found = ranking(finite_or_null(scores or {}), best_by)
        return math.inf if found is None else found

    fresh = {best: scores_of(best)}
    if math.isclose(rank(fresh[best]), rank(stored[best]), rel_tol=1e-6, abs_tol=1e-9):
        return
    name = "reward" if best_by == "eval_loss" else best_by.removeprefix("-")
    if scores := fresh[best]:
        now = "nothing" if scores.get(name) is None else f"{scores[name]:.4g}"
        warn(
            f"The held-out {name} of step {best}, the best so far, was {stored[best][name]:.4g} and is now "
            f"{now}: its function or the hardware has changed. The kept checkpoints are scored again."
        )
    fresh |= {step: scores_of(step) for step in stored if step != best}
    known = {step: finite_or_null(scores) for step, scores in sorted(fresh.items()) if scores}
    for step, scores in known.items():
        history.revise_evaluation(step, scores)
    checkpointer.amend_scores({step: _as_stored(scores) for step, scores in known.items()})
    lowest, step = min(((rank(scores), step) for step, scores in known.items()), default=(math.inf, best))
    tally.best_eval_loss = None if lowest == math.inf else lowest
    tally.evaluations_since_best = min(tally.evaluations_since_best, sum(one > step for one in known))


def _as_stored(scores: Record) -> Record:
    return {name: value for name, value in scores.items() if name != "tokens"}
