"""The `data` section of the config."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from kithara_lite.config.section import Section

USUAL_SEQ_LEN = 2048


class SourceConfig(Section):
    path: str
    """A file, a glob or a hub data set."""
    prompt: str | None = None
    """In place of `data.prompt`, for this source."""
    completion: str | None = None
    """In place of `data.completion`."""
    chat: bool | None = None
    """In place of `data.chat`."""
    encoding: str | None = None
    """In place of `data.encoding`."""
    image_folder: str | None = None
    """In place of `data.image_folder`."""
    weight: PositiveFloat | None = None
    """Its share of the examples, as in `data.weights`. Beside it, an entry with no weight has 1."""


class DataConfig(Section):
    train: str | list[str | SourceConfig] | None = None
    """A file, a glob, a hub data set, or a list. An entry may be a mapping with its own templates."""
    eval: Annotated[float, Field(gt=0, lt=1)] | str | list[str | SourceConfig] | None = Field(
        default=None, union_mode="left_to_right"
    )
    """The same, or a fraction held out of `train`."""
    prompt: str | None = None
    """A template over the columns, such as `"Message: {text}\\nIntent:"`."""
    completion: str | None = None
    """A template over the columns, such as `" {category}"`."""
    chat: bool | None = None
    """Wrap prompt and completion as one chat exchange. Default: as the model was trained, else only for rows
    with images."""
    chat_template: str | None = None
    """A Jinja file or a shipped name. Default: the tokenizer's."""
    chat_template_args: dict[str, bool | int | str] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    every_turn: bool = False
    """Where the model writes the answers, each assistant's turn of a conversation gives a prompt, and not
    only the last."""
    fields: list[str] = Field(default_factory=list)
    """Numeric columns that a custom loss or objective finds in `batch`: a number a row, or a list beside
    `input_ids`."""
    images: str | Literal[False] | None = None
    """The column of images. Default: `image` or `images`, also with `_path`. `false` leaves it out."""
    image_folder: str | None = None
    """Where images' paths start. Default: the folder of the file that names them."""
    seq_len: Literal["auto"] | Annotated[int, Field(ge=2)] = "auto"
    """The most tokens in a row; longer examples are cut. `auto` holds the longest example, up to 16,384
    tokens and the model's context, and splits plain text at 2,048."""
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
    """The files' encoding, such as `shift_jis`. Default: detected, and named in the summary."""

    @property
    def first_seq_len(self) -> int:
        """As it was given. `auto` starts from the usual length, until there is data."""
        return USUAL_SEQ_LEN if self.seq_len == "auto" else self.seq_len

    def sources(self, key: str) -> list[SourceConfig]:
        """The entries of "train" or "eval", each as a mapping. A fraction has none."""
        value = getattr(self, key)
        entries = value if isinstance(value, list) else [value] if value and isinstance(value, str) else []
        return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]

    def with_paths(self, change: Callable[[str, int, str], str]) -> Self:
        """A copy in which each path of `train` and `eval` is `change(key, position in its list, path)`."""

        def changed(key: str, value: Any, position: int = 0) -> Any:
            if isinstance(value, list):
                return [changed(key, entry, position) for position, entry in enumerate(value)]
            if isinstance(value, SourceConfig):
                return value.model_copy(update={"path": change(key, position, value.path)})
            return change(key, position, value) if isinstance(value, str) else value

        return self.model_copy(update={key: changed(key, getattr(self, key)) for key in ("train", "eval")})

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        entries = len(self.train) if isinstance(self.train, list) else 1
        if self.weights is not None and len(self.weights) != entries:
            raise ValueError(f"data.weights needs one number for each of the {entries} entries of data.train")
        if self.weights is not None and any(source.weight for source in self.sources("train")):
            raise ValueError("data.weights and an entry's own weight say the same thing. Keep one of them")
        if self.streaming and (self.max_examples or isinstance(self.eval, float)):
            raise ValueError(
                "data.streaming can't go with data.max_examples or a fraction as data.eval, which need all "
                "the examples first. Set train.steps, and name a file as data.eval"
            )
        return self
