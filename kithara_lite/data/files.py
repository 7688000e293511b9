"""Find data files, and open them as text whatever their compression and encoding."""

import codecs
import contextlib
import glob
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kithara_lite.data.buckets import bucket_errors, bucket_filesystem
from kithara_lite.data.records import Notes
from kithara_lite.errors import UserError, suggest
from kithara_lite.locations import recipes_folder

_BLOCK = 1 << 20
_BLOCKS_TO_SNIFF = 64
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def find_files(name: str) -> list[str]:
    """The files that a path or a glob names, in the same order on every host."""
    if name.startswith("bundled:"):
        folder, file = recipes_folder() / "data", name.removeprefix("bundled:")
        if not (folder / file).is_file():
            shipped = sorted(path.name for path in folder.iterdir() if path.suffix != ".md")
            raise UserError(f"No data file named {file} is bundled. {suggest(file, shipped)}")
        return [str(folder / file)]
    if "://" in name:
        return _find_in_bucket(name)
    return local_files(name)


def local_files(name: str) -> list[str]:
    """The files on this machine that a path or a glob names. Brackets that are in a name match themselves."""
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        return [path]
    folder = os.path.dirname(path)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    rest = path.removeprefix(folder)
    for pattern in dict.fromkeys((rest.replace("[", "[[]"), rest)):
        if files := sorted(filter(os.path.isfile, glob.glob(glob.escape(folder) + pattern, recursive=True))):
            return files
    return []


def _find_in_bucket(name: str) -> list[str]:
    if not name.startswith("gs://"):
        raise UserError(f"Can't read {name}: only local paths and gs:// are supported. Download it first.")
    with bucket_errors(name):
        bucket = bucket_filesystem(name)
        return sorted(f"gs://{match}" for match in bucket.glob(name) if bucket.isfile(match))


def _open_file(path: str) -> IO[bytes]:
    if not path.startswith("gs://"):
        return open(path, "rb")
    with bucket_errors(path):
        return bucket_filesystem(path).open(path, "rb")


def file_suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_bytes(path: str, unzip: bool = True) -> Iterator[IO[bytes]]:
    try:
        with _open_file(path) as file:
            zipped = unzip and file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if zipped else file  # type: ignore[misc]
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Can't read {path}: {error}. Check that it is whole and readable.") from error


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
    """Every line ends in "\\n". Undecodable bytes come as surrogates, so that their line can be named."""
    with open_bytes(path) as file:
        encoding = _choose_encoding(file, path, encoding, notes)
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except UnicodeError as error:
            raise UserError(f"{path} isn't valid {encoding} ({error}). Save it again as UTF-8.") from error


def _choose_encoding(file: IO[bytes], path: str, setting: str | None, notes: Notes) -> str:
    block = file.read(_BLOCK)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if block.startswith(mark):
            return encoding
    if setting:
        try:
            "".encode(setting)
        except LookupError:
            raise UserError(f"data.encoding: {setting} is unknown. Try utf-8, cp1252 or shift_jis.") from None
        return setting
    if block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
    if re.match(b"([^\0]\0){2}|(\0[^\0]){2}", block):
        return "utf-16-le" if block[0] else "utf-16-be"
    for _ in range(_BLOCKS_TO_SNIFF):
        if not block.isascii():
            break
        block = file.read(_BLOCK)
    decoded = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block)
    undecoded = len(re.findall("[\udc80-\udcff]", decoded))
    outside_ascii = len(block.translate(None, bytes(range(128))))
    if 2 * undecoded <= outside_ascii:
        return "utf-8"
    # Western text has its accents one or two at a time. Longer runs are some other alphabet.
    if 2 * sum(map(len, re.findall(b"[\x80-\xff]{4,}", block))) > outside_ascii:
        raise UserError(
            f"{path} is neither UTF-8 nor Western European text. Save it as UTF-8, or name its "
            "encoding, as in data.encoding=shift_jis or cp1251."
        )
    if undecoded < outside_ascii:
        return "utf-8"  # a mixture: the lines that aren't UTF-8 are reported
    notes.add("Files read as Windows-1252 (data.encoding names another)", path)
    return "cp1252"
