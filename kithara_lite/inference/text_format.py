"""How a model is asked, and where its answers end. Training changes both, and exports carry them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.data.chat.template import Template
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.from_config import format_changes
from kithara_lite.formats.source import ModelSource
from kithara_lite.inference.prompts import TextCodec


@dataclass(frozen=True)
class TextFormat:
    source: ModelSource
    data: DataConfig  # the config's, whose templates hold where the model has none of its own
    prompt_format: Mapping[str, Any]  # the `data` keys that made prompts of its training rows
    chat_template: Template | None = None  # the one that it was trained with here
    trained_stop_ids: tuple[int, ...] = ()
    trained_tokenizer: Any = None

    @property
    def tokenizer(self) -> Any:
        return self.source.tokenizer() if self.trained_tokenizer is None else self.trained_tokenizer

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.source.stop_token_ids() + self.trained_stop_ids))

    @property
    def trained_keys(self) -> dict[str, Any]:
        """The format as keys of `data`, where a null selects the trained chat template."""
        return {**self.prompt_format, **({"chat_template": None} if self.chat_template else {})}

    def codec(self, tokenizer: Any = None, insisted: Collection[str] = ()) -> TextCodec:
        """Between text and ids. The `insisted` keys of the config go over what the model was trained with."""
        data = self.data.model_copy(update={"train": None, "eval": None})
        return TextCodec(
            lambda: self.tokenizer if tokenizer is None else tokenizer,
            data.model_copy(update=format_changes(data, self.trained_keys, insisted)),
            self.chat_template,
        )

    def trained_on(self, dataset: Dataset) -> Self:
        """What earlier training taught still holds where this data has nothing to say."""
        return replace(
            self,
            prompt_format=dataset.prompt_format,
            chat_template=dataset.chat_template or self.chat_template,
            trained_stop_ids=tuple(dict.fromkeys((*dataset.stop_token_ids, *self.trained_stop_ids))),
            trained_tokenizer=dataset.tokenizer,
        )

    def notes(self) -> dict[str, Any]:
        """As a checkpoint stores it."""
        return {
            "chat_template": self.chat_template,
            "stop_ids": self.trained_stop_ids,
            "prompt_format": self.prompt_format,
        }

    def as_noted(self, notes: Mapping[str, Any]) -> Self:
        return replace(
            self,
            prompt_format=notes.get("prompt_format", {}),
            chat_template=notes["chat_template"],
            trained_stop_ids=tuple(notes["stop_ids"]),
        )
