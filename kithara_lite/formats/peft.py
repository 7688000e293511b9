"""LoRA adapters in PEFT's format: reading and writing them, and which one a config asks for."""

import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kithara_lite import storage
from kithara_lite.config.schema import Config
from kithara_lite.console import say, warn
from kithara_lite.errors import UserError
from kithara_lite.formats.checkpoint import lacks_safetensors, tensor_shapes
from kithara_lite.formats.folders import Folder, open_folder
from kithara_lite.formats.source import ModelSource
from kithara_lite.formats.tensors import StoredTensor, check_tensors, read_header, write_file
from kithara_lite.models.blocks.adapter import MAGNITUDE
from kithara_lite.models.blocks.base import BARE_MATRIX, LoraSpec, WeightInfo
from kithara_lite.models.blocks.basic import Linear
from kithara_lite.models.blocks.experts import MATRICES, Experts
from kithara_lite.models.families import wrapper_of
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import HEAD, ModelSpec, in_target_order
from kithara_lite.models.vision import is_vision

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
_FACTOR = re.compile(r"model\.(?:layers\.\d+\.(?:\w+\.)*?)?((?:experts\.)?\w+)\.lora_[AB]")
_IN_VISION = re.compile(r"(model\.)?(?!model\.|layers\.)\w+\.\w+.*\.lora_A")
# PEFT names a bare parameter's factors after the module that holds it.
_PROJECTOR = f"multi_modal_projector.{BARE_MATRIX}"
_PROJECTOR_NAMES = {f"{_PROJECTOR}.lora_": "multi_modal_projector.lora_"}
_OF_AN_MLP = ("gate_proj", "up_proj", "down_proj")

# PEFT's error quotes a pattern that matches nothing, and so this comment in it.
_WHOLE_MODEL_ONLY = "(?#Load the base model with AutoModelForImageTextToText, and then use PeftModel)"

_DEFAULTS = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, "bias": "none", "init_lora_weights": True}
# The other starts, such as PiSSA's and LoftQ's, also change the base weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# The tensors tell which layers are adapted, however the config selects them.
_HARMLESS = (
    "target_modules", "exclude_modules", "layers_pattern", "base_model_name_or_path", "revision",
    "auto_mapping", "peft_version", "inference_mode", "megatron_core", "qalora_group_size",
    "ensure_weight_tying", "eva_config", "runtime_config",
)  # fmt: skip


def read_adapter_spec(name: str) -> LoraSpec:
    """The settings of the adapter in a folder, a bucket or the hub. Refuses all but LoRA, rsLoRA and DoRA."""
    return _open(name)[0]


def read_adapter(name: str, source: ModelSource) -> Iterator[tuple[str, np.ndarray]]:
    """The adapter's weights in float32, one stack at a time, checked against the model.

    PEFT can train a token's embedding and leave its row of an untied head; that row comes from `source`.
    """
    lora, tensors, has_old_layout = _open(name)
    if lora.vision_targets:
        tensors = {
            key if key.startswith(HEAD) else source.vision.current_name(key): one
            for key, one in tensors.items()
        }
    if max(lora.token_ids, default=0) >= source.spec.vocab_size:
        raise UserError(
            f"The adapter {name} trains token id {max(lora.token_ids)}, but {source.name} has only "
            f"{source.spec.vocab_size} rows. Give the model that the adapter was trained on."
        )
    head_rows, weights = f"{HEAD}.rows", source.spec.weights(lora)
    if head_rows in weights and head_rows not in tensors:
        del weights[head_rows]
        yield head_rows, source.tensors[f"{HEAD}.weight"].read()[list(lora.token_ids)]
    base = source.spec.weights()
    swapped = {
        weight
        for weight, info in weights.items()
        if has_old_layout and "experts" in info.axes and not base[weight.rpartition(".")[0]].is_transposed
    }
    stored = {weight: _transpose_of(info) if weight in swapped else info for weight, info in weights.items()}
    shapes = {tensor: _peft_shape(tensor, shape) for tensor, shape in tensor_shapes(stored).items()}
    copies = _value_copies(shapes, lora)
    tensors = {key: one for key, one in tensors.items() if key not in copies}
    check_tensors(tensors, shapes, f"The adapter {name}", "the base model's config.json")
    for weight, info in stored.items():
        values = np.stack([tensors[one].read() for one in info.tensors])
        if "experts" in info.axes and info.tensors[0].endswith("lora_B"):
            values = np.moveaxis(values.reshape(len(values), *info.shape[2:], -1), -1, 1)
        values = values.reshape(info.shape)
        yield weight, values.swapaxes(-1, -2) if weight in swapped else values


