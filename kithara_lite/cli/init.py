"""`kithara-lite init`: from a file of examples to a config that trains on it."""

import argparse
import json
import os
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from kithara_lite import storage
from kithara_lite.console import say
from kithara_lite.errors import UserError
from kithara_lite.reporting.records import format_duration

if TYPE_CHECKING:
    from kithara_lite.data.survey import Survey
    from kithara_lite.planning.first_config import Forecast, Key

TAKES_CONFIG = False
_LONG_RUN_SECONDS = 1800


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the examples: anything that data.train takes")
    parser.add_argument("--to", required=True, metavar="CONFIG", help="the new YAML file")
    parser.add_argument("--model", metavar="NAME", help="default: an ungated one that fits this machine")
    parser.add_argument("--answer", metavar="COLUMN", help="the column to teach, if that isn't plain to see")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from kithara_lite.data.readers.files import local_files
    from kithara_lite.data.survey import survey

    if storage.is_remote(args.to):
        raise UserError(f"--to is {args.to}. Give a local file, and copy it to the bucket afterwards.")
    target = _unused(Path(args.to).expanduser())
    found = survey(args.file, args.answer)
    schema_file = _unused(target.absolute().with_suffix(".schema.json")) if found.schema else None
    say(_description(found))

    from kithara_lite.planning.first_config import (
        Key,
        first_config,
    )  # after the quick refusals, as JAX is slow

    # A config's relative paths start from wherever it is run, so local ones are written in full.
    file = _absolute(args.file, is_local=bool(local_files(args.file)))
    keys, spec, forecast = first_config(file, found, args.model and _absolute(args.model))
    if found.kind == "labels":
        keys["decoding.choices"] = Key("auto", "every answer is one of the training data's labels")
    elif found.kind == "JSON" and schema_file:
        keys["decoding.schema"] = Key(str(schema_file), "every answer is JSON of the examples' shape")
    takes = _what_it_takes(forecast, writes_answers=bool(spec.objective.rollout))
    chosen = "The batch, the learning rate and the epochs follow from the data and the model."
    text = _as_yaml([_description(found), chosen, *takes], keys)
    target.parent.mkdir(parents=True, exist_ok=True)
    if "decoding.schema" in keys and schema_file:
        _create(schema_file, json.dumps(found.schema, indent=2) + "\n")
    _create(target, text)

    say("\n".join([*spec.train.dataset.summary(), "", text]))
    say(f"Wrote {target}. To train: kithara-lite train --config {shlex.quote(str(target))}", "bold")
    settings = {name: key.value for name, key in keys.items()}
    return {"config": target, "kind": found.kind, "settings": settings, **asdict(forecast)}


def _unused(path: Path) -> Path:
    if os.path.lexists(path):
        raise UserError(f"{path} is already there, and init overwrites nothing. Give --to a new name.")
    return path


def _create(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def _absolute(name: str, is_local: bool = False) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if is_local or path.exists() else name


def _description(found: "Survey") -> str:
    if found.kind == "plain text" and found.answer is None:
        return "The data is plain text, so every token is learned."
    kind = f"{found.labels:,} labels" if found.kind == "labels" else found.kind
    rows = f"The data has {found.rows:,} rows{' with images' * found.has_images}"
    if found.answer is not None:
        return f"{rows}. The answer is the column {found.answer!r}: {kind}."
    return f"{rows}: {kind}."


def _what_it_takes(forecast: "Forecast", writes_answers: bool) -> list[str]:
    tokens = f"{'up to ' * writes_answers}{forecast.tokens:,} tokens"
    memory = (
        f"about {forecast.memory_bytes / 2**30:.1f} of a device's {forecast.device_bytes / 2**30:.1f} GiB"
    )
    lines = [f"The run takes {forecast.updates:,} updates, {tokens}, and {memory} of memory."]
    if forecast.seconds is None:
        return [*lines, f"Its time isn't known: {forecast.time_basis}."]
    rough = format_duration(max(round(forecast.seconds / 60), 1) * 60).removesuffix(" 00s")
    lines.append(
        f"Training takes roughly {rough}. Downloading, compiling and generating answers come on top."
    )
    lines.append(f"That time is {forecast.time_basis}.")
    return lines + ["For a shorter first try, set data.max_examples."] * (
        forecast.seconds > _LONG_RUN_SECONDS
    )


def _as_yaml(heading: list[str], keys: dict[str, "Key"]) -> str:
    lines = [f"# {line}" for line in heading]
    for section in dict.fromkeys(name.partition(".")[0] for name in keys):
        lines += [] if section in keys else [f"{section}:"]
        for name, key in keys.items():
            if name.partition(".")[0] == section:
                comment = f"  # {key.why}" if key.why else ""
                lines.append(f"{name.replace(f'{section}.', '  ')}: {_spelled(key.value)}{comment}")
    return "".join(f"{_escaped(line)}\n" for line in lines)


def _spelled(value: Any) -> str:
    """A value on one line. JSON is YAML too, and only a plain word goes without its quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value, re.ASCII)
    return value if is_plain and yaml.safe_load(value) == value else json.dumps(value, ensure_ascii=False)


def _escaped(line: str) -> str:
    """Spell out what could end a line or a comment. YAML reads these escapes back inside double quotes."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in line)
