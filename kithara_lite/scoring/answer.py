"""What is scored. A reward and a metric are given the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kithara_lite.scoring.reasoning import is_harmony, split_reasoning
from kithara_lite.scoring.tool_calls import find_calls, text_arguments, without_calls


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
        """From the mark that opened its reasoning, even if the prompt wrote that."""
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
