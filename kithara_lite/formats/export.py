"""Exporting a trained model: as a PEFT adapter, a Hugging Face model or a KerasHub preset.

Beside the weights goes what a server needs: the tokenizer, the chat template and the generation config.
"""

import copy
import functools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kithara_lite.console import say, warn
from kithara_lite.data.chat.template import Template
from kithara_lite.data.image_processor import PROCESSOR_FILES
from kithara_lite.errors import UserError
from kithara_lite.formats import loading, peft
from kithara_lite.formats.checkpoint import checkpoint_shapes
from kithara_lite.formats.destination import MODEL_CARD, Destination, Staging
from kithara_lite.formats.keras_hub import presets
from kithara_lite.formats.model_card import model_card
from kithara_lite.formats.source import (
    CONFIG,
    CONSTRAINT,
    GENERATION_CONFIG,
    PROMPT_FORMAT,
    SENTENCEPIECE,
    ModelSource,
)
from kithara_lite.formats.tensors import Shapes, StoredTensor, total_bytes, write_shards
from kithara_lite.models.blocks.adapter import Adapter
from kithara_lite.models.blocks.base import LoraSpec, WeightInfo
from kithara_lite.models.families import portable_config, whole_config, wrapper_of
from kithara_lite.models.families.common import Wrapper
from kithara_lite.parallel.hosts import failing_together
from kithara_lite.storage import PathLike

DTYPES = ("float32", "bfloat16", "float16")
SAMPLED_LAYERS = 4  # at least this many of a stack show what rounding does to the update

ENOUGH = 0.95  # of the update, for a 16-bit export
_PROCESSOR_FILES = "*processor_config.json"


