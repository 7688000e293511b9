"""What the schema says of each key: where it lives, what it takes, and how to say that in words."""

import difflib
import functools
from collections.abc import Iterator
from typing import Any

from kithara_lite.config.schema import Config
from kithara_lite.config.section import Section
from kithara_lite.errors import suggest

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
