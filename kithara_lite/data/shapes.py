"""Recognise what kind of row this is, and make the example that it stands for."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self

from kithara_lite.config.objectives import USUAL_FOR_PAIRS
from kithara_lite.data.exchanges import Exchange, Question
from kithara_lite.data.readers.cells import (
    as_text,
    field_columns,
    fill,
    find_column,
    listed,
    plain,
    template_fields,
)
from kithara_lite.data.records import (
    BrokenRecord,
    Example,
    Note,
    Text,
    WrongColumns,
    column_key,
    excerpt,
    is_missing,
    note_media,
    unused,
)
from kithara_lite.errors import UserError, suggest

Task = Literal["sft", "text", "preference", "prompts"]

# For each part of an example, the columns that can hold it. The first one found is taken.
_COLUMNS = {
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
    "text": ("text", "content"),
}
EXPECTED_FROM = "Rows whose expected answer is"
_BESIDE_MESSAGES = ["system", "tools", "chat_template_kwargs"]
_VERDICTS = ("label", "kto_tag")  # false marks a bad answer, in data for unpaired preferences
# Beside `text`, any other column may be a label that the user means to teach, so we ask.
_METADATA = re.compile(
    r"(.*_)?(id|idx|index|url|meta|metadata|source|title|author|date|timestamp|dump|path|count|score)"
    r"|language|lang|license|unnamed.*"
)


class _Layout(NamedTuple):
    shape: Literal["messages", "prompt", "alpaca", "text"]
    columns: dict[str, Any]  # a part of the example -> the row's own column
    fields: dict[str, Any]  # a template's field -> the row's own column
    unused: tuple[Any, ...]


@dataclass(frozen=True)
class Shaper:
    """Makes examples from rows. It is hashable, so that a set of columns is recognised only once."""

    task: Task
    prompt: str | None = None
    completion: str | None = None
    chat: bool = False
    has_template: bool = False
    mapping: tuple[tuple[str, str], ...] = ()
    trains_on_messages: bool = False  # so they are what is asked, even beside a prompt column

    def __post_init__(self) -> None:
        for ours, _ in self.mapping:
            if ours not in (known := [*_COLUMNS, "answer"]):
                raise UserError(
                    f"column_mapping has the key {ours}. It maps our name to your column, as in "
                    f'{{"prompt": "question"}}. {suggest(ours, known)}'
                )
        if self.task == "text" and (self.prompt or self.chat):
            raise UserError("Plain text has no prompt and isn't chat. Use SFTDataset for those.")
        if self.task == "preference" and self.completion is not None:
            raise UserError(
                "data.completion doesn't apply to preference pairs, which are chosen and rejected."
            )
        if self.completion is not None and not template_fields(self.prompt) + template_fields(
            self.completion
        ):
            raise UserError('data.prompt and data.completion name no column. Write one in braces: "{text}".')

    def for_prompts(self) -> Self:
        """One that asks what this one trains the answers to."""
        return self if self.task == "prompts" else replace(self, task="prompts", trains_on_messages=True)

    def knows_columns(self, columns: list[str]) -> bool:
        try:
            return bool(_recognise(self, tuple(columns)))
        except BrokenRecord:
            return False

    def examples(self, row: Any, note: Note) -> list[Example]:
        """The row's example, or two for a preference pair. Notes each column that they don't use."""
        if isinstance(row, BrokenRecord):
            raise row
        if isinstance(row, Text):
            if self.task == "preference":
                raise UserError("Preference pairs need prompt, chosen and rejected, and this is plain text.")
            return [row]
        layout, cells = self._cells(row, note)
        examples = self._read(layout.shape, cells, note)
        left = [layout.columns[part] for part in cells if part in layout.columns]
        for column in layout.unused + tuple(one for one in left if one not in layout.fields.values()):
            if self.task == "sft" and self.completion is None and column_key(column) in _VERDICTS:
                _refuse_bad_answer(column, row[column])
            note(unused("column", column))
        return examples

    def question(self, row: Any, note: Note) -> Question:
        """The row as a prompt. No column goes unused, as rewards are given them all."""
        if isinstance(row, BrokenRecord):
            raise row
        if isinstance(row, Text):
            raise UserError("Plain text has no prompts to answer. Give rows, with a column named prompt.")
        layout, cells = self._cells(row, note)
        if layout.shape == "text":
            cells["prompt"] = cells.pop("text")
        has_answer = isinstance(plain(answer := cells.get("completion")), str | int | float)
        question = self._exchange(layout.shape, dict(cells), note).question()
        passed_over = [
            f"the column {one}" for one in layout.unused if column_key(one) in _COLUMNS["completion"]
        ]
        if "messages" in cells:  # they may be another model's attempt, beside the task's own columns
            own = self._own_prompt(row, layout, question)
            if own is not None:
                note("Rows that are asked their prompt column, and not their messages")
                beside = {part: cells[part] for part in _BESIDE_MESSAGES if part in cells}
                asked = Exchange(beside | {"prompt": own}, note, True, False, self.has_template).question()
                question = asked._replace(expected=question.expected)
            if has_answer and (expected := as_text(answer, "the answer")) not in ("", question.expected):
                passed_over.insert(0, "their last message")
                question = question._replace(expected=expected)
        if has_answer and passed_over and "completion" in layout.columns:
            taken = layout.columns["completion"]
            note(f"{EXPECTED_FROM} the column {taken}, and not {' or '.join(passed_over)}")
        return question

    def _own_prompt(self, row: Mapping[Any, Any], layout: _Layout, question: Question) -> Any:
        """The column `prompt`, as in TRL, unless it only repeats the messages or one of them."""
        column = next((one for one in layout.unused if column_key(one) == "prompt"), None)
        if column is None or self.trains_on_messages or isinstance(question.prompt, str):
            return None
        repeats = [question.prompt, *(turn["content"] for turn in question.prompt)]
        return None if plain(row[column]) in repeats else row[column]

    def _cells(self, row: Any, note: Note) -> tuple[_Layout, dict[str, Any]]:
        if not isinstance(row, Mapping):
            raise BrokenRecord(f"a record should be an object with named columns, but is {excerpt(row)}")
        layout = self._layout(row)
        cells = {part: row[column] for part, column in layout.columns.items()}
        if layout.unused and not layout.fields:  # templates say which columns are meant
            note_media({column: row[column] for column in layout.unused}, note)
        for part, template in (("prompt", self.prompt), ("completion", self.completion)):
            if template is not None and layout.fields.keys() >= {*template_fields(template)}:
                cells[part] = fill(template, row, layout.fields)
        if column_key(layout.columns.get("prompt")) == "input" and is_missing(row.get("instruction", "")):
            note("Rows whose instruction is missing, so that their input is the prompt")
        return layout, cells

    def _layout(self, row: Mapping[Any, Any]) -> _Layout:
        present = tuple(name for name, value in row.items() if not is_missing(value))
        try:
            return _recognise(self, present)
        except WrongColumns:
            if len(present) == len(row) or not self.knows_columns(list(row)):
                raise
        empty = listed(name for name in row if name not in present)
        raise BrokenRecord(
            f"its columns ({listed(present)}) aren't enough, with {empty} missing (null or NaN)"
        )

    def _read(self, shape: str, cells: dict[str, Any], note: Note) -> list[Example]:
        """Takes out of `cells` what it uses."""
        if shape == "text":
            return [Text(as_text(cells.pop("completion" if "completion" in cells else "text"), "the text"))]
        exchange = self._exchange(shape, cells, note)
        return exchange.pair() if self.task == "preference" else [exchange.single()]

    def _exchange(self, shape: str, cells: dict[str, Any], note: Note) -> Exchange:
        exchange = Exchange(cells, note, self.chat, shape == "alpaca", self.has_template)
        if self.prompt is None and self.completion is None:
            exchange.parse_written_messages()
        return exchange


def _refuse_bad_answer(column: str, verdict: Any) -> None:
    if plain(verdict) is False or (isinstance(verdict, str) and verdict.strip().lower() == "false"):
        raise BrokenRecord(
            f"its {column} is false, which marks a bad answer (as for KTO), and it would be learned as a "
            "good one. Keep only the good rows, or rename the column if it means something else"
        )


@lru_cache(maxsize=256)
def _recognise(shaper: Shaper, names: tuple[Any, ...]) -> _Layout:
    by_key = {column_key(name): name for name in names}
    if len(by_key) < len(names):
        raise BrokenRecord(f"two of its columns differ only in case or spacing: {listed(names)}")
    found = {part: by_key[key] for part, keys in _COLUMNS.items() for key in reversed(keys) if key in by_key}
    for ours, theirs in shaper.mapping:
        found["completion" if ours == "answer" else ours] = find_column(theirs, by_key, "column_mapping")
    fields: dict[str, Any] = {}
    for part, template in (("prompt", shaper.prompt), ("completion", shaper.completion)):
        if template is not None:
            found.pop(part, None)
            is_optional = (shaper.task, part) == ("prompts", "completion")
            with contextlib.suppress(*[WrongColumns] * is_optional):
                fields |= field_columns(template, by_key, f"data.{part}")

    shape, parts = _choose_shape(shaper, found, by_key)
    if "history" in parts and shape == "prompt" and fields:
        # Templates say what the prompt holds. A history still leads a chat, unless they print it themselves.
        parts = [
            part
            for part in parts
            if part != "history" or (shaper.chat and found.get(part) not in fields.values())
        ]
    columns = {part: found[part] for part in parts if part in found}
    used = [*columns.values(), *fields.values()]
    return _Layout(shape, columns, fields, tuple(name for name in names if name not in used))


def _choose_shape(shaper: Shaper, found: dict[str, Any], by_key: dict[str, Any]) -> tuple[Any, list[str]]:
    """The shape, and the parts that it reads."""
    templated = shaper.prompt is not None or shaper.completion is not None
    mapped = dict(shaper.mapping)
    has_prompt = bool(shaper.prompt) or "prompt" in found
    only_asks = shaper.task == "prompts"
    is_pair = shaper.task == "preference" or (only_asks and found.keys() >= {"chosen", "rejected"})
    answers = ["chosen", "rejected"] if is_pair else ["completion"]
    has_answer = shaper.completion is not None or all(part in found for part in answers)
    if shaper.task == "text":
        if shaper.completion is not None or "text" in found:
            return "text", ["text"]
    elif not is_pair and "messages" in found and not templated and "prompt" not in mapped:
        return "messages", ["messages", *answers * only_asks, *_BESIDE_MESSAGES]
    elif has_prompt and (has_answer or only_asks):
        if column_key(found.get("prompt")) == "instruction" and "prompt" not in mapped:
            return "alpaca", ["prompt", *answers, "input", "history", *_BESIDE_MESSAGES]
        return "prompt", ["prompt", *answers, *mapped.keys() & {"input"}, "history", *_BESIDE_MESSAGES]
    elif has_answer and is_pair:
        return "messages" if "messages" in found else "prompt", ["messages", *answers, *_BESIDE_MESSAGES]
    elif only_asks and "text" in found:
        return "text", ["text", *answers, *_BESIDE_MESSAGES]
    elif shaper.task == "sft" and not shaper.chat and not shaper.prompt:
        others = [key for key, name in by_key.items() if name != found.get("text")]
        only_text = "text" in mapped or ("text" in found and all(map(_METADATA.fullmatch, others)))
        if shaper.completion is not None or only_text:
            return "text", [] if templated else ["text"]
    raise WrongColumns(_nothing_fits(shaper.task, [str(name).strip() for name in by_key.values()]))


def _nothing_fits(task: Task, names: list[str]) -> str:
    problem = f"its columns ({listed(names)}) aren't a known shape"
    if task == "preference":
        return f"{problem}. A preference pair needs prompt, chosen and rejected"
    if task == "prompts":
        return f'{problem}. Say what to ask, for example: data.prompt="{{{(names or ["..."])[0]}}}"'
    if task == "text":
        return f'{problem}. Name the one with the text: column_mapping={{"text": "{(names or ["..."])[0]}"}}'
    if {"chosen", "rejected"} <= set(map(column_key, names)):
        return f"{problem} for sft. For preference pairs, set train.objective={USUAL_FOR_PAIRS}"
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
