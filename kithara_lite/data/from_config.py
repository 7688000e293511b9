"""Build the training and evaluation data sets that a config describes."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from kithara_lite import storage
from kithara_lite.config.data_schema import USUAL_SEQ_LEN, DataConfig, SourceConfig
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.columns import Task
from kithara_lite.data.datasets import (
    Dataset,
    PreferenceDataset,
    SFTDataset,
    TextCompletionDataset,
    UnpairedDataset,
)
from kithara_lite.data.processors import processor_of
from kithara_lite.data.prompt_dataset import PromptDataset
from kithara_lite.data.readers.image_files import named_files
from kithara_lite.data.readers.sources import SourceOpener, locate, read_records
from kithara_lite.data.records import BadRow, Notes
from kithara_lite.data.shapes import Shaper
from kithara_lite.errors import TemporaryError, UserError

LONGEST_AUTO_ROW = 16_384  # longer rows take so much memory that the user should ask for them
_ROWS_LOOKED_AT = 100  # of a source, for the name of an image
_COST_OF_IMAGE_ROWS = 256  # so that `plan` decodes a few thousand images at most
SPLITS = {"train": ("train",), "eval": ("validation", "test")}  # looked for, where a source names none

DATASETS: dict[Task, type[Dataset]] = {
    one.task: one
    for one in (SFTDataset, TextCompletionDataset, PreferenceDataset, UnpairedDataset, PromptDataset)
}


def check_training_files(config: Config) -> None:
    """Refuse a mistyped file name. It reads nothing, so it can come before any download."""
    if not config.data.train:
        raise UserError("data.train is not set. Give it a file of examples: data.train=mine.jsonl")
    for source in config.data.sources("train") + config.data.sources("eval"):
        locate(source.path)


def plain_opener(data: DataConfig, key: str) -> SourceOpener:
    """For looking at the rows of "train" or "eval", with no model."""
    return SourceOpener(Shaper("sft"), data.encoding, False, SPLITS[key], image_folder=data.image_folder)


def files_at_hand(data: DataConfig, key: str, source: SourceConfig) -> list[str]:
    """Those of a source, if they are on this machine."""
    return [] if storage.is_remote(source.path) else plain_opener(data, key).files(source.path)


def reading_cost(data: DataConfig, key: str, source: SourceConfig) -> int:
    """Of a byte of this local source, in bytes of text. Its rows may name images, which are decoded."""
    with contextlib.suppress(UserError):  # reading the data will say what is wrong
        rows = read_records(plain_opener(data, key).open(source), Notes())
        for record in itertools.islice(rows, 0 if data.images is False else _ROWS_LOOKED_AT):
            if any(named_files(record.row, record.folder)):
                return _COST_OF_IMAGE_ROWS
    return 1


def datasets_from_config(
    config: Config, tokenizer: Any, shape: Task, context: int = LONGEST_AUTO_ROW
) -> tuple[Dataset | None, Dataset | None]:
    """The training and evaluation data, as rows of the `shape` that the objective takes.

    With `data.seq_len: auto`, rows grow past the usual length if an example needs it, up to the model's
    `context`. A stream's longest example isn't known, so its rows don't.
    """
    if config.data.seq_len != "auto":
        return _read(config, tokenizer, shape, config.data.seq_len)
    limit = min(context, USUAL_SEQ_LEN if config.data.streaming else LONGEST_AUTO_ROW)
    datasets = _read(config, tokenizer, shape, limit, USUAL_SEQ_LEN)
    longest = max((int(one.column("length").max()) for one in datasets if one), default=1)
    longest += getattr(config.method, "max_new_tokens", 0) if shape == "prompts" else 0
    longest += toolbox.reset_tokens if (toolbox := config.method.toolbox) else 0
    for one in filter(None, datasets):
        one.max_seq_len = min(max(1 << (longest - 1).bit_length(), USUAL_SEQ_LEN), limit)
        one.has_auto_length = True
    return datasets


def _read(
    config: Config, tokenizer: Any, shape: Task, seq_len: int, split_text_at: int | None = None
) -> tuple[Dataset | None, Dataset | None]:
    data, seed = config.data, config.train.seed
    build = partial(
        DATASETS[shape],
        tokenizer=tokenizer,
        max_seq_len=seq_len,
        split_text_at=split_text_at,
        prompt=data.prompt,
        completion=data.completion,
        chat=bool(data.chat),
        chat_template=data.chat_template,
        chat_template_args=data.chat_template_args,
        fields=data.fields,
        images=data.images,
        images_in_chat=data.chat is not False,
        skip_broken=data.skip_broken,
        encoding=data.encoding,
        image_folder=data.image_folder,
        cache_dir=config.cache_dir,
    )
    train: Dataset | None = None
    held_out: Dataset | None = None
    if data.train:
        train = build(data.sources("train"), weights=data.weights, streaming=data.streaming)
    if isinstance(data.eval, float):
        if train is None:
            raise UserError("data.eval is a fraction of data.train, which isn't set. Set it, or name a file.")
        train, held_out = train.split(data.eval, seed)
    elif data.eval:
        held_out = build(data.sources("eval"), splits=SPLITS["eval"])
    # After the split, so that a conversation's turns stay on one side of it.
    train, held_out = (one and _as_asked(one, config) for one in (train, held_out))
    if train and data.max_examples:
        train = train.sample(data.max_examples, seed)
    if train and held_out:
        held_out = held_out.compared_with(train)
    if data.packing:
        return train and train.to_packed_dataset(), held_out and held_out.to_packed_dataset()
    return train, held_out


def _as_asked(dataset: Dataset, config: Config) -> Dataset:
    if isinstance(dataset, PromptDataset):
        return (dataset.every_turn() if config.data.every_turn else dataset).with_tools(config.method.toolbox)
    if config.data.every_turn:
        raise UserError(
            "data.every_turn is for GRPO and on-policy distillation, where the model writes the answers. "
            "Remove it."
        )
    return dataset


# The keys of `data` that say how a model is asked. They travel with it.
FORMAT_KEYS = ("prompt", "completion", "chat", "chat_template", "chat_template_args", "images")
_TEMPLATES = {"prompt", "completion"}  # together they describe one set of columns


def datasets_as_trained(
    config: Config,
    tokenizer: Any,
    shape: Task,
    trained: Mapping[str, Any],
    insisted: Collection[str] = FORMAT_KEYS,
    context: int = LONGEST_AUTO_ROW,
) -> tuple[Config, Dataset | None, Dataset | None]:
    """Read the data in the prompt format that the model was `trained` with, where the config sets none.

    Returns the config as it was applied, and its training and held-out data. `context` is the model's.
    """

    def read(changes: dict[str, Any]) -> tuple[Config, Dataset | None, Dataset | None]:
        settled = {} if processor_of(tokenizer) else {"chat": bool(config.data.chat)}  # or images decide
        data = config.data.model_copy(update=settled | changes)
        applied = config.model_copy(update={"data": data})
        result = applied, *datasets_from_config(applied, tokenizer, shape, context)
        if changes:
            say(f"Using what the model was trained with for {', '.join(f'data.{key}' for key in changes)}.")
        return result

    changes = format_changes(config.data, trained, insisted)
    if shape == "preference":
        changes.pop("completion", None)
    try:
        return read(changes)
    except UserError as error:
        if _TEMPLATES.isdisjoint(changes) or isinstance(error, TemporaryError | BadRow):
            raise
        try:
            result = read({key: value for key, value in changes.items() if key not in _TEMPLATES})
        except UserError as other:
            raise type(other)(f"{other}\nWith the model's own prompt template: {error}") from None
    say("This data doesn't fit the prompt template that the model was trained with, so that isn't used.")
    return result


def format_changes(data: DataConfig, trained: Mapping[str, Any], insisted: Collection[str]) -> dict[str, Any]:
    """The format settings to take from how a model was `trained`: all but those set and `insisted` on."""
    given = {key for key in insisted if getattr(data, key) not in (None, {})}
    given |= _TEMPLATES if given & _TEMPLATES else set()
    if any(one.prompt or one.completion or one.chat for one in data.sources("train") + data.sources("eval")):
        given |= {*_TEMPLATES, "chat"}
    taken = [key for key in FORMAT_KEYS if key in trained and key not in given]
    return {key: trained[key] for key in taken if trained[key] != getattr(data, key)}