@dataclass(frozen=True)
class Export:
    """Every host calls the same method; host 0 writes, and holds one tensor at a time.

    `trained` is the whole model, or with `lora` the adapter. A merge reads the base weights from `source`
    again, in float32, so it is exact however the run held them.
    """

    source: ModelSource
    trained: dict[str, jax.Array]
    lora: LoraSpec | None
    tokenizer: Any
    chat_template: Template | None = None
    stop_token_ids: tuple[int, ...] = ()
    prompt_format: Mapping[str, Any] = field(default_factory=dict)
    adapter_apart: bool = False  # a whole model is then written without it
    export_towers: bool = True
    scores: Mapping[str, Any] = field(default_factory=dict)  # on held-out data, for the model card
    computed_in: str = "float32"  # the type that `auto` means, unless it would lose the update
    constraint: Mapping[str, Any] = field(default_factory=dict)  # on its answers, as `Constraint` stores it

    def write_adapter(self, folder: PathLike) -> None:
        if (lora := self.lora) is None:
            raise UserError("A full fine-tune has no adapter. Export the whole model, with --format merged.")
        weights = self._adapter(lora)

        def write(staging: Staging) -> None:
            staging.reserve(staging.local, sum(weight.nbytes for weight in weights.values()))
            peft.write_adapter(staging.local, self.source, lora, weights)
            self._write_text_files(staging.local)
            if self.source.processor and self.source.processor.has_settings:
                _copy_processor_files(staging.local, self.source)
            self._write_card(staging.local, "peft")

        self._write(folder, write)

    def write_model(self, folder: PathLike, dtype: str) -> None:
        def write(staging: Staging, dtype: str, tensors: Iterator[np.ndarray]) -> None:
            shapes, carried = self._layout()
            staging.reserve(staging.streamed, total_bytes(shapes, dtype, carried.values()))
            self._write_text_files(staging.local)
            types = {"dtype": dtype, "torch_dtype": dtype}
            if self._wrapper:
                _copy_processor_files(staging.local, self.source)
                config = whole_config(self.source.config, **types)
                if self.source.processor and (changes := self.source.processor.in_vision_config()):
                    config["vision_config"] = config["vision_config"] | changes
            else:
                config = portable_config(self.source.config) | types
            _write_json(staging.local / CONFIG, config)
            stored = self.source.checkpoint.layout.split(tensors, checkpoint_shapes(self.source.spec))
            write_shards(staging.streamed, shapes, dtype, stored, carried)

        self._write_whole(folder, "transformers", dtype, write)

    def write_keras_hub(self, folder: PathLike, dtype: str) -> None:
        def write(staging: Staging, dtype: str, tensors: Iterator[np.ndarray]) -> None:
            staging.reserve(staging.local, total_bytes(checkpoint_shapes(self.source.spec), dtype))
            self._write_text_files(staging.local / presets.HUGGING_FACE_FILES)
            presets.write_preset(staging.local, self.source.config, dtype, tensors)

        self._refuse_trained_vision("A KerasHub preset")
        self._write_whole(folder, "keras-hub", dtype, write)

    @property
    def _wrapper(self) -> Wrapper | None:
        """The base model's multimodal layout, if the export is to carry its other towers."""
        return wrapper_of(self.source.config) if self.export_towers else None

    def _layout(self) -> tuple[Shapes, dict[str, StoredTensor]]:
        """The tensors that are made and those that are copied, under their names in the export."""
        checkpoint = self.source.checkpoint
        shapes = checkpoint.layout.stored_shapes(checkpoint_shapes(self.source.spec))
        if not (wrapper := self._wrapper):
            self._refuse_trained_vision("With model.export_towers=false, the export")
            return shapes, checkpoint.unused
        like = next(one.name for name, one in checkpoint.tensors.items() if name.startswith("model.layers."))
        trained = {
            name: one.name for name, one in checkpoint.tensors.items() if one.name in checkpoint.towers
        }
        renamed = {trained.get(name) or wrapper.whole_name(name, like): one for name, one in shapes.items()}
        carried = {name: one for name, one in checkpoint.towers.items() if name not in renamed}
        return renamed, {one.name: one for one in checkpoint.unused.values()} | carried

    def _refuse_trained_vision(self, export: str) -> None:
        if (vision := self.source.spec.vision) and vision.trained_stages:
            raise UserError(
                f"{export} is the text model alone, and would lose what model.train_vision trained. Export "
                "the whole model in Hugging Face's format."
            )

    def _write_whole(
        self,
        folder: PathLike,
        library: str,
        asked: str,
        write_weights: Callable[[Staging, str, Iterator[np.ndarray]], None],
    ) -> None:
        """Choose the type by what rounding does to a sample of layers, and write the model in it."""
        if asked not in ("auto", *DTYPES):
            raise UserError(f"Can't export in {asked}. Choose from: {', '.join(DTYPES)}.")
        narrow = self.computed_in if asked == "auto" else asked
        adapter = self._adapter(self.lora) if self.lora and not self.adapter_apart else {}
        weights = self.source.spec.weights()
        sampled = {} if narrow == "float32" else self._sampled_layers(adapter)
        sample = self._tensors(sampled, adapter)
        tensors = self._tensors({name: range(len(info.tensors)) for name, info in weights.items()}, adapter)

        def write(staging: Staging) -> None:
            changes = (
                (self.source.tensors[names[layer]].read(), next(sample), len(names) / len(layers))
                for name, layers in sampled.items()
                for names in [weights[name].tensors]
                for layer in layers
            )
            kept = kept_fraction(changes, narrow)
            dtype, remark = choose_type(narrow, kept, asked != "auto", bool(adapter))
            write_weights(staging, dtype, tensors)
            self._write_card(staging.local, library, remark)
            if remark:
                (say if asked == "auto" else warn)(remark)

        self._write(folder, write, chain(sample, tensors))

    def _write(self, folder: PathLike, write: Callable[[Staging], None], tensors: Iterable[Any] = ()) -> None:
        with failing_together():
            try:
                if jax.process_index() == 0:
                    destination = Destination(folder)
                    base = self.source.name.rstrip("/")
                    if destination.root in (base, os.path.realpath(os.path.expanduser(base))):
                        raise UserError(f"{destination.name} is the base model. Export to another folder.")
                    with destination.staged() as staging:
                        write(staging)
            finally:
                # Gathering takes all hosts, so each goes through every tensor, even after a failure.
                if jax.process_count() > 1 and self.lora is None:
                    for _ in tensors:
                        pass

    def _write_card(self, folder: Path, library: str, remark: str = "") -> None:
        card = model_card(
            self.source,
            self.lora,
            library,
            with_towers=library == "transformers" and self._wrapper is not None,
            adapter_apart=self.adapter_apart,
            remark=remark,
            prompt_format=self.prompt_format,
            constraint=self.constraint,
            scores=dict(self.scores),
        )
        (folder / MODEL_CARD).write_text(card, encoding="utf-8")

    def _write_text_files(self, folder: Path) -> None:
        _write_tokenizer(folder, self.tokenizer, self.chat_template)
        _write_generation_config(folder, self.source, self.stop_token_ids)
        if self.prompt_format:
            _write_json(folder / PROMPT_FORMAT, dict(self.prompt_format))
        if self.constraint:
            _write_json(folder / CONSTRAINT, dict(self.constraint))

    def _adapter(self, lora: LoraSpec) -> dict[str, np.ndarray]:
        return {name: _to_host(self.trained[name]) for name in self.source.spec.weights(lora)}

    def _sampled_layers(self, adapter: Mapping[str, np.ndarray]) -> dict[str, range]:
        """Evenly spaced layers of each weight that training can have changed."""
        adapted = {name.rpartition(".")[0] for name in adapter}
        return {
            name: range(0, len(info.tensors), max(1, len(info.tensors) // SAMPLED_LAYERS))
            for name, info in self.source.spec.weights().items()
            if self.lora is None or name.removesuffix(".weight") in adapted
        }

    def _tensors(
        self, layers: Mapping[str, range], adapter: Mapping[str, np.ndarray]
    ) -> Iterator[np.ndarray]:
        """These layers of these weights, as trained and in float32. Each is made when it is asked for."""
        weights = self.source.spec.weights()
        for name, chosen in layers.items():
            if self.lora is None:
                yield from _gathered(self.trained[name], weights[name], chosen)
            else:
                yield from (self._merged(self.lora, adapter, name, weights[name], one) for one in chosen)

    def _merged(
        self, lora: LoraSpec, adapter: Mapping[str, np.ndarray], name: str, info: WeightInfo, layer: int
    ) -> np.ndarray:
        values, stem = self.source.tensors[info.tensors[layer]].read(), name.removesuffix(".weight")
        own = {
            key.removeprefix(f"{stem}."): weight[layer] if info.is_stacked else weight
            for key, weight in adapter.items()
            if key.rpartition(".")[0] == stem
        }
        if "rows" in own:
            values[list(lora.token_ids)] = own["rows"]
        elif own:
            Adapter.merge(lora, values, own, info.is_transposed)
        return values


def _gathered(weight: jax.Array, info: WeightInfo, layers: range) -> Iterator[np.ndarray]:
    is_small = weight.nbytes <= loading.WHOLE_STACK_BYTES
    if not info.is_stacked:
        yield _to_host(weight) if is_small else _in_pieces(weight)
    elif is_small:
        yield from _to_host(weight)[:: layers.step]
    else:
        yield from (_to_host(weight, layer) for layer in layers)


def _in_pieces(table: jax.Array) -> np.ndarray:
    """Bring a token table to the host in parts, since one device may have no room for all of it."""
    values, pieces = np.empty(table.shape, np.float32), math.ceil(table.nbytes / loading.WHOLE_STACK_BYTES)
    for rows in np.array_split(np.arange(len(table)), pieces):
        values[rows] = _to_host(table, rows)
    return values


def _to_host(array: jax.Array, layer: int | np.ndarray | None = None) -> np.ndarray:
    """The array, or one layer or some rows of it, in float32."""
    # NumPy gets a short-lived copy, because JAX keeps an array's host values for as long as the array lives.
    if layer is None and array.is_fully_addressable:
        copy = jax.device_put(array, may_alias=False)
    else:
        copy = _gather(array.sharding, everywhere=not array.is_fully_addressable)(array, layer)
    return np.asarray(copy, np.float32)


@functools.cache
def _gather(sharding: Any, everywhere: bool) -> Any:
    placed = NamedSharding(sharding.mesh, PartitionSpec()) if everywhere else None
    return jax.jit(lambda array, layer: array if layer is None else array[layer], out_shardings=placed)


def kept_fraction(changes: Iterable[tuple[np.ndarray, np.ndarray, float]], dtype: str) -> float:
    """How much of a fine-tune survives the cast to `dtype`: the rounded update's projection on the exact one.

    Published weights are bfloat16 numbers already. A change of less than half the gap between two of those
    rounds back to where it began, so a small update, as RL makes, is lost and not just made noisy. Each of
    `changes` is a tensor before and after training, and the number of tensors that it stands for.
    """
    kept = whole = 0.0
    for before, after, count in changes:
        with np.errstate(all="ignore"):  # what overflows the type is refused when it is written
            exact = after - before
            rounded = after.astype(dtype).astype(np.float32)
            rounded -= before.astype(dtype)
            kept += count * float(np.multiply(rounded, exact, out=rounded).sum(dtype=np.float64))
            whole += count * float(np.square(exact, out=exact).sum(dtype=np.float64))
    return kept / whole if whole else 1.0


def choose_type(narrow: str, kept: float, is_asked_for: bool, has_adapter: bool) -> tuple[str, str]:
    """The type to write, and a remark for the user. Rounding to `narrow` keeps the fraction `kept` of the
    update. If that is too little, float32 is written instead, unless the user asked for `narrow`."""
    if kept >= ENOUGH:
        return narrow, ""
    loss = f"Rounding to {narrow} keeps only {int(100 * kept) if kept > 0 else 0}% of what training changed"
    adapter = f" To serve in {narrow}, serve the adapter beside its base model." * has_adapter
    if is_asked_for:
        return narrow, f"{loss}. An export in float32 keeps it all.{adapter}"
    advice = f"Load them so: vLLM needs --dtype float32.{adapter}"
    return "float32", f"{loss}, so the weights are in float32. {advice}"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_tokenizer(folder: Path, tokenizer: Any, chat_template: Template | None) -> None:
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    # transformers 5 saves two settings in forms that version 4 fails on. Both versions read the older ones.
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    _write_json(folder / "tokenizer_config.json", settings)
    # Converters to other formats want the SentencePiece model, which transformers no longer saves.
    original = Path(tokenizer.name_or_path, SENTENCEPIECE)
    if tokenizer.name_or_path and original.is_file():
        shutil.copyfile(original, folder / SENTENCEPIECE)


def _copy_processor_files(folder: Path, source: ModelSource) -> None:
    """Those that the model was read with, and in them the arguments of `model.processor`."""
    for name in (own := source.folder_with(*PROCESSOR_FILES)).names:
        if "/" not in name and fnmatchcase(name, _PROCESSOR_FILES):
            shutil.copyfile(own.fetch(name), folder / name)
    if source.processor:
        source.processor.save(folder)


def _write_generation_config(folder: Path, source: ModelSource, stop_token_ids: tuple[int, ...]) -> None:
    """The base model's settings, stopping also at the tokens that training ended turns with."""
    config = portable_config(source.config)
    settings = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    settings |= source.generation_config
    settings.pop("_from_model_config", None)  # it lets transformers rebuild the file from config.json
    if stops := [int(one) for one in dict.fromkeys((*source.stop_token_ids(), *stop_token_ids))]:
        settings["eos_token_id"] = stops
    _write_json(folder / GENERATION_CONFIG, settings)
