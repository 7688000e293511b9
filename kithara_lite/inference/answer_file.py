"""The file that `generate --output` writes. Its lines say what made them, so it alone decides a restart."""

import fcntl
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from kithara_lite import storage
from kithara_lite.errors import UserError
from kithara_lite.inference.questions import Line
from kithara_lite.models.network import Weights

UPLOAD_SECONDS = 300  # an object can't be appended to, so a local copy replaces it this often


class AnswerFile:
    """For one host. It changes nothing until `start`, and then only adds to the whole lines."""

    def __init__(self, path: str, cache: Path) -> None:
        self._path = path if storage.is_remote(path) else os.fspath(storage.resolve(path))
        self._made_with, self._end = "", 0
        self._scratch: Any = nullcontext()
        self._is_remote, self._uploaded, self._has_news = storage.is_remote(path), time.monotonic(), False
        with storage.explained(path):
            if self._is_remote:
                self._scratch = tempfile.TemporaryDirectory(dir=cache)
                copy = os.path.join(self._scratch.name, "answers.jsonl")
                with suppress(FileNotFoundError):  # before it is opened: gcsfs deletes it on any failure
                    storage.retried(storage.filesystem(path).get_file, path, copy)
                self._file = open(copy, "a+b")  # noqa: SIM115 - see `close`
                return
            if os.path.exists(self._path) and not os.path.isfile(self._path):
                raise UserError(f"--output {path} is not a file. Name one, such as answers.jsonl.")
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._file = open(self._path, "a+b")  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another process is writing {path}. Stop it, or choose another --output."
            ) from None
        except OSError:
            pass  # this file system has no locks

    def count_done(self, asked: Iterable[Line]) -> int:
        """How many whole lines it has. Refuses a file with anything but answers to the first of `asked`."""
        self._file.seek(0)
        done, questions = 0, iter(asked)
        for text in self._file:
            if (question := next(questions, None)) is None:
                self._refuse(f"it has more lines than the {done:,} answers that are asked for")
            start = json.dumps({key: question[key] for key in ("index", "sample", "prompt_ids")})[
                :-1
            ].encode()
            if not text.endswith(b"\n") and start[: len(text)] == text[: len(start)]:
                break  # a kill cut it short
            line: Any = None
            with suppress(ValueError, RecursionError):
                line = json.loads(text) if text.startswith(start) else None
            if not line or line.get("row") != question["row"] or not line.get("made_with"):
                self._refuse(
                    f"its line {done + 1:,} isn't this command's answer to row {question['index'] + 1:,}"
                )
            self._made_with, self._end, done = line["made_with"], self._end + len(text), done + 1
        return done

    def start(self, made_with: str) -> None:
        if self._made_with not in ("", made_with):
            self._refuse("its answers are from other weights, or other limits, sampling, seed or stops")
        self._made_with = made_with
        if os.fstat(self._file.fileno()).st_size > self._end:
            self._file.truncate(self._end)

    def add(self, line: Line) -> None:
        with storage.explained(self._path):
            self._file.write(json.dumps(line | {"made_with": self._made_with}).encode() + b"\n")
            self._file.flush()
        self._has_news = True
        if time.monotonic() > self._uploaded + UPLOAD_SECONDS:
            self._secure()

    def close(self) -> None:
        with self._scratch, self._file:
            self._secure()

    def _secure(self) -> None:
        with storage.explained(self._path):
            if self._has_news and self._is_remote:
                storage.retried(storage.filesystem(self._path).put_file, self._file.name, self._path)
            elif self._has_news:
                os.fsync(self._file.fileno())
        self._uploaded, self._has_news = time.monotonic(), False

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(
            f"{self._path} is already there, and {reason}. It is left as it is. Choose another --output, or "
            "delete it; to go on with it, run the command that began it."
        )


def digest(trained: Weights, settings: Any) -> str:
    """Of the trained weights' values, on any mesh, and of any JSON."""
    sums = {name: int(one) for name, one in jax.device_get(_bit_sums(trained)).items()}
    return hashlib.sha256(json.dumps([sums, settings], sort_keys=True).encode()).hexdigest()[:12]


@jax.jit
def _bit_sums(weights: Weights) -> Weights:
    return jax.tree.map(lambda one: one.view(jnp.uint32).sum(dtype=jnp.uint32), weights)
