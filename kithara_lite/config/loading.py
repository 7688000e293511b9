"""From a file, a recipe's name or a mapping, and dotted overrides, to a checked Config."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from kithara_lite import storage
from kithara_lite.config import keys, yaml_tree
from kithara_lite.config.checks import conflicts
from kithara_lite.config.keys import Schema, SectionT, as_meant, locate, validate
from kithara_lite.config.schema import Config, MeshConfig
from kithara_lite.config.yaml_tree import Scalar
from kithara_lite.console import warn
from kithara_lite.errors import UserError, suggest
from kithara_lite.locations import recipes_folder

_Setting = tuple[tuple[Scalar, ...], Any]  # a key's path, and its value as it was written

_STRATEGIES = {"auto": {}, "fsdp": {}, "data": {"data": -1, "fsdp": 1}, "tensor": {"fsdp": 1, "tensor": -1}}
_HEADING: dict[Scalar, Any] = {}  # as a section's value, it keeps the keys that the section has
_RIVALS: dict[Any, Any] = {("train", "steps"): ("train", "epochs"), ("train", "epochs"): ("train", "steps")}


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
    if not isinstance(tree, dict):
        raise UserError(f"{name}: a config is a mapping of sections, such as `model: {{name: NAME}}`.")
    tree = _merged(list(_settings(tree, keys.root())), list(_override_settings(overrides)))
    tree.setdefault(Scalar("model", name), {})  # so that what is missing is model.name
    config = validate(Config, tree, name)
    for key, problem in conflicts(config):
        raise UserError(f"{locate(tree, {}, key.split('.'), name)[-1]}: {problem}")
    if not isinstance(source, Config):
        _warn_of_backslashes(config)
    output_dir = os.path.expanduser(config.output_dir or f"runs/{run_name}")
    return config.model_copy(update={"output_dir": output_dir})


def load_section(kind: type[SectionT], values: Mapping[str, Any], caller: str) -> SectionT:
    """One section from the arguments of a Python call, checked as a file's would be."""
    return validate(kind, yaml_tree.from_python(values, caller), caller)


def mesh_config(sharding_strategy: str | Mapping[str, int] | None) -> MeshConfig:
    """Kithara's `sharding_strategy` as a mesh."""
    if isinstance(sharding_strategy, Mapping):
        return load_section(MeshConfig, sharding_strategy, "sharding_strategy")
    name = sharding_strategy or "fsdp"
    if not isinstance(name, str) or name not in _STRATEGIES:
        raise UserError(
            f"sharding_strategy is {name!r}. Weights are sharded by their logical axes, so give a name or "
            f"the mesh's sizes, such as {{'fsdp': -1, 'tensor': 2}}. {suggest(str(name), _STRATEGIES)}"
        )
    return MeshConfig(**_STRATEGIES[name])


def dump_config(config: Config) -> str:
    """Every key as YAML that loads back equal."""
    values = config.model_dump(mode="json")
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def recipes() -> dict[str, Path]:
    """The shipped recipes, by name without `.yaml`."""
    return {path.stem: path for path in sorted(recipes_folder().glob("*.yaml"))}


def _read(name: str) -> bytes:
    def read() -> bytes:
        with path.open("rb") as file:
            return file.read(yaml_tree.MAX_BYTES + 1)

    path = storage.resolve(name)
    if not storage.is_remote(name) and (os.path.isdir(path) or not os.path.exists(path)):
        path = storage.resolve(_find(name))
    with storage.explained(name):
        return storage.retried(read)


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


