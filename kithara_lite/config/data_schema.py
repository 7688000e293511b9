"""The `data` section of the config."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from kithara_lite.config.section import Section


class DataConfig(Section):
    train: str | list[str] | None = None
    """A file, a glob, a list of them, or a hub data set."""
    eval: Annotated[float, Field(gt=0, lt=1)] | str | list[str] | None = Field(
        default=None, union_mode="left_to_right"
    )
    """The same, or a fraction held out of `train`."""
    prompt: str | None = None
    """A template over the columns, such as `"Message: {text}\\nIntent:"`."""
    completion: str | None = None
    """A template over the columns, such as `" {category}"`."""
    chat: bool = False
    """Wrap prompt and completion as one exchange in the chat template."""
    chat_template: str | None = None
    """A Jinja file or a shipped name. Default: the tokenizer's."""
    chat_template_args: dict[str, bool | int | str] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    seq_len: Annotated[int, Field(ge=2)] = 2048
    """Tokens in a row."""
    packing: bool = True
    """Put several examples in a row. They never see each other."""
    max_examples: PositiveInt | None = None
    """Train on a seeded sample of this many examples."""
    weights: list[PositiveFloat] | None = None
    """Each entry of `train`'s share of the examples. Entries are repeated to reach it, and none is cut."""
    streaming: bool = False
    """Tokenise `train` during the run, for a corpus too large to tokenise first. Needs `train.steps`."""
    skip_broken: bool = False
    """Leave out and count the records that can't be used, instead of stopping at the first."""
    encoding: str | None = None
    """The files' encoding, such as `shift_jis`. Default: UTF-8, UTF-16 or Windows-1252, as detected."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        entries = len(self.train) if isinstance(self.train, list) else 1
        if self.weights is not None and len(self.weights) != entries:
            raise ValueError(f"data.weights needs one number for each of the {entries} entries of data.train")
        if self.streaming and (self.max_examples or isinstance(self.eval, float)):
            raise ValueError(
                "data.streaming can't go with data.max_examples or a fraction as data.eval, which need all "
                "the examples first. Set train.steps, and name a file as data.eval"
            )
        return self
