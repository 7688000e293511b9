"""Recognise a row's shape from its columns' names: which column holds which part of an example."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from kithara_lite.config.objectives import USUAL_OBJECTIVES
from kithara_lite.data.chat.messages import count_image_parts
from kithara_lite.data.example import check_field_name
from kithara_lite.data.readers.cells import field_columns, find_column, listed, template_fields
from kithara_lite.data.readers.image_files import listed_images
from kithara_lite.data.records import BrokenRecord, WrongColumns, column_key, is_missing
from kithara_lite.errors import UserError, suggest

Task = Literal["sft", "text", "preference", "unpaired", "prompts"]

LABEL = "label"  # the field of an unpaired preference: 1 for a desirable answer, and 0 for an undesirable one
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_TOKEN_PARTS = ["input_ids", "labels", "attention_mask", *MASKS, "position_ids", "seq_lengths"]
# For each part of an example, the columns that can hold it. The first one found is taken.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "input"),
    "completion": ("completion", "answer", "response", "output", "solution", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    LABEL: ("kto_tag", LABEL),
    "text": ("text", "content"),
    **{part: (part,) for part in _TOKEN_PARTS},
}
IMAGE_COLUMNS = ("images", "image", "image_paths", "image_path")
BESIDE_MESSAGES = ["system", "tools", "chat_template_kwargs", "images"]
# Beside `text`, any other column may be a label that the user means to teach, so we ask.
_METADATA = re.compile(
    r"(.*_)?(id|idx|index|url|meta|metadata|source|title|author|date|timestamp|dump|path|count|score)"
    r"|language|lang|license|unnamed.*"
)


class RowLayout(NamedTuple):
    shape: Literal["messages", "prompt", "alpaca", "text", "tokens"]
    columns: dict[str, Any]  # a part of the example -> the row's own column
    in_templates: dict[str, Any]  # a name in a template's braces -> the row's own column
    numeric: dict[str, Any]  # a field of the example -> the row's own column
    unused: tuple[Any, ...]


@dataclass(frozen=True)
class ColumnRules:
    """How a source's columns are read. It is hashable, so that each set of them is recognised only once."""

    task: Task
    prompt: str | None = None
    completion: str | None = None
    chat: bool | None = False  # None: for rows with a column of images, if there is a chat template
    has_template: bool = False
    mapping: tuple[tuple[str, str], ...] = ()
    fields: tuple[str, ...] = ()  # the numeric columns that a loss is to find in its batch
    trains_on_messages: bool = False  # then the messages are the prompt, even beside a prompt column
    images: str | bool | None = None  # their column, if it has no usual name. False leaves any column out
    sees: bool = False  # whether the model takes images

    def __post_init__(self) -> None:
        for ours, _ in self.mapping:
            if ours not in (known := [*COLUMNS, "answer"]):
                raise UserError(
                    f"column_mapping has the key {ours}. It maps our name to your column, as in "
                    f'{{"prompt": "question"}}. {suggest(ours, known)}'
                )
        for name in self.fields:
            check_field_name(name)
        if self.task == "prompts" and self.fields:
            raise UserError(
                "data.fields doesn't apply to prompts, whose rewards get every column. Remove it."
            )
        if self.task == "text" and (self.prompt or self.chat):
            raise UserError("Plain text has no prompt and isn't chat. Use SFTDataset for those.")
        if self.task == "preference" and self.completion is not None:
            raise UserError(
                "data.completion doesn't apply to preference pairs, which are chosen and rejected."
            )
        if self.completion is not None and not any(map(template_fields, (self.prompt, self.completion))):
            raise UserError('data.prompt and data.completion name no column. Write one in braces: "{text}".')

    def settings(self) -> tuple[Any, ...]:
        """For the token cache's key. Those of images are left out where they change nothing."""
        return astuple(self)[: None if self.sees or self.images is not None else -2]

    def image_column(self, row: Any) -> Any:
        """The name of the row's column of images, if it has one. Of several, the first that isn't empty."""
        columns = self._image_columns(row)
        filled = (one for one in columns if columns[1:] and _entries(row[one]))
        return next(filled, next(iter(columns), None))

    def _image_columns(self, row: Any) -> tuple[Any, ...]:
        is_read = isinstance(row, Mapping) and self.images is not False and self.task != "text"
        return _image_columns(self.images, tuple(row)) if is_read else ()

    def column_images(self, row: Any) -> list[Any]:
        """The entries of that column. One that a template prints is text, and has none."""
        printed = map(column_key, template_fields(self.prompt) + template_fields(self.completion))
        if (column := self.image_column(row)) is None or column_key(column) in printed:
            return []
        return _entries(row[column])

    def image_count(self, row: Any) -> int:
        """How many images the model would be shown, found without reading the row."""
        if not (self.sees and isinstance(row, Mapping)):
            return 0
        return len(self.column_images(row)) or sum(map(count_image_parts, row.values()))

    def knows_columns(self, columns: list[str]) -> bool:
        try:
            return bool(_recognise(self, tuple(columns)))
        except BrokenRecord:
            return False

    def layout(self, row: Mapping[Any, Any]) -> RowLayout:
        present = tuple(name for name, value in row.items() if not is_missing(value))
        if self.sees and (empty := [one for one in self._image_columns(row) if not listed_images(row[one])]):
            present = tuple(name for name in present if name not in empty)
        try:
            return _recognise(self, present)
        except WrongColumns:
            if len(present) == len(row) or not self.knows_columns(list(row)):
                raise
        missing = listed(name for name in row if name not in present)
        raise BrokenRecord(
            f"its columns ({listed(present)}) aren't enough, with {missing} missing (null or NaN)"
        )