def write_adapter(folder: Path, source: ModelSource, lora: LoraSpec, weights: dict[str, np.ndarray]) -> None:
    """Write `weights`, named and shaped as in `spec.weights(lora)`, in float32."""
    tower = wrapper.text_module if (wrapper := wrapper_of(source.config)) else None
    tensors = {}
    for name, info in source.spec.weights(lora).items():
        parts = weights[name] if info.is_stacked else [weights[name]]
        for tensor, part in zip(info.tensors, parts, strict=True):
            ordered = np.moveaxis(part, 0, -1) if part.ndim == 3 and name.endswith("lora_B") else part
            stored = _renamed(tensor, _wrapped_names(lora.expert_targets) | _PROJECTOR_NAMES)
            tensors[_peft_name(stored, None if is_vision(name) else tower)] = ordered.reshape(
                _peft_shape(tensor, part.shape)
            )
    tensors |= {copy: tensors[name] for copy, name in _value_copies(tensors, lora).items()}
    shapes = {name: part.shape for name, part in tensors.items()}
    write_file(folder / _WEIGHTS, shapes, "float32", iter(tensors.values()))

    modules = _target_modules(source.spec, lora)
    # Other towers have layers of the same names, which PEFT would adapt too.
    targets = rf"{_WHOLE_MODEL_ONLY}.*{tower}\.(.*\.)?({'|'.join(modules)})" if tower else modules
    if lora.vision_targets:
        targets = "|".join([str(targets), *_vision_patterns(source.spec, lora)])
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.folder.hub_id
        or (source.name if storage.is_remote(source.name) else os.path.abspath(source.folder.path)),
        "revision": source.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
        "target_modules": targets,
        "bias": "none",
        "inference_mode": True,
    }
    if lora.expert_targets:
        config["target_parameters"] = _target_parameters(source.spec, lora, tower)
    if BARE_MATRIX in lora.vision_targets:
        config.setdefault("target_parameters", []).append(_PROJECTOR)
    if lora.token_ids:
        tables = [table.site.path.removesuffix(".") for table in source.spec.tables()]
        config["trainable_token_indices"] = dict.fromkeys(tables, lora.token_ids)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _value_copies(tensors: Collection[str], lora: LoraSpec) -> dict[str, str]:
    """Each copy's name, and its original's. Some of Gemma 4's layers take their values from `k_proj`. vLLM
    gives them a `v_proj` that repeats it, and that needs the same factors. PEFT passes over the copies."""
    copies = {name.replace(".k_proj.", ".v_proj."): name for name in tensors if "v_proj" in lora.targets}
    return {copy: name for copy, name in copies.items() if copy not in tensors}


