"""An image processor: which tokens stand for an image in a model's text, and which patches its tower reads.

The pixels come from transformers' own image processors, in their Pillow form. Its full processors need torch,
so the text around an image is written in processors.py. That follows from the image's size alone.
"""

import contextlib
import copy
import hashlib
import importlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kithara_lite.data.example import Image
from kithara_lite.data.readers.image_files import ImageFile, pillow
from kithara_lite.data.records import IMAGE, BrokenRecord, Note
from kithara_lite.data.tokenizer import Piece
from kithara_lite.errors import UserError, suggest

PROCESSOR_FILES = _OWN_FILE, _WHOLE_FILE = "preprocessor_config.json", "processor_config.json"
_FIXED = {  # by the tower's weights, or by how the processor is called
    "patch_size", "temporal_patch_size", "merge_size", "pooling_kernel_size", "return_tensors", "device",
    "data_format", "input_data_format", "return_row_col_info", "do_center_crop", "crop_size", "pad_size",
}  # fmt: skip

ReadJson = Callable[[str], dict[str, Any]]  # a model's file by its name, or {} if it has none


class Layout(NamedTuple):
    tiles: int
    grid: tuple[int, int]  # a tile's height and width, in tokens
    text: str  # what replaces the slot that a chat template leaves for the image


