"""What passes between the stages of reading: a raw row, the text that it holds, and notes on the way."""

import re
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from kithara_lite.data.example import Example
from kithara_lite.errors import UserError

# A role and content, as chat templates take them. An assistant's message may have a loss "weight", which is
# 0 for context. If its parts differ in weight it has "pieces" too: the content, as (text, weight) pairs.
# A message with "images" has `IMAGE` in its content for each of them.
Message = dict[str, Any]
Note = Callable[[str], None]  # takes a remark on the row in hand, for the summary
UNUSED = "isn't used"
WITH_MEDIA = "Rows with an image, a sound or a video, which the model isn't shown"
IMAGE = "\ufdd0"  # an image's place in a text. Unicode keeps this code point for a program's own use
_MOST_NOTES = 50
_MEDIA_KEY = re.compile(r"(image|audio|video)(s|_urls?|_paths?)?")


class BrokenRecord(Exception):
    """One record can't be used. Whoever knows its place reports it, or skips it if that was asked for."""


class WrongColumns(BrokenRecord):
    """A row's columns don't fit. Its neighbours likely have the same, so skipping it may not help."""


class BadRow(UserError):
    """A row is refused though its columns fit, so trying other prompt templates would not help."""


class Dropped(Exception):
    """A valid row has nothing to train on. It is left out, and the summary counts it under this reason."""


class RawRow(NamedTuple):
    origin: str  # "rows.csv, line", to be followed by the number
    number: int
    row: Any  # a mapping of columns, a Document, an Example, or the BrokenRecord that reading it gave
    source: int = 0  # which of the mixed sources it is from
    folder: str = ""  # where its images' paths start
    ordinal: int = 0  # among the rows of all the sources, by which it can be found again

    @property
    def place(self) -> str:
        return f"{self.origin} {self.number}"


class Document(NamedTuple):
    """A document, or one passage of a long one."""

    text: str
    before: str = ""  # the character that comes before this passage
    ends: bool = True


class Completion(NamedTuple):
    prompt: str
    completion: str
    images: Sequence[Any] = ()  # one for each `IMAGE` in the prompt


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None  # the row's own, for the chat template


Content = Document | Completion | Conversation | Example


@dataclass
class Notes:
    """Everything that was dropped, cut or assumed: how often, and where first."""

    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, text: str, place: str) -> None:
        self.counts[text] = self.counts.get(text, 0) + 1
        self.first_places.setdefault(text, place)

    def add_remarks(self, remarks: list[str], place: str) -> None:
        """Those on one row, each counted once. Past `_MOST_NOTES` notes, unused keys are counted together."""
        has_unlisted = False
        for remark in dict.fromkeys(remarks):
            if len(self.counts) >= _MOST_NOTES and remark.endswith(UNUSED) and remark not in self.counts:
                has_unlisted = True
            else:
                self.add(remark, place)
        if has_unlisted:
            self.add(f"Rows with yet another key that {UNUSED}", place)

    def lines(self) -> list[str]:
        return [
            f"{text}: {count:,} ({'first: ' if count > 1 else ''}{self.first_places[text]})"
            for text, count in self.counts.items()
        ]


def or_error(read: Callable[..., Any], *arguments: Any) -> Any:
    """A row, or the BrokenRecord that reading it raised. Readers hand that on, so it can be skipped."""
    try:
        return read(*arguments)
    except BrokenRecord as error:
        return error


def unused(kind: str, name: object) -> str:
    return f"Rows whose {kind} {str(name)[:40]} {UNUSED}"


def note_media(unread: Mapping[Any, Any], note: Note) -> None:
    """Note an image, sound or video among the unused columns or keys. An empty list doesn't count."""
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
