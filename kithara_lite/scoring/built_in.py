"""The built-in metrics. Each scores one answer, and gives None where it doesn't apply."""

import decimal
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from kithara_lite.scoring.tool_calls import find_calls

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A dash after a letter, a digit or a bracket joins or subtracts, and is no sign.
_NUMBER = re.compile(rf"((?<![\w)])[-−][$€£]?)?({_DIGITS})(?:/({_DIGITS}))?")
_RESULT_MARK = re.compile(r"####(?=[\s*$€£−.-]*\d)|\\boxed\{|<answer>")
_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>")
_OPENINGS = ("<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis<|message|>")
_OPEN_REASONING = re.compile(
    r"\s*(<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>(?!.*<\|end\|>))", re.DOTALL
)
_LATEX_IN_NUMBERS = re.compile(r"\\[,!]|\\(?=\$)|\{(?=,\})|(?<=\{,)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}")


def after_reasoning(text: str, prompt_end: str = "") -> str:
    """Reasoning is opened by the answer, or by the prompt's last words. If it never ends, nothing is left."""
    is_open = prompt_end.rstrip().endswith(_OPENINGS)
    rest = _END_OF_REASONING.split("<think>" + text if is_open else text)[-1]
    return "" if _OPEN_REASONING.match(rest) else rest


def exact_match(text: str, expected: str) -> float:
    return float(text.strip() == expected.strip())


def labels(text: str, expected: str) -> tuple[str, str]:
    """Both as labels. A model that hasn't learned to stop runs on, so only the label's lines count."""
    text, lines = after_reasoning(text), after_reasoning(expected).strip().splitlines()
    given, wanted = (" ".join(one).split() for one in (text.strip().splitlines()[: len(lines)], lines))
    return " ".join(given).casefold().removesuffix("."), " ".join(wanted).casefold().removesuffix(".")


def accuracy(text: str, expected: str) -> float | None:
    given, wanted = labels(text, expected)
    return float(given == wanted) if after_reasoning(expected).strip() else None


def number_match(text: str, expected: str) -> float | None:
    wanted = _final_number(expected)
    return None if wanted is None else float(_final_number(text) == wanted)


def _final_number(text: str) -> decimal.Decimal | None:
    """The first number after the last mark of a result, or with no mark, the last number."""
    *working, rest = _RESULT_MARK.split(_LATEX_FRACTION.sub(r"\1/\2", _LATEX_IN_NUMBERS.sub("", text)))
    if not (numbers := _NUMBER.findall(rest)):
        return None
    minus, *parts = numbers[0 if working else -1]
    above, below = (decimal.Decimal(part.replace(",", "") or 1) for part in parts)
    value = decimal.Context(prec=100, traps=[]).divide(above, below)
    return value.copy_negate() if minus else value


def tool_call_match(text: str, expected: str) -> float | None:
    wanted = find_calls(expected)
    return float(Counter(find_calls(text)) == Counter(wanted)) if wanted else None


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
    """The library's own words for ASCII. It drops all other letters, so that equal texts could score 0."""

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
