"""Turn whatever the user names or passes into sources of records."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from pydantic import ValidationError
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from kithara_lite import storage
from kithara_lite.config.data_schema import SourceConfig
from kithara_lite.console import console, say
from kithara_lite.data.readers.cells import template_fields
from kithara_lite.data.readers.csv_reader import read_csv
from kithara_lite.data.readers.files import file_digest, file_suffix, find_files, open_text
from kithara_lite.data.readers.json_reader import read_json
from kithara_lite.data.readers.tables import iterate_rows, read_parquet
from kithara_lite.data.records import BrokenRecord, Notes, Record, Text
from kithara_lite.data.shapes import Shaper
from kithara_lite.errors import TemporaryError, UserError, suggest

_JSON, _CSV, _TEXT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".md")
_SUFFIXES = (*_JSON, *_CSV, *_TEXT, ".parquet")
_PASSAGE_CHARACTERS = 250_000
_HUB_NAME = re.compile(
    r"(?:hf://(?:datasets/)?)?(?P<path>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.-]+))?"
)


@dataclass(frozen=True)
class Part:
    """One file, or one collection of rows. It can be read any number of times."""

    read: Callable[[Notes], Iterator[Record]]
    digest: Callable[[], str]


@dataclass(frozen=True)
class Source:
    """One entry of `data.train`: the unit that is mixed by weight."""

    name: str
    parts: list[Part]
    shaper: Shaper
    encoding: str | None = None
    weight: float | None = None


@dataclass(frozen=True)
class SourceOpener:
    shaper: Shaper
    encoding: str | None
    streaming: bool
    splits: Sequence[str]  # the splits of a hub data set to look for, when its name gives none

    def open(self, source: Any) -> list[Source]:
        if isinstance(source, str | os.PathLike):
            return [self._open_named(os.fspath(source))]
        if isinstance(source, SourceConfig | Mapping) and _is_source(source):
            return [self._open_entry(source)]
        if isinstance(source, list | tuple) and source and all(map(_is_source, source)):
            return [opened for item in source for opened in self.open(item)]
        return [Source("the rows given", [self._rows_part(source, "row")], self.shaper)]

    def _open_entry(self, entry: SourceConfig | Mapping[str, Any]) -> Source:
        """A source with settings of its own."""
        if isinstance(entry, Mapping):
            path = os.fspath(entry["path"])
            try:
                entry = SourceConfig.model_validate({**entry, "path": path})
            except ValidationError as error:
                problem, keys = error.errors()[0], ", ".join(SourceConfig.model_fields)
                raise UserError(
                    f"The source {path}, {problem['loc'][0]}: {problem['msg']}. It takes {keys}."
                ) from None
        own = entry.model_dump(include={"prompt", "completion", "chat"}, exclude_none=True)
        opener = replace(self, shaper=replace(self.shaper, **own), encoding=entry.encoding or self.encoding)
        return replace(opener._open_named(entry.path), weight=entry.weight)

    def _open_named(self, name: str) -> Source:
        if paths := locate(name):
            digest = partial(file_digest, whole=not self.streaming)
            parts = [Part(partial(self._read_file, path), partial(digest, path)) for path in paths]
            return Source(name, parts, self.shaper, self.encoding)
        match = _HUB_NAME.fullmatch(name)
        assert match is not None
        path = os.path.expanduser(match["path"])
        rows = self._load_data_set(name, path, match["config"], match["split"])
        return Source(name, [self._rows_part(rows, f"{name}, row")], self.shaper)

    def _read_file(self, path: str, notes: Notes) -> Iterator[Record]:
        suffix = file_suffix(path)
        if suffix == ".parquet":
            yield from read_parquet(path)
            return
        with open_text(path, self.encoding, notes) as file:
            if suffix in _JSON:
                yield from read_json(file, path)
            elif suffix in _CSV:
                yield from read_csv(file, path, self.shaper.knows_columns, notes)
            else:
                yield from _read_passages(file, path)

    def _load_data_set(self, name: str, path: str, config: str | None, split: str | None) -> Any:
        or_files = f"If files were meant, name them, as in {path.rstrip('/')}/*.jsonl."
        try:
            import datasets
        except ImportError:
            extra = "pip install 'kithara-lite[datasets]'"
            raise UserError(f"{name} isn't a file. As a data set it needs: {extra}. {or_files}") from None
        try:
            if any(os.path.exists(f"{path}/{marker}") for marker in ("state.json", "dataset_dict.json")):
                loaded = datasets.load_from_disk(path)
            else:
                loaded = storage.retried(datasets.load_dataset, path, config, streaming=self.streaming)
        except Exception as error:  # the library raises many types for a bad name, file or connection
            raise (TemporaryError if storage.may_pass(error) else UserError)(
                f"{name} is no file, and didn't load as a data set: {error}\n{or_files}"
            ) from error
        splits = loaded if isinstance(loaded, Mapping) else {split or self.splits[0]: loaded}
        for wanted in [split] if split else self.splits:
            if wanted in splits:
                return splits[wanted]
        missing = split or " or ".join(self.splits)
        raise UserError(
            f"{path} has no split {missing}. Name one as {path}@SPLIT. {suggest(missing, splits)}"
        )

    def _rows_part(self, source: Any, origin: str) -> Part:
        if isinstance(source, Iterator):
            if self.streaming:
                raise UserError("A stream is read again on resume, and an iterator can't be. Pass files.")
            source = list(source)

        def read(notes: Notes) -> Iterator[Record]:
            for number, row in enumerate(iterate_rows(source), 1):
                yield Record(origin, number, {"text": row} if isinstance(row, str) else row)

        return Part(read, lambda: _rows_digest(read(Notes()), whole=not self.streaming))

    def formatted(self, source: Source, function: Callable[[Any], Any]) -> Source:
        """A function can't be hashed, so such a source is known by the rows that the function returns."""

        def format_part(part: Part) -> Part:
            def read(notes: Notes) -> Iterator[Record]:
                for record in part.read(notes):
                    row = {"text": record.row.text} if isinstance(record.row, Text) else record.row
                    if not isinstance(row, BrokenRecord):
                        row = function(copy.deepcopy(row))  # it may change the row, which is read twice
                    yield record._replace(row=Text(row) if isinstance(row, str) else row)

            return Part(read, lambda: _rows_digest(read(Notes()), whole=not self.streaming))

        return replace(source, parts=[format_part(part) for part in source.parts])


