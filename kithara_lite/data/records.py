"""What readers hand on: records, the examples made of them, and notes on what was done to them."""

import re
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from kithara_lite.errors import UserError

# A role and content, as templates take them. An assistant's message with "weight": 0 is context only. One
# that is trained in part has "pieces": its content again, as runs of context, trained, context, ...
Message = dict[str, Any]
Note = Callable[[str], None]  # takes a remark on the row in hand, for the summary
UNUSED = "isn't used"
WITH_MEDIA = "Rows with an image, a sound or a video, which the model isn't shown"
_MEDIA_KEY = re.compile(r"(image|audio|video)(s|_urls?|_paths?)?")


class BrokenRecord(Exception):
    """One record can't be used. Whoever knows its place reports it, or skips it if that was asked for."""


class WrongColumns(BrokenRecord):
    """A row's columns don't fit. Its neighbours' are likely the same, so skipping it may mend nothing."""


class BadRow(UserError):
    """The refusal of a row that has the columns asked for, so other templates are no cure."""


class Dropped(Exception):
    """A sound record holds nothing to learn. It is left out, and counted under this reason."""


class Record(NamedTuple):
    origin: str  # "rows.csv, line", to be followed by the number
    number: int
    row: Any  # a mapping of columns, a Text, or the BrokenRecord that reading it gave
    source: int = 0  # which of the mixed sources it is from

    @property
    def place(self) -> str:
        return f"{self.origin} {self.number}"


class Text(NamedTuple):
    """A document, or one passage of a long one."""

    text: str
    before: str = ""  # the character that comes before this passage
    ends: bool = True


class Completion(NamedTuple):
    prompt: str
    completion: str


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None  # the row's own, for the chat template


Example = Text | Completion | Conversation


@dataclass
class Notes:
    """Everything that was dropped, cut or assumed: how often, and where first."""

    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, text: str, place: str) -> None:
        self.counts[text] = self.counts.get(text, 0) + 1
        self.first_places.setdefault(text, place)

    def lines(self) -> list[str]:
        return [
            f"{text}: {count:,} ({'first: ' if count > 1 else ''}{self.first_places[text]})"
            for text, count in self.counts.items()
        ]


def unused(kind: str, name: object) -> str:
    return f"Rows whose {kind} {str(name)[:40]} {UNUSED}"


def note_media(unread: Mapping[Any, Any], note: Note) -> None:
    """Among the columns or keys that go unused. Sets that mix in rows of text give those an empty list."""
    media = [value for key, value in unread.items() if _MEDIA_KEY.fullmatch(column_key(key))]
    if any(not isinstance(value, Sized) or len(value) for value in media):
        note(WITH_MEDIA)


def kept_token(token: str) -> str:
    return f"Rows with {token} inside their text, where it stays a special token"


@lru_cache(maxsize=1024)
def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip()).casefold()


def is_missing(value: object) -> bool:
    """Null, or the NaN that pandas writes for an empty cell."""
    return value is None or (isinstance(value, float) and value != value)


def excerpt(value: object, width: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."
