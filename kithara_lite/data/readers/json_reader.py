"""Read JSON Lines and JSON arrays a record at a time, with the line of each."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from kithara_lite.data.records import BrokenRecord, RawRow, excerpt, or_error
from kithara_lite.errors import UserError

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
_READ_SIZE = 1 << 20
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items")
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
_SPACE = re.compile(r"\s*")


class TypedFloat(float):
    """A number that remembers its spelling, so that an answer of 1.50 isn't trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "TypedFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in itertools.pairwise(keys) if key == following)
        raise BrokenRecord(f"the key {excerpt(repeated)} is there twice")
    return mapping


_DECODER = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_without_repeats, strict=False)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BrokenRecord(f"it isn't valid JSON ({error.msg}, at character {error.pos + 1})") from None
    except RecursionError:
        raise BrokenRecord(_TOO_DEEP) from None
    except ValueError:
        raise BrokenRecord("it holds a number with thousands of digits") from None
    if text.count("{") + text.count("[") > MAX_NESTING:
        _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [item for box in containers for item in (box.values() if isinstance(box, dict) else box)]
    raise BrokenRecord(_TOO_DEEP)


def too_large(path: str, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it, or put a long document in a .txt file, which has no limit. Save large images as files, "
        "and give their paths."
    )


def limited_lines(file: IO[str], path: str) -> Iterator[str]:
    for number in itertools.count(1):
        line = file.readline(MAX_RECORD_CHARACTERS + 1)
        if not line:
            return
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(path, number)
        yield line


def read_json(file: IO[str], path: str) -> Iterator[RawRow]:
    """Read JSON Lines or an array, told apart by content, as people save either under either suffix."""
    head = file.read(_READ_SIZE).lstrip()
    file.seek(0)
    # A record that is spread over lines leaves its first line open, and indents or closes on the next.
    spread = re.match(r"\{[^\n]*(?<![}\s])[ \t]*\n\s*[\"{}]|\{\s*\n", head) and not re.match(r".*\n\{", head)
    records = _read_values(file, path) if head.startswith("[") or spread else _read_lines(file, path)
    for record in records:
        wrapped = [key for key in _WRAPPER_KEYS if isinstance(record.row, dict) and key in record.row]
        if wrapped and _is_wrapper(record.row, wrapped[0]):
            for number, row in enumerate(record.row[wrapped[0]], 1):
                yield RawRow(f"{record.place}, {wrapped[0]} item", number, row)
        else:
            yield record


def _is_wrapper(row: dict[str, Any], key: str) -> bool:
    """Whether this is {"data": [records]}, with no text of its own beside the list."""
    rows = row[key]
    holds_records = isinstance(rows, list) and bool(rows) and all(isinstance(item, dict) for item in rows)
    return holds_records and set(row) <= {key, "version", "name", "description", "meta", "metadata"}


def _read_lines(file: IO[str], path: str) -> Iterator[RawRow]:
    origin = f"{path}, line"
    for number, line in enumerate(limited_lines(file, path), 1):
        if text := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their byte order marks
            yield RawRow(origin, number, or_error(parse_json, text))


class _Scanner:
    """A window on a file that moves forward one JSON value at a time."""

    def __init__(self, file: IO[str], path: str) -> None:
        self.file, self.path = file, path
        self.text, self.position, self.line = "", 0, 1

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise too_large(self.path, self.line)
        more = self.file.read(max(_READ_SIZE, len(rest)))
        self.text, self.position = rest + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The next character that isn't white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def value(self) -> str:
        """The text of the next value."""
        while True:
            try:
                _, end = json.JSONDecoder(strict=False, parse_int=str).raw_decode(self.text, self.position)
            except RecursionError:
                raise self.error(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and self._read_more():
                    continue
                self.line = line
                raise self.error(f"it isn't valid JSON ({error.msg})") from None
            text = self.text[self.position : end]
            self._advance(end)
            return text

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {problem}. Nothing after it can be read; mend it.")


def _read_values(file: IO[str], path: str) -> Iterator[RawRow]:
    """An array of records, or records that are each spread over several lines."""
    scanner = _Scanner(file, path)
    in_array = scanner.take("[")
    of_strings = in_array and scanner.peek() == '"'
    while scanner.peek() not in ("", "]"):
        line, row = scanner.line, or_error(parse_json, scanner.value())
        yield RawRow(f"{path}, line", line, {"text": row} if of_strings and isinstance(row, str) else row)
        scanner.take(",")
    if in_array and not scanner.take("]"):
        raise scanner.error("the file ends before the array's closing ]")
    if scanner.peek():
        raise scanner.error("there is more text after the closing ]")
