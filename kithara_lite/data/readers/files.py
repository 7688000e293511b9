"""Find data files, and open them as text whatever their compression and encoding."""

import codecs
import contextlib
import glob
import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from kithara_lite import storage
from kithara_lite.data.records import Notes
from kithara_lite.errors import UserError, suggest
from kithara_lite.locations import recipes_folder

_BLOCK = 1 << 20
_BLOCKS_TO_SNIFF = 64
_ASCII = bytes(range(128))
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def find_files(name: str) -> list[str]:
    """The files that a path or a glob names, in the same order on every host."""
    if name.startswith("bundled:"):
        folder, file = recipes_folder() / "data", name.removeprefix("bundled:")
        if not (folder / file).is_file():
            shipped = sorted(path.name for path in folder.iterdir() if path.suffix != ".md")
            raise UserError(f"No data file named {file} is bundled. {suggest(file, shipped)}")
        return [str(folder / file)]
    if not storage.is_remote(name):
        return local_files(name)
    with storage.explained(name):
        return storage.retried(_find_in_bucket, name)


def local_files(name: str) -> list[str]:
    """The files on this machine that a path or a glob names. Brackets that are in a name match themselves."""
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        return [path]
    folder = os.path.dirname(path)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    rest = path.removeprefix(folder)
    return _first_matches(
        rest, lambda tail: glob.glob(glob.escape(folder) + tail, recursive=True), os.path.isfile
    )


def _find_in_bucket(name: str) -> list[str]:
    bucket = storage.filesystem(name)
    return [f"gs://{match}" for match in _first_matches(name, bucket.glob, bucket.isfile)]


def _first_matches(
    pattern: str, find: Callable[[str], list[str]], is_file: Callable[[str], bool]
) -> list[str]:
    """The files that match with brackets as text, or else with brackets as a choice of characters."""
    spellings = dict.fromkeys((pattern.replace("[", "[[]"), pattern))
    return next(filter(None, (sorted(filter(is_file, find(spelling))) for spelling in spellings)), [])


def file_suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_bytes(path: str, unzip: bool = True) -> Iterator[IO[bytes]]:
    opener: Callable[..., Any] = storage.filesystem(path).open if storage.is_remote(path) else open
    with storage.explained(path), storage.retried(opener, path, "rb") as file:
        zipped = unzip and file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            yield gzip.GzipFile(fileobj=file) if zipped else file  # type: ignore[misc]
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"Can't read {path}: {error}. Check that it is whole.") from error


def file_digest(path: str, whole: bool) -> str:
    """A hash of the content. A streamed file is too large for that, and is known by its size and ends."""
    digest = hashlib.sha256(file_suffix(path).encode())
    with open_bytes(path, unzip=False) as file:
        if whole:
            while block := file.read(_BLOCK):
                digest.update(block)
        else:
            digest.update(file.read(_BLOCK))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _BLOCK))
            digest.update(file.read() + str(size).encode())
    return digest.hexdigest()


@contextlib.contextmanager
def open_text(path: str, encoding: str | None, notes: Notes) -> Iterator[IO[str]]:
    """Open a file as text. Undecodable bytes come as surrogates, so that an error can name their line."""
    with open_bytes(path) as file:
        encoding = _choose_encoding(file, path, encoding, notes)
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except UnicodeError as error:
            raise UserError(f"{path} isn't valid {encoding} ({error}). Save it again as UTF-8.") from error


def _choose_encoding(file: IO[bytes], path: str, setting: str | None, notes: Notes) -> str:
    block = file.read(_BLOCK)
    if setting and not block.startswith(_BYTE_ORDER_MARKS):
        try:
            "".encode(setting)
        except LookupError:
            raise UserError(f"data.encoding: {setting} is unknown. Try utf-8, cp1252 or shift_jis.") from None
        return setting
    if block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
    if not (evidence := _not_utf8(file, block)):
        return "utf-8-sig"
    import chardet

    # A few accents fit some old code page of DOS or the Mac by chance, so those need more evidence.
    accents = len(evidence.translate(None, _ASCII))
    era = chardet.EncodingEra.ALL if accents >= 8 else chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(evidence, prefer_superset=True, encoding_era=era)["encoding"]
    if encoding is None:
        raise UserError(f"{path} isn't text in a known encoding. Save it as UTF-8, or set data.encoding.")
    if not block.startswith(_BYTE_ORDER_MARKS):
        notes.add(f"Files read as {encoding}, which is a guess (data.encoding names another)", path)
    return encoding


def _not_utf8(file: IO[bytes], block: bytes) -> bytes:
    """The first stretch of a file that isn't UTF-8, unless it looks like damage to a file that is.

    chardet sees only this, as it can take plain text for UTF-7, or believe a <meta charset> in a row.
    """
    if b"\0" in block[:8] or block.startswith(_BYTE_ORDER_MARKS[1:]):
        return block
    for _ in range(_BLOCKS_TO_SNIFF):
        if not block.isascii():
            break
        block = file.read(_BLOCK)
    block += file.read(_BLOCK)
    if file.read(1):
        block = block.rstrip(bytes(range(128, 256)))  # it may end inside a character
    lines = [line for line in block.splitlines() if not line.isascii()]
    if sum(line.decode(errors="ignore").encode() != line for line in lines) <= 0.9 * len(lines):
        return b""
    first = len(block) - len(block.lstrip(_ASCII))
    return b"\n".join(block[max(0, first - 1000) :].splitlines())
