"""The `data` section of the config."""

from typing import Annotated

from pydantic import Field, PositiveInt

from kithara_lite.config.section import Section


class DataConfig(Section):
    train: str | list[str] | None = None
    """A file, a glob, a list of them, or a hub data set."""
    eval: Annotated[float, Field(gt=0, lt=1)] | str | list[str] | None = Field(None, union_mode="left_to_right")
    """The same, or a fraction held out of `train`."""
    prompt: str | None = None
    """A template over the columns, such as `"Message: {text}\\nIntent:"`."""
    completion: str | None = None
    """A template over the columns, such as `" {category}"`."""
    chat: bool = False
    """Wrap prompt and completion as one exchange in the chat template."""
    chat_template: str | None = None
    """A Jinja file or a shipped name. Default: the tokenizer's."""
    seq_len: Annotated[int, Field(ge=2)] = 2048
    """Tokens in a row."""
    packing: bool = True
    """Put several examples in a row. They never see each other."""
    max_examples: PositiveInt | None = None
    """Train on a seeded sample of this many examples."""
