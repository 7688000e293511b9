"""Find out what a data file holds, for `init`: which columns ask, which one answers, and with what."""

import contextlib
import heapq
import random
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kithara_lite.console import warn
from kithara_lite.data.chat.messages import images_in
from kithara_lite.data.columns import LABEL, Task
from kithara_lite.data.example import Example
from kithara_lite.data.readers.cells import field_name, fill_template, listed
from kithara_lite.data.readers.image_files import is_at_hand, looks_like_image, without_images
from kithara_lite.data.readers.json_reader import parse_json
from kithara_lite.data.readers.sources import SourceOpener, read_records
from kithara_lite.data.records import (
    BrokenRecord,
    Completion,
    Conversation,
    Document,
    Notes,
    column_key,
    excerpt,
    is_missing,
)
from kithara_lite.data.shapes import Shaper
from kithara_lite.errors import UserError, suggest
from kithara_lite.scoring.answer import find_calls

Kind = Literal[
    "labels", "numbers", "JSON", "short answers", "worked solutions", "tool calls", "free text",
    "preference pairs", "unpaired preferences", "plain text", "prompts alone", "token ids",
]  # fmt: skip
Row = Mapping[Any, Any]

_SAMPLED_ROWS = 20_000
_IMAGES_TRIED = 20  # of a column, since some may be missing
_ASKS = re.compile(r"question|instruction|query|problem|input|context|text|message")
_HELPS_TO_ANSWER = re.compile(r"choices|options|hint|(choice|option)_\w|[a-e]")
_ANSWER = re.compile(r"completion|answer|response|output|solution|target|label")
_LIKELY_ANSWER = re.compile(r"labels|category|class|intent|sentiment|summary|translation|reply")
_EXPLAINS_ANSWER = re.compile(r"solution|explanation|rationale|reason(ing)?|chosen|rejected")
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|uuid|idx|index|url|timestamp|meta|metadata)|(created|updated)_at|unnamed.*"
)
_NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d+)?")
_MARKED_RESULT = re.compile(r"####\s*[-$\d]|\\boxed\{")


@dataclass(frozen=True)
class Survey:
    kind: Kind
    rows: int
    characters: int  # about how many the whole file has
    # Where the columns need templates: those of the prompt, and the answer's.
    asking: tuple[Any, ...] = ()
    answer: Any = None
    is_spaced: bool = False  # the cells already have the white space between prompt and answer
    is_conversation: bool = False
    has_tools: bool = False
    labels: int = 0
    schema: dict[str, Any] | None = None  # of JSON answers, if all have one shape
    has_images: bool = False
    image_column: Any = None
    image_folder: str | None = None  # where the paths start, if not in the file's own folder

    def shaper(self, task: Task, **settings: Any) -> Shaper:
        """Reads the rows as a model would that suits them."""
        images = None if self.image_column is None else str(self.image_column)
        return Shaper(task, has_template=True, images=images, sees=self.has_images, **settings)


def survey(file: str, answer: str | None = None) -> Survey:
    """Look at a seeded sample of the file's rows. `answer` names the column to teach."""
    count, sample, folder = _read(file, answer)
    characters = sum(map(Shaper("sft").characters, sample)) * count // len(sample)
    found = Survey("plain text", count, characters)
    if isinstance(sample[0], Document):
        if answer is not None:
            raise UserError(f"{file} is plain text, and has no columns. Leave out --answer.")
        return found
    rows = [row for row in sample if isinstance(row, Mapping)]
    column, image_folder = _image_column(rows, folder, file)
    has_images = column is not None or any(map(_has_image_parts, rows))
    found = replace(found, has_images=has_images, image_column=column, image_folder=image_folder)
    filled = Counter(
        name for row in rows for name, cell in row.items() if name != column and _is_filled(cell)
    )
    columns = [name for name in filled if filled[name] > len(rows) / 2]
    if answer is not None:
        named = [name for name in filled if column_key(name) == column_key(answer)]
        if not named:
            raise UserError(
                f"{file} has no column {answer!r} with values. {suggest(answer, map(str, filled))}"
            )
        return _as_table(found, rows, named[0], file)
    return _as_known_shape(found, rows, columns) or _as_table(
        found, rows, _answer_column(found, rows, columns, file), file
    )


