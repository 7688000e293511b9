"""Open whatever the user names or passes as sources of rows, and read them in order."""

import copy
import hashlib
import itertools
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
from kithara_lite.data.example import Example
from kithara_lite.data.readers.cells import template_fields
from kithara_lite.data.readers.files import file_digest, file_suffix, find_files, open_text
from kithara_lite.data.readers.image_files import is_picture, looks_like_image, picture_digest
from kithara_lite.data.readers.json_reader import read_json
from kithara_lite.data.readers.tables import iterate_rows, read_csv, read_parquet
from kithara_lite.data.records import BrokenRecord, Document, Notes, RawRow, column_key, is_missing
from kithara_lite.data.shapes import Shaper
from kithara_lite.errors import TemporaryError, UserError, suggest

_JSON, _CSV, _TEXT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".md")
_SUFFIXES = (*_JSON, *_CSV, *_TEXT, ".parquet")
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # of a folder of images
_FILE_COLUMNS = {"file_name": "image", "file_names": "images"}  # in such a file
_ROWS_LOOKED_AT = 100  # of such a file, for the name of an image
_SOURCE_SETTINGS = {"path", "chat", "encoding", "image_folder", "weight"}
_PASSAGE_CHARACTERS = 250_000
_HUB_NAME = re.compile(
    r"(?:hf://(?:datasets/)?)?(?P<path>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.-]+))?"
)


@dataclass(frozen=True)
class Part:
    """One file, or one collection of rows. It can be read any number of times."""

    read: Callable[[Notes], Iterator[RawRow]]
    digest: Callable[[], str]
    folder: str  # where the paths of its images start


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
    """Opens sources with the settings that they share. It reads no row of a file."""

    shaper: Shaper
    encoding: str | None
    streaming: bool
    splits: Sequence[str]  # the splits of a hub data set to look for, when its name gives none
    decodes_images: bool = False  # whether `datasets` is to give PIL images, and not what it stores
    image_folder: str | None = None  # where images' paths start, in place of each file's own folder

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
        opener = replace(opener, image_folder=entry.image_folder or self.image_folder)
        return replace(opener.open(entry.path)[0], weight=entry.weight)

    def files(self, name: str) -> list[str]:
        """Those that hold a source's rows, or none for a data set."""
        return locate(name) or self._metadata_file(name)

    def _open_named(self, name: str) -> Source:
        if paths := self.files(name):
            digest = partial(file_digest, whole=not self.streaming)
            parts = [
                Part(partial(self._read, one), partial(digest, one), self._folder(os.path.dirname(one)))
                for one in paths
            ]
            return Source(name, parts, self.shaper, self.encoding)
        match = _HUB_NAME.fullmatch(name)
        assert match is not None
        path = os.path.expanduser(match["path"])
        rows = self._load_data_set(name, path, match["config"], match["split"])
        part = self._rows_part(rows, f"{name}, row")
        part = replace(part, folder=self._folder(path)) if os.path.isdir(path) else part
        return Source(name, [part], self.shaper)

    def _folder(self, own: str) -> str:
        folder = os.path.expanduser(self.image_folder or own)
        return folder if storage.is_remote(folder) else os.path.abspath(folder)

    def _metadata_file(self, name: str) -> list[str]:
        """That of a folder of images, as `datasets` lays it out: in the folder, or in one for each split."""
        folder, _, split = (name, "", "") if os.path.isdir(name) else name.partition("@")
        for inner in [split] if split else [*self.splits, ""]:
            for path in (os.path.join(os.path.expanduser(folder), inner, file) for file in _METADATA):
                if os.path.isfile(path) and self._names_images(path):
                    return [path]
        return []

    def _names_images(self, path: str) -> bool:
        """It is decided for a whole file, so that a row with an odd name is never taken for text."""
        rows = (record.row for record in itertools.islice(self._read_file(path, Notes()), _ROWS_LOOKED_AT))
        cells = (row.get(name) for row in rows if isinstance(row, Mapping) for name in _FILE_COLUMNS)
        verdicts = [looks_like_image(cell) for cell in cells if not is_missing(cell) and cell != ""]
        return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)

    def _read(self, path: str, notes: Notes) -> Iterator[RawRow]:
        records = self._read_file(path, notes)
        printed = template_fields(self.shaper.prompt) + template_fields(self.shaper.completion)
        named = {self.shaper.images, *map(column_key, printed)}  # then the column keeps its name
        is_metadata = os.path.basename(path) in _METADATA and named.isdisjoint([False, *_FILE_COLUMNS])
        return map(_with_image_column, records) if is_metadata and self._names_images(path) else records

    def _read_file(self, path: str, notes: Notes) -> Iterator[RawRow]:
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

        def read(notes: Notes) -> Iterator[RawRow]:
            for number, row in enumerate(iterate_rows(source, self.decodes_images), 1):
                yield RawRow(origin, number, {"text": row} if isinstance(row, str) else row)

        return self._known_by_rows(read, self._folder(""))

    def formatted(self, source: Source, function: Callable[[Any], Any]) -> Source:
        """The source with `function` applied to each row."""

        def read(part: Part, notes: Notes) -> Iterator[RawRow]:
            for record in part.read(notes):
                row = {"text": record.row.text} if isinstance(record.row, Document) else record.row
                if not isinstance(row, BrokenRecord):
                    row = function(copy.deepcopy(row))  # it may change the row, which is read twice
                yield record._replace(row=Document(row) if isinstance(row, str) else row)

        parts = [self._known_by_rows(partial(read, part), part.folder) for part in source.parts]
        return replace(source, parts=parts)

    def _known_by_rows(self, read: Callable[[Notes], Iterator[RawRow]], folder: str) -> Part:
        """A part with no file to hash, so its rows are hashed: all of them, or a stream's first thousand."""

        def digest() -> str:
            hashed = hashlib.sha256()
            for record in itertools.islice(read(Notes()), 1000 if self.streaming else None):
                try:
                    hashed.update(json.dumps(record.row, default=for_json, skipkeys=True).encode())
                except (RecursionError, ValueError):
                    problem = "it holds itself, or is nested too deep. Flatten it."
                    raise UserError(f"{record.place}: {problem}") from None
            return hashed.hexdigest()

        return Part(read, digest, folder)


