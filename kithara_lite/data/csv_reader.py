"""Read CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from kithara_lite.data.json_reader import MAX_RECORD_CHARACTERS, limited_lines
from kithara_lite.data.records import BrokenRecord, Notes, Record, column_key, excerpt
from kithara_lite.errors import UserError

_DELIMITERS = ",\t;|"
_LINES_TO_SEARCH = 30

KnowsColumns = Callable[[list[str]], bool]


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    padded: bool  # a space follows each delimiter
    names: list[str]


def _find_header(lines: list[str], knows_columns: KnowsColumns) -> _Header:
    """The first line whose columns can be trained on; failing that, the first that is as wide as most."""
    candidates = []
    for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        padded = line.count(delimiter) == line.count(delimiter + " ") > 0
        cells = next(csv.reader(io.StringIO(line), delimiter=delimiter, skipinitialspace=padded), [])
        candidates.append(_Header(index, delimiter, padded, [cell.strip() for cell in cells]))

    def width(header: _Header) -> int:
        return sum(map(bool, header.names))

    def lines_as_wide(header: _Header) -> int:
        alike = [other for other in candidates if other.delimiter == header.delimiter]
        return sum(width(other) == width(header) > 1 for other in alike)

    candidates = [header for header in candidates if width(header)]
    if known := [header for header in candidates if knows_columns([name for name in header.names if name])]:
        # A title such as "Text" can look like a header of one column.
        return next((header for header in known if width(header) > 1), known[0])
    return max(candidates, key=lines_as_wide)


def read_csv(file: IO[str], path: str, knows_columns: KnowsColumns, notes: Notes) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = limited_lines(file, path)
    head = list(itertools.islice(lines, _LINES_TO_SEARCH))
    if not "".join(head).strip('" \n' + _DELIMITERS):
        if next(lines, None) is None:
            return
        raise UserError(f"{path} has no header in its first {_LINES_TO_SEARCH} lines. Move it to the top.")
    header = _find_header(head, knows_columns)
    origin = f"{path}, line"
    for number, line in enumerate(head[: header.lines_above], 1):
        if line.strip(" \n" + header.delimiter):
            notes.add("Lines above the header, not read", f"{origin} {number}")
    keys = [column_key(name) for name in header.names if name]
    if len(set(keys)) < len(keys):
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise UserError(f"{origin} {header.lines_above + 1}: two columns are named {repeated}. Rename one.")

    body = itertools.chain(head[header.lines_above + 1 :], lines)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        number = header.lines_above + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = header.lines_above + reader.line_num + 1
            problem = f'a quote is out of place, up to line {last} ({error}). Write " in a cell as ""'
            yield Record(origin, number, BrokenRecord(problem))
            continue
        if [cell.strip("\ufeff ") for cell in cells] == header.names and len(keys) > 1:
            notes.add("Repeats of the header, not read", f"{origin} {number}")
        elif "".join(cells).strip():
            yield Record(origin, number, _name_cells(cells, header))


def _name_cells(cells: list[str], header: _Header) -> dict[str, str] | BrokenRecord:
    last_named = max(index for index, name in enumerate(header.names) if name)
    if len(cells) <= last_named or "".join(cells[last_named + 1 :]).strip():
        return BrokenRecord(
            f"it has {len(cells)} cells under a header of {last_named + 1}: {excerpt(cells)}. "
            f"A cell that holds {header.delimiter!r} or a line break needs double quotes"
        )
    return {
        name or f"unnamed_{index + 1}": cell
        for index, (name, cell) in enumerate(zip(header.names, cells, strict=False))
        if name or cell.strip()
    }
