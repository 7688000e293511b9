"""The configs that `sweep --vary` asks for, and `sweep.json`, in which a sweep keeps what it has found."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kithara_lite import storage
from kithara_lite.config.loading import load_config
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.errors import TemporaryError, UserError

Settings = Mapping[str, str]  # a trial's values, by dotted key and as they were written
RATE = "optimizer.learning_rate"
RECORD = "sweep.json"
_SAME_FOR_ALL = ("output_dir", "cache_dir", "distributed", "evaluation.best_by")
_PIECE = re.compile(r"""(?<![^,\[{: ])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)  # quoted text is one


def read_varied(flags: Sequence[str], overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each `KEY=A,B,C` as its key and its values. A comma inside brackets or quotes divides nothing."""
    varied: dict[str, list[str]] = {}
    for flag in flags:
        key, _, text = flag.partition("=")
        key, values, depth = key.strip(), [""], 0
        for piece in _PIECE.findall(text):
            depth += (piece in "[{") - (piece in "]}")
            values[-1:] = [values[-1], ""] if piece == "," and depth <= 0 else [values[-1] + piece]
        if len(values) < 2 or not all(map(str.strip, values)):
            raise UserError(f"--vary {flag}: give a key and two or more values, as in lora.rank=8,16,32.")
        if key in varied or any(word.partition("=")[0].strip() == key for word in overrides):
            raise UserError(f"--vary {flag}: {key} is given twice. Put all its values in one --vary.")
        if key.startswith(_SAME_FOR_ALL):
            raise UserError(f"--vary {flag}: all the trials share {key}. Give it one value, as {key}=VALUE.")
        varied[key] = values
    return varied


def trial_configs(config: Config, varied: Mapping[str, Sequence[str]]) -> list[tuple[Settings, Config]]:
    """Every combination, each checked as overrides are."""
    trials: dict[str, tuple[Settings, Config]] = {}
    for values in itertools.product(*varied.values()):
        settings = dict(zip(varied, values, strict=True))
        trial = load_config(config, as_overrides(settings))
        if not trial.data.eval:
            raise UserError(
                "A sweep ranks its trials on held-out data, and data.eval is not set. Name a file, or hold "
                "out a tenth of data.train with data.eval=0.1."
            )
        if (earlier := trials.setdefault(trial.model_dump_json(), (settings, trial))[0]) is not settings:
            raise UserError(f"--vary: {spelled(earlier)} and {spelled(settings)} are the same. Remove one.")
    return list(trials.values())


def as_overrides(settings: Settings) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def spelled(settings: Settings) -> str:
    return " ".join(as_overrides(settings))


def value_of(config: Config, key: str) -> Any:
    """As JSON. None for a key of a section that is off."""
    value: Any = config.model_dump(mode="json")
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def read_record(config: Config) -> dict[str, Any]:
    """Of the sweep in the config's `output_dir`, or empty. It holds its `flags`; `trials`, each with its
    run's `identity` and its `scores` by step; and at the end `best`, with the values that it `replaces`."""
    text = storage.read_if_there(f"{config.output_dir}/{RECORD}")
    try:
        record = json.loads(text or "{}")
    except ValueError:
        return {}
    return record if isinstance(record, dict) and {"flags", "trials"} <= record.keys() else {}


def with_best_settings(config: Config) -> Config:
    """The config that a finished sweep was given, with the values that won. Any changed since then stay."""
    try:
        record = read_record(config)
    except UserError as error:
        if isinstance(error, TemporaryError):
            raise
        return config  # the command says best what is wrong with the folder
    won = record.get("best", {})
    kept = {key: value for key, value in won.items() if value_of(config, key) == record["replaces"][key]}
    chosen = load_config(config, as_overrides(kept)) if kept else config
    if chosen.model_dump() != config.model_dump():
        say(f"Using what the sweep in {config.output_dir} chose: {spelled(kept)}")
    return chosen
