"""Find, check and decode the images that rows name or hold. No web address is ever fetched."""

import base64
import binascii
import contextlib
import hashlib
import io
import json
import os
import posixpath
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from kithara_lite import storage
from kithara_lite.data.readers.cells import as_list, plain
from kithara_lite.data.readers.files import open_bytes
from kithara_lite.data.records import BrokenRecord, Note, excerpt, is_missing
from kithara_lite.errors import UserError

MOST_PIXELS, MOST_BYTES = 80_000_000, 256 * 2**20
# Pillow opens others too, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm",
    ".jp2", ".heic",
)  # fmt: skip
_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"BM", b"II*\0", b"MM\0*")  # a file's first bytes
_HELD = "data:image/..."  # stands for an image in a row that is kept
_ORIENTATION = 0x0112  # EXIF's tag
_REMEMBERED = 1024  # images that aren't decoded again when later rows name them


def pillow() -> Any:
    """The module `PIL.Image`."""
    try:
        from PIL import Image
    except ImportError:
        raise UserError("Images need Pillow: pip install 'kithara-lite[vision]'") from None
    return Image


@dataclass(frozen=True, repr=False)
class ImageFile:
    """An image that was checked. Calling it gives its encoded bytes."""

    source: str | bytes  # its path, or the bytes where no file has them
    digest: str
    height: int  # after it is turned upright
    width: int

    def __repr__(self) -> str:
        return self.source if isinstance(self.source, str) else f"an image of {self.width} x {self.height}"

    def __call__(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        if hashlib.sha256(content := _content(self.source)).hexdigest() != self.digest:
            raise UserError(f"{self} was changed while in use. Put it back, or start again.")
        return content

    def picture(self) -> Any:
        """As transformers' `load_image` gives it: upright, in RGB."""
        from PIL import ImageOps

        return ImageOps.exif_transpose(_opened(self())).convert("RGB")


class ImageFinder:
    """Makes an `ImageFile` of a cell. Bytes are copied to files under `copies`, or held if that is None."""

    def __init__(self, copies: Path | None = None) -> None:
        self._copies, self._known = copies, dict[str, tuple[int, int, list[str]]]()
        self._log: IO[str] | None = None

    @contextlib.contextmanager
    def logging(self, path: Path) -> Iterator[None]:
        """Meanwhile, write down the state of each file that is looked for, for `is_unchanged`."""
        try:
            with open(path, "w", encoding="utf-8") as self._log:
                yield
        finally:
            self._log = None

    def find(self, cell: Any, folder: str, note: Note) -> ImageFile:
        """Decode the image once, so that a broken one is known by its row. Paths start from `folder`."""
        if isinstance(cell, ImageFile):
            return cell
        pillow()
        source = _source(cell)
        if isinstance(source, str) and not source.startswith("data:"):
            path = _path(source, folder)
            name, content = f"its image {path}", self._read(path)
        else:
            path, name = None, "an image that it holds"
            with _decoding(name):
                content = _embedded(source, name)
        digest = hashlib.sha256(content).hexdigest()
        if digest not in self._known:
            if len(self._known) == _REMEMBERED:
                self._known.clear()
            with _decoding(name):
                self._known[digest] = _checked(content, name)
        height, width, remarks = self._known[digest]
        for remark in remarks:
            note(remark)
        if path is None and self._copies:
            path = str(self._copies.absolute() / digest[:2] / digest)
            if not os.path.isfile(path) or os.path.getsize(path) != len(content):
                storage.write_whole(path, content)
            self._watch(path)
        return ImageFile(path or content, digest, height, width)

    def _watch(self, path: str) -> list[Any] | None:
        state = _state(path)
        if self._log:
            print(json.dumps([path, state]), file=self._log)
        return state

    def _read(self, path: str) -> bytes:
        if (state := self._watch(path)) and state[0] > MOST_BYTES:
            raise BrokenRecord(f"its image {path} is over {MOST_BYTES >> 20} MiB. Make it smaller")
        if state and not storage.is_remote(path) and not os.access(path, os.R_OK):
            raise BrokenRecord(f"its image {path} may not be read. Check its permissions")
        if not state:
            raise BrokenRecord(
                f"its image {path[:300]} is missing. A path starts from the data file's folder, or from "
                "data.image_folder"
            )
        return _content(path)


def is_unchanged(log: Path) -> bool:
    """Whether each file that `ImageFinder.logging` wrote down is as it was, or is still missing."""
    with open(log, encoding="utf-8") as lines:
        return all(_state(path) == state for path, state in map(json.loads, lines))


def listed_images(cell: Any) -> list[Any]:
    """The entries of a column that holds an image, a list of them, or nothing."""
    if isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] == "[]":
        cell = as_list(cell, "its images")
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    entries = list(cell) if is_list else [cell]
    return [one for one in entries if not is_missing(one) and (not isinstance(one, str) or one.strip())]