def _read(file: str, answer: str | None) -> tuple[int, list[Any], str]:
    """How many rows there are; a sample from all through the file, which may be sorted by label; and the
    folder that its paths start from."""
    shaper = Shaper(
        "sft", completion=f"{{{_field(answer)}}}" if answer else None
    )  # it finds a table's header
    records = read_records(SourceOpener(shaper, None, False, ("train",)).open(file), Notes())
    records = (record._replace(row=without_images(record.row)) for record in records)
    draw, count = random.Random(0).random, 0
    kept = heapq.nsmallest(_SAMPLED_ROWS, ((draw(), count := count + 1, record) for record in records))
    sample = [record for _, _, record in sorted(kept, key=lambda one: one[1])]
    if usable := [record.row for record in sample if isinstance(record.row, Mapping | Document)]:
        return count, usable, sample[0].folder
    if not sample:
        raise UserError(f"{file} has no rows.")
    row = sample[0].row
    problem = (
        row if isinstance(row, BrokenRecord) else f"a record should have named columns, not {excerpt(row)}"
    )
    raise UserError(f"{sample[0].place}: {problem}")


def _image_column(rows: list[Row], folder: str, file: str) -> tuple[Any, str | None]:
    """The one that training takes by its name, or else the one whose images are there. With it, the folder
    beside the file that has them, if the file's own doesn't."""
    filled = Counter(name for row in rows for name, cell in row.items() if _is_filled(cell))
    cells = {name: [row[name] for row in rows if looks_like_image(row.get(name))] for name in filled}
    usual = Shaper("sft").image_column({name: None for name in cells if cells[name]})
    likely = [name for name in cells if name == usual or 2 * len(cells[name]) > filled[name]]
    folders = {name: _image_folder(cells[name][:_IMAGES_TRIED], folder, file) for name in likely}
    columns = [name for name in folders if folders[name]] if usual is None else [usual]
    if len(columns) > 1:
        raise UserError(f"{file} has images in {listed(columns)}. List each row's in one column, images.")
    for name in () if columns else folders:
        warn(
            f"The column {name} names images, such as {excerpt(cells[name][0])}. They aren't in {folder}, "
            "so the model will see only their names. To train on them, put the file in their folder."
        )
    column = next(iter(columns), None)
    return column, None if folders.get(column) == folder else folders.get(column)


def _image_folder(cells: list[Any], folder: str, file: str) -> str | None:
    """Of several folders with these names in them, such as train/ and test/, only the file's namesake."""

    def has_some(place: str) -> bool:
        return any(is_at_hand(cell, place) for cell in cells)

    if has_some(folder):
        return folder
    inner = [one for one in Path(folder).glob("*/") if one.is_dir() and has_some(str(one))]
    inner = [one for one in inner if one.name.startswith(Path(file).stem)] if inner[1:] else inner
    return str(inner[0]) if len(inner) == 1 else None


def _has_image_parts(row: Row) -> bool:
    with contextlib.suppress(BrokenRecord):
        question = Shaper("prompts").question(row, lambda remark: None) if "image" in str(row) else None
        return isinstance(asked := getattr(question, "asked", None), Conversation) and bool(images_in(asked))
    return False


def _as_known_shape(found: Survey, rows: list[Row], columns: list[Any]) -> Survey | None:
    """Rows that training reads with no template. None for a table of prompts and answers."""
    keys = set(map(column_key, columns))
    if keys >= {"chosen", "rejected"}:
        others = [name for name in columns if column_key(name) not in ("chosen", "rejected")]
        has_prompt = Shaper("prompts").knows_columns(others) and keys.isdisjoint({"text", "content"})
        has_prompt = has_prompt or (found.has_images and not others)
        if has_prompt or not any(
            isinstance(cell, str) for name, cell in rows[0].items() if column_key(name) == "chosen"
        ):
            return replace(found, kind="preference pairs", is_conversation=True)
        return replace(found, kind="preference pairs", asking=_asking_columns(found, rows, None))
    if _are_unpaired(found, rows):
        return replace(found, kind="unpaired preferences", is_conversation=True)
    shaper = found.shaper("sft", chat=not keys.isdisjoint({"system", "system_prompt", "tools"}))
    contents, answers = [], []
    for row in rows:
        with contextlib.suppress(BrokenRecord):  # tokenising the data will report it
            contents += shaper.read(row, lambda remark: None)[0]
            if isinstance(contents[-1], Conversation):
                answers.append(
                    getattr(shaper.for_prompts().question(row, lambda remark: None), "expected", None)
                )
    shape = Counter(map(type, contents)).most_common(1)[0][0] if 2 * len(contents) > len(rows) else None
    if shape in (Document, Example):
        return replace(found, kind="plain text" if shape is Document else "token ids")
    if shape is Completion:
        return None
    chats = [one for one in contents if isinstance(one, Conversation)]
    has_tools = any(chat.tools or any("tool_calls" in turn for turn in chat.messages) for chat in chats)
    if shape is Conversation and (expected := [answer for answer in answers if answer]):
        found = _with_answers(replace(found, is_conversation=True, has_tools=has_tools), expected)
        # The last turns of a dialogue may repeat, as goodbyes do, and say nothing of the earlier ones.
        is_dialogue = any(sum(turn["role"] == "assistant" for turn in chat.messages) > 1 for chat in chats)
        return replace(found, kind="free text") if is_dialogue and found.kind != "tool calls" else found
    if shape is None and not keys.isdisjoint({"messages", "conversations", "conversation"}):
        return replace(found, kind="free text", is_conversation=True)  # mostly broken: tokenising says how
    asks = (
        keys
        - {"system", "system_prompt", "tools", "input"}
        - {key for key in keys if _BOOKKEEPING.fullmatch(key)}
    )
    if shape is Conversation or (len(asks) == 1 and Shaper("prompts").knows_columns(list(asks))):
        return replace(found, kind="prompts alone", is_conversation=True, has_tools=has_tools)
    return None