@lru_cache(maxsize=256)
def _image_columns(named: str | bool | None, names: tuple[Any, ...]) -> tuple[Any, ...]:
    by_key = {column_key(name): name for name in names}
    keys = [column_key(named)] * isinstance(named, str) + [*IMAGE_COLUMNS]
    return tuple(by_key[key] for key in keys if key in by_key)


def _entries(cell: Any) -> list[Any]:
    try:
        return listed_images(cell)
    except BrokenRecord:  # looking for the image reports it
        return [cell]


@lru_cache(maxsize=256)
def _recognise(rules: ColumnRules, names: tuple[Any, ...]) -> RowLayout:
    by_key = {column_key(name): name for name in names}
    if len(by_key) < len(names):
        raise BrokenRecord(f"two of its columns differ only in case or spacing: {listed(names)}")
    found = {part: by_key[key] for part, keys in COLUMNS.items() for key in reversed(keys) if key in by_key}
    for ours, theirs in rules.mapping:
        found["completion" if ours == "answer" else ours] = find_column(theirs, by_key, "column_mapping")
    numeric = {name: find_column(name, by_key, "data.fields") for name in rules.fields}
    fields: dict[str, Any] = {}
    for part, template in (("prompt", rules.prompt), ("completion", rules.completion)):
        if template is not None:
            found.pop(part, None)
            is_optional = (rules.task, part) == ("prompts", "completion")
            with contextlib.suppress(*[WrongColumns] * is_optional):
                fields |= field_columns(template, by_key, f"data.{part}")

    free = {key: name for key, name in by_key.items() if name not in fields.values()}
    if rules.sees and (images := rules.image_column(dict.fromkeys(free.values()))) is not None:
        found = _with_images(rules, found | {"images": images}, free)

    others = {key: name for key, name in by_key.items() if name not in numeric.values()}
    shape, parts = _choose_shape(rules, found, others)
    if rules.task == "unpaired":
        if LABEL not in found:
            raise WrongColumns(_nothing_fits(rules.task, [str(name) for name in names]))
        parts = [*parts, LABEL]
    if "history" in parts and shape == "prompt" and fields:
        # Templates say what the prompt holds. A history still leads a chat, unless they print it themselves.
        parts = [
            part
            for part in parts
            if part != "history" or (rules.chat and found.get(part) not in fields.values())
        ]
    columns = {part: found[part] for part in parts if part in found}
    used = [*columns.values(), *fields.values(), *numeric.values()]
    return RowLayout(shape, columns, fields, numeric, tuple(name for name in names if name not in used))


def _with_images(rules: ColumnRules, found: dict[str, Any], by_key: dict[str, Any]) -> dict[str, Any]:
    """Beside an image, a column named text is its caption, or the question if there is an answer too."""
    if "messages" in found:
        return found
    if rules.task in ("sft", "prompts") and rules.completion is None and "completion" not in found:
        caption = by_key.get("caption", by_key.get("text"))
        return found if caption is None else found | {"completion": caption}
    return {"prompt": by_key["text"]} | found if "text" in by_key and rules.prompt is None else found


