"""The built-in metrics. Each scores one answer, and gives None where it doesn't apply."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from kithara_lite.scoring.answer import after_reasoning
from kithara_lite.scoring.mathematics import number_match
from kithara_lite.scoring.tool_calls import Call, find_calls, without_calls


def exact_match(text: str, expected: str) -> float:
    return float(text.strip() == expected.strip())


def labels(text: str, expected: str) -> tuple[str, str]:
    """Normalise both texts as labels. A model may run on, so only as many lines as the label has count."""
    text, lines = after_reasoning(text), after_reasoning(expected).strip().splitlines()
    given, wanted = (" ".join(one).split() for one in (text.strip().splitlines()[: len(lines)], lines))
    return " ".join(given).casefold().removesuffix("."), " ".join(wanted).casefold().removesuffix(".")


def accuracy(text: str, expected: str) -> float | None:
    given, wanted = labels(text, expected)
    return float(given == wanted) if after_reasoning(expected).strip() else None


def tool_call_match(text: str, expected: str) -> float | None:
    given, wanted = (Counter(map(Call.spelled, calls)) for calls in _calls(text, expected))
    return float(given == wanted) if wanted else None


def with_calls_alike(text: str, expected: str) -> tuple[str, str]:
    """Rewrite both texts' tool calls in one form, since chat templates write the same call in many."""
    given, wanted = _calls(text, expected)

    def respelled(text: str, calls: list[Call]) -> str:
        return "\n".join(filter(None, [without_calls(text, calls), *map(Call.spelled, calls)]))

    return (respelled(text, given), respelled(expected, wanted)) if wanted else (text, expected)


def _calls(text: str, expected: str) -> tuple[list[Call], list[Call]]:
    """The given and the expected calls. An untyped argument is read as a string if the expected one is."""
    wanted = find_calls(expected)
    texts = {
        (call.name, key)
        for call in wanted
        for key, value in (call.arguments.items() if isinstance(call.arguments, dict) else ())
        if isinstance(value, str)
    }
    return find_calls(text, texts) if wanted else [], wanted


def valid_json(text: str) -> float:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is Python's, and not JSON")

    try:
        json.loads(text, parse_constant=refuse, parse_int=str)
    except (ValueError, RecursionError):
        return 0.0
    return 1.0


def rouge(kind: str, text: str, expected: str) -> float:
    return float(_rouge_scorer(kind).score(expected, text)[kind].fmeasure)


@cache
def _rouge_scorer(kind: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=_words))


def _words(text: str) -> list[str]:
    """Split as rouge-score does, but keep non-ASCII letters. It drops them, so equal texts could score 0."""

    def spaced(character: str) -> str:
        if unicodedata.category(character)[0] not in "LMN":
            return " "
        return f" {character} " if unicodedata.east_asian_width(character) == "W" else character

    return "".join(map(spaced, text.lower())).split()


def chrf(text: str, expected: str) -> float:
    from sacrebleu import sentence_chrf

    return sentence_chrf(text, [expected]).score / 100


AGAINST_EXPECTED: dict[str, Callable[[str, str], float | None]] = {
    "exact_match": exact_match,
    "accuracy": accuracy,
    "macro_f1": accuracy,  # of one answer. Over many, it isn't their mean
    "number_match": number_match,
    "tool_call_match": tool_call_match,
    **{kind: partial(rouge, kind) for kind in ("rouge1", "rouge2", "rougeL")},
    "chrf": chrf,
}
OVER_LABELS = ("accuracy", "macro_f1")
