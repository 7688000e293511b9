"""Render conversations with any chat template, unedited, and find the assistant's turns in the text.

Templates don't say where a turn is, and some rewrite earlier turns as a conversation grows, so the
rendering of a prefix can't be trusted to be a prefix. Instead we render a second copy that has a mark at
the end of each message. A turn begins where the generation prompt would stop after the mark before it,
and ends with the end-of-turn token that follows its own mark.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from kithara_lite.data.messages import REASONING_KEYS
from kithara_lite.data.records import BrokenRecord, Conversation, Dropped, Message
from kithara_lite.data.tokenizer import opening_ids
from kithara_lite.errors import UserError

# Templates that print today's date get 26 July 2024, so that hosts and resumed runs see the same tokens.
# transformers lets no function into a template, so a macro hides the one that tells the time.
_DATE = {f"%{code}": datetime(2024, 7, 26).strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"} | {"%-d": "26"}
_FIXED_CLOCK = (
    "{% macro strftime_now(pattern) %}{{ pattern"
    + "".join(f" | replace({code!r}, {text!r})" for code, text in _DATE.items())
    + " }}{% endmacro %}\n"
)
_SHIPPED = Path(__file__).parent / "templates"
SHIPPED_TEMPLATES = ("plain", "chatml", "gemma", "llama3")
_CHOICES = (
    "  plain    User: and Assistant: in ordinary words; best for a base model; has tool calls\n"
    "  chatml   <|im_start|> turns, as in Qwen and SmolLM; has tool calls\n"
    "  gemma    <start_of_turn> turns\n"
    "  llama3   <|start_header_id|> turns\n"
    "or the path of a Jinja file."
)
_MARK = re.compile(r"qzMark(\d+)([ct])zq")  # letters and digits pass through every filter unchanged
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)

Span = tuple[int, int]
Marks = dict[int, list[tuple[int, str]]]  # for each message: a position, and "c" (content) or "t" (tool)


def find_template(tokenizer: Any, setting: str | None) -> str | None:
    """The text of the template that `data.chat_template` names, else the tokenizer's own."""
    if setting is None:
        own = tokenizer.chat_template
        return own.get("default") if isinstance(own, dict) else own
    if setting in SHIPPED_TEMPLATES:
        opening = "{{- bos_token }}\n" if opening_ids(tokenizer) else ""
        return opening + (_SHIPPED / f"{setting}.jinja").read_text(encoding="utf-8")
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"data.chat_template: can't read {setting} ({error}). Choose from:\n{_CHOICES}"
        ) from None


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str | None, variables: Mapping[str, Any] | None = None) -> None:
        if not text:
            raise UserError(f"This tokenizer has no chat template. Set data.chat_template to:\n{_CHOICES}")
        self._tokenizer, self._variables = tokenizer, variables or {}
        self._text = _FIXED_CLOCK + text if "strftime_now" in text else text

    def render(self, messages: list[Message], tools: Any = None, ask: bool = False) -> str:
        """With `ask`, the text ends in the generation prompt."""
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._text,
                add_generation_prompt=ask,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise BrokenRecord(f"the chat template refuses it ({error})") from None

    @cached_property
    def end_of_turn(self) -> list[str]:
        """The tags that close an assistant's turn: the last one of a conversation, and an earlier one."""
        probe = _marked([{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2])
        try:
            pieces = _MARK.split(self.render(probe))[::3]
        except BrokenRecord as error:
            raise UserError(f"Given a simple exchange, {error}. Check data.chat_template.") from None
        if len(pieces) != len(probe) + 1:
            raise UserError("The chat template doesn't print each message once. Check data.chat_template.")
        last, earlier = pieces[4], pieces[2]
        eos = self._tokenizer.eos_token
        tag = f"{_TAG}|{re.escape(eos)}" if eos else _TAG
        # Some templates close the answer and then the turn: <|END_RESPONSE|><|END_OF_TURN_TOKEN|>.
        twice = re.match(rf"\s*(?:{tag})({tag})", last)
        if twice and earlier.startswith(twice[0]) and re.search("end|eo[st]", twice[1], re.IGNORECASE):
            return [twice[1]]
        return list(dict.fromkeys(found[0] for tail in (last, earlier) if (found := re.search(tag, tail))))

    @cached_property
    def end_of_call(self) -> list[str]:
        """The tag that closes a turn in which a tool is called, if the template has such turns."""
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        probe: list[Message] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            text, [(_, end)] = self.spans(Conversation(probe), note=lambda remark: None)
        except BrokenRecord:
            return []
        return re.findall(rf"(?:{_TAG})$", text[:end])

    def spans(self, conversation: Conversation, note: Callable[[str], None]) -> tuple[str, list[Span]]:
        """The rendered text, and the ranges of characters in it that are trained."""
        messages, tools = conversation
        answers = [message for message in messages if _is_trained(message)]
        if not answers:
            raise Dropped("it has no assistant's turn to train")
        if not all(message["content"].strip() or "tool_calls" in message for message in answers):
            raise Dropped("an answer is empty")
        closers, errors = self.end_of_turn, []
        for dialect, remark in _dialects(messages):
            remarks = [remark] if remark else []
            try:
                result = self._locate(dialect, tools, closers, remarks)
            except BrokenRecord as error:
                errors.append(error)
                continue
            for text in dict.fromkeys(remarks):
                note(text)
            return result
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            raise BrokenRecord(
                f"it has tool calls, and {errors[0]}. Use a model whose template has tool calls, or set "
                "data.chat_template to chatml or plain"
            )
        raise errors[0]

    def _locate(
        self, messages: list[Message], tools: Any, closers: list[str], remarks: list[str]
    ) -> tuple[str, list[Span]]:
        marked = _marked(messages)
        text, marks = _remove_marks(self.render(marked, tools), messages)
        _check_nothing_is_lost(messages, text, marks, remarks)
        if text != self.render(messages, tools):
            raise BrokenRecord("the chat template rewrites its text, so the assistant's turns can't be found")
        if tools and text == self.render(messages):
            remarks.append("Rows whose tool definitions the chat template leaves out")

        spans: list[Span] = []
        after_user = None  # the generation prompt after a user's turn is the same all through a conversation
        for index, message in enumerate(messages):
            if not _is_trained(message):
                continue
            own = [position for position, _ in marks[index]]
            if index - 1 in marks:
                follows_user = messages[index - 1]["role"] == "user"
                lead = after_user if follows_user and after_user else self._tail(marked[:index], tools, True)
                after_user = lead if follows_user else after_user
                start = _follow(text, marks[index - 1][-1][0], lead)
            else:
                start = text.rfind(message["content"].strip(), 0, own[0])
            if not (spans[-1][1] if spans else 0) <= start < own[0]:
                raise BrokenRecord(f"the start of message {index + 1} can't be found in the template's text")

            limit = marks[index + 1][0][0] if index + 1 in marks else len(text)
            ends = [at + len(tag) for tag in closers if (at := text.find(tag, own[-1], limit)) >= 0]
            if ends:
                end = min(ends)
            else:  # a tool call may close with a token of its own, and a bare template with none
                end = _follow(text, own[-1], self._tail(marked[: index + 1], tools, False).rstrip())
                closed = "tool_calls" in message and re.search(rf"({_TAG})$", text[own[-1] : end])
                if index == len(messages) - 1 and not closed:
                    text = text[:end] + (self._tokenizer.eos_token or "")
                    end = len(text)
                    remarks.append("Rows given an EOS, as the chat template leaves the last turn open")
            spans.append((start, end))
        return text, spans

    def _tail(self, marked: list[Message], tools: Any, ask: bool) -> str:
        """What the template prints after the last message's mark."""
        return _MARK.split(self.render(marked, tools, ask))[-1]


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _marked(messages: list[Message]) -> list[Message]:
    """A copy with a mark after each message's last visible character, and after each called tool's name."""
    copies = []
    for index, message in enumerate(messages):
        copy, content = dict(message), message["content"]
        # An empty message stays empty where templates test for that.
        if (body := content.rstrip()) or message["role"] in ("user", "tool"):
            copy["content"] = f"{body}qzMark{index}czq{content[len(body) :]}"
        if "tool_calls" in message:
            copy["tool_calls"] = [
                _with_function(call, name=f"{call['function']['name']}qzMark{index}tzq")
                for call in message["tool_calls"]
            ]
        copies.append(copy)
    return copies


def _with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], **changes}}


