"""From a file, a recipe's name or a mapping, and dotted overrides, to a checked Config."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from kithara_lite.config import keys, yaml_tree
from kithara_lite.config.checks import conflicts
from kithara_lite.config.keys import Schema
from kithara_lite.config.schema import Config
from kithara_lite.config.section import Section
from kithara_lite.config.values import convert, is_null
from kithara_lite.config.yaml_tree import Node
from kithara_lite.console import warn
from kithara_lite.errors import UserError, suggest
from kithara_lite.locations import recipes_folder

_SectionT = TypeVar("_SectionT", bound=Section)
_KeyPath = tuple[str, ...]
_Setting = tuple[_KeyPath, Any, str]  # the key, its converted value, and where it was written

_RIVALS: dict[_KeyPath, str] = {("train", "steps"): "epochs", ("train", "epochs"): "steps"}


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Mapping[str, Any] | Sequence[str] = (),
) -> Config:
    """Read, override and check a config. Overrides are `{"train.steps": 5}` or `["train.steps=5"]`."""
    if isinstance(source, Mapping | Config):
        name, run_name = "The config", "run"
        values = source.model_dump(exclude_unset=True) if isinstance(source, Config) else source
        tree = yaml_tree.from_python(values, name)
    else:
        name = os.fspath(source)
        run_name = re.sub(r"\.(ya?ml|json)$", "", PurePosixPath(name).name)
        tree = yaml_tree.from_yaml(yaml_tree.decode(_read(name), name), name)
    if not isinstance(tree.value, dict):
        raise tree.refuse("a config is a mapping of sections, such as `model: {name: google/gemma-2-2b}`.")

    written = list(_settings((), tree, keys.root()))
    _refuse_repeats(written)
    changes = list(_override_settings(overrides))
    # A run's length given in an override replaces the file's, whichever way the file gave it.
    replaced = {("train", _RIVALS[path]) for path, value, _ in changes if path in _RIVALS and value}
    settings = [setting for setting in written if setting[0] not in replaced] + changes
    config = _validate(settings, name)
    if not isinstance(source, Config):
        _warn_of_backslashes(config)
    output_dir = os.path.expanduser(config.output_dir or f"runs/{run_name}")
    return config.model_copy(update={"output_dir": output_dir})


def load_section(kind: type[_SectionT], values: Mapping[str, Any], caller: str) -> _SectionT:
    """One section from the arguments of a Python call, checked as a file's would be."""
    converted = convert(yaml_tree.from_python(values, caller), keys.root()["$defs"][kind.__name__], "")
    try:
        return kind.model_validate(converted)
    except ValidationError as error:
        raise _plain_error(error, {}, caller) from None


def dump_config(config: Config) -> str:
    """Every key as YAML that loads back equal."""
    values = config.model_dump(mode="json")
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def recipes() -> dict[str, Path]:
    """The shipped recipes, by name without `.yaml`."""
    return {path.stem: path for path in sorted(recipes_folder().glob("*.yaml"))}


def _read(name: str) -> bytes:
    path: Any = Path(os.path.expanduser(name))
    if name.startswith("gs://"):
        from etils import epath

        path = epath.Path(name)
    elif "://" in name:
        raise UserError(f"Can't read the config {name}. Give a local file, a gs:// path or a recipe's name.")
    elif os.path.isdir(path) or not os.path.exists(path):
        path = _find(name)
    try:
        with path.open("rb") as file:
            return file.read(yaml_tree.MAX_BYTES + 1)
    except ImportError:
        raise UserError(f"Reading {name} needs the gcs extra: pip install 'kithara-lite[gcs]'") from None
    except OSError as error:
        raise UserError(f"Can't read the config {name}: {error.strerror or repr(error)}.") from None
    except Exception as error:  # gcsfs passes on the errors of its HTTP and sign-in libraries
        raise UserError(f"Can't read the config {name}: {error}. Check your access to it.") from error


def _find(name: str) -> Path:
    path, shipped = Path(os.path.expanduser(name)), recipes()
    stem = name.removesuffix(".yaml")
    if os.path.isfile(f"{path}.yaml"):
        return Path(f"{path}.yaml")
    if stem in shipped:
        return shipped[stem]
    if os.path.isdir(path):
        raise UserError(f"The config {name} is a folder. Name a YAML file, such as {path / 'config.yaml'}.")
    known = [str(other) for other in sorted(path.parent.glob("*.y*ml"))] + [f"{one}.yaml" for one in shipped]
    raise UserError(f"There is no config file or recipe {name}. {suggest(name, known)}")


def _settings(path: _KeyPath, node: Node, schema: Schema) -> Iterator[_Setting]:
    """Flatten a tree to its keys, so that an override changes only what it names."""
    key = ".".join(path)
    is_section = bool(keys.section_keys(schema))
    if is_section and isinstance(node.value, dict):
        yield path, {}, node.place
        for name, child in node.value.items():
            child_path, child_schema = _look_up(path, name, schema, child)
            yield from _settings(child_path, child, child_schema)
    elif is_section and is_null(node) and not keys.option_of(schema, "null"):
        yield path, {}, node.place  # a heading whose keys are all commented out
    elif is_section and node.value == "":
        raise node.refuse(f"{key} is empty. Write `{key}: {{}}` for its defaults or `{key}: null` for none.")
    else:
        yield path, convert(node, schema, key), node.place


