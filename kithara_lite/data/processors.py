"""Each family's `ImageProcessor`, and how a tokenizer is given its model's."""

import contextlib
import json
import math
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from kithara_lite.data.image_processor import ImageProcessor, Layout, ReadJson
from kithara_lite.data.readers.image_files import ImageFile
from kithara_lite.data.records import Note
from kithara_lite.errors import UserError

_ATTRIBUTE = "kithara_image_processor"  # of a tokenizer
_QWEN_PIXELS = 1024 * 1024  # what `init` allows an image: 1,024 tokens


class _Idefics3(ImageProcessor):
    library_class = "Idefics3ImageProcessorPil"
    spellings = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }

    @property
    def _edge(self) -> int:
        """Of a tile, in pixels."""
        return self.library.max_image_size["longest_edge"]

    @cached_property
    def _side(self) -> int:
        """Of a tile, in tokens."""
        patch, merge = self.vision_size("patch_size", 32), self.config.get("scale_factor", 2)
        if (patches := self._edge // patch) % merge or not patches:
            raise UserError(f"model.processor: max_image_size must be a multiple of {patch * merge} pixels.")
        return patches // merge

    def layout(self, height: int, width: int) -> Layout:
        size, rows, columns = self.library.size, 1, 1
        if self.library.do_image_splitting:
            if self.library.do_resize and size.longest_edge:
                resized = self.library_module().get_resize_output_image_size
                height, width = resized(_blank(height, width), size.longest_edge)
            elif self.library.do_resize:
                height, width = size.height, size.width
            # The longer side grows to whole tiles, and the other follows it and then does the same.
            along = math.ceil(max(height, width) / self._edge)
            edge, aspect = along * self._edge, width / height
            across = math.ceil(int(edge / aspect if width >= height else edge * aspect) / self._edge)
            if not across:
                raise ValueError("it is too narrow")
            rows, columns = (across, along) if width >= height else (along, across)
        fake, run = self.tokens["fake_image_token"], self.placeholder * self._side**2
        whole, grid = f"{fake}{self.tokens['global_image_token']}{run}{fake}", (self._side, self._side)
        if rows * columns == 1:
            return Layout(1, grid, whole)
        lines = (
            "".join(f"{fake}<row_{y + 1}_col_{x + 1}>{run}" for x in range(columns)) for y in range(rows)
        )
        return Layout(rows * columns + 1, grid, "\n".join([*lines, "", whole]))

    def in_order(self, processed: Mapping[str, Any], layout: Layout) -> np.ndarray:
        tiles, patch = np.asarray(processed["pixel_values"][0]), self.vision_size("patch_size", 32)
        return _cut_up(tiles, self._side, self.config.get("scale_factor", 2), patch)

    def economical(self, height: int, width: int, is_slow: bool) -> dict[str, Any]:
        edge = math.ceil(max(height, width) / self._edge) * self._edge
        if edge == self._edge or is_slow:
            return {"do_image_splitting": False, "size": {"longest_edge": self._edge}}
        return {"size": {"longest_edge": edge}} if edge < (self.library.size.longest_edge or 0) else {}

    def remark(self, file: ImageFile, tiles: int, note: Note) -> None:
        if tiles > 1 and max(file.height, file.width) <= self._edge:
            note(
                f"Rows with an image that fits one tile and is enlarged to {tiles}. With "
                f"model.processor.do_image_splitting=false it takes 1/{tiles} of the tokens"
            )

    def beside_settings(self) -> dict[str, Any]:
        return {"image_seq_len": self._side**2}


class _SmolVlm(_Idefics3):
    library_class = "SmolVLMImageProcessorPil"


class _Gemma3(ImageProcessor):
    library_class = "Gemma3ImageProcessorPil"
    spellings = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    defaults = {
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }

    @property
    def slot(self) -> str:
        return self.tokens["boi_token"]

    def layout(self, height: int, width: int) -> Layout:
        self.require_resizing()
        edge, size = self.vision_size("image_size", 224), self.library.size
        if (size.height, size.width) != (edge, edge):
            raise UserError(f"model.processor: this model's tower takes only a size of {edge} x {edge}.")
        side, crops = math.isqrt(self.config.get("mm_tokens_per_image", 256)), 0
        text = f"\n\n{self.slot}{self.placeholder * side**2}{self.tokens['eoi_token']}\n\n"
        if self.library.do_pan_and_scan:
            limits = {key: self.settings[key] for key in self.defaults}
            crops = len(self.library.pan_and_scan(_blank(height, width), **limits))
        if crops:  # the model was trained on these words
            lead = f"Here is the original image {text} and here are some crops to help you see better "
            text = lead + " ".join([text] * crops)
        return Layout(1 + crops, (side, side), text)

    def in_order(self, processed: Mapping[str, Any], layout: Layout) -> np.ndarray:
        tiles, patch, side = (
            np.asarray(processed["pixel_values"]),
            self.vision_size("patch_size", 16),
            layout.grid[0],
        )
        return _cut_up(tiles, side, tiles.shape[-1] // patch // side, patch)


class _Gemma4(ImageProcessor):
    library_class = "Gemma4ImageProcessorPil"
    spellings = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    tokens_key = "default_output_length"  # of config.json, by which vLLM counts an image's placeholders

    def layout(self, height: int, width: int) -> Layout:
        self.require_resizing()
        patch, merge = self.library.patch_size, self.library.pooling_kernel_size
        most = self.library.max_soft_tokens * merge**2
        size = self.library_module().get_aspect_ratio_preserving_size(height, width, patch, most, merge)
        rows, columns = (pixels // (patch * merge) for pixels in size)
        text = self.tokens["boi_token"] + self.placeholder * (rows * columns) + self.tokens["eoi_token"]
        return Layout(1, (rows, columns), text)

    def in_order(self, processed: Mapping[str, Any], layout: Layout) -> np.ndarray:
        (rows, columns), merge = layout.grid, self.library.pooling_kernel_size
        unpadded = processed["pixel_values"][0][: rows * columns * merge**2]
        return unpadded.reshape(rows, merge, columns, merge, -1).swapaxes(1, 2)

    def economical(self, height: int, width: int, is_slow: bool) -> dict[str, Any]:
        needed = height * width / (self.library.patch_size * self.library.pooling_kernel_size) ** 2
        enough = [count for count in (70, 140) if needed <= count < self.library.max_soft_tokens]
        return {"max_soft_tokens": enough[0]} if enough else {}

    def in_vision_config(self) -> dict[str, Any]:
        tokens = self.settings.get("max_soft_tokens") if self.has_settings else None
        return {} if tokens in (None, self.vision_size(self.tokens_key, 280)) else {self.tokens_key: tokens}


class _Gemma4Unified(_Gemma4):
    """Its own image processor needs torchvision. That resizes as Gemma 4's does, and then makes each token's
    patches into one large patch."""

    tokens_key = "num_soft_tokens"

    def in_order(self, processed: Mapping[str, Any], layout: Layout) -> np.ndarray:
        patches = super().in_order(processed, layout)
        return patches.reshape(*patches.shape[:4], self.library.patch_size, -1).swapaxes(3, 4)


class _Qwen(ImageProcessor):
    library_class = "Qwen2VLImageProcessorPil"
    spellings = {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }

    @property
    def marker(self) -> str:
        return self.tokens["vision_start_token"] + self.slot + self.tokens["vision_end_token"]

    def layout(self, height: int, width: int) -> Layout:
        self.require_resizing()
        step, size = self.library.patch_size * self.library.merge_size, self.library.size
        if not (size.shortest_edge and size.longest_edge):
            raise UserError("model.processor: size needs shortest_edge and longest_edge. Or give max_pixels.")
        resized = self.library_module().smart_resize(
            height, width, step, size.shortest_edge, size.longest_edge
        )
        rows, columns = (pixels // step for pixels in resized)
        return Layout(1, (rows, columns), self.placeholder * (rows * columns))

    def in_order(self, processed: Mapping[str, Any], layout: Layout) -> np.ndarray:
        return processed["pixel_values"]

    def economical(self, height: int, width: int, is_slow: bool) -> dict[str, Any]:
        is_large = min(height * width, self.library.size.longest_edge) > _QWEN_PIXELS
        return {"max_pixels": _QWEN_PIXELS} if is_large else {}


# By the `model_type` of the whole config.json.
PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": _Idefics3,
    "smolvlm": _SmolVlm,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4Unified,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), _Qwen),
}


def attach_processor(
    tokenizer: Any, config: Mapping[str, Any], read: ReadJson, arguments: Mapping[str, Any]
) -> None:
    """The processor travels with the tokenizer, since that is all that a data set is given of its model."""
    kind = PROCESSORS.get(str(config.get("model_type")))
    if arguments and not kind:
        raise UserError("model.processor is set, and this model takes no images here. Remove it.")
    processor = kind(tokenizer, config, read, arguments) if kind else None
    if processor and arguments:
        try:  # wrong ones are refused now, and not only at the first image
            processor.layout(224, 224)
        except UserError:
            raise
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"model.processor doesn't work on an image ({error!r}). Correct it.") from error
    setattr(tokenizer, _ATTRIBUTE, processor)