def _are_unpaired(found: Survey, rows: list[Row]) -> bool:
    """Whether nine rows in ten are an answer with a true or false label, and both labels occur."""
    shaper, labels = found.shaper("unpaired"), []
    for row in rows:
        with contextlib.suppress(BrokenRecord):
            (content,), fields = shaper.read(row, lambda remark: None)
            roles = [turn["role"] for turn in content.messages] if isinstance(content, Conversation) else []
            labels += [fields[LABEL]] if isinstance(content, Completion) or "assistant" in roles else []
    return len(labels) >= 0.9 * len(rows) and len(set(labels)) == 2


def _answer_column(found: Survey, rows: list[Row], columns: list[Any], file: str) -> Any:
    """The one column that is named as an answer; or else the only one that looks like an answer."""
    useful = [name for name in columns if not _BOOKKEEPING.fullmatch(column_key(name))]
    candidates = [name for name in useful if _ANSWER.fullmatch(column_key(name))] or [
        name
        for name in useful
        if _LIKELY_ANSWER.fullmatch(column_key(name))
        or _are_labels(texts := _texts(rows, name))
        or _as_json(texts)
    ]
    if found.has_images and not candidates:
        candidates = [name for name in useful if column_key(name) in ("caption", "text") or not useful[1:]]
    if len(candidates) == 1 and (len(useful) > 1 or found.has_images):
        return candidates[0]
    choices = listed(map(repr, candidates if candidates[1:] else useful or columns))
    alone = " A column that stands alone is then learned as plain text." * (len(useful) == 1)
    raise UserError(
        f"Can't tell which column of {file} is the answer: {choices}. Name it with --answer COLUMN.{alone}"
    )


def _as_table(found: Survey, rows: list[Row], answer: Any, file: str) -> Survey:
    asking = _asking_columns(found, rows, answer)
    every = {name for row in rows for name in row}
    for column in (*asking, answer):
        alike = [one for one in every if column_key(field_name(one)) == column_key(_field(column))]
        if len(set(map(column_key, alike))) > 1:
            raise UserError(
                f"In {file}, a template can't tell {listed(sorted(map(repr, alike)))} apart. Rename one."
            )
    found = replace(found, asking=asking, answer=answer)
    if not asking and not found.has_images:
        return found
    answers = _texts(rows, answer)
    is_spaced = [column_key(name) for name in asking] == ["prompt"] and (
        all(text[0].isspace() for text in answers)
        or all(text[-1].isspace() for text in _texts(rows, asking[0]))
    )
    is_class = bool(re.search("label|class|category|intent", column_key(answer)))
    return _with_answers(replace(found, is_spaced=is_spaced), answers, is_class)


def _asking_columns(found: Survey, rows: list[Row], answer: Any) -> tuple[Any, ...]:
    """The columns that make the prompt: those that nearly every row has, and that give nothing away."""
    present = Counter(name for row in rows for name, cell in row.items() if not is_missing(cell))
    others = [name for name in present if name not in (answer, found.image_column)]
    texts = {name: _texts(rows, name) for name in others if present[name] >= 0.9 * len(rows)}
    varied = {name: column_key(name) for name in texts if len(set(texts[name])) > (len(rows) > 1)}
    if found.has_images:  # a question may be the same for every image, and other columns describe the file
        asks = [name for name in texts if _ASKS.fullmatch(key := column_key(name)) or key == "prompt"]
        prose = [name for name in varied if 2 * sum(" " in text for text in texts[name]) > len(texts[name])]
        prose = [name for name in prose if not _EXPLAINS_ANSWER.fullmatch(varied[name])]
        asks = asks or [name for name in prose if not _BOOKKEEPING.fullmatch(varied[name])]
        helps = [name for name in texts if texts[name] and _HELPS_TO_ANSWER.fullmatch(column_key(name))]
        return tuple(dict.fromkeys(asks + helps))
    if column_key(answer) == "completion" and "prompt" in varied.values():
        return tuple(name for name, key in varied.items() if key == "prompt")
    # A label may be a verdict on another column's answer, which the prompt then needs.
    is_verdict = _are_labels(_texts(rows, answer))
    left_out = [_BOOKKEEPING, _EXPLAINS_ANSWER] + [_ANSWER] * (not is_verdict)
    fair = [name for name, key in varied.items() if not any(one.fullmatch(key) for one in left_out)]
    # Beside text, a column of labels is more likely a second answer, or this one's number, than a clue.
    text = [name for name in fair if _ASKS.fullmatch(varied[name]) or not _are_labels(texts[name])]
    return tuple(text or fair or (varied if is_verdict else ()))


