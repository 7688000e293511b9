"""Recognise what kind of row this is, and make the example that it stands for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from kithara_lite.data.columns import field_columns, fill, find_column, listed, template_fields
from kithara_lite.data.messages import as_list, as_text, read_messages, read_tools
from kithara_lite.data.records import (
    BrokenRecord,
    Completion,
    Conversation,
    Example,
    Message,
    Text,
    column_key,
    excerpt,
)
from kithara_lite.errors import UserError, suggest

Task = Literal["sft", "text", "preference"]

# For each part of an example, the columns that can hold it. The first one found is taken.
_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "input"),
    "completion": ("completion", "answer", "response", "output", "solution", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text", "content"),
}
# Beside `text`, any other column may be a label that the user means to teach, so we ask.
_METADATA = re.compile(
    r"(.*_)?(id|idx|index|url|meta|metadata|source|title|author|date|timestamp|dump|path|count|score)"
    r"|language|lang|license|unnamed.*"
)


class _Layout(NamedTuple):
    shape: Literal["messages", "prompt", "alpaca", "text"]
    columns: dict[str, Any]  # a part of the example -> the row's own column
    fields: dict[str, Any]  # a template's field -> the row's own column
    unused: tuple[str, ...]


@dataclass(frozen=True)
class Shaper:
    """Makes examples from rows. It is hashable, so that a set of columns is recognised only once."""

    task: Task
    prompt: str | None = None
    completion: str | None = None
    chat: bool = False
    has_template: bool = False
    mapping: tuple[tuple[str, str], ...] = ()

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
            raise UserError("data.completion doesn't apply to dpo, which reads chosen and rejected.")
        if self.completion is not None and not template_fields(self.prompt) + template_fields(
            self.completion
        ):
            raise UserError('data.prompt and data.completion name no column. Write one in braces: "{text}".')

    def knows_columns(self, columns: list[str]) -> bool:
        try:
            return bool(_recognise(self, tuple(columns)))
        except BrokenRecord:
            return False

    def examples(self, row: Any) -> tuple[list[Example], tuple[str, ...]]:
        """The row's example (two for a preference pair), and the columns that it didn't use."""
        if isinstance(row, BrokenRecord):
            raise row
        if isinstance(row, Text):
            if self.task == "preference":
                raise UserError("dpo needs rows with prompt, chosen and rejected, and this is plain text.")
            return [row], ()
        if not isinstance(row, Mapping):
            raise BrokenRecord(f"a record should be an object with named columns, but is {excerpt(row)}")
        layout = _recognise(self, tuple(name for name, value in row.items() if value is not None))
        cells = {part: row[column] for part, column in layout.columns.items()}
        for part, template in (("prompt", self.prompt), ("completion", self.completion)):
            if template is not None:
                cells[part] = fill(template, row, layout.fields)
        if layout.shape == "text":
            return [Text(as_text(cells.get("completion", cells.get("text")), "the text"))], layout.unused
        if self.task == "preference":
            return self._pair(layout, cells), layout.unused
        if layout.shape == "messages":
            return [_conversation(cells, read_messages(cells["messages"], "messages"))], layout.unused
        return [self._exchange(layout, cells, cells["completion"])], layout.unused

    def _exchange(self, layout: _Layout, cells: dict[str, Any], answer: Any) -> Example:
        prompt = cells["prompt"]
        if _holds_messages(prompt) or _holds_messages(answer):
            context = [{**message, "weight": 0} for message in _turns(prompt, "user")]
            return _conversation(cells, context + _turns(answer, "assistant"))
        prompt, answer = as_text(prompt, "the prompt"), as_text(answer, "the answer")
        extra = as_text(cells.get("input", ""), "the input")
        history = _history(cells.get("history", []))
        if self.chat or history or (layout.shape == "alpaca" and self.has_template):
            question = f"{prompt}\n\n{extra}" if extra.strip() else prompt
            return _conversation(cells, history + _turns(question, "user") + _turns(answer, "assistant"))
        if layout.shape == "alpaca":
            system = as_text(cells.get("system", ""), "the system prompt")
            sections = {"": system, "### Instruction:\n": prompt, "### Input:\n": extra}
            prompt = "".join(f"{title}{text}\n\n" for title, text in sections.items() if text.strip())
            prompt += "### Response:\n"
        return Completion(prompt, answer)

    def _pair(self, layout: _Layout, cells: dict[str, Any]) -> list[Example]:
        answers = [cells["chosen"], cells["rejected"]]
        if layout.shape == "messages":
            cells["prompt"] = as_list(cells["messages"], "messages")
        if all(map(_holds_messages, answers)):
            chosen, rejected = answers = [_turns(answer, "assistant") for answer in answers]
            shared = 0
            while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
                shared += 1
            if any(message["role"] == "user" for message in chosen[:shared]):  # each repeats the prompt
                cells["prompt"], answers = chosen[:shared], [chosen[shared:], rejected[shared:]]
        if "prompt" not in cells:
            raise BrokenRecord(
                "it has chosen and rejected, but no prompt. Add the column, or set data.prompt"
            )
        return [self._exchange(layout, cells, answer) for answer in answers]


def _holds_messages(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    first = value[0] if is_list and len(value) else value
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def _turns(value: Any, role: str) -> list[Message]:
    if _holds_messages(value):
        return read_messages([value] if isinstance(value, Mapping) else value, f"the {role}'s turn")
    return [{"role": role, "content": as_text(value, f"the {role}'s turn")}]


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of question and answer."""
    messages = []
    for pair in as_list(value, "history"):
        if len(pair := as_list(pair, "an entry of history")) != 2:
            raise BrokenRecord(f"history should hold pairs of question and answer, but has {excerpt(pair)}")
        messages += _turns(pair[0], "user") + _turns(pair[1], "assistant")
    return messages


