"""Build the training and evaluation data sets that a config describes."""

from functools import partial
from typing import Any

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
    config: Config, tokenizer: Any, shape: Task
) -> tuple[Dataset | None, Dataset | None]:
    """The training and evaluation data, as rows of the `shape` that the objective takes."""
    data, seed = config.data, config.train.seed
    build = partial(
        DATASETS[shape],
        tokenizer=tokenizer,
        max_seq_len=data.seq_len,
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