def locate(name: str) -> list[str]:
    """The files of a source, or none for a data set. Refuses a name that is neither, and reads nothing."""
    paths = [] if name.startswith("hf://") else find_files(name)
    for path in paths:
        if file_suffix(path) not in _SUFFIXES:
            raise UserError(
                f"Can't tell the format of {path}. Save it as one of {', '.join(_SUFFIXES)}, or gzipped."
            )
    match = _HUB_NAME.fullmatch(name)
    path = os.path.expanduser(match["path"]) if match else ""
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and file_suffix(path) not in _SUFFIXES
    if not (paths or (match and (os.path.isdir(path) or on_hub or name.startswith("hf://")))):
        raise UserError(_not_found(name))
    return paths


def read_all(sources: list[Source], notes: Notes) -> Iterator[Record]:
    """Every record in order, with a progress bar."""
    parts = [(number, part) for number, source in enumerate(sources) for part in source.parts]
    columns = (
        TextColumn("Tokenising"),
        BarColumn(),
        TextColumn("{task.completed:,} rows"),
        TimeElapsedColumn(),
    )
    live = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not live) as progress:
        task = progress.add_task("", total=None)
        records = (record._replace(source=number) for number, part in parts for record in part.read(notes))
        for count, record in enumerate(records, 1):
            if count % 500 == 0:
                progress.update(task, completed=count)
            if count % 200_000 == 0 and not live:
                say(f"Tokenised {count:,} rows")
            yield record


def _is_source(item: Any) -> bool:
    """Whether an item of a list is a source of its own, and not a row."""
    if isinstance(item, Mapping):
        # A row may have a column `path` too, but not beside templates, nor beside settings alone.
        path = item.get("path")
        suffix = file_suffix(os.fspath(path)) if isinstance(path, str | os.PathLike) else ".none"
        templates = [item[key] for key in ("prompt", "completion") if isinstance(item.get(key), str)]
        has_settings = any(map(template_fields, templates)) or set(item) <= {
            "path",
            "chat",
            "encoding",
            "weight",
        }
        return has_settings and (suffix in _SUFFIXES or not suffix[1:].isalpha())
    if isinstance(item, str):
        return (
            file_suffix(item) in _SUFFIXES or bool(re.fullmatch(r"\S*[/*]\S*", item)) or os.path.isdir(item)
        )
    is_table = hasattr(item, "columns") or hasattr(item, "column_names")
    return is_table or isinstance(item, SourceConfig | os.PathLike)


def _not_found(name: str) -> str:
    if storage.is_remote(name):
        return f"No file matches {name}. Check the name, and end a folder with a glob such as /*.jsonl."
    folder = os.path.dirname(os.path.expanduser(name)) or "."
    nearby = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    nearby = [file for file in nearby if file_suffix(file) in _SUFFIXES][:20]
    hint = suggest(os.path.basename(name), nearby) if nearby else "Check the path."
    return f"No data file matches {name} (looked from {os.getcwd()}). {hint}"


def _rows_digest(records: Iterator[Record], whole: bool) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    digest = hashlib.sha256()
    for count, record in enumerate(records):
        if count == 1000 and not whole:
            break
        try:
            digest.update(json.dumps(record.row, default=plain, skipkeys=True).encode())
        except (RecursionError, ValueError):
            raise UserError(f"{record.place}: it holds itself, or is nested too deep. Flatten it.") from None
    return digest.hexdigest()


def _read_passages(file: IO[str], path: str) -> Iterator[Record]:
    """A text file is one document. It comes in passages of whole lines, so that any size fits in memory."""

    def read() -> str:
        return file.read(_PASSAGE_CHARACTERS) + file.readline(_PASSAGE_CHARACTERS)

    line, before, passage = 1, "", read()
    while passage:
        following = read()
        if damage := re.search("[\udc80-\udcff]", passage):
            line += passage.count("\n", 0, damage.start())
            raise UserError(f"{path}, line {line}: it isn't UTF-8. Save it as UTF-8, or set data.encoding.")
        yield Record(f"{path}, line", line, Text(passage, before, ends=not following))
        line, before, passage = line + passage.count("\n"), passage[-1], following
