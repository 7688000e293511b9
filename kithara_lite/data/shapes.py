"""Read a row's content by its shape: text, a conversation, or token ids."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kithara_lite.config.objectives import USUAL_OBJECTIVES
from kithara_lite.data.columns import BESIDE_MESSAGES, COLUMNS, LABEL, MASKS, ColumnRules, RowLayout
from kithara_lite.data.example import Example, per_token, token_ids
from kithara_lite.data.exchanges import Exchange, Question
from kithara_lite.data.readers.cells import (
    as_list,
    as_numbers,
    as_text,
    as_truth,
    fill,
    listed,
    plain,
    template_fields,
)
from kithara_lite.data.readers.image_files import looks_like_image
from kithara_lite.data.records import (
    BrokenRecord,
    Content,
    Document,
    Dropped,
    Note,
    WrongColumns,
    column_key,
    excerpt,
    is_missing,
    note_media,
    unused,
)
from kithara_lite.errors import UserError

_IGNORED_LABEL = -100
_CHARACTERS_A_TOKEN = 4
_CHARACTERS_AN_IMAGE = 100_000  # so that a stream's window has few enough to check while the last is trained
EXPECTED_FROM = "Rows whose expected answer is"


class Shaper(ColumnRules):
    """Reads one source's rows."""

    def for_prompts(self) -> Self:
        """The shaper that reads the same rows as prompts for the model to answer."""
        if self.task == "prompts":
            return self
        return replace(self, task="prompts", fields=(), trains_on_messages=True)

    def characters(self, row: Any) -> int:
        """About how much text a row holds, found without reading it."""
        if isinstance(row, Example):
            return _CHARACTERS_A_TOKEN * len(row)
        if not isinstance(row, dict):
            return len(getattr(row, "text", ""))
        with contextlib.suppress(BrokenRecord, TypeError):
            if "input_ids" in row and self.layout(row).shape == "tokens":
                return _CHARACTERS_A_TOKEN * len(row["input_ids"])
        text = sum(len(cell) for cell in row.values() if isinstance(cell, str))
        return text + _CHARACTERS_AN_IMAGE * self.image_count(row)

    def read(self, row: Any, note: Note) -> tuple[list[Content], dict[str, Any]]:
        """A row's content, or a pair's two, and its fields. Each column that goes unused is noted."""
        if isinstance(row, Document | Example):
            return [self._whole(row)], {}
        layout, cells = self._cells(row, note)
        fields = {name: as_numbers(row[column], name) for name, column in layout.numeric.items()}
        if self.task == "unpaired":
            fields[LABEL] = as_truth(cells.pop(LABEL), layout.columns[LABEL])
        if layout.shape == "tokens":
            contents: list[Content] = [_tokenised(cells, fields)]
        elif per_token_names := [name for name, value in fields.items() if isinstance(value, list)]:
            raise BrokenRecord(
                f"{per_token_names[0]} is a list, which needs input_ids. Give one number a row"
            )
        elif layout.shape == "text":
            contents = [
                Document(as_text(cells.pop("completion" if "completion" in cells else "text"), "the text"))
            ]
        else:
            exchange = self._exchange(row, layout, cells, note)
            contents = (
                exchange.pair() if self.task == "preference" else [exchange.single(LABEL in layout.columns)]
            )
        left = [layout.columns[part] for part in cells if part in layout.columns]
        read_anyway = [*layout.in_templates.values(), *layout.numeric.values()]
        for column in layout.unused + tuple(one for one in left if one not in read_anyway):
            if self.task == "sft" and self.completion is None and column_key(column) in COLUMNS[LABEL]:
                _refuse_bad_answer(column, row[column])
            note(unused("column", column))
        return contents, fields

    def _whole(self, row: Document | Example) -> Document | Example:
        """A row that has no columns. Of an Example's fields it keeps `fields`, if those were named."""
        what = "an Example" if isinstance(row, Example) else "plain text"
        if self.task == "preference":
            raise UserError(f"Preference pairs need prompt, chosen and rejected, and this is {what}.")
        if self.task == "unpaired":
            raise UserError(f"Unpaired preferences need a prompt, an answer and a label, and this is {what}.")
        own = row.fields if isinstance(row, Example) else {}
        if missing := [name for name in self.fields if name not in own]:
            raise WrongColumns(f"data.fields names {missing[0]}, and its fields are: {listed(own)}")
        if isinstance(row, Example) and self.fields:
            kept = {name: own[name] for name in self.fields}
            return Example.unchecked(row.tokens, row.loss_mask, kept, row.images)
        return row

    def question(self, row: Any, note: Note) -> Question | Example:
        """The row as a prompt, or its tokens if it has no text. No column is unused: rewards get all."""
        if isinstance(row, Example):
            return row
        if isinstance(row, Document):
            raise UserError("Plain text has no prompts to answer. Give rows, with a column named prompt.")
        layout, cells = self._cells(row, note)
        if layout.shape == "tokens":
            return _tokenised(cells, {})
        if layout.shape == "text":
            cells["prompt"] = cells.pop("text")
        has_answer = isinstance(plain(answer := cells.get("completion")), str | int | float)
        question = self._exchange(row, layout, dict(cells), note).question()
        passed_over = [
            f"the column {one}" for one in layout.unused if column_key(one) in COLUMNS["completion"]
        ]
        if "messages" in cells:  # they may be another model's attempt, beside the task's own columns
            own = self._own_prompt(row, layout, question)
            if own is not None:
                note("Rows that are asked their prompt column, and not their messages")
                beside = {part: cells[part] for part in BESIDE_MESSAGES if part in cells}
                asked = Exchange(beside | {"prompt": own}, note, True, False, self.has_template).question()
                question = asked._replace(expected=question.expected)
            if has_answer and (expected := as_text(answer, "the answer")) not in ("", question.expected):
                passed_over.insert(0, "their last message")
                question = question._replace(expected=expected)
        if has_answer and passed_over and "completion" in layout.columns:
            taken = layout.columns["completion"]
            note(f"{EXPECTED_FROM} the column {taken}, and not {' or '.join(passed_over)}")
        return question

    def _own_prompt(self, row: Mapping[Any, Any], layout: RowLayout, question: Question) -> Any:
        """The row's `prompt` column, which wins as in TRL, unless it only repeats a message or all."""
        column = next((one for one in layout.unused if column_key(one) == "prompt"), None)
        if column is None or self.trains_on_messages or isinstance(question.prompt, str):
            return None
        repeats = [question.prompt, *(turn["content"] for turn in question.prompt)]
        return None if plain(row[column]) in repeats else row[column]

    def _cells(self, row: Any, note: Note) -> tuple[RowLayout, dict[str, Any]]:
        """The row's layout, and its cells by the part of an example that each holds."""
        if isinstance(row, BrokenRecord):
            raise row
        if not isinstance(row, Mapping):
            raise BrokenRecord(f"a record should be an object with named columns, but is {excerpt(row)}")
        layout = self.layout(row)
        cells = {part: row[column] for part, column in layout.columns.items()}
        if layout.unused and not layout.in_templates:  # templates say which columns are meant
            # Beside the images themselves, a path or an address only says where they came from.
            known = "image" if self.images is False else "image_" if "images" in layout.columns else None
            meant = [one for one in layout.unused if not known or known not in column_key(one)]
            note_media({column: row[column] for column in meant}, note)
        if self.sees:
            self._beside_images(row, layout, cells, note)
        for part, template in (("prompt", self.prompt), ("completion", self.completion)):
            if template is not None and layout.in_templates.keys() >= {*template_fields(template)}:
                cells[part] = fill(template, row, layout.in_templates)
        if column_key(layout.columns.get("prompt")) == "input" and is_missing(row.get("instruction", "")):
            note("Rows whose instruction is missing, so that their input is the prompt")
        return layout, cells

    def _beside_images(self, row: Any, layout: RowLayout, cells: dict[str, Any], note: Note) -> None:
        """A column that a template prints is text, such as a container's name, unless it looks otherwise."""
        if (column := self.image_column(row)) in layout.in_templates.values() and looks_like_image(
            row[column]
        ):
            raise WrongColumns(
                f"a template prints the column {column}, which holds images. Leave {{{column}}} out: the "
                "images come first, or where the template says <image>"
            )
        if layout.shape == "prompt" and "images" in cells and "prompt" not in cells and self.prompt is None:
            cells["prompt"] = ""
            note("Rows whose prompt is their image alone. data.prompt adds a question")
        if column not in (None, *layout.in_templates.values()) and layout.shape != "tokens":
            cells.setdefault("images", [])  # beside an empty cell, a tag lacks its image

    def _exchange(self, row: Any, layout: RowLayout, cells: dict[str, Any], note: Note) -> Exchange:
        chat = self.chat
        if chat is None and self.sees and self.has_template:  # it learned to see in its chat template
            # An empty cell counts too, so that all of a table's rows take one form.
            chat = self.image_column(row) not in (None, *layout.in_templates.values())
        exchange = Exchange(cells, note, bool(chat), layout.shape == "alpaca", self.has_template)
        if self.prompt is None and self.completion is None:
            exchange.parse_written_messages()
        return exchange


