"""What is scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kithara_lite.scoring.built_in import after_reasoning


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, Any]]  # messages where the data's prompt is a list of them
    text: str  # without the stop token. Other special tokens stay, as they mark reasoning and tool calls
    token_ids: Sequence[int] = ()
    expected: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    place: str = "a row"  # "rows.csv, line 3"
    plain_text: str | None = None  # in place of `text` for a user's reward: TRL gives no special tokens
    # Of an answer that was cut off, as a chat template may have opened reasoning there. One that stopped by
    # itself counts as it is: a model that was tuned on plain answers never closes it.
    prompt_end: str = ""

    @property
    def final_text(self) -> str:
        return after_reasoning(self.text, self.prompt_end)
