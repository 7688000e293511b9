"""Make a row's cells into a prompt with its completion, a conversation, or a preference pair."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kithara_lite.data.chat.messages import (
    is_prefill,
    link_results_to_calls,
    place_images,
    read_messages,
    read_tools,
    shown,
)
from kithara_lite.data.readers.cells import as_json, as_list, as_object, as_text, parse_cell, plain
from kithara_lite.data.readers.image_files import listed_images
from kithara_lite.data.records import (
    IMAGE,
    BrokenRecord,
    Completion,
    Content,
    Conversation,
    Message,
    Note,
    excerpt,
)

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_WRITTEN_HISTORY = re.compile(r"\s*\[\s*[\[\]({]")
_UNSPACED = "\u2e80-\u9fff\uff00-\uffef"  # Chinese and Japanese, in which any character may end a word
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")

Side = str | list[Message]  # a prompt or an answer


class Question(NamedTuple):
    asked: str | Completion | Conversation  # what the model reads. Text is a Completion if it has images
    prompt: Side  # as a reward takes it: messages only where the row holds messages
    expected: str | None


@dataclass
class Exchange:
    """One row's cells, by part. Each is taken out as it is used, so the rest can be noted as unused."""

    cells: dict[str, Any]
    note: Note
    chat: bool
    is_alpaca: bool
    has_template: bool

    def parse_written_messages(self) -> None:
        """Parse messages that a table saved as text. Beside a plain prompt, such an answer stays text."""
        written = [
            part
            for part in ("prompt", "completion", "chosen", "rejected")
            if isinstance(self.cells.get(part), str) and _WRITTEN_MESSAGES.match(self.cells[part])
        ]
        for part in written:
            if written[0] == "prompt" or written == ["chosen", "rejected"]:
                with contextlib.suppress(BrokenRecord):
                    if _holds_messages(parsed := parse_cell(self.cells[part], part)):
                        self.cells[part] = parsed
            outcome = "trained as text" if isinstance(self.cells[part], str) else "read as messages"
            self.note(f"Rows whose {part} is a list of messages written as text, and is {outcome}")

    def single(self, is_labelled: bool = False) -> Content:
        """A label judges what follows the user's last turn, so a labelled row's earlier turns are context."""
        has_prompt, example = "messages" not in self.cells, self._single()
        if has_prompt and isinstance(example, Conversation):
            asked = [turn for turn in example.messages if turn.get("weight") == 0]
            if asked and is_prefill(asked[-1]):
                self.note(
                    "Rows whose prompt ends in an assistant's turn. The answer is trained as another turn, "
                    "but generation continues that one"
                )
        if is_labelled and isinstance(example, Conversation):
            turns = example.messages
            last = max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=0)
            return example._replace(messages=_as_context(turns[:last]) + turns[last:])
        return example

    def _single(self) -> Content:
        if "messages" in self.cells:
            return self._conversations([], [self._side("messages")])[0]
        return self._examples(self._side("prompt"), [self._side("completion")])[0]

    def question(self) -> Question:
        """The row as a prompt: all that comes before its last answer, if it has one."""
        cells = self.cells
        is_whole = "messages" in cells
        as_messages = is_whole or _holds_messages(cells.get("prompt", cells.get("chosen")))
        answer = cells.get("completion", "")
        if not _holds_messages(answer):  # a list or an object is for a reward to read, and is no text
            is_text = not isinstance(plain(answer), Mapping | list | tuple | bytes)
            answer = cells["completion"] = as_text(answer, "the answer") if is_text else ""
        example = self.pair()[0] if "chosen" in cells else self._single()
        if isinstance(example, Completion):
            if example.images:
                asked = example._replace(completion="")
                return Question(asked, example.prompt.replace(IMAGE, ""), example.completion or None)
            return Question(example.prompt, example.prompt, example.completion or None)
        assert isinstance(example, Conversation)
        turns, expected = example.messages, answer if isinstance(answer, str) else ""
        if turns and turns[-1]["role"] == "assistant":
            turns, expected = turns[:-1], _as_expected(turns[-1])
        if not turns:
            raise BrokenRecord("it has no message to answer")
        bare = list(map(_bare, turns))
        prompt = bare if as_messages else bare[-1]["content"]
        if is_prefill(turns[-1]) and (is_whole or turns[-1].get("weight") != 0):
            # It is a finished turn that came before the answer, and not the start of one to continue.
            turns[-1] = turns[-1] | {"is_closed": True}
        return Question(example._replace(messages=turns), prompt, expected or None)

    def pair(self) -> list[Content]:
        prompt = next((self._side(part) for part in ("messages", "prompt") if part in self.cells), None)
        chosen, rejected = self._side("chosen"), self._side("rejected")
        if isinstance(chosen, list) and isinstance(rejected, list):
            shared = _count_shared(chosen, rejected)
            if any(message["role"] == "user" for message in chosen[:shared]):  # each repeats the prompt
                prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
            words = _WORD.findall(chosen)
            if shared := len("".join(words[: _count_shared(words, _WORD.findall(rejected))])):
                prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
                self.note("Pairs with no prompt, split after the last word that their sides share")
        if prompt is None:
            raise BrokenRecord(
                "it has no prompt, and its two sides don't start alike. Add the column, or set data.prompt"
            )
        return self._examples(prompt, [chosen, rejected])

    def _side(self, part: str) -> Side:
        value = self.cells.pop(part)
        if part == "messages" or _holds_messages(value):
            return read_messages([value] if isinstance(value, Mapping) else value, part, self.note)
        return as_text(value, "the prompt" if part == "prompt" else "the answer")

    def _text(self, part: str) -> str:
        return as_text(self.cells.pop(part, ""), f"the {part}")

    def _images(self) -> list[Any] | None:
        return listed_images(self.cells.pop("images")) if "images" in self.cells else None

    def _examples(self, prompt: Side, answers: list[Side]) -> list[Content]:
        history = self._history()
        in_turns = self.chat or history or (self.has_template and (self.is_alpaca or history is not None))
        texts = [answer for answer in answers if isinstance(answer, str)]
        if isinstance(prompt, str) and len(texts) == len(answers) and not in_turns:
            if self.is_alpaca:
                sections = {"": self._text("system"), "### Instruction:\n": prompt}
                sections["### Input:\n"] = self._text("input")
                prompt = "".join(f"{title}{text}\n\n" for title, text in sections.items() if text.strip())
                prompt += "### Response:\n"
            images = self._images()
            return [shown(prompt, answer, images) for answer in texts]
        if isinstance(prompt, str) and (extra := self._text("input")).strip():
            prompt = f"{prompt}\n\n{extra}"
        # Earlier exchanges are examples too, but say nothing of which side of a pair is better.
        earlier = history or [] if len(answers) == 1 else _as_context(history or [])
        return self._conversations(earlier + _as_context(_turns(prompt, "user")), answers)

    def _history(self) -> list[Message] | None:
        """Earlier exchanges, as pairs of question and answer or as messages. None without such a column."""
        value = plain(self.cells.get("history"))
        is_list = isinstance(value, list | tuple) or (
            isinstance(value, str) and _WRITTEN_HISTORY.match(value)
        )
        if value is None or not (is_list or self.is_alpaca):  # a patient's history is no conversation
            return None
        entries = as_list(self.cells.pop("history"), "history")
        if _holds_messages(entries):
            return read_messages(entries, "history", self.note)
        messages = []
        for entry in entries:
            if len(entry := as_list(entry, "an entry of history")) != 2:
                raise BrokenRecord(
                    f"history should hold pairs of question and answer, but has {excerpt(entry)}"
                )
            for role, text in zip(("user", "assistant"), entry, strict=True):
                messages += _turns(as_text(text, "an entry of history"), role)
        return messages

    def _conversations(self, context: list[Message], answers: list[Side]) -> list[Content]:
        system, tools = self._text("system"), read_tools(self.cells.pop("tools", []))
        variables = as_object(self.cells.pop("chat_template_kwargs", {}), "chat_template_kwargs")
        conversations, images = list[Content](), self._images()
        for answer in answers:
            messages = place_images(context + _turns(answer, "assistant"), images)
            own = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
            if system.strip() and own is None:
                messages = _turns(system, "system") + messages
            elif system.strip() and own != system:
                raise BrokenRecord("its system column and its system turn differ. Keep one")
            conversations.append(Conversation(link_results_to_calls(messages), tools, variables))
        return conversations


