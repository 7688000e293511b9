"""The built-in metrics. Each scores one answer, and gives None where it doesn't apply.

`number_match` finds the result that a text gives, and compares plain numbers exactly. Anything else goes to
math-verify, which is given the result alone: left to search prose, it would take the 2 from a `2\\sqrt{3}`
that has no dollar signs around it.
"""

import decimal
import json
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

from kithara_lite.scoring.answer import Call, after_reasoning, find_calls, without_calls

_RESULT_MARK = re.compile(r"####(?=[\s*$€£−.(\[-]*[\d\\])|\\(?:boxed|fbox)\s*\{|<answer>")
_DELIMITERS = re.compile(r"\\?[$€£¥₹]|\\[()\[\]]|`|(?<![\w)])\*\*|\*\*(?![\w(])|</answer>.*", re.DOTALL)
_LATEX_IN_NUMBERS = re.compile(r"(?<!\\)\\[,!]|\{(?=,\})|(?<=\{,)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([\d.]+)\}\{([\d.]+)\}")

# In prose, an expression runs from one word or mark of punctuation to the next.
_PROSE = re.compile(
    r"""
    (?P<mathematics>
        \\begin\{.*?\\end\{\w+\} | \\(?:text|mathrm|mbox)\w*\{[^{}]*\} | \\[a-zA-Z]+ | \\.
        | (?:sqrt|pi|a?sin|a?cos|a?tan|log|ln|exp)(?![a-z])
        | (?<![a-zA-Z])(?:[a-z]{2,3}(?=\^|\ [-+]\ ) | (?<=[\d^{+][-+{])[a-z]{2,3}\b | (?<=\ [-+]\ )[a-z]{2}\b)
        | (?<=\d)(?!st|nd|rd|th)[a-z]{2}\b
    )
    | [^\W\d_]{2,}(?:['’-][^\W\d_]+)* | \b[aAI](?=\ \d) | </?[|a-z][\w|]*>
    | [^\ -~α-ω°±²³·×÷\u00a0\u2009\u202f\u2200-\u22ff]
    | [.:;!?](?!\S) | ["#] | \((?=[a-zA-Z]{3}) | \ (?=\([^()]*[a-zA-Z]{3})
    """,
    re.VERBOSE | re.DOTALL,
)
_IS_MATHEMATICS = re.compile(r"\d|\\[a-zA-Z]|[π∞]|\w ?[-+^/] ?\w")

_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?:[ \u00a0\u2009\u202f']\d{3})+)(?:\.\d+)?"
_DECIMAL_COMMA = r"(?:[1-9]\d{0,2}(?:[. \u00a0\u2009\u202f]\d{3})+|\d+),\d+"
_DIGITS = rf"(?:{_GROUPED}|{_DECIMAL_COMMA}|\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{{1,3}})?"
_UNIT = (
    r"\\?%|°[CF]?|\^\{?\\circ\}?|\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\d)?"
    r"| (?!pi)[a-zA-Z]{2,}| [ghlms]|[kmc][gmls]"
)
_NUMBER = re.compile(rf"([-−+]?) ?({_DIGITS})(?:/({_DIGITS}))?(?:(?:\\? )?(?:{_UNIT}))?(?: [a-zA-Z]{{3,}})*")
# An operator after an operand, but for the product in scientific notation.
_ARITHMETIC = re.compile(r"[\d)}] *(?:[-+−÷]|\\div|(?:[*×·]|\\times|\\cdot)(?! *10 *\^))")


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


def number_match(text: str, expected: str) -> float | None:
    if not (wanted := final_result(expected)):
        return None
    if not (given := final_result(text)):
        return 0.0
    ours, theirs = _number(given), _number(wanted)
    if ours is not None and theirs is not None and "=" not in wanted:
        return float(ours == theirs)
    if "".join(given.split()) in ("".join(one.split()) for one in (wanted, expected)):
        return 1.0
    if theirs is not None and _ARITHMETIC.search(given.rpartition("=")[2]):
        return 0.0  # or a model that is asked for a sum would be rewarded for repeating it
    return float(_are_equal(wanted, given))


def final_result(text: str) -> str | None:
    """The content of the last box; or the first expression after `####` or `<answer>`; or the last one."""
    marks = list(_RESULT_MARK.finditer(text))
    rest = text[marks[-1].end() :] if marks else text
    if marks and marks[-1][0].endswith("{"):
        return _bare(_up_to_closing_brace(rest)).strip().removesuffix(".") or None
    rest = _bare(rest)
    pieces = _PROSE.sub(lambda found: found["mathematics"] or "\0", rest).split("\0")
    expressions = [one for one in map(_trimmed, pieces) if _IS_MATHEMATICS.search(one)]
    return expressions[0 if marks else -1] if expressions else None


def _bare(text: str) -> str:
    return _DELIMITERS.sub("", _LATEX_IN_NUMBERS.sub("", text.replace("\\\\[", "\\\\ [")))


def _up_to_closing_brace(text: str) -> str:
    """The text up to the brace that closes it. Empty if there is none, as in an answer that was cut off."""
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()]
    return ""


def _trimmed(piece: str) -> str:
    """Without the punctuation that belongs to the words around it."""
    piece = piece.strip(" \t\r,*_/=≈~:—–'").removeprefix("- ").rstrip("-+( ")
    if piece.count(")") + piece.count("]") > piece.count("(") + piece.count("["):
        return piece.rstrip(")] ")
    return piece.lstrip("([ ") if not re.search(r"[)\]]", piece) else piece


def _number(result: str) -> decimal.Decimal | None:
    """The value of a result that is a plain number or fraction, with any unit, or a sum that ends in one."""
    last = _LATEX_FRACTION.sub(r"\1/\2", result.rpartition("=")[2].strip(), count=1)
    is_mixed = re.search(r"\d ?\\[dt]?frac", result.rpartition("=")[2])
    if is_mixed or not (found := _NUMBER.fullmatch(last)):
        return None
    sign, above, below = found.groups()
    value = decimal.Context(prec=100, traps=[]).divide(_decimal(above), _decimal(below or "1"))
    return value.copy_negate() if sign in ("-", "−") else value


def _decimal(digits: str) -> decimal.Decimal:
    """A comma groups thousands where it can, and is otherwise the decimal mark."""
    if "," in digits and not re.fullmatch(rf"{_GROUPED}(?:[eE].*)?", digits):
        digits = digits.replace(".", "").replace(",", ".")
    return decimal.Decimal(re.sub(r"[,'\s]", "", digits))


def _are_equal(wanted: str, given: str) -> bool:
    from math_verify import verify  # it imports SymPy, which takes seconds

    return verify(_parsed(wanted), _parsed(given), timeout_seconds=_patience())


@lru_cache(maxsize=1024)
def _parsed(result: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    latex = re.sub(r"√(\d+|\w)", r"\\sqrt{\1}", result).replace("π", r"\pi ").replace("−", "-")
    return parse(
        rf"\boxed{{{latex}}}",
        [LatexExtractionConfig(boxed_match_priority=0)],
        extraction_mode="first_match",
        parsing_timeout=_patience(),
    )


def _patience() -> Any:
    """math-verify's time limit, in seconds. It takes a signal, which only the main thread can have."""
    return 5 if threading.current_thread() is threading.main_thread() else None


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
