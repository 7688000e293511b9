"""Where metrics go: metrics.jsonl, TensorBoard and Weights & Biases."""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from kithara_lite.console import warn
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.reporting.events import Callback, RunInfo
from kithara_lite.reporting.records import Record, finite_or_null, in_step_order, is_number, record_in
from kithara_lite.storage import PathLike, is_remote, may_pass, read_if_there, resolve, write_whole

_REWRITE_SECONDS = 60


def read_metrics(path: PathLike, up_to_step: int) -> list[Record]:
    """The records of a metrics file up to a step. A line that was cut short is left out."""
    lines = (read_if_there(path) or b"").splitlines()
    records = list(map(record_in, lines))
    if lost := [number for number, line in enumerate(lines[:-1]) if line.strip() and not records[number]]:
        warn(f"{path}: {len(lost):,} damaged line(s) are left out. The first is line {lost[0] + 1}.")
    return in_step_order([record for record in records if record and record["step"] <= up_to_step])


class _Sink(Callback):
    """Once it has started, a sink that fails says so, and the run goes on."""

    _has_warned = False

    def on_step(self, record: Record) -> None:
        with self._forgiven():
            self._write(record)

    on_evaluation = on_step

    def _write(self, record: Record) -> None:
        raise NotImplementedError

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                warn(f"Could not write metrics ({type(self).__name__}), so some may be missing: {error}")
            self._has_warned = True


class MetricsFile(_Sink):
    """A JSON line for each update and each evaluation.

    A bucket can't append, so there it is rewritten now and then, as it is after an append has failed.
    """

    def __init__(self, path: PathLike, is_ours: Callable[[], bool] = lambda: True) -> None:
        self._path, self._is_ours = path, is_ours
        self._file: TextIO | None = None
        self._lines: list[str] = []
        self._rewrite_due = 0.0

    def on_start(self, run: RunInfo) -> None:
        self.close()
        kept = read_metrics(self._path, run.first_step) if run.first_step else []
        self._lines = [_json_line(record) for record in kept]
        write_whole(self._path, "".join(self._lines))
        if not is_remote(self._path):
            self._file = open(self._path, "a", buffering=1, encoding="utf-8")  # noqa: SIM115

    def _write(self, record: Record) -> None:
        self._lines.append(_json_line(record))
        if self._file:
            try:
                self._file.write(self._lines[-1])
            except OSError:
                self._stop_appending()
        if not self._file and time.monotonic() >= self._rewrite_due:
            self.flush()

    def flush(self) -> None:
        """Make every record so far survive a crash of the machine."""
        with self._forgiven():
            if self._file and os.fstat(self._file.fileno()).st_nlink:  # unless it was deleted
                os.fsync(self._file.fileno())
            elif self._lines and self._is_ours():
                self._stop_appending()
                self._rewrite_due = time.monotonic() + _REWRITE_SECONDS
                write_whole(self._path, "".join(self._lines))

    def close(self) -> None:
        self.flush()
        self._stop_appending()
        self._lines = []

    def _stop_appending(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()


class TensorBoard(_Sink):
    def __init__(self, folder: PathLike) -> None:
        self._folder = os.fspath(folder)
        self._writer: Any = None

    def on_start(self, run: RunInfo) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(
            self._folder,
            purge_step=run.first_step + 1 if run.first_step else 0,  # hides what a crashed run wrote past it
            filename_suffix=f".{time.time_ns()}",  # its own names differ only by the second
        )

    def _write(self, record: Record) -> None:
        for name, value in _scalars(record).items():
            self._writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        if self._writer:
            with self._forgiven():
                self._writer.close()
        self._writer = None


class WeightsAndBiases(_Sink):
    """The run's id is kept in `folder`, so that a resumed run continues the same charts."""

    def __init__(self, project: str, folder: PathLike, config: dict[str, Any]) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError(
                "report.wandb_project needs the wandb extra: pip install 'kithara-lite[wandb]'"
            ) from None
        self._wandb, self._project, self._folder, self._config = wandb, project, folder, config
        self._run: Any = None

    def on_start(self, run: RunInfo) -> None:
        id_file = resolve(self._folder) / "wandb_id.txt"
        earlier_id = read_if_there(id_file) if run.first_step else None
        run_id = earlier_id.decode().strip() if earlier_id else uuid.uuid4().hex[:12]
        write_whole(id_file, run_id + "\n")
        try:
            self._run = self._wandb.init(
                project=self._project,
                id=run_id,
                resume="allow",
                dir=None if is_remote(self._folder) else os.fspath(self._folder),
            )
        except self._wandb.Error as error:
            raise (TemporaryError if may_pass(error) or "timed out" in str(error) else UserError)(
                f"Weights & Biases could not start: {error}\n"
                "Run `wandb login`, set WANDB_MODE=offline, or set report.wandb_project=null."
            ) from None
        self._run.config.update(self._config, allow_val_change=True)  # a resumed run may have more steps
        # Its own step counter can't go back, as ours does after a resume from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    def _write(self, record: Record) -> None:
        self._run.log({"step": record["step"], **_scalars(record)})

    def close(self) -> None:
        if self._run:
            with self._forgiven():
                self._run.finish()
        self._run = None


def _json_line(record: Record) -> str:
    return json.dumps(finite_or_null(record)) + "\n"


def _scalars(record: Record) -> dict[str, float]:
    return {
        f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}": float(value)
        for key, value in record.items()
        if key != "step" and is_number(value)
    }
