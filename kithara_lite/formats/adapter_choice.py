"""Which adapter a config asks for: a new one, an existing one, or none."""

from dataclasses import replace
from functools import partial

from kithara_lite.config.schema import Config
from kithara_lite.console import say, warn
from kithara_lite.errors import UserError
from kithara_lite.formats.folders import Folder
from kithara_lite.formats.peft import ADAPTER_CONFIG, read_adapter_spec
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.blocks.experts import Experts
from kithara_lite.models.spec import ModelSpec


def lora_from_config(config: Config, spec: ModelSpec) -> LoraSpec | None:
    """The adapter to train. An existing one keeps its rank, scale and targets; only dropout may change."""
    asked = spec.lora_spec(config.lora) if config.lora else None
    if config.model.adapter is None:
        return asked
    stored = read_adapter_spec(config.model.adapter)
    spec.lora_targets(list(stored.targets), f"The adapter {config.model.adapter} is another model's")
    if config.lora is None:
        return stored
    # A resolved config spells out every key, so a default counts as not asked for.
    unasked = spec.lora_spec(type(config.lora)())
    for key in ("rank", "alpha", "targets", "rslora"):
        if getattr(asked, key) not in (getattr(stored, key), getattr(unasked, key)):
            raise UserError(
                f"lora.{key} is {getattr(asked, key)}, but the adapter {config.model.adapter} has "
                f"{getattr(stored, key)}. Set lora to null to go on with the adapter as it is."
            )
        if getattr(asked, key) != getattr(stored, key):
            say(f"lora.{key} is the adapter's own, {getattr(stored, key)}.")
    return stored if config.lora.dropout is None else replace(stored, dropout=config.lora.dropout)


def mention_frozen_experts(spec: ModelSpec, lora: LoraSpec) -> None:
    """They are most of the model, and the usual `gate_proj`, `up_proj` and `down_proj` don't name them."""
    names = dict.fromkeys(target for experts in spec.blocks(Experts) for target in experts.targets)
    if names and not lora.expert_targets:
        say(f"The routed experts stay frozen. To train them too, add {' and '.join(names)} to lora.targets.")


def open_model(config: Config, whole_adapter: bool = True) -> tuple[Config, ModelSource]:
    """The config with its adapter settled, and the model's files. An adapter brings its own tokenizer,
    templates and stop tokens; without `whole_adapter`, only a named one's weights and dropout count."""
    model = config.model
    source = partial(ModelSource, model.name, model.revision, config.cache_dir, tuple(model.new_tokens))
    base = source()
    if whole_adapter:
        config = _with_own_adapter(config, base.folder)
        return config, source(config.model.adapter) if config.model.adapter else base
    if config.lora and config.lora.dropout == 0:
        config = config.model_copy(update={"lora": config.lora.model_copy(update={"dropout": None})})
    return config, base


def _with_own_adapter(config: Config, folder: Folder) -> Config:
    """transformers applies an adapter that lies in the model's own folder, so that is `model.adapter`."""
    model = config.model
    if ADAPTER_CONFIG not in folder.names or model.adapter == model.name:
        return config
    if model.adapter:
        warn(f"{model.name} holds an adapter of its own. {model.adapter} is used in its place.")
        return config
    if model.revision:
        raise UserError(
            f"{model.name} holds an adapter, which can't be read at a revision. Download that revision, and "
            "give its folder as model.name."
        )
    say(f"Applying the adapter in {model.name}.")
    return config.model_copy(update={"model": model.model_copy(update={"adapter": model.name})})
