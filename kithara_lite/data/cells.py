"""Read one cell as text, a list or an object, in the forms that tables and libraries leave them."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from kithara_lite.data.json_reader import TypedFloat, parse_json
from kithara_lite.data.records import BrokenRecord, excerpt

_LONGEST_PYTHON_LITERAL = 1_000_000  # Python's parser takes hundreds of bytes a character


def plain(value: Any) -> Any:
    """NumPy's arrays and numbers as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_text(value: Any, what: str) -> str:
    """A cell as it was typed. Numbers and truth values are answers too."""
    if isinstance(value, str):
        return value
    if isinstance(value, TypedFloat):
        return value.spelling
    value = plain(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or value != value:
        raise BrokenRecord(f"{what} has no value")
    if isinstance(value, Mapping | list | tuple | bytes):
        raise BrokenRecord(f"{what} should be text, but is {excerpt(value)}")
    return str(value)


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also when a table holds it as text or as an array."""
    if isinstance(value, str):
        value = parse_cell(value, what) if value.strip() else []
    if not isinstance(value := plain(value), list | tuple):
        raise BrokenRecord(f"{what} should be a list, but is {excerpt(value)}")
    return list(value)


def as_object(value: Any, what: str) -> Mapping[str, Any]:
    if isinstance(value, str):
        value = parse_cell(value, what) if value.strip() else {}
    if not isinstance(value, Mapping):
        raise BrokenRecord(f"{what} should be an object, but is {excerpt(value)}")
    return value


def parse_cell(text: str, what: str) -> Any:
    """JSON, or the Python literal that pandas writes for a list or a dict."""
    try:
        return parse_json(text)
    except BrokenRecord as error:
        problem = BrokenRecord(f"in {what}, {error}")
    if "'" not in text or len(text) > _LONGEST_PYTHON_LITERAL:
        raise problem
    try:  # an array prints its items with no commas between them
        return parse_json(json.dumps(ast.literal_eval(text.strip().replace("}\n {", "}, {"))))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise problem from None