def _remove_marks(marked_text: str, messages: list[Message]) -> tuple[str, Marks]:
    parts = _MARK.split(marked_text)
    marks: Marks = {}
    position = 0
    for before, number, kind in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        position += len(before)
        own = marks.setdefault(int(number), [])
        calls = len(messages[int(number)].get("tool_calls", ())) if int(number) < len(messages) else 0
        # Some templates name the tool again over its result. That isn't a part of the call.
        if kind == "c" or sum(earlier == "t" for _, earlier in own) < calls:
            own.append((position, kind))
    return "".join(parts[::3]), marks


def _follow(text: str, position: int, expected: str) -> int:
    """Where `text`, read from `position`, parts from `expected`. Tags and words match whole or not at all."""
    if text.startswith(expected, position):
        return position + len(expected)
    for atom in _ATOM.findall(expected):
        if not text.startswith(atom, position):
            break
        position += len(atom)
    return position


def _check_nothing_is_lost(messages: list[Message], text: str, marks: Marks, remarks: list[str]) -> None:
    for index, message in enumerate(messages):
        kinds = [kind for _, kind in marks.get(index, [])]
        content = message["content"].strip()
        if kinds.count("t") < len(message.get("tool_calls", ())):
            raise BrokenRecord(f"the chat template leaves out the call in message {index + 1}")
        if content and "c" not in kinds:
            if "tool_calls" not in message:
                raise BrokenRecord(f"the chat template leaves out message {index + 1} ({message['role']})")
            remarks.append("Rows where the chat template leaves out the text beside a tool call")
        inline = content.rpartition("</think>")[0].replace("<think>", "")
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), inline)
        if message["role"] == "assistant" and reasoning.strip() not in text:
            remarks.append("Rows where the chat template drops reasoning text, which is then not trained")