def looks_like_image(cell: Any) -> bool:
    """Whether a cell holds an image or names one, judged without opening anything."""
    with contextlib.suppress(BrokenRecord):
        for source in map(_source, listed_images(cell)[:1]):
            if isinstance(source, str):
                return source.startswith("data:image/") or source.lower().endswith(_SUFFIXES)
            return is_picture(source) or source.startswith(_SIGNATURES) or source[8:12] in (b"WEBP", b"avif")
    return False


def is_at_hand(cell: Any, folder: str) -> bool:
    """Whether a cell holds an image, or names one that is there."""
    with contextlib.suppress(BrokenRecord):
        for source in map(_source, listed_images(cell)[:1] if looks_like_image(cell) else ()):
            is_path = isinstance(source, str) and not source.startswith("data:")
            return not is_path or bool(_state(_path(source, folder)))
    return False


def named_files(value: Any, folder: str) -> Iterator[tuple[str, str]]:
    """Each part of a row that is the path of an image that is there: as it is written, and in full."""
    if isinstance(value, Mapping):
        value = [] if value.get("bytes") else list(value.values())
    elif isinstance(value, str) and looks_like_image(value):
        names = (one.strip() for one in listed_images(value) if isinstance(one, str))
        found = (one for one in names if not one.startswith("data:") and is_at_hand(one, folder))
        yield from ((name, _path(name, folder)) for name in found)
    for part in value if isinstance(value, list) else ():
        yield from named_files(part, folder)


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image, which can be told without importing Pillow."""
    return hasattr(value, "getbands")


def picture_digest(picture: Any) -> str:
    """Stands for a PIL image in a hash of rows. One that can't be read is refused later, by its row."""
    hashed = hashlib.sha256(repr((picture.size, picture.mode)).encode())
    with contextlib.suppress(BrokenRecord), _decoding(""):
        _check_size(picture, "")
        hashed.update(picture.tobytes())
        about = picture.getpalette(), picture.info.get("transparency"), picture.getexif().get(_ORIENTATION)
        hashed.update(repr(about).encode())
    return hashed.hexdigest()


def without_images(value: Any) -> Any:
    """A row with a short text in place of each image that it holds, so that it takes little memory."""
    if isinstance(value, Mapping):
        return {key: _HELD if key == "base64" and one else without_images(one) for key, one in value.items()}
    if type(value) in (list, tuple) or getattr(value, "dtype", None) == "O":
        return value if len(value) and isinstance(value[0], int) else list(map(without_images, value))
    is_held = is_picture(value) or (isinstance(value, bytes) and looks_like_image(value))
    return _HELD if is_held or (isinstance(value, str) and value.startswith("data:image/")) else value


def thumbnail(content: bytes, edge: int = 160) -> str:
    """A small JPEG of an encoded image, as a `data:` address."""
    picture, small = ImageFile(content, "", 0, 0).picture(), io.BytesIO()
    picture.thumbnail((edge, edge))
    picture.save(small, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(small.getvalue()).decode()


def _source(cell: Any) -> Any:
    """A path or an address, bytes, or a PIL image. `datasets` stores {bytes, path}, and OpenAI {url}."""
    value = cell
    if isinstance(cell, Mapping):
        value = next((cell[key] for key in ("bytes", "path", "url") if cell.get(key)), None)
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).strip()
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if not is_picture(value):
        raise BrokenRecord(f"an image should be a path, bytes or a PIL image, but is {excerpt(plain(cell))}")
    return value