def _with_answers(found: Survey, answers: list[str], is_class: bool = False) -> Survey:
    """Add the kind of the answers. With `is_class`, many distinct numbers are the ids of classes."""
    answers = [answer.strip() for answer in answers]
    are_numbers, distinct = all(map(_NUMBER.fullmatch, answers)), len(set(answers))
    if sum(bool(find_calls(answer)) for answer in answers) > len(answers) / 3:
        return replace(found, kind="tool calls")
    if values := _as_json(answers):
        return replace(found, kind="JSON", schema=_schema(values) if len(values) == len(answers) else None)
    if _are_labels(answers) and (is_class or not are_numbers or distinct <= 10):
        return replace(found, kind="labels", labels=distinct)
    if sum(bool(_NUMBER.fullmatch(answer)) for answer in answers) >= 0.9 * len(answers):
        return replace(found, kind="numbers")
    if sum(bool(_MARKED_RESULT.search(answer)) for answer in answers) >= 0.9 * len(answers):
        return replace(found, kind="worked solutions")
    is_short = statistics.quantiles([*map(len, answers), 0], n=10, method="inclusive")[-1] <= 25
    return replace(found, kind="short answers" if is_short else "free text")


def _are_labels(texts: Sequence[str]) -> bool:
    """Short texts that repeat. The share that occur just once estimates how often a new row would have a
    label that these lack (Good and Turing), which a model that is held to them could never give."""
    counts = Counter(text.strip() for text in texts)
    are_short = all(len(label) <= 80 and "\n" not in label for label in counts)
    return are_short and len(counts) > 1 and sum(count == 1 for count in counts.values()) <= len(texts) / 10


def _as_json(texts: Sequence[str]) -> list[Any]:
    """The objects and arrays that the texts spell, if nine in ten do."""
    values = []
    for text in texts:
        with contextlib.suppress(BrokenRecord):
            values += [parse_json(text)] if text.lstrip().startswith(("{", "[")) else []
    return values if len(values) >= 0.9 * len(texts) else []


def _schema(values: list[Any]) -> dict[str, Any] | None:
    """A JSON schema that all the values fit. None if objects differ in their keys or in the keys' order,
    since a constrained model writes them in the schema's."""
    options: list[dict[str, Any] | None] = []
    if objects := [value for value in values if isinstance(value, dict)]:
        if len({tuple(one) for one in objects}) > 1:
            return None
        properties = {key: _schema([one[key] for one in objects]) for key in objects[0]}
        closed = {"required": list(properties), "additionalProperties": False}
        options.append(
            None if None in properties.values() else {"type": "object", "properties": properties} | closed
        )
    if arrays := [value for value in values if isinstance(value, list)]:
        items = _schema([item for array in arrays for item in array])
        options.append(None if items is None else {"type": "array", "items": items})
    scalars = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
    types = {next((name for kind, name in scalars.items() if isinstance(one, kind)), "") for one in values}
    options += [{"type": name} for name in sorted(types - {"", "integer" if "number" in types else ""})]
    if None in options:
        return None
    return {"anyOf": options} if len(options) > 1 else options[0] if options else {}


def _texts(rows: list[Row], column: Any) -> list[str]:
    """A column's cells as a template writes them, without the empty ones."""
    cells = [
        row[column] for row in rows if _is_filled(row.get(column)) and not isinstance(row[column], bytes)
    ]
    return [cell if isinstance(cell, str) else fill_template("{cell}", {"cell": cell}) for cell in cells]


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else not is_missing(cell)


def _field(column: Any) -> str:
    if not (name := field_name(column)):
        raise UserError(f"A template can't name the column {column!r}. Give it a name with letters.")
    return name