def _choose_shape(rules: ColumnRules, found: dict[str, Any], by_key: dict[str, Any]) -> tuple[Any, list[str]]:
    """The shape of rows with these columns, and the parts of an example that it reads."""
    templated = rules.prompt is not None or rules.completion is not None
    mapped = dict(rules.mapping)
    is_shown = "images" in found and found.keys().isdisjoint(["messages", "input_ids"])
    has_prompt = bool(rules.prompt) or "prompt" in found or is_shown
    only_asks = rules.task == "prompts"
    is_pair = rules.task == "preference" or (only_asks and found.keys() >= {"chosen", "rejected"})
    answers = ["chosen", "rejected"] if is_pair else ["completion"]
    has_answer = rules.completion is not None or all(part in found for part in answers)
    has_tokens = "input_ids" in found and not templated and rules.task != "preference"
    if has_tokens and "input_ids" in mapped:
        return "tokens", _TOKEN_PARTS
    if rules.task == "text":
        if rules.completion is not None or "text" in found:
            return "text", ["text"]
    elif not is_pair and "messages" in found and not templated and "prompt" not in mapped:
        return "messages", ["messages", *answers * only_asks, *BESIDE_MESSAGES]
    elif has_prompt and (has_answer or only_asks):
        if column_key(found.get("prompt")) == "instruction" and "prompt" not in mapped:
            return "alpaca", ["prompt", *answers, "input", "history", *BESIDE_MESSAGES]
        return "prompt", ["prompt", *answers, *mapped.keys() & {"input"}, "history", *BESIDE_MESSAGES]
    elif has_answer and is_pair:
        return "messages" if "messages" in found else "prompt", ["messages", *answers, *BESIDE_MESSAGES]
    elif only_asks and "text" in found:
        return "text", ["text", *answers, *BESIDE_MESSAGES]
    elif rules.task == "sft" and not rules.chat and not rules.prompt:
        others = [key for key, name in by_key.items() if name != found.get("text")]
        only_text = "text" in mapped or ("text" in found and all(map(_METADATA.fullmatch, others)))
        if rules.completion is not None or only_text:
            return "text", [] if templated else ["text"]
    if has_tokens:  # last, so a row that also has its text is read from that
        return "tokens", _TOKEN_PARTS
    if is_shown and rules.task == "sft":
        answer = [name for name in by_key.values() if name != found["images"]] or ["COLUMN"]
        raise WrongColumns(
            f"its columns ({listed(by_key.values())}) have an image and no answer. Say what to train on:\n"
            f'  data:\n    prompt: "What is this?"\n    completion: "{{{answer[-1]}}}"'
        )
    raise WrongColumns(_nothing_fits(rules.task, [str(name).strip() for name in by_key.values()]))


def _nothing_fits(task: Task, names: list[str]) -> str:
    problem = f"its columns ({listed(names)}) aren't a known shape"
    if task == "preference":
        return f"{problem}. A preference pair needs prompt, chosen and rejected"
    if task == "unpaired":
        return f"{problem}. A row needs a prompt and a completion, or messages, and a column named label"
    if task == "prompts":
        return f'{problem}. Say what to ask, for example: data.prompt="{{{(names or ["..."])[0]}}}"'
    if task == "text":
        return f'{problem}. Name the one with the text: column_mapping={{"text": "{(names or ["..."])[0]}"}}'
    if {"chosen", "rejected"} <= set(map(column_key, names)):
        return (
            f"{problem} for sft. For preference pairs, set train.objective={USUAL_OBJECTIVES['preference']}"
        )
    useful = [name for name in names if not re.fullmatch(r"(.*_)?id|unnamed.*", column_key(name))]
    if len(useful) < 2:
        return (
            f"{problem}. A row needs a prompt and a completion, or messages, or text; null counts as missing"
        )
    first, last = useful[0], useful[-1]
    return (
        f"{problem}. Say what to train on, for example:\n"
        f'  data:\n    prompt: "{{{first}}}\\n{last}:"\n    completion: " {{{last}}}"\n'
        f'For plain text, set only completion: "{{{first}}}"'
    )