def earlier_questions(asked: Conversation) -> Iterator[Question]:
    """A question for each assistant's turn within a prompt, apart from those that are marked as context."""
    for number, turn in enumerate(asked.messages):
        if number and turn["role"] == "assistant" and turn.get("weight") != 0:
            *before, last = asked.messages[:number]
            turns = [*before, last | {"is_closed": True} if is_prefill(last) else last]
            yield Question(
                asked._replace(messages=turns), list(map(_bare, turns)), _as_expected(turn) or None
            )


def _as_expected(turn: Message) -> str:
    calls = [as_json(call["function"]) for call in turn.get("tool_calls", ())]
    return "\n".join(filter(None, [turn["content"], *calls]))


def _holds_messages(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    first = value[0] if is_list and len(value) else value
    if is_list and isinstance(first, str):  # `datasets` stores uneven messages as JSON text
        return bool(_WRITTEN_MESSAGES.match(f"[{first[:100]}"))
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def _bare(turn: Message) -> Message:
    """As a reward takes it: with no weights, and with its text alone."""
    bare = {key: turn[key] for key in turn if key not in ("weight", "pieces", "images", "is_closed")}
    return bare | ({"content": turn["content"].replace(IMAGE, "")} if "images" in turn else {})


def _turns(side: Side, role: str) -> list[Message]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def _as_context(messages: list[Message]) -> list[Message]:
    return [{**message, "weight": 0} for message in messages]


def _count_shared(first: list[Any], second: list[Any]) -> int:
    """How many items both start with, leaving each at least one."""
    limit = max(0, min(len(first), len(second)) - 1)
    return next((index for index in range(limit) if first[index] != second[index]), limit)
