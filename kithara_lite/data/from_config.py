"""Build the training and evaluation data sets that a config describes."""

from functools import partial
from typing import Any

from kithara_lite.config.data_schema import USUAL_SEQ_LEN
from kithara_lite.config.schema import Config
from kithara_lite.data.datasets import (
    Dataset,
    PreferenceDataset,
    PromptDataset,
    SFTDataset,
    TextCompletionDataset,
)
from kithara_lite.data.shapes import Task
from kithara_lite.data.sources import locate
from kithara_lite.errors import UserError

LONGEST_AUTO_ROW = 16_384  # longer rows take so much memory that the user should ask for them

DATASETS: dict[Task, type[Dataset]] = {
    one._task: one for one in (SFTDataset, TextCompletionDataset, PreferenceDataset, PromptDataset)
}


def check_training_files(config: Config) -> None:
    """Quick, so that a mistyped name is refused before anything is downloaded."""
    if not config.data.train:
        raise UserError("data.train is not set. Give it a file of examples: data.train=mine.jsonl")
    for source in config.data.sources("train") + config.data.sources("eval"):
        locate(source.path)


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
        skip_broken=data.skip_broken,
        encoding=data.encoding,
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
        held_out = build(data.sources("eval"), splits=("validation", "test"))
    if train and data.max_examples:
        train = train.sample(data.max_examples, seed)
    if train and held_out:
        held_out = held_out.compared_with(train)
    if data.packing:
        return train and train.to_packed_dataset(), held_out and held_out.to_packed_dataset()
    return train, held_out