class ImageProcessor:
    """A checkpoint's image processor, with the user's `arguments` over its settings. It imports nothing until
    it is given an image, so text needs no Pillow."""

    library_class: ClassVar[str]
    # The special tokens by the tokenizer's name for each, with their usual spelling.
    spellings: ClassVar[dict[str, str]]
    defaults: ClassVar[dict[str, Any]] = {}  # where the checkpoint's settings are null

    def __init__(
        self, tokenizer: Any, config: Mapping[str, Any], read: ReadJson, arguments: Mapping[str, Any]
    ) -> None:
        self.config, self._read, self.arguments = config, read, dict(arguments)
        self.tokens = {
            name: str(getattr(tokenizer, name, None) or usual) for name, usual in self.spellings.items()
        }
        added = tokenizer.get_added_vocab()
        self.placeholder = self.tokens["image_token"]
        self.token_id: int | None = added.get(self.placeholder)
        self.special = [token for token in self.tokens.values() if token in added]
        cuts = [f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in self.special]
        self._inside_special = re.compile("|".join(cuts) or "(?!)")

    @property
    def slot(self) -> str:
        """The token that a chat template prints for an image, and that `Layout.text` replaces."""
        return self.placeholder

    @property
    def marker(self) -> str:
        """All that the family's own chat template prints for an image."""
        return self.slot

    @cached_property
    def settings(self) -> dict[str, Any]:
        stored = self._read(_WHOLE_FILE).get("image_processor") or self._read(_OWN_FILE)
        if not stored:
            raise UserError(f"The model has no {_OWN_FILE}, which images need. Add its base model's.")
        if "size" in self.arguments:  # Qwen's older keys would win over it
            stored = {key: value for key, value in stored.items() if key not in ("min_pixels", "max_pixels")}
        return self.defaults | {key: one for key, one in (stored | self.arguments).items() if one is not None}

    @cached_property
    def has_settings(self) -> bool:
        """Text trains without them. The first image is then refused."""
        with contextlib.suppress(UserError):
            return bool(self.settings)
        return False

    @cached_property
    def digest(self) -> str:
        """A hash of the settings. Checkpoints hold it in the images' keys, so no version may change it."""
        settings = {key: one for key, one in self.settings.items() if "processor" not in key}
        return hashlib.sha256(json.dumps([self.library_class, settings], sort_keys=True).encode()).hexdigest()

    @cached_property
    def library(self) -> Any:
        """transformers' image processor."""
        from huggingface_hub.dataclasses import validate_typed_dict
        from huggingface_hub.errors import StrictDataclassError

        pillow()
        kind, settings = getattr(importlib.import_module("transformers"), self.library_class), self.settings
        known = sorted(kind.valid_kwargs.__annotations__.keys() - _FIXED)
        if unknown := [key for key in self.arguments if key not in known]:
            raise UserError(f"model.processor can't set {unknown[0]}. {suggest(unknown[0], known)}")
        types = kind.valid_kwargs.__annotations__
        try:
            # Its check takes no 1 for 1.0, so those that are numbers are left to the processor.
            checked = {key: one for key, one in self.arguments.items() if "float" not in str(types[key])}
            validate_typed_dict(kind.valid_kwargs, checked)
            return kind(**copy.deepcopy(settings))
        except (StrictDataclassError, TypeError, ValueError) as error:
            raise UserError(f"model.processor: {' '.join(str(error).split())}") from None

    def check_is(self, models: "ImageProcessor | None") -> None:
        """Refuse a data set's processor that isn't the one that its model is asked and saved with."""
        if not models or (type(models), models.digest) != (type(self), self.digest):
            raise UserError(
                "The data set's images were prepared for another model, or with other processor settings. "
                "Give the data set model.tokenizer."
            )

    def layout(self, height: int, width: int) -> Layout:
        raise NotImplementedError

    def in_order(self, processed: Mapping[str, Any], layout: Layout) -> np.ndarray:
        """The processor's pixel values, reshaped or transposed so that each token's come together."""
        raise NotImplementedError

    def economical(self, height: int, width: int, is_slow: bool) -> dict[str, Any]:
        """The arguments that `init` writes for images up to this size. `is_slow` means on a CPU."""
        return {}

    def remark(self, file: ImageFile, tiles: int, note: Note) -> None:
        """Note for the summary if the image takes far more tokens than it needs."""

    def image(self, file: ImageFile, note: Note | None = None) -> Image:
        if self.token_id is None:
            raise UserError(f"The tokenizer has no token {self.placeholder} for images. Use the model's own.")
        try:
            layout = self.layout(file.height, file.width)
        except UserError:  # of the settings, so skipping the row wouldn't help
            raise
        except ValueError as error:
            size = f"{file.width} x {file.height}"
            raise BrokenRecord(f"the processor can't take its image of {size} pixels: {error}") from None
        if note:
            self.remark(file, layout.tiles, note)
        key = hashlib.sha256(f"{file.digest} {self.digest}".encode()).hexdigest()[:32]
        return Image(key, self.token_id, layout.tiles, layout.grid, partial(self._patches, file), file)

    def _patches(self, file: ImageFile) -> np.ndarray:
        """[tokens, values of a token], in float32."""
        layout, picture = self.layout(file.height, file.width), file.picture()
        try:
            patches = self.in_order(self.library(picture), layout)
            return patches.reshape(layout.tiles * math.prod(layout.grid), -1).astype(np.float32, copy=False)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The image processor fails on {file}: {error}. Check model.processor."
            ) from error

    def plain(self, text: str, files: Sequence[ImageFile] = ()) -> Piece:
        """Text outside a chat, with its images. Where it spells one of their tokens, that stays text."""
        fragments = self._inside_special.split(text)
        if not files:
            return fragments
        return self.expanded([[one.replace(IMAGE, self.marker) for one in fragments]], files)[0]

    def expanded(self, pieces: list[Piece], files: Sequence[ImageFile]) -> list[Piece]:
        """The text with each slot replaced by its image's tokens."""
        if (slots := sum(one.count(self.slot) for piece in pieces for one in piece)) != len(files):
            raise BrokenRecord(f"it has {len(files)} image(s), and the chat template prints {slots}")
        texts = (self.layout(file.height, file.width).text for file in files)
        return [[re.sub(re.escape(self.slot), lambda _: next(texts), one) for one in p] for p in pieces]

    def abridged(self, text: str) -> str:
        """For a reader: each run of placeholders as one, with their number."""
        one = self.placeholder
        return re.sub(f"(?:{re.escape(one)}){{2,}}", lambda run: f"{one}×{len(run[0]) // len(one)}", text)

    def save(self, folder: Path) -> None:
        """Write the files that the user's arguments change, over an export's copies of the checkpoint's."""
        if not self.arguments:
            return
        whole = self._read(_WHOLE_FILE) | self.beside_settings()
        whole |= {"image_processor": self.settings} if "image_processor" in whole else {}
        for name, content in ((_OWN_FILE, self.settings), (_WHOLE_FILE, whole)):
            if content:
                (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def beside_settings(self) -> dict[str, Any]:
        """The full processor's keys that follow from the image processor's."""
        return {}

    def in_vision_config(self) -> dict[str, Any]:
        """The keys of an export's `vision_config` that must change to agree with the settings."""
        return {}

    def vision_size(self, key: str, default: int) -> int:
        return (self.config.get("vision_config") or {}).get(key, default)

    def library_module(self) -> Any:
        return importlib.import_module(type(self.library).__module__)

    def require_resizing(self) -> None:
        if not self.library.do_resize:
            raise UserError("model.processor: this model's tower needs do_resize. Remove that key.")
