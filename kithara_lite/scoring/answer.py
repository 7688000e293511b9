"""An answer as metrics and rewards see it, and how its reasoning is told apart from what it says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kithara_lite.scoring.tool_calls import find_calls, text_arguments, without_calls

_OPENINGS = ("<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis<|message|>")
_OPENING = re.compile("|".join(map(re.escape, _OPENINGS)))
_CLOSING = re.compile(r"</think>|\[/THINK\]|<channel\|>")
# Harmony, gpt-oss's format, is a series of messages, each with a header that names its channel.
_HARMONY_START = re.compile(r"\s*(?:to=\S+?\s*)?<\|channel\|>")
_HARMONY_BREAK = re.compile(r"<\|(?:end|call|return)\|>")


@dataclass(frozen=True)
class ReplyForm:
    """How the answers to one prompt are marked up. The default is plain text, which isn't parsed.

    Tags that the chat template doesn't know, such as a `<think>` that a system prompt asks for, are the
    user's own format, so they stay in the content for the user's functions to check.
    """

    special_tokens: Mapping[int, str] = field(default_factory=dict)
    has_reasoning: bool = False
    has_calls: bool = False
    tools: Sequence[Mapping[str, Any]] = ()
    opening: str = ""  # the reasoning that the prompt leaves open, from its mark
    may_stay_open: bool = False  # the model is taught to answer after that mark without ever closing it


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, Any]]  # messages where the data's prompt is a list of them
    text: str  # without the stop token. Other special tokens stay, as they mark reasoning and tool calls
    token_ids: Sequence[int] = ()
    expected: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    place: str = "a row"  # "rows.csv, line 3"
    form: ReplyForm = ReplyForm()
    is_cut_off: bool = False

    @property
    def whole_text(self) -> str:
        """The text with its opening reasoning tag, even if that tag was the end of the prompt."""
        return self.text if self.form.may_stay_open and not self.is_cut_off else self.form.opening + self.text

    @property
    def final_text(self) -> str:
        """What follows any reasoning, with tool calls as they were written."""
        return split_reasoning(self.whole_text)[1]

    @property
    def message(self) -> dict[str, Any]:
        """As TRL's `parse_response` gives it: content, reasoning and tool calls apart."""
        form = self.form
        reasoning, said = split_reasoning(self.whole_text) if form.has_reasoning else ("", self.text)
        calls = find_calls(said, text_arguments(form.tools)) if form.has_calls else []
        if not form.tools and not any(call.is_marked for call in calls):  # then JSON is just an answer
            calls = []
        message: dict[str, Any] = {"role": "assistant", "content": self._plain(without_calls(said, calls))}
        if reasoning:
            message["thinking" if is_harmony(self.whole_text) else "reasoning_content"] = self._plain(
                reasoning
            )
        if calls:
            functions = ({"name": call.name, "arguments": call.arguments} for call in calls)
            message["tool_calls"] = [{"type": "function", "function": one} for one in functions]
        return message

    def _plain(self, text: str) -> str:
        for token in sorted(self.form.special_tokens.keys() & set(self.token_ids)):
            text = text.replace(self.form.special_tokens[token], "")
        return text


def marks_reasoning(text: str) -> bool:
    """Whether a text, such as a chat template's source, has any mark of reasoning."""
    return bool(_OPENING.search(text) or _CLOSING.search(text))


def open_reasoning(prompt_end: str, prefill: str = "") -> str:
    """The reasoning that a prompt or its prefill has opened and not closed, from the opening tag on."""
    if found := _OPENING.search(unclosed := _CLOSING.split(prefill)[-1]):
        return unclosed[found.start() :]
    mark = next((one for one in _OPENINGS if prompt_end.rstrip().endswith(one)), None)
    return prompt_end[prompt_end.rindex(mark) :] if mark else ""


def is_harmony(text: str) -> bool:
    return bool(_HARMONY_START.match(text))


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the rest, which keeps its tool calls. Reasoning that never ends leaves no rest."""
    if is_harmony(text):
        return _split_channels(text)
    *thoughts, rest = _CLOSING.split(text)
    if _OPENING.match(rest.lstrip()):
        thoughts, rest = [*thoughts, rest], ""
    return _OPENING.sub("", "".join(thoughts)).strip(), rest.lstrip() if thoughts else rest


def after_reasoning(text: str, prompt_end: str = "") -> str:
    """An answer without its reasoning, whether the answer or the end of the prompt opened that."""
    return split_reasoning(open_reasoning(prompt_end) + text)[1]


def _split_channels(text: str) -> tuple[str, str]:
    """Commentary to the user counts as the answer only where no final message follows."""
    channels: dict[str, list[str]] = {"analysis": [], "commentary": [], "final": []}
    calls = []
    for message in _HARMONY_BREAK.split(text):
        header, has_body, body = message.partition("<|message|>")
        if has_body and "to=" in header:
            calls.append(message[header.index("to=") :])
        elif has_body:
            channels[next((one for one in channels if f"<|channel|>{one}" in header), "final")].append(body)
    said = channels["final"][-1:] or channels["commentary"]
    return "\n".join(channels["analysis"]).strip(), "\n".join(said + calls)