def _conversation(cells: dict[str, Any], messages: list[Message]) -> Conversation:
    system = as_text(cells.get("system", ""), "the system prompt")
    own = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
    if system.strip() and own is None:
        messages = _turns(system, "system") + messages
    elif system.strip() and own != system:
        raise BrokenRecord("its system column and its system turn differ. Keep one")
    return Conversation(messages, read_tools(cells.get("tools", []), "tools"))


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
            fields |= field_columns(template, by_key, f"data.{part}")

    shape, parts = _choose_shape(shaper, found, by_key)
    columns = {part: found[part] for part in parts if part in found}
    used = [*columns.values(), *fields.values()]
    return _Layout(shape, columns, fields, tuple(str(name) for name in names if name not in used))


def _choose_shape(shaper: Shaper, found: dict[str, Any], by_key: dict[str, Any]) -> tuple[Any, list[str]]:
    """The shape, and the parts that it reads."""
    templated = shaper.prompt is not None or shaper.completion is not None
    mapped = dict(shaper.mapping)
    has_prompt = bool(shaper.prompt) or "prompt" in found
    answers = ["chosen", "rejected"] if shaper.task == "preference" else ["completion"]
    has_answer = shaper.completion is not None or all(part in found for part in answers)
    if shaper.task == "text":
        if shaper.completion is not None or "text" in found:
            return "text", ["text"]
    elif shaper.task == "sft" and "messages" in found and not templated and "prompt" not in mapped:
        return "messages", ["messages", "system", "tools"]
    elif has_answer and has_prompt:
        if column_key(found.get("prompt")) == "instruction" and "prompt" not in mapped:
            return "alpaca", ["prompt", "input", "system", "history", "tools", *answers]
        in_chat = ["system", "tools"] if shaper.chat else []
        return "prompt", ["prompt", *answers, *in_chat, *(["input"] if "input" in mapped and in_chat else [])]
    elif has_answer and shaper.task == "preference":
        return "messages" if "messages" in found else "prompt", ["messages", "system", "tools", *answers]
    elif shaper.task == "sft" and not shaper.chat and not shaper.prompt:
        others = [key for key, name in by_key.items() if name != found.get("text")]
        only_text = "text" in mapped or ("text" in found and all(map(_METADATA.fullmatch, others)))
        if shaper.completion is not None or only_text:
            return "text", [] if templated else ["text"]
    raise BrokenRecord(_nothing_fits(shaper.task, [str(name).strip() for name in by_key.values()]))


def _nothing_fits(task: Task, names: list[str]) -> str:
    problem = f"its columns ({listed(names)}) aren't a known shape"
    if task == "preference":
        return f"{problem}. dpo needs prompt, chosen and rejected"
    if task == "text":
        return f'{problem}. Name the one with the text: column_mapping={{"text": "{(names or ["..."])[0]}"}}'
    if {"chosen", "rejected"} <= set(map(column_key, names)):
        return f"{problem} for sft. For preference pairs, set train.objective=dpo"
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
