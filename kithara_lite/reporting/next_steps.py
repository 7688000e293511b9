"""Advice on what to change for the next run, from what this one measured. A good run gets none."""

import math
import statistics
from collections import Counter

from kithara_lite.reporting.events import DataFacts, TrainResult
from kithara_lite.reporting.records import STDERR, Record, format_loss, is_number
from kithara_lite.scoring.built_in import AGAINST_EXPECTED

_MOST_LINES = 3
_FEWEST_ANSWERS = 10  # with fewer, the commonest answer's share says nothing
_MANY_LOST, _MANY_CUT_OFF = 0.01, 0.1  # shares of the examples, and of the answers
_SMALL_LOSS = 0.01  # a smaller change isn't worth another run, however sure it is
_SURE = 2.5  # standard errors. More than the usual 2, as the last evaluation is compared with several
_LONGER = "Raise train.epochs, or train.steps if that is set."


def next_steps(result: TrainResult, data: DataFacts) -> list[str]:
    """At most three lines, the most important first. Each names a config key."""
    if result.stop_reason not in ("finished", "early_stopping"):
        return []
    evaluations = [record for record in result.history if is_number(record.get("eval_loss"))]
    lines = [
        _no_better_than_commonest(result),
        _overfitted(result, evaluations, data) or _still_improving(result, evaluations, data),
        _examples_lost(data),
        _answers_cut_off(result),
    ]
    return [line for line in lines if line][:_MOST_LINES]


def _no_better_than_commonest(result: TrainResult) -> str | None:
    name = next((one for one in ("accuracy", "exact_match") if is_number(result.scores.get(one))), None)
    expected = Counter(one["expected"].strip() for one in result.predictions if one["expected"])
    if name is None or expected.total() < _FEWEST_ANSWERS or max(expected.values()) < 2:
        return None
    score, error = result.scores[name], result.scores.get(name + STDERR) or 0
    share = max(expected.values()) / expected.total()
    # Where even a perfect model would be within the error of that share, a small lead gets the doubt.
    margin = error if score + 2 * error < 1 else 0
    if score == 1 or score > share + margin + 1e-9:
        return None
    return (
        f"No better than the commonest answer: {name} is {score:.1%}, and always giving that answer scores "
        f"{share:.1%}. Check that data.prompt holds what decides the answer; then raise train.epochs."
    )


def _overfitted(result: TrainResult, evaluations: list[Record], data: DataFacts) -> str | None:
    if len(evaluations) < 2 or result.best_step is not None:  # the best weights were kept anyway
        return None
    key, last = _score_key(result), evaluations[-1]
    lowest = min(evaluations, key=lambda record: record["eval_loss"])
    best = max(evaluations, key=lambda record: _signed(record, key))
    if _scores_higher(best, last, key):
        peak, change = best, _change(best, last, key)
    # A model that grows surer of its labels can raise the loss while more of its answers are right.
    elif _has_lower_loss(lowest, last, data) and _signed(last, key) <= _signed(lowest, key):
        peak, change = lowest, _change(lowest, last, "eval_loss")
    else:
        return None
    if peak["step"] == 0:
        return f"Worse than before training: {change}. Lower optimizer.learning_rate or train.epochs."
    by = f" and evaluation.best_by={key.replace('eval_', '', 1)}" * (peak is not lowest)
    return (
        f"Overfitted since step {peak['step']:,}: {change}. "
        f"Lower train.epochs, or set checkpoint.keep_best=true{by}."
    )


def _still_improving(result: TrainResult, evaluations: list[Record], data: DataFacts) -> str | None:
    if result.stop_reason != "finished" or result.saved_step != result.steps:
        return None
    # Only the run's second half counts, since every run improves on its start.
    if late := [one for one in evaluations if result.steps / 2 <= one["step"] <= result.steps * 0.9]:
        earlier, last, key = late[-1], evaluations[-1], _score_key(result)
        if not _scores_higher(last, earlier, key):
            key = "eval_loss" if _has_lower_loss(last, earlier, data) else ""
        since = f"Still improving since step {earlier['step']:,}"
        return f"{since}: {_change(earlier, last, key)}. {_LONGER}" if key else None
    # In the first epoch every batch is new, so the training loss is a held-out loss too.
    updates = [one for one in result.history if is_number(one.get("loss")) and "reward" not in one]
    quarter = len(updates) // 4
    if quarter < 4 or result.steps > (data.steps_per_epoch or 0):
        return None
    losses = [record["loss"] for record in updates]
    third, fourth = losses[-2 * quarter : -quarter], losses[-quarter:]
    before, after = statistics.fmean(third), statistics.fmean(fourth)
    error = math.sqrt((statistics.variance(third) + statistics.variance(fourth)) / quarter)
    if before - after <= max(_SURE * error, _SMALL_LOSS):
        return None
    return (
        f"Still improving: the loss on new batches went from {format_loss(before)} to {format_loss(after)} "
        f"between the run's last two quarters. {_LONGER}"
    )


