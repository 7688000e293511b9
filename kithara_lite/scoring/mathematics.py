"""Find the result that a text gives, and compare two results as mathematics.

Plain numbers are compared exactly, here. Anything else goes to math-verify, which is given the result alone:
left to search prose, it would take the 2 from a `2\\sqrt{3}` that has no dollar signs around it.
"""

import decimal
import re
import threading
from functools import lru_cache
from typing import Any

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