def _dialects(messages: list[Message]) -> Iterator[tuple[list[Message], str | None]]:
    """The conversation as it is, and then in the other forms that some templates insist on."""
    forms: list[tuple[list[Message], str | None]] = [(messages, None)]
    if [message["role"] for message in messages[:2]] == ["system", "user"]:
        system, user, *rest = messages
        joined = {**user, "content": f"{system['content']}\n\n{user['content']}"}
        forms.append(([joined, *rest], "Rows whose system turn joins the user's, as the template has none"))
    for form, remark in forms:
        yield form, remark
        if any("tool_calls" in message for message in form):
            yield _with_short_ids(form), remark
            yield [_with_text_arguments(message) for message in form], remark


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""
    short: dict[str, str] = {}

    def shorten(identity: str) -> str:
        return short.setdefault(identity, f"call{len(short) + 1:05}")

    copies = [dict(message) for message in messages]
    for copy in copies:
        if "tool_calls" in copy:
            copy["tool_calls"] = [{**call, "id": shorten(call["id"])} for call in copy["tool_calls"]]
        if "tool_call_id" in copy:
            copy["tool_call_id"] = shorten(copy["tool_call_id"])
    return copies


def _with_text_arguments(message: Message) -> Message:
    """DeepSeek's templates take the arguments as JSON text."""
    if "tool_calls" not in message:
        return message
    calls = [
        _with_function(
            call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        )
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}
