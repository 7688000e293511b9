"""Reading a KerasHub preset as if it were a Hugging Face folder, and writing one."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

from kithara_lite import storage
from kithara_lite.console import say, warn
from kithara_lite.errors import UserError, suggest
from kithara_lite.formats.checkpoint import checkpoint_shapes
from kithara_lite.formats.folders import Folder, open_folder
from kithara_lite.formats.keras_hub import configs, tokenizers
from kithara_lite.formats.tensors import SINGLE_FILE, cast, write_file
from kithara_lite.locations import cache_folder
from kithara_lite.models.families import spec_from_config
from kithara_lite.models.spec import ModelSpec

# Our exports keep the exact tokenizer, the chat template and the stop tokens here. KerasHub leaves them be.
HUGGING_FACE_FILES = "assets/huggingface"

_PRESET_NAME = re.compile(r"[a-z][a-z0-9.]*(_[a-z0-9.]+)+")
_CONFIG = "config.json"
_WEIGHTS, _WEIGHT_INDEX = "model.weights.h5", "model.weights.json"
_ASSETS = "assets/tokenizer/"
_QWEN3_HEAD_NORM_EPS = 1e-5

# From the Keras layer that owns a variable to the module in a Hugging Face layer.
_MODULES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
    "query_dense_layernorm": "self_attn.q_norm",
    "key_dense_layernorm": "self_attn.k_norm",
    "feedforward_gate_dense": "mlp.gate_proj",
    "feedforward_intermediate_dense": "mlp.up_proj",
    "feedforward_output_dense": "mlp.down_proj",
    "self_attention_layernorm": "input_layernorm",
    "feedforward_layernorm": "post_attention_layernorm",
    # The Gemma backbones have names of their own.
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "ffw_gating": "mlp.gate_proj",
    "ffw_gating_2": "mlp.up_proj",
    "ffw_linear": "mlp.down_proj",
    "pre_attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class PresetFolder(Folder):
    """A preset's config, weights and tokenizer, each converted into the cache when it is first asked for."""

    def __init__(self, first: Folder, whole: Callable[[], Folder], cache_dir: str | None) -> None:
        """`first` needs to hold config.json alone; `whole` may download the rest."""
        self._whole = whole
        self._preset = first.read_json(_CONFIG)
        try:
            self._config = configs.hugging_face_config(self._preset)
        except UserError as error:
            raise type(error)(f"{first.label}/{_CONFIG}: {error}") from None
        key = hashlib.sha256(repr((first.version(), self._config)).encode()).hexdigest()[:16]
        kept = {os.path.basename(name) for name in first.names if os.path.dirname(name) == HUGGING_FACE_FILES}
        text_files = kept or {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}
        path = cache_folder(cache_dir) / "models" / f"preset-{key}"
        super().__init__(first.label, path, {_CONFIG, SINGLE_FILE, *text_files})

    @cached_property
    def _files(self) -> Folder:
        return self._whole()

    def download(self, name: str) -> None:
        with storage.draft(self.path) as partial:
            if name == _CONFIG:
                Path(partial, name).write_text(json.dumps(self._config))
            elif name == SINGLE_FILE:
                self._convert_weights(Path(partial, name))
            elif f"{HUGGING_FACE_FILES}/{name}" in self._files.names:
                shutil.copyfile(self._files.fetch(f"{HUGGING_FACE_FILES}/{name}"), Path(partial, name))
            else:
                self._convert_tokenizer(Path(partial))
            for made in os.listdir(partial):
                storage.move(Path(partial, made), self.path / made)

    def _convert_weights(self, path: Path) -> None:
        keras_hub, spec, files = import_keras_hub(), spec_from_config(self._config), self._files
        saved = files.fetch(_WEIGHT_INDEX if _WEIGHT_INDEX in files.names else _WEIGHTS)
        for name in sorted(name for name in files.names if re.fullmatch(r"model_\d+\.weights\.h5", name)):
            files.fetch(name)
        say(f"Converting the KerasHub preset {self.label}, once, into {self.path}.")
        kind, arguments = configs.backbone_arguments(self._config)
        with on_host():
            backbone = getattr(keras_hub.models, kind)(**arguments, dtype="float32")
            try:
                backbone.load_weights(saved)
            except (OSError, ValueError, KeyError) as error:
                raise UserError(
                    f"{saved} is damaged, or doesn't match the preset's config.json: {str(error)[:400]}"
                ) from error
            write_file(path, checkpoint_shapes(spec), "float32", read_tensors(backbone, spec))

    def _convert_tokenizer(self, folder: Path) -> None:
        files = self._files
        assets = {
            name.removeprefix(_ASSETS): files.fetch(name) for name in files.names if name.startswith(_ASSETS)
        }
        if "tokenizer.json" not in files.names or not assets:
            raise UserError(f"{self.label} has no tokenizer. Add it with the tokenizer's save_to_preset.")
        try:
            tokenizers.write_hugging_face_tokenizer(folder, files.read_json("tokenizer.json"), assets)
        except ImportError:
            import_keras_hub()  # its extra brings sentencepiece, and its error says so
            raise
        except Exception as error:  # tokenizers raises bare Exceptions for a damaged file
            raise UserError(f"Can't read the tokenizer of {self.label}: {error}") from error