def _tokenised(cells: dict[str, Any], fields: dict[str, Any]) -> Example:
    """A row of `input_ids`, without its padding. A token is trained only if all of the row's masks agree."""
    lists = {part: as_list(cells.pop(part), part) for part in list(cells)}
    try:
        ids, lengths = token_ids(lists.pop("input_ids"), "input_ids"), lists.pop("seq_lengths", ())
        arrays = {part: per_token(values, len(ids), part) for part, values in lists.items()}
        fields = {name: per_token(values, len(ids), name) for name, values in fields.items()}
        attended, labels = arrays.get("attention_mask", np.ones(len(ids))), arrays.get("labels", ids)
        if not len(kept := np.flatnonzero(attended)):
            raise Dropped("no token is trained")
        if (attended[kept[0] : kept[-1] + 1] != 1).any():
            raise BrokenRecord("its attention_mask should be 1s, with 0s only for padding at the ends")
        if len(lengths) > 1 or (np.diff(arrays.get("position_ids", np.arange(len(ids)))[kept]) != 1).any():
            raise BrokenRecord("it packs several examples. Give each a row, and data.packing packs them")
        if len(wrong := kept[((labels != ids) & (labels != _IGNORED_LABEL))[kept]]):
            raise BrokenRecord(
                f"labels[{wrong[0]}] is {labels[wrong[0]]:.0f}, and input_ids has {ids[wrong[0]]} there. "
                f"Don't shift labels: each is its own token's id, or {_IGNORED_LABEL} if that isn't trained"
            )
        mask = np.prod([labels != _IGNORED_LABEL, *(arrays[part] for part in MASKS if part in arrays)], 0)
        mask[kept[0]] = 0
        return Example(ids[kept], mask[kept], {name: values[kept] for name, values in fields.items()})
    except UserError as error:
        raise BrokenRecord(str(error)) from None


def _refuse_bad_answer(column: str, verdict: Any) -> None:
    if plain(verdict) is False or (isinstance(verdict, str) and verdict.strip().lower() == "false"):
        raise BrokenRecord(
            f"its {column} is false, which marks a bad answer, and it would be learned as a good one. Set "
            f"train.objective={USUAL_OBJECTIVES['unpaired']} to learn from both kinds, keep only the good "
            "rows, or rename the column if it means something else"
        )
