"""Checking values against the schema, and saying in plain words what a key takes and what is wrong with it.

Pydantic converts and checks. The rest walks its JSON Schema, to settle what bare text means and to explain.
"""

import difflib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from kithara_lite.config.decoding_schema import ANY_JSON
from kithara_lite.config.schema import Config
from kithara_lite.config.section import Section
from kithara_lite.config.yaml_tree import Scalar
from kithara_lite.errors import UserError, suggest

Schema = dict[str, Any]  # a part of Config's JSON Schema

_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}
_TYPES = {
    "null": "null",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "array": "a list",
    "object": "a mapping",
}
# What other fine-tuning tools call our keys, where spelling alone would not lead to them.
_OTHER_NAMES = {
    "lr": "optimizer.learning_rate",
    "r": "lora.rank",
    "target_modules": "lora.targets",
    "max_length": "data.seq_len",
    "max_steps": "train.steps",
    "max_grad_norm": "optimizer.clip_norm",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "model.remat",
    "model_name_or_path": "model.name",
    "num_train_epochs": "train.epochs",
}
SectionT = TypeVar("SectionT", bound=Section)

_NULLS = ("", "~", "null")
_NUMBER = re.compile(r"(?!.{101})[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_PARTICULAR = ("missing", "value_error")  # these say more than that a value has the wrong type


@functools.cache
def root(kind: type[Section] = Config) -> Schema:
    return kind.model_json_schema()


def options(schema: Schema) -> list[Schema]:
    """The alternatives that a key takes, each of one type."""
    if "$ref" in schema:
        return options(root()["$defs"][schema["$ref"].rpartition("/")[2]])
    if "anyOf" in schema:
        return [option for member in schema["anyOf"] for option in options(member)]
    return [schema | {"enum": [schema["const"]]} if "const" in schema else schema]


def option_of(schema: Schema, kind: str) -> Schema:
    """The alternative of this JSON type, or an empty one. A fixed choice of words is not a `string`."""
    return next((one for one in options(schema) if one.get("type") == kind and "enum" not in one), {})


def choices(schema: Schema) -> list[str]:
    return [choice for option in options(schema) for choice in option.get("enum", [])]


def section_keys(schema: Schema) -> dict[str, Schema]:
    """A section's keys. Empty for anything that is not a section."""
    return option_of(schema, "object").get("properties", {})


def child(schema: Schema, name: str | int) -> Schema:
    """The schema of a key, a mapping's entry or a list's item. Empty if there is no such thing."""
    if ANY_JSON in schema:
        return schema
    if isinstance(name, int):
        return option_of(schema, "array").get("items", {})
    return section_keys(schema).get(name) or option_of(schema, "object").get("additionalProperties") or {}


def all_keys(schema: Schema, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    for name, key in section_keys(schema).items():
        yield prefix + name, key
        yield from all_keys(key, f"{prefix}{name}.")


def describe(schema: Schema) -> str:
    """Such as "auto or a whole number from 0"."""
    words = []
    for option in options(schema):
        if "enum" in option:
            words += [str(choice) for choice in option["enum"]]
            continue
        bounds = " and ".join(f"{word} {option[bound]}" for bound, word in _BOUNDS.items() if bound in option)
        kind = f"a multiple of {option['multipleOf']}" if "multipleOf" in option else _TYPES[option["type"]]
        words.append(f"{kind} {bounds}".strip())
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} or {last}" if others else last


def unknown_key(section: str, name: str, schema: Schema) -> str:
    """Why `name` can't stand in `section` (dotted, or "" for the top level), and what was probably meant."""
    if not (known := section_keys(schema)):
        return f"{section} has no keys under it. It takes {describe(schema)}."
    problem = f"there is no key {f'{section}.{name[:80]}'.lstrip('.')}."
    spelling = name[:80].lower().replace("-", "_")
    every = [key for key, _ in all_keys(root())]
    if homes := [key for key in every if spelling in (key.rpartition(".")[2], key.replace(".", "_"))]:
        return f"{problem} Did you mean {' or '.join(homes)}?"
    if spelling in _OTHER_NAMES:
        return f"{problem} Did you mean {_OTHER_NAMES[spelling]}?"
    nearby = {key: f"{section}.{key}".lstrip(".") for key in known}
    anywhere = {key.rpartition(".")[2]: key for key in every} | nearby
    for names, cutoff in ((anywhere, 0.8), (nearby, 0.6), (anywhere, 0.7)):
        if nearest := difflib.get_close_matches(spelling, names, n=1, cutoff=cutoff):
            return f"{problem} Did you mean {names[nearest[0]]}?"
    return f"{problem} {suggest(spelling, known)}"


def validate(kind: type[SectionT], tree: dict[Scalar, Any], name: str) -> SectionT:
    try:
        return kind.model_validate(as_meant(tree, root(kind)))
    except ValidationError as error:
        raise _refusal(error, tree, root(kind), name) from None


def as_meant(value: Any, schema: Schema) -> Any:
    """Settle what bare text is, where its key takes several kinds: `none`, `true` and `007` may be text."""
    if isinstance(value, dict):
        return {str(name): as_meant(item, child(schema, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [as_meant(item, child(schema, 0)) for item in value]
    if ANY_JSON in schema:
        return str(value) if value.quoted else _as_json(value)
    word, takes_text = value.strip(), option_of(schema, "string")
    if takes_text and value.quoted:
        return str(value)
    may_be_none = option_of(schema, "null") and not takes_text and word not in choices(schema)
    if (not value.quoted and value.lower() in _NULLS) or (may_be_none and word.lower() in ("none", "null")):
        return None
    if word.lower() in ("true", "false") and option_of(schema, "boolean"):
        return word.lower() == "true"
    if _NUMBER.fullmatch(word) and math.isfinite(number := float(word)):
        if option_of(schema, "integer") and number.is_integer():  # pydantic wouldn't take 1e3
            return int(word if word.lstrip("+-").isdigit() else number)
        if option_of(schema, "number"):
            return number
    return str(value) if takes_text else word


def _as_json(word: str) -> Any:
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return {"true": True, "false": False, **dict.fromkeys(_NULLS)}.get(word.lower(), str(word))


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
        tree, schema = tree[part], child(schema, part)
    return key.lstrip("."), tree, schema, place


def _refusal(error: ValidationError, tree: dict[Scalar, Any], whole: Schema, name: str) -> UserError:
    """Each member of a union fails in its own way. The one that got furthest is the one that was meant."""
    found = [(one, locate(tree, whole, one["loc"], name)) for one in error.errors()[:100]]
    cause, (key, value, schema, place) = max(
        found, key=lambda one: (len(re.findall(r"[^.[]+", one[1][0])), one[0]["type"] in _PARTICULAR)
    )
    last = str(cause["loc"][-1]) if cause["loc"] else ""
    if cause["type"] == "extra_forbidden":
        section, _, schema, _ = locate(tree, whole, cause["loc"][:-1], name)
        problem = unknown_key(section, last, schema)
    elif cause["type"] == "missing":
        problem = f"{key}.{last} is missing. {child(schema, last).get('description', '')}"
    elif cause["type"] == "value_error":
        problem = f"{key}: {cause['ctx']['error']}".removeprefix(": ")
    else:
        problem = f"{key} takes {describe(schema)}, not {_what_it_is(value, schema)}"
    return UserError(f"{place}: {problem}")


def _what_it_is(value: Any, schema: Schema) -> str:
    """The wrong value, and the likeliest fix."""
    takes_text = option_of(schema, "string")
    if not isinstance(value, str):
        hint = " Put text that starts with { or [ in quotes." if takes_text else ""
        return f"a {'list' if isinstance(value, list) else 'mapping'}.{hint}"
    if not (word := value.strip()[:80]):
        return "an empty value."
    if nearest := difflib.get_close_matches(word.lower(), choices(schema), n=1):
        return f"{word}. Did you mean {nearest[0]}?"
    if first := next(iter(section_keys(schema)), None):
        return f"{word}. Under it, write each key with a colon and a space, such as `{first}: VALUE`."
    if re.fullmatch(r"[\d.]+(,[\d.]+)+(e-?\d+)?", word):
        return f"{word}. Write numbers with a decimal point and no commas."
    if takes_text:
        return f"{word}. If it is meant as text, put it in quotes."
    return f"{word}. A list goes in brackets: [{word}]." if option_of(schema, "array") else f"{word}."