def is_kaggle_name(name: str) -> bool:
    return name.startswith("kaggle://") or (bool(_PRESET_NAME.fullmatch(name)) and not os.path.exists(name))


def open_kaggle_preset(name: str, cache_dir: str | None) -> PresetFolder:
    """A `kaggle://` handle, or one of the names that KerasHub has built in."""
    handle = name if name.startswith("kaggle://") else _builtin_handle(name)

    def download(file: str | None = None) -> Folder:
        import_keras_hub()
        import kagglehub

        try:
            path = kagglehub.model_download(handle.removeprefix("kaggle://"), file)
        except Exception as error:  # kagglehub passes on the errors of its HTTP library
            raise UserError(
                f"Can't download {handle}: {str(error).strip()}\nAccept the model's licence on kaggle.com "
                "and set KAGGLE_USERNAME and KAGGLE_KEY, or give a local folder that holds the preset."
            ) from error
        # The cache's path holds the version, whereas its files come and go.
        return Folder(name, Path(path).parent, {file}, fixed=True) if file else open_folder(path, _CONFIG)

    return PresetFolder(download(_CONFIG), download, cache_dir)


def write_preset(folder: Path, config: dict[str, Any], dtype: str, tensors: Iterator[np.ndarray]) -> None:
    """Write the backbone, and the tokenizer whose Hugging Face files are already in the folder."""
    kind, arguments = configs.backbone_arguments(config)
    keras_hub, spec = import_keras_hub(), spec_from_config(config)
    with on_host():
        if tokenizer := _tokenizer_if_possible(keras_hub, spec.family, folder / HUGGING_FACE_FILES):
            tokenizer.save_to_preset(str(folder))
            if spec.family == "gemma3_text":  # without this file, KerasHub looks for an image converter
                keras_hub.models.Gemma3CausalLMPreprocessor(tokenizer).save_to_preset(str(folder))
            kind = tokenizer.backbone_cls.__name__  # Llama 3's tokenizer has a backbone class to itself
        backbone = getattr(keras_hub.models, kind)(**arguments, dtype=dtype)
        assign_tensors(backbone, spec, tensors)
        backbone.save_to_preset(str(folder))
    # KerasHub's Llama forgets tie_word_embeddings when it saves, and then can't load its own weights.
    saved = json.loads((folder / _CONFIG).read_bytes())
    saved["config"] = arguments | saved["config"]
    (folder / _CONFIG).write_text(json.dumps(saved, indent=4))


def _tokenizer_if_possible(keras_hub: Any, family: str, files: Path) -> Any:
    exact = f"transformers loads the exact one from {HUGGING_FACE_FILES}/ in the preset."
    try:
        theirs = tokenizers.keras_hub_tokenizer(keras_hub, family, files)
    except UserError as error:
        warn(
            f"The preset has no KerasHub tokenizer, because {error}. Load it with preprocessor=None; {exact}"
        )
        return None
    ours = Tokenizer.from_file(str(files / "tokenizer.json"))
    for text in tokenizers.PROBES:
        if np.asarray(theirs(text)).tolist() != ours.encode(text, add_special_tokens=False).ids:
            warn(f"KerasHub's tokenizer has the same vocabulary, but splits {text!r} differently; {exact}")
            break
    return theirs