def processor_of(tokenizer: Any) -> ImageProcessor | None:
    """None for a model of text alone. A tokenizer that the user loaded has the one that lies beside it."""
    if not hasattr(tokenizer, _ATTRIBUTE):
        name = getattr(tokenizer, "name_or_path", "")
        attach_processor(tokenizer, _read_beside(name, "config.json", True), partial(_read_beside, name), {})
    return getattr(tokenizer, _ATTRIBUTE)


def _read_beside(model: str, name: str, is_cached: bool = False) -> dict[str, Any]:
    from transformers.utils import cached_file

    with contextlib.suppress(OSError, ValueError):
        if model and (path := cached_file(model, name, local_files_only=is_cached)):
            return json.loads(Path(path).read_bytes())
    return {}


def _blank(height: int, width: int) -> np.ndarray:
    """[3, height, width] that takes no memory, for functions that read only an image's shape."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


def _cut_up(tiles: np.ndarray, side: int, merge: int, patch: int) -> np.ndarray:
    """[tiles, 3, pixels, pixels] -> [tiles, side, side, merge, merge, 3, patch, patch]. A margin that fills
    no patch is left out, as by the tower's convolution."""
    edge = side * merge * patch
    split = tiles[..., :edge, :edge].reshape(-1, 3, side, merge, patch, side, merge, patch)
    return split.transpose(0, 2, 5, 3, 6, 1, 4, 7)