def _open(name: str) -> tuple[LoraSpec, dict[str, StoredTensor], bool]:
    """An adapter's settings, its tensors under our names, and whether `_has_old_layout` applies to them."""
    folder = open_folder(name, ADAPTER_CONFIG)
    settings = Settings(folder.read_json(ADAPTER_CONFIG), _DEFAULTS, f"{name}/{ADAPTER_CONFIG}: ")
    settings.choice("peft_type", ["LORA"])
    settings.choice("bias", ["none"])
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        settings.refuse("task_type", "must be CAUSAL_LM")
    if settings.get("init_lora_weights") not in _PLAIN_STARTS:
        settings.refuse("init_lora_weights", "that start changes the base weights. Convert it to plain LoRA")
    dropout = settings.number("lora_dropout") if settings.get("lora_dropout") else 0.0
    if dropout >= 1:
        settings.refuse("lora_dropout", "must be below 1")
    rank, alpha, rslora = settings.count("r"), settings.number("lora_alpha"), settings.flag("use_rslora")
    token_ids, of_experts, dora = _token_ids(settings), _expert_targets(settings), settings.flag("use_dora")
    reason = "only LoRA, rsLoRA and DoRA can be read. Merge it with PEFT, and give that model"
    settings.refuse_unread(reason, _HARMLESS)

    if _WEIGHTS not in folder.names:
        raise lacks_safetensors(folder, _WEIGHTS)
    ours = {theirs: target for target, theirs in (_wrapped_names(of_experts) | _PROJECTOR_NAMES).items()}
    header = read_header(folder.fetch(_WEIGHTS))
    tensors = {_renamed(_our_name(key), ours): tensor for key, tensor in header.items()}
    targets = in_target_order(match[1] for key in tensors if (match := _FACTOR.fullmatch(key)))
    if not targets:
        raise UserError(f"The adapter {name} adapts none of the decoder's layers.")
    lora = LoraSpec(rank, alpha, targets, dropout, rslora, token_ids, dora=dora)
    others = [key.split(".")[-2] for key in tensors if key.endswith("lora_A") and _IN_VISION.match(key)]
    lora = replace(lora, vision_targets=in_target_order(others))
    return lora, tensors, bool(of_experts) and _has_old_layout(settings)


def _has_old_layout(settings: Settings) -> bool:
    """Before 0.19, PEFT took every experts' matrix to be [inputs, outputs], which only gpt-oss's are.

    So its factors are those of the transpose, and where the matrix is square no shape shows it.
    """
    if (version := settings.get("peft_version")) is None:
        # PEFT has given its version since 0.18, and always writes this key. Our exports have neither.
        return settings.has("fan_in_fan_out")
    found = re.match(r"(\d+)\.(\d+)\.", str(version))
    release = found and (int(found[1]), int(found[2]))
    if not release or (release == (0, 18) and "dev" in version):
        settings.refuse(
            "peft_version",
            "that doesn't say how the experts' factors are laid out, which changed in 0.19. Set it to 0.18.1 "
            "or 0.19.0, whichever gives the loss that it was trained to",
        )
    return release < (0, 19)


def _transpose_of(factor: WeightInfo) -> WeightInfo:
    """The transpose of B @ A is A.T @ B.T, so each factor is stored transposed, under the other's name."""
    names = tuple(name[:-1] + {"A": "B", "B": "A"}[name[-1]] for name in factor.tensors)
    return replace(factor, shape=(*factor.shape[:-2], *factor.shape[:-3:-1]), tensors=names)


def _token_ids(settings: Settings) -> tuple[int, ...]:
    given = settings.get("trainable_token_indices") or []
    ids, *others = given.values() if isinstance(given, dict) else [given]
    valid = isinstance(ids, list) and all(type(one) is int and one >= 0 for one in ids)
    if not valid or len(set(ids)) != len(ids) or any(other != ids for other in others):
        settings.refuse("trainable_token_indices", "must be one list of distinct ids, for embedding and head")
    return tuple(ids)


def _expert_targets(settings: Settings) -> list[str]:
    given, known = settings.get("target_parameters") or [], {name: f"experts.{name}" for name in MATRICES}
    if not isinstance(given, list) or any(
        str(one).rpartition(".")[2] not in (*known, BARE_MATRIX) for one in given
    ):
        settings.refuse("target_parameters", f"can only list {' and '.join(known.values())}")
    return [known[one.rpartition(".")[2]] for one in given if not one.endswith(BARE_MATRIX)]


def _wrapped_names(expert_targets: Collection[str]) -> dict[str, str]:
    """PEFT wraps the experts' module once for each parameter, and names the factors after the wrappers."""
    outer_first = [target for name in reversed(MATRICES) if (target := f"experts.{name}") in expert_targets]
    return {f".{one}.lora_": f".experts.{'base_layer.' * n}lora_" for n, one in enumerate(outer_first)}


