"""Data is read as the model was trained to see it, where the config doesn't say otherwise."""

from collections.abc import Collection, Mapping
from typing import Any

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.from_config import LONGEST_AUTO_ROW, datasets_from_config
from kithara_lite.data.records import BadRow
from kithara_lite.data.shapes import Task
from kithara_lite.errors import TemporaryError, UserError

# The keys of `data` that say how a model is asked. They travel with it.
FORMAT_KEYS = ("prompt", "completion", "chat", "chat_template", "chat_template_args")
_TEMPLATES = {"prompt", "completion"}  # together they describe one set of columns


def datasets_as_trained(
    config: Config,
    tokenizer: Any,
    shape: Task,
    trained: Mapping[str, Any],
    insisted: Collection[str] = FORMAT_KEYS,
    context: int = LONGEST_AUTO_ROW,
) -> tuple[Config, Dataset | None, Dataset | None]:
    """The config as it was applied, and its training and held-out data. `context` is the model's."""

    def read(changes: dict[str, Any]) -> tuple[Config, Dataset | None, Dataset | None]:
        data = config.data.model_copy(update={"chat": bool(config.data.chat)} | changes)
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
    """The values of FORMAT_KEYS that a model was `trained` with, but for those set and `insisted` on."""
    given = {key for key in insisted if getattr(data, key) not in (None, {})}
    given |= _TEMPLATES if given & _TEMPLATES else set()
    if any(one.prompt or one.completion or one.chat for one in data.sources("train") + data.sources("eval")):
        given |= {*_TEMPLATES, "chat"}
    taken = [key for key in FORMAT_KEYS if key in trained and key not in given]
    return {key: trained[key] for key in taken if trained[key] != getattr(data, key)}
