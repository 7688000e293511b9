"""The `evaluation` section, and the type of any key that names scoring functions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from kithara_lite.config.section import Section
from kithara_lite.errors import UserError, suggest
from kithara_lite.scoring.scorers import scorer_names

UNCONSTRAINED = "_unconstrained"  # after a metric's name, its value without `decoding`
# Keys that metrics.jsonl, the predictions and `evaluate --json` already have.
_TAKEN = (
    "loss",
    "tokens",
    "perplexity",
    "step",
    "index",
    "place",
    "prompt",
    "expected",
    "text",
    "finish_reason",
)


def _known(entries: list[str]) -> list[str]:
    try:
        scorer_names(entries, "")
    except UserError as error:  # the key is put before the message
        raise ValueError(str(error).lstrip(": ")) from None
    return entries


Scorers = Annotated[list[str], AfterValidator(_known)]


class EvaluationConfig(Section):
    metrics: Scorers = []
    """Scored on greedy answers to `data.eval` at every evaluation: [built-in names](evaluation.md#metrics),
    or `file.py:function`."""
    best_by: str = "eval_loss"
    """What `checkpoint.keep_best` and `train.early_stopping` go by: the lowest `eval_loss`, the highest of a
    metric, or with a minus sign before its name the lowest."""
    max_new_tokens: Literal["auto"] | Annotated[int, Field(gt=0, le=2**17)] = "auto"
    """The longest answer. `auto` is just over the longest expected one for metrics that ask for equal text,
    and otherwise twice that, or 256 if that is more."""

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        names = scorer_names(self.metrics, "evaluation.metrics")
        for name in names:
            if name in _TAKEN or name.startswith("logged_") or name.endswith(("_stderr", UNCONSTRAINED)):
                raise ValueError(f"a metric can't be named {name}, as the outputs use that. Rename it.")
        if self.best_by != "eval_loss" and _figure(self.best_by, names) not in names:
            hint = suggest(self.best_by, ["eval_loss", *names])
            raise ValueError(f"best_by is {self.best_by[:60]}, which isn't in evaluation.metrics. {hint}")
        return self

    @property
    def criterion(self) -> str:
        """`best_by` in one spelling, as a metric may also be named by its key in metrics.jsonl."""
        if self.best_by == "eval_loss":
            return self.best_by
        return "-" * self.best_by.startswith("-") + _figure(self.best_by, scorer_names(self.metrics, ""))


def _figure(best_by: str, names: list[str]) -> str:
    name = best_by.removeprefix("-")
    return name if name in names else name.removeprefix("eval_")


def ranking(scores: Mapping[str, Any], criterion: str) -> float | None:
    """The number by which an evaluation's scores are ranked under `best_by`. Lower is better."""
    value = scores.get("loss" if criterion == "eval_loss" else criterion.removeprefix("-"))
    return value if value is None or criterion == "eval_loss" or criterion.startswith("-") else -value