def _renamed(tensor: str, changes: dict[str, str]) -> str:
    return next((tensor.replace(old, new) for old, new in changes.items() if old in tensor), tensor)


def _peft_shape(tensor: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of experts, A is [experts x rank, inputs] and B is [outputs, rank x experts]."""
    if len(shape) < 3:
        return shape
    count, rows, columns = shape
    return (count * rows, columns) if tensor.endswith("lora_A") else (rows, columns * count)


def _target_modules(spec: ModelSpec, lora: LoraSpec) -> list[str]:
    """In a model with experts, PEFT takes a bare `up_proj` for theirs, so an MLP's is given its parent."""
    if not spec.blocks(Experts):
        return list(lora.targets)
    paths = [one.site.path.split(".")[-3:-1] for one in spec.blocks(Linear) if one.target in lora.targets]
    return sorted({".".join(path) if path[-1] in _OF_AN_MLP else path[-1] for path in paths})


def _vision_patterns(spec: ModelSpec, lora: LoraSpec) -> list[str]:
    """The adapted layers of the vision tower and the projector, by their whole paths."""
    factors = (info.tensors[0] for name, info in spec.weights(lora).items() if is_vision(name))
    paths = (one.removeprefix("model.").removesuffix(".lora_A") for one in factors if one.endswith("lora_A"))
    return [".*" + re.escape(path).replace(r"\.0\.", r"\.\d+\.") for path in paths]


def _target_parameters(spec: ModelSpec, lora: LoraSpec, tower: str | None) -> list[str]:
    """In a model with towers, the whole names, so that they match nothing in the text model's own class.

    AutoModelForCausalLM gives that class for Qwen 3.5. PEFT finds none of the file's tensors in it, and if
    any target matched, it would go on with an untrained adapter. Nor can the tensors be named for that
    class, since vLLM would then pass over them without a word.
    """
    if not tower:
        return list(lora.expert_targets)
    names = [name.removesuffix(".lora_A") for name in tensor_shapes(spec.weights(lora))]
    return [name.replace("model.", f"{tower}.", 1) for name in names if name.endswith(lora.expert_targets)]


def _peft_name(tensor: str, tower: str | None) -> str:
    tensor = re.sub(r"^model\.", f"model.{tower}.", tensor) if tower else tensor
    if tensor.endswith(MAGNITUDE):
        return _PREFIX + tensor
    return _PREFIX + (
        tensor.removesuffix(".rows") + _ROWS if tensor.endswith(".rows") else f"{tensor}.weight"
    )


def _our_name(key: str) -> str:
    name = re.sub(r"(language|text)_model\.", "", key.removeprefix(_PREFIX)).replace(_ROWS, ".rows")
    return name.removesuffix(".weight")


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
    for key in ("rank", "alpha", "targets", "rslora", "dora"):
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
    source = partial(source, processor=model.processor)
    base = source(train_vision=model.train_vision)
    if whole_adapter:
        config = _with_own_adapter(config, base.folder)
        if not config.model.adapter:
            return config, base
        config = _with_adapted_vision(config, base)
        return config, source(config.model.adapter, train_vision=config.model.train_vision)
    if config.lora and config.lora.dropout == 0:
        config = config.model_copy(update={"lora": config.lora.model_copy(update={"dropout": None})})
    return config, base


def _with_adapted_vision(config: Config, base: ModelSource) -> Config:
    """An adapter decides `model.train_vision`, as it does its other targets."""
    model, adapted = config.model, "none"
    if not base.spec.vision:
        return config
    if names := [name for name in _open(str(model.adapter))[1] if _IN_VISION.match(name)]:
        projector = f"model.{base.vision.projector.path}."
        adapted = (
            "projector"
            if all(base.vision.current_name(one).startswith(projector) for one in names)
            else "all"
        )
    if model.train_vision not in ("none", adapted):
        raise UserError(
            f"model.train_vision is {model.train_vision}, but the adapter {model.adapter} was trained with "
            f"{adapted}. Remove the key, or merge the adapter and train that model."
        )
    return config.model_copy(update={"model": model.model_copy(update={"train_vision": adapted})})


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