def _path(name: str, folder: str) -> str:
    """In full. A bucket is read only for a data file that lies in it."""
    name = name.removeprefix("file://")
    bucket, _, inside = folder.removeprefix("gs://").lstrip("/").partition("/")
    if storage.is_remote(name):
        if not (storage.in_bucket(folder) and name.startswith(f"gs://{bucket}/")):
            raise BrokenRecord(
                f"its image is the address {excerpt(name, 100)}, and a data file never makes us fetch one. "
                "Download it, and give its path"
            )
        return name
    if storage.in_bucket(folder) and not os.path.isabs(name):
        return f"gs://{bucket}" + posixpath.normpath(posixpath.join("/", inside, name.replace("\\", "/")))
    # Windows writes other separators, and macOS writes an accent apart from its letter.
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    paths = [os.path.abspath(os.path.join(folder, os.path.expanduser(one))) for one in spellings]
    return next(filter(os.path.exists, paths), paths[1])


def _content(path: str) -> bytes:
    with open_bytes(path, unzip=False) as file:
        return file.read()


def _state(path: str) -> list[Any] | None:
    """A file's size, and what changes whenever it is written. None if there is no such file."""
    if storage.is_remote(path):
        with storage.explained(path), contextlib.suppress(FileNotFoundError):
            info = storage.retried(storage.filesystem(path).info, path)
            version = str(info.get("generation") or info.get("created"))
            return [info["size"], version] if info["type"] == "file" else None
    elif os.path.isfile(path):
        stat = os.stat(path)
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return None


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    library = pillow()
    try:
        with warnings.catch_warnings(action="ignore", category=library.DecompressionBombWarning):
            yield
    except BrokenRecord:
        raise
    except library.DecompressionBombError:
        raise _too_large(name) from None
    except library.UnidentifiedImageError:
        raise BrokenRecord(f"{name} is in none of these formats: {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BrokenRecord(f"{name} is damaged ({error})") from None


def _opened(content: bytes) -> Any:
    """With only its header read."""
    return pillow().open(io.BytesIO(content), formats=_FORMATS)


def _check_size(picture: Any, name: str) -> None:
    if picture.width * picture.height > MOST_PIXELS:
        raise _too_large(name)


def _check_depth(picture: Any, name: str) -> None:
    """Conversion to RGB clips deep greys and doesn't scale them. Only the user knows the right range."""
    if picture.mode[0] not in "IF":
        return
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 255 or (picture.mode == "F" and 0 < high <= 1):
        raise BrokenRecord(
            f"{name} has values from {low:g} to {high:g}, which conversion to 8 bits would lose. Scale them "
            "to 0..255 (for the whole range of 16 bits, divide by 257), and save it with 8 bits"
        )


def _too_large(name: str) -> BrokenRecord:
    return BrokenRecord(f"{name} has over {MOST_PIXELS:,} pixels, which is the limit. Make it smaller")


def _checked(content: bytes, name: str) -> tuple[int, int, list[str]]:
    """The upright height and width, and remarks on what decoding loses."""
    picture = _opened(content)
    _check_size(picture, name)
    width, height = picture.size
    is_jpeg = picture.format in ("JPEG", "MPO")
    if is_jpeg:
        picture.draft(None, (1, 1))  # all of it is still read, and decoded at an eighth of its size
    picture.load()
    _check_depth(picture, name)
    if not is_jpeg:
        width, height = picture.size  # TIFF turns itself as it loads, and drops the tag
    if picture.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
        width, height = height, width
    remarks = []
    if picture.has_transparency_data and picture.convert("RGBA").getextrema()[3][0] < 255:
        remarks.append("Rows with an image file whose transparency is dropped, as by transformers' loader")
    return height, width, remarks


def _embedded(source: Any, name: str) -> bytes:
    """An image that is no file, encoded. transformers' processors lay a PIL image on white, and so one that
    `datasets` decodes from bytes. A `data:` address goes through their loader, as a file does."""
    from PIL import ImageOps

    if isinstance(source, str):
        with contextlib.suppress(binascii.Error):
            if source.partition(",")[0].endswith(";base64"):
                return base64.b64decode(source.partition(",")[2])
        raise BrokenRecord(f"{name} should be data:image/...;base64,..., but is {excerpt(source)}")
    picture = _opened(source) if isinstance(source, bytes) else source
    if isinstance(source, bytes) and not picture.has_transparency_data:
        return source
    _check_size(picture, name)
    _check_depth(picture, name)
    picture, encoded = ImageOps.exif_transpose(picture), io.BytesIO()
    if picture.has_transparency_data:
        picture = pillow().alpha_composite(
            pillow().new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    picture.convert("RGB").save(encoded, "PNG", compress_level=1, icc_profile=None)
    return encoded.getvalue()