def _look_up(path: _KeyPath, dotted: str, schema: Schema, node: Node) -> tuple[_KeyPath, Schema]:
    name, dot, rest = dotted.partition(".")
    if known := keys.section_keys(schema):
        if name not in known:
            raise node.refuse(keys.unknown_key(".".join(path), name, known))
        return _look_up((*path, name), rest, known[name], node) if dot else ((*path, name), known[name])
    if entry := (keys.option_of(schema, "object") or {}).get("additionalProperties"):
        return (*path, dotted), entry
    raise node.refuse(f"{'.'.join(path)} has no keys under it. It takes {keys.describe(schema)}.")


def _refuse_repeats(settings: list[_Setting]) -> None:
    """`train.steps: 1` beside `train: {steps: 2}` is no repeat to YAML."""
    places: dict[_KeyPath, str] = {}
    for path, value, place in settings:
        if path in places and value != {}:
            raise UserError(f"{place}: {'.'.join(path)} is given twice (first at {places[path]}). Keep one.")
        places[path] = place


def _override_settings(overrides: Mapping[str, Any] | Sequence[str]) -> Iterator[_Setting]:
    for override in [overrides] if isinstance(overrides, str) else overrides:
        if isinstance(overrides, Mapping):
            node = yaml_tree.from_python(overrides[override], f"Override {override}")
            path, schema = _look_up((), str(override), keys.root(), node)
        else:
            key, _, text = override.partition("=")
            node = Node(text, f"Override {override[:80]}")
            if not key or not text:
                raise node.refuse(
                    "write key=value, such as train.steps=100, or key=null to unset it. "
                    "Quote the whole override if it has spaces."
                )
            path, schema = _look_up((), key.strip(), keys.root(), node)
            node = _parse_override(text, node.place, schema)
        yield from _settings(path, node, schema)


def _parse_override(text: str, place: str, schema: Schema) -> Node:
    """Brackets and braces are YAML only for a key that takes them, so templates and globs stay text."""
    takes_text = keys.option_of(schema, "string")
    for brackets, kind in (("[]", "array"), ("{}", "object")):
        if keys.option_of(schema, kind) and text[0] == brackets[0]:
            if text[-1] == brackets[1]:
                return yaml_tree.from_yaml(text, place, numbered=False)
            if not takes_text:
                raise UserError(
                    f"{place}: the {brackets[0]} is not closed. Quote an override that has spaces."
                )
    if text[0] == text[-1] and text[0] in "'\"":
        with contextlib.suppress(UserError):  # text such as: "{a}" or "{b}"
            quoted = yaml_tree.from_yaml(text, place, numbered=False)
            if quoted.quoted and "\n" not in text:
                return quoted
    return Node(text, place)


def _validate(settings: list[_Setting], name: str) -> Config:
    values: dict[str, Any] = {"model": {}}
    places: dict[str, str] = {}
    for path, value, place in settings:
        if not path:
            continue
        section = values
        for depth, part in enumerate(path[:-1], start=1):
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
            places[".".join(path[:depth])] = place
        key = ".".join(path)
        if not (value == {} and key in _section_names() and section.get(path[-1])):
            section[path[-1]] = value
        places[key] = place
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise _plain_error(error, places, name) from None
    for key, problem in conflicts(config):
        raise UserError(f"{places.get(key, name)}: {problem}")
    return config


def _section_names() -> set[str]:
    return {key for key, schema in keys.all_keys(keys.root()) if keys.section_keys(schema)}


def _plain_error(error: ValidationError, places: dict[str, str], name: str) -> UserError:
    """Types were checked before, so the cause is a validator or a missing key. The rest is union noise."""
    cause = min(error.errors(), key=lambda one: (one["type"] != "value_error", one["type"] != "missing"))
    location = [str(part) for part in cause["loc"]]
    key = ".".join(location)
    if cause["type"] == "missing":
        meaning = dict(keys.all_keys(keys.root())).get(key, {}).get("description")
        if meaning:
            return UserError(f"{name}: {key} is missing. {meaning}")
    while key and key not in places:
        key = key.rpartition(".")[0]
    problem = f"{location[-1]} is missing." if cause["type"] == "missing" else cause["msg"]
    return UserError(
        ": ".join(filter(None, [places.get(key, name), key, problem.removeprefix("Value error, ")]))
    )


def _warn_of_backslashes(config: Config) -> None:
    for key, template in (("prompt", config.data.prompt), ("completion", config.data.completion)):
        if template and "\\n" in template and "\n" not in template:
            warn(
                f"data.{key} holds a backslash and an n, not a line break. For one, put the value in "
                f"double quotes. In a shell, that is 'data.{key}=\"a\\nb\"'."
            )


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_simple = re.fullmatch(r"[A-Za-z/][\w./:-]*", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_simple else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