def _builtin_handle(name: str) -> str:
    try:
        known = import_keras_hub().models.Backbone.presets
    except UserError as error:
        raise UserError(f"There is no folder {name}. If it names a preset: {error}") from error
    if name not in known:
        near = suggest(name, known)
        raise UserError(
            f"There is no folder or KerasHub preset {name}. {near if len(near) < 200 else ''}".strip()
        )
    return known[name]["kaggle_handle"]


def import_keras_hub() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # KerasHub imports TensorFlow if it is there
    try:
        import keras_hub
    except ImportError as error:
        raise UserError(
            f"KerasHub presets need the keras-hub extra, which also picks a Keras that suits it: "
            f"pip install 'kithara-lite[keras-hub]'. ({error})"
        ) from error
    return keras_hub


def on_host() -> AbstractContextManager:
    """Build a backbone inside this. Keras puts it whole on one device, and a TPU chip may be too small."""
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def read_tensors(backbone: Any, spec: ModelSpec) -> Iterator[np.ndarray]:
    """The backbone's weights, in the order and the shapes of `checkpoint_shapes`."""
    variables = _variables(backbone, spec)
    for name, shape in checkpoint_shapes(spec).items():
        values = np.asarray(variables[name].numpy(), np.float32) / _gain(name, spec)
        if _has_heads_first(name, spec):
            values = values.swapaxes(0, 1)
        yield values.reshape(shape[::-1]).T if _is_kernel(name, shape) else values.reshape(shape)


def assign_tensors(backbone: Any, spec: ModelSpec, tensors: Iterator[np.ndarray]) -> None:
    variables = _variables(backbone, spec)
    for name, shape in checkpoint_shapes(spec).items():
        variable = variables[name]
        values = cast(name, next(tensors) * _gain(name, spec), shape, variable.dtype)
        if _has_heads_first(name, spec):
            variable.assign(values.reshape(variable.shape[0], -1, spec.hidden_size).swapaxes(1, 2))
        else:
            variable.assign((values.T if _is_kernel(name, shape) else values).reshape(variable.shape))


def _gain(name: str, spec: ModelSpec) -> float:
    """KerasHub's Qwen 3 fixes the epsilon of its query and key norms. Scaling their input makes up for it."""
    feeds_such_a_norm = spec.family == "qwen3" and name.endswith(("q_proj.weight", "k_proj.weight"))
    return math.sqrt(_QWEN3_HEAD_NORM_EPS / spec.norm.eps) if feeds_such_a_norm else 1.0


def _is_kernel(name: str, shape: tuple[int, ...]) -> bool:
    """Keras keeps these as [inputs, outputs], with the heads as an axis of their own."""
    return len(shape) == 2 and "embed_tokens" not in name


def _has_heads_first(name: str, spec: ModelSpec) -> bool:
    """Gemma's are [heads, inputs, head size]."""
    return spec.family.startswith("gemma") and name.endswith(
        ("q_proj.weight", "k_proj.weight", "v_proj.weight")
    )


def _variables(backbone: Any, spec: ModelSpec) -> dict[str, Any]:
    found = {"model.embed_tokens.weight": backbone.token_embedding.embeddings}
    found["model.norm.weight"] = backbone.layer_norm.weights[0]
    if not spec.tied:
        found["lm_head.weight"] = backbone.token_embedding.reverse_embeddings
    modules = _MODULES | {"pre_ffw_norm": spec.layers[0].blocks.branches[1].before}
    for index, layer in enumerate(backbone.transformer_layers):
        for variable in layer.weights:
            owner, role = variable.path.split("/")[-2:]
            kind = role if role == "bias" else "weight"
            found[f"model.layers.{index}.{modules.get(owner, owner)}.{kind}"] = variable
    if odd := found.keys() ^ checkpoint_shapes(spec).keys():
        raise UserError(
            f"This KerasHub lays out {min(odd)} in a way that we don't know. Install keras-hub 0.32."
        )
    return found
