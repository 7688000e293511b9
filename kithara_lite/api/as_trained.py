"""Data is read as the model was trained to see it, where the config doesn't say otherwise."""

import copy
from collections.abc import Collection
from typing import Any

from kithara_lite.api.model import FORMAT_KEYS, Model
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.from_config import datasets_from_config
from kithara_lite.errors import UserError


def datasets_as_trained(
    model: Model, config: Config, insisted: Collection[str] = FORMAT_KEYS
) -> tuple[Config, Dataset | None, Dataset | None]:
    """The config as it was applied, and its training and held-out data.

    Of FORMAT_KEYS, the config's own value stands where it has one and the key is `insisted` on.
    """
    tokenizer = copy.copy(model.tokenizer)
    tokenizer.chat_template = model._chat_template or tokenizer.chat_template
    taken = model._trained_format(config.data, insisted)
    if config.train.objective != "sft":
        taken.pop("completion", None)

    def read(changes: dict[str, Any]) -> tuple[Config, Dataset | None, Dataset | None]:
        settled = {"chat": bool(config.data.chat)} | changes
        applied = config.model_copy(update={"data": config.data.model_copy(update=settled)})
        result = applied, *datasets_from_config(applied, tokenizer)
        if changes:
            say(f"Using what the model was trained with for {', '.join(f'data.{key}' for key in changes)}.")
        return result

    others = {key: value for key, value in taken.items() if key not in ("prompt", "completion")}
    try:
        return read(taken)
    except UserError:
        if others == taken:
            raise
    result = read(others)
    say("This data doesn't fit the prompt template that the model was trained with, so that isn't used.")
    return result