def _with_image_column(record: RawRow) -> RawRow:
    if not isinstance(record.row, Mapping):
        return record
    names = [name for name in _FILE_COLUMNS if name in record.row]
    column = next((name for name in names if not is_missing(record.row[name])), next(iter(names), None))
    renamed = {_FILE_COLUMNS[name] if name == column else name: cell for name, cell in record.row.items()}
    return record._replace(row=renamed)


def for_json(value: Any) -> Any:
    """A cell that JSON can't hold, as something that it can."""
    if isinstance(value, Example):
        return {name: one for name, one in vars(value).items() if name != "images" or one}
    if isinstance(value, Mapping):
        return dict(value)
    if is_picture(value):
        return picture_digest(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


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


def read_records(sources: list[Source], notes: Notes) -> Iterator[RawRow]:
    """Every row of every source, in order."""
    count = itertools.count()
    for number, source in enumerate(sources):
        for part in source.parts:
            for record in part.read(notes):
                yield record._replace(source=number, folder=part.folder, ordinal=next(count))


def read_with_progress(sources: list[Source], notes: Notes) -> Iterator[RawRow]:
    rows_read = TextColumn("{task.completed:,} rows")
    columns = TextColumn("Tokenising"), BarColumn(), rows_read, TimeElapsedColumn()
    live = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not live) as progress:
        task = progress.add_task("", total=None)
        for count, record in enumerate(read_records(sources, notes), 1):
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
        has_settings = any(map(template_fields, templates)) or set(item) <= _SOURCE_SETTINGS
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


def _read_passages(file: IO[str], path: str) -> Iterator[RawRow]:
    """A text file is one document. It comes in passages of whole lines, so that any size fits in memory."""

    def read() -> str:
        return file.read(_PASSAGE_CHARACTERS) + file.readline(_PASSAGE_CHARACTERS)

    line, before, passage = 1, "", read()
    while passage:
        following = read()
        if damage := re.search("[\udc80-\udcff]", passage):
            line += passage.count("\n", 0, damage.start())
            raise UserError(f"{path}, line {line}: it isn't UTF-8. Save it as UTF-8, or set data.encoding.")
        yield RawRow(f"{path}, line", line, Document(passage, before, ends=not following))
        line, before, passage = line + passage.count("\n"), passage[-1], following