def _settings(
    tree: dict[Scalar, Any], schema: Schema, parents: tuple[Scalar, ...] = ()
) -> Iterator[_Setting]:
    """Flatten a tree to its keys, so that an override changes only what it names."""
    for name, value in tree.items():
        head, dot, rest = name.partition(".") if keys.section_keys(schema) else (name, "", "")
        path, inner = (*parents, Scalar(head, name.place)), keys.child(schema, head)
        if not inner:
            raise UserError(f"{name.place}: {keys.unknown_key('.'.join(parents), head, schema)}")
        is_section, is_optional = keys.section_keys(inner), keys.option_of(inner, "null")
        if dot or (is_section and isinstance(value, dict)):
            yield path, _HEADING
            yield from _settings({Scalar(rest, name.place): value} if dot else value, inner, path)
        elif is_section and not is_optional and as_meant(value, inner) is None:
            yield path, _HEADING  # its keys are all commented out
        elif is_section and value == "":
            raise UserError(f"{name.place}: {name} is empty. Write {{}} for its defaults, or null for none.")
        else:
            yield path, value


def _merged(written: list[_Setting], changes: list[_Setting]) -> dict[Scalar, Any]:
    places: dict[tuple[str, ...], str] = {}
    for path, value in written:  # `train.steps: 1` beside `train: {steps: 2}` is no repeat to YAML
        if value != {} and path in places:
            key = ".".join(path)
            raise UserError(f"{path[-1].place}: {key} is given twice (first at {places[path]}). Keep one.")
        places |= {} if value is _HEADING else {path: path[-1].place}
    # A run's length given in an override replaces the file's, whichever way the file gave it.
    lengths = [path for path, value in changes if path in _RIVALS and as_meant(value, {"type": "null"})]
    kept = [setting for setting in written if _RIVALS.get(setting[0]) not in lengths]
    tree: dict[Scalar, Any] = {}
    for path, value in kept + changes:
        section = functools.reduce(dict.__getitem__, path[:-1], tree)
        before = section.pop(path[-1], None)  # so that the key, which holds the place, is the new one
        section[path[-1]] = value if value is not _HEADING else before if isinstance(before, dict) else {}
    return tree


def _override_settings(overrides: Mapping[str, Any] | Sequence[str]) -> Iterator[_Setting]:
    for override in [overrides] if isinstance(overrides, str) else overrides:
        if isinstance(overrides, Mapping):
            tree = yaml_tree.from_python({override: overrides[override]}, f"Override {override}")
        else:
            tree = _parse_override(override, f"Override {override[:80]}")
        yield from _settings(tree, keys.root())


def _parse_override(override: str, place: str) -> dict[Scalar, Any]:
    """Brackets and braces are YAML only for a key that takes them, so templates and globs stay text."""
    name, _, text = override.partition("=")
    if not name or not text:
        raise UserError(
            f"{place}: write key=value, such as train.steps=100, or key=null to unset it. "
            "Quote the whole override if it has spaces."
        )
    key = Scalar(name.strip(), place)
    schema = functools.reduce(keys.child, key.split("."), keys.root())
    if keys.option_of(schema, {"[": "array", "{": "object"}.get(text[0], "")):
        if text[0] + text[-1] in ("[]", "{}"):
            return {key: yaml_tree.from_yaml(text, place)}
        if not keys.option_of(schema, "string"):
            raise UserError(f"{place}: the {text[0]} is not closed. Quote an override that has spaces.")
    if text[0] == text[-1] and text[0] in "'\"" and "\n" not in text:
        with contextlib.suppress(UserError):  # text such as: "{a}" or "{b}"
            if isinstance(quoted := yaml_tree.from_yaml(text, place), Scalar):
                return {key: quoted}
    return {key: Scalar(text, place)}


def _warn_of_backslashes(config: Config) -> None:
    holders = [config.data, *config.data.sources("train"), *config.data.sources("eval")]
    for key in ("prompt", "completion"):
        if any("\\n" in text and "\n" not in text for text in (getattr(one, key) or "" for one in holders)):
            warn(
                f"data.{key} holds a backslash and an n, not a line break. For one, put the value in "
                f"double quotes. In a shell, that is 'data.{key}=\"a\\nb\"'."
            )


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_simple = re.fullmatch(r"[A-Za-z/][\w./:-]*", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_simple else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
