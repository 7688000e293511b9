"""Reading a preset as if it were a Hugging Face folder, and writing one."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from kithara_lite import storage
from kithara_lite.console import say, warn
from kithara_lite.errors import UserError, suggest
from kithara_lite.formats.checkpoint import checkpoint_shapes
from kithara_lite.formats.folders import Folder, open_folder
from kithara_lite.formats.keras_hub import configs, tokenizers, weights
from kithara_lite.formats.tensors import SINGLE_FILE, write_file
from kithara_lite.locations import cache_folder
from kithara_lite.models.families import spec_from_config

# Our exports keep the exact tokenizer, the chat template and the stop tokens here. KerasHub leaves them be.
HUGGING_FACE_FILES = "assets/huggingface"

_PRESET_NAME = re.compile(r"[a-z][a-z0-9.]*(_[a-z0-9.]+)+")
_CONFIG = "config.json"
_WEIGHTS, _WEIGHT_INDEX = "model.weights.h5", "model.weights.json"
_ASSETS = "assets/tokenizer/"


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

    def _download(self, name: str) -> None:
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
        keras_hub, spec, files = weights.import_keras_hub(), spec_from_config(self._config), self._files
        saved = files.fetch(_WEIGHT_INDEX if _WEIGHT_INDEX in files.names else _WEIGHTS)
        for name in sorted(name for name in files.names if re.fullmatch(r"model_\d+\.weights\.h5", name)):
            files.fetch(name)
        say(f"Converting the KerasHub preset {self.label}, once, into {self.path}.")
        kind, arguments = configs.backbone_arguments(self._config)
        with weights.on_host():
            backbone = getattr(keras_hub.models, kind)(**arguments, dtype="float32")
            try:
                backbone.load_weights(saved)
            except (OSError, ValueError, KeyError) as error:
                raise UserError(
                    f"{saved} is damaged, or doesn't match the preset's config.json: {str(error)[:400]}"
                ) from error
            write_file(path, checkpoint_shapes(spec), "float32", weights.read_tensors(backbone, spec))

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
            weights.import_keras_hub()  # its extra brings sentencepiece, and its error says so
            raise
        except Exception as error:  # tokenizers raises bare Exceptions for a damaged file
            raise UserError(f"Can't read the tokenizer of {self.label}: {error}") from error


def is_kaggle_name(name: str) -> bool:
    return name.startswith("kaggle://") or (bool(_PRESET_NAME.fullmatch(name)) and not os.path.exists(name))


def open_kaggle_preset(name: str, cache_dir: str | None) -> PresetFolder:
    """A `kaggle://` handle, or one of the names that KerasHub has built in."""
    handle = name if name.startswith("kaggle://") else _builtin_handle(name)

    def download(file: str | None = None) -> Folder:
        weights.import_keras_hub()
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
    keras_hub, spec = weights.import_keras_hub(), spec_from_config(config)
    with weights.on_host():
        if tokenizer := _tokenizer_if_possible(keras_hub, spec.family, folder / HUGGING_FACE_FILES):
            tokenizer.save_to_preset(str(folder))
            if spec.family == "gemma3_text":  # without this file, KerasHub looks for an image converter
                keras_hub.models.Gemma3CausalLMPreprocessor(tokenizer).save_to_preset(str(folder))
            kind = tokenizer.backbone_cls.__name__  # Llama 3's tokenizer has a backbone class to itself
        backbone = getattr(keras_hub.models, kind)(**arguments, dtype=dtype)
        weights.assign_tensors(backbone, spec, tensors)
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
        known = weights.import_keras_hub().models.Backbone.presets
    except UserError as error:
        raise UserError(f"There is no folder {name}. If it names a preset: {error}") from error
    if name not in known:
        near = suggest(name, known)
        raise UserError(
            f"There is no folder or KerasHub preset {name}. {near if len(near) < 200 else ''}".strip()
        )
    return known[name]["kaggle_handle"]
