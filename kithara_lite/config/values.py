"""Give each value the type of its key, so that `no` and `007` mean what that key needs."""

import difflib
import math
import operator
import re
from typing import Any

from kithara_lite.config import keys
from kithara_lite.config.keys import Schema
from kithara_lite.config.yaml_tree import Node
from kithara_lite.errors import UserError

_NULLS = ("", "~", "null")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda number, step: number % step == 0,
}


def is_null(node: Node) -> bool:
    return isinstance(node.value, str) and not node.quoted and node.value.lower() in _NULLS


def convert(node: Node, schema: Schema, key: str) -> Any:
    """The value of the dotted `key`, or a refusal that says what it takes."""
    if isinstance(node.value, str):
        return _scalar(node, node.value, schema, key)
    if isinstance(node.value, list) and (array := keys.option_of(schema, "array")):
        return [convert(item, array["items"], f"an item of {key}") for item in node.value]
    if isinstance(node.value, dict) and (mapping := keys.option_of(schema, "object")):
        key = key.removeprefix("an item of ")
        known = mapping.get("properties", {})
        entries = {}
        for name, item in node.value.items():
            if not (item_schema := known.get(name) or mapping["additionalProperties"]):
                raise item.refuse(keys.unknown_key(key, name, known))
            entries[name] = convert(item, item_schema, f"{key}.{name}".lstrip("."))
        return entries
    shape = "a list" if isinstance(node.value, list) else "a mapping"
    hint = " Put text that starts with { or [ in quotes." if keys.option_of(schema, "string") else ""
    raise node.refuse(f"{key} takes {keys.describe(schema)}, not {shape}.{hint}")


def _scalar(node: Node, text: str, schema: Schema, key: str) -> Any:
    word = text.strip()
    string = keys.option_of(schema, "string")
    takes_text = string is not None and len(text) >= string.get("minLength", 0)
    for choice in _choices(schema):
        if word == str(choice):
            return choice
    if node.quoted and takes_text:
        return text
    if keys.option_of(schema, "null") and (
        is_null(node) or (word.lower() in ("none", "null") and not string)
    ):
        return None
    switches = ("true", "false") if string else _BOOLEANS  # where text is allowed too, "on" is text
    if keys.option_of(schema, "boolean") and word.lower() in switches:
        return _BOOLEANS[word.lower()]
    for kind in ("integer", "number"):
        if (option := keys.option_of(schema, kind)) and (number := _number(word, kind)) is not None:
            if all(holds(number, option[bound]) for bound, holds in _BOUNDS.items() if bound in option):
                return number
            raise _wrong_value(node, word, schema, key)
    if takes_text and not is_null(node):
        return text
    raise _wrong_value(node, word, schema, key)


def _choices(schema: Schema) -> list[Any]:
    return [choice for option in keys.options(schema) for choice in option.get("enum", [])]


def _number(word: str, kind: str) -> float | None:
    if len(word) > 100 or not _NUMBER.fullmatch(word) or not math.isfinite(number := float(word)):
        return None
    if kind == "number":
        return number
    if word.lstrip("+-").isdigit():
        return int(word)
    return int(number) if number.is_integer() else None


def _wrong_value(node: Node, word: str, schema: Schema, key: str) -> UserError:
    shown = word[:80] or "an empty value"
    hint = ""
    if nearest := difflib.get_close_matches(shown.lower(), map(str, _choices(schema)), n=1):
        hint = f" Did you mean {nearest[0]}?"
    elif known := keys.section_keys(schema):
        hint = f" Under it, write each key with a colon and a space, such as `{next(iter(known))}: VALUE`."
    elif re.fullmatch(r"[\d.]+(,[\d.]+)+(e-?\d+)?", shown):
        hint = " Write numbers with a decimal point and no commas."
    elif keys.option_of(schema, "string") and word:
        hint = " If it is meant as text, put it in quotes."
    elif keys.option_of(schema, "array") and word:
        hint = f" A list goes in brackets: [{shown}]."
    return node.refuse(f"{key} takes {keys.describe(schema)}, not {shown}.{hint}")