def _examples_lost(data: DataFacts) -> str | None:
    def count(*starts: str) -> int:
        return sum(rows for note, rows in data.notes.items() if note.startswith(starts))

    dropped, too_long = count("Rows dropped", "Broken rows"), count("Rows dropped because the prompt alone")
    cut, total = count("Rows cut"), data.examples + dropped
    if not dropped + cut or dropped + cut < _MANY_LOST * total:
        return None
    lost = " and ".join(f"{rows:,} {how}" for how, rows in (("dropped", dropped), ("cut", cut)) if rows)
    fix = "Raise data.seq_len" if 2 * (too_long + cut) >= dropped + cut else "Mend those rows of data.train"
    return f"Of {total:,} training examples, {lost}. {fix}; `kithara-lite data` says where they are."


def _answers_cut_off(result: TrainResult) -> str | None:
    # A GRPO or on-policy distillation run logs the share of each update's answers that hit the limit.
    shares = [record["cut_off"] for record in result.history if is_number(record.get("cut_off"))]
    if shares and (share := statistics.fmean(shares[len(shares) * 3 // 4 :])) >= _MANY_CUT_OFF:
        section = "grpo" if any("reward" in record for record in result.history) else "distill"
        return f"Answers cut off: {share:.0%} in the last quarter of the run. Raise {section}.max_new_tokens."
    cut = sum(one.get("finish_reason") == "length" for one in result.predictions)
    if cut < max(2, _MANY_CUT_OFF * len(result.predictions)):
        return None
    return (
        f"Answers cut off: {cut:,} of the {len(result.predictions):,} held-out ones. Raise "
        "evaluation.max_new_tokens; or, if they ramble or repeat themselves, train.epochs."
    )


def _score_key(result: TrainResult) -> str:
    """The key of the metric to judge by, after a minus sign if lower is better. Empty if there is none.

    Which way a user's own metric points is known only from `best_by`.
    """
    chosen = result.best_by.removeprefix("-")
    if chosen in result.metric_names:
        return "-" * result.best_by.startswith("-") + f"eval_{chosen}"
    return next((f"eval_{name}" for name in result.metric_names if name in AGAINST_EXPECTED), "")


def _signed(record: Record, key: str) -> float:
    """The metric, turned so that higher is better."""
    value = record.get(key.removeprefix("-"))
    return -math.inf if not is_number(value) else -value if key.startswith("-") else value


def _scores_higher(one: Record, other: Record, key: str) -> bool:
    """Whether by more than chance would give."""
    errors = [record.get(key.removeprefix("-") + STDERR) for record in (one, other)]
    known = [error for error in errors if is_number(error)]
    return len(known) == 2 and _signed(one, key) - _signed(other, key) > _SURE * math.hypot(*known)


def _has_lower_loss(one: Record, other: Record, data: DataFacts) -> bool:
    """Likewise. No error is logged for the loss, so a term of mean m is given the variance m (1 + m): that
    of rare mistakes where the loss is small, and of an exponential distribution where it is large."""
    mean = max(abs(one["eval_loss"]), abs(other["eval_loss"]))
    error = math.sqrt(mean * (1 + mean) / data.held_out_terms)
    return other["eval_loss"] - one["eval_loss"] > max(_SURE * error, _SMALL_LOSS)


def _change(first: Record, second: Record, key: str) -> str:
    key = key.removeprefix("-")
    key = "eval_reward" if key == "eval_loss" and "eval_reward" in first else key  # GRPO's loss is minus that
    return f"the held-out {key.removeprefix('eval_')} went from {first[key]:.3g} to {second[key]:.3g}"
