"""Pydantic converts and checks the values. Here is what it can't know, and its errors in plain words."""

import difflib
import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from kithara_lite.config import keys
from kithara_lite.config.keys import Schema
from kithara_lite.config.section import Section
from kithara_lite.config.yaml_tree import Text
from kithara_lite.errors import UserError

SectionT = TypeVar("SectionT", bound=Section)

_NULLS = ("", "~", "null")
_NUMBER = re.compile(r"(?!.{101})[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_PARTICULAR = ("missing", "value_error")  # these say more than that a value has the wrong type


def validate(kind: type[SectionT], tree: dict[Text, Any], name: str) -> SectionT:
    try:
        return kind.model_validate(as_meant(tree, keys.root(kind)))
    except ValidationError as error:
        raise _refusal(error, tree, keys.root(kind), name) from None


def as_meant(value: Any, schema: Schema) -> Any:
    """Settle what bare text is, where its key takes several kinds: `none`, `true` and `007` may be text."""
    if isinstance(value, dict):
        return {str(name): as_meant(item, keys.child(schema, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [as_meant(item, keys.child(schema, 0)) for item in value]
    word, takes_text = value.strip(), keys.option_of(schema, "string")
    if takes_text and value.quoted:
        return str(value)
    may_be_none = keys.option_of(schema, "null") and not takes_text and word not in keys.choices(schema)
    if (not value.quoted and value.lower() in _NULLS) or (may_be_none and word.lower() in ("none", "null")):
        return None
    if word.lower() in ("true", "false") and keys.option_of(schema, "boolean"):
        return word.lower() == "true"
    if _NUMBER.fullmatch(word) and math.isfinite(number := float(word)):
        if keys.option_of(schema, "integer") and number.is_integer():  # pydantic wouldn't take 1e3
            return int(word if word.lstrip("+-").isdigit() else number)
        if keys.option_of(schema, "number"):
            return number
    return str(value) if takes_text else word


def locate(tree: Any, schema: Schema, path: Sequence[str | int], place: str) -> tuple[str, Any, Schema, str]:
    """The dotted key, value, schema and place of as much of `path` as was written."""
    key = ""
    for part in path:  # pydantic puts the names of a union's members among them
        if isinstance(tree, dict) and part in tree:
            key, place = f"{key}.{part}", next(name.place for name in tree if name == part)
        elif isinstance(tree, list) and isinstance(part, int):
            key += f"[{part}]"
        else:
            continue
        tree, schema = tree[part], keys.child(schema, part)
    return key.lstrip("."), tree, schema, place


def _refusal(error: ValidationError, tree: dict[Text, Any], root: Schema, name: str) -> UserError:
    """Each member of a union fails in its own way. The one that got furthest is the one that was meant."""
    found = [(one, locate(tree, root, one["loc"], name)) for one in error.errors()[:100]]
    cause, (key, value, schema, place) = max(
        found, key=lambda one: (len(re.findall(r"[^.[]+", one[1][0])), one[0]["type"] in _PARTICULAR)
    )
    last = str(cause["loc"][-1]) if cause["loc"] else ""
    if cause["type"] == "extra_forbidden":
        section, _, schema, _ = locate(tree, root, cause["loc"][:-1], name)
        problem = keys.unknown_key(section, last, schema)
    elif cause["type"] == "missing":
        problem = f"{key}.{last} is missing. {keys.child(schema, last).get('description', '')}"
    elif cause["type"] == "value_error":
        problem = f"{key}: {cause['ctx']['error']}".removeprefix(": ")
    else:
        problem = f"{key} takes {keys.describe(schema)}, not {_what_it_is(value, schema)}"
    return UserError(f"{place}: {problem}")


def _what_it_is(value: Any, schema: Schema) -> str:
    """The wrong value, and the likeliest fix."""
    takes_text = keys.option_of(schema, "string")
    if not isinstance(value, str):
        hint = " Put text that starts with { or [ in quotes." if takes_text else ""
        return f"a {'list' if isinstance(value, list) else 'mapping'}.{hint}"
    if not (word := value.strip()[:80]):
        return "an empty value."
    if nearest := difflib.get_close_matches(word.lower(), keys.choices(schema), n=1):
        return f"{word}. Did you mean {nearest[0]}?"
    if first := next(iter(keys.section_keys(schema)), None):
        return f"{word}. Under it, write each key with a colon and a space, such as `{first}: VALUE`."
    if re.fullmatch(r"[\d.]+(,[\d.]+)+(e-?\d+)?", word):
        return f"{word}. Write numbers with a decimal point and no commas."
    if takes_text:
        return f"{word}. If it is meant as text, put it in quotes."
    return f"{word}. A list goes in brackets: [{word}]." if keys.option_of(schema, "array") else f"{word}."
