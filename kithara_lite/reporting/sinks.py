"""Where metrics go: metrics.jsonl, TensorBoard and Weights & Biases."""

import json
import os
import time
import uuid
from typing import Any, TextIO

from etils import epath

from kithara_lite.errors import UserError
from kithara_lite.reporting.events import Callback, Record, RunInfo, finite_or_null
from kithara_lite.reporting.files import PathLike, is_remote, write_whole
from kithara_lite.reporting.wording import is_number

_UPLOAD_SECONDS = 60


def read_metrics(path: PathLike, up_to_step: int) -> list[Record]:
    """The records of a metrics file up to a step. A last line that a crash cut short is left out."""
    file = epath.Path(path)
    lines = file.read_bytes().splitlines() if file.exists() else []
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
            if record["step"] <= up_to_step:
                records.append(record)
        except (ValueError, KeyError, TypeError):
            if line.strip() and number < len(lines):
                raise UserError(
                    f"{path}, line {number}: this is not a metrics record. Delete the line, or the file."
                ) from None
    return records


class _Sink(Callback):
    def on_step(self, record: Record) -> None:
        self._write(record)

    def on_evaluation(self, record: Record) -> None:
        self._write(record)

    def _write(self, record: Record) -> None:
        raise NotImplementedError


class MetricsFile(_Sink):
    """A JSON line for each update and each evaluation. A bucket can't append, so there it is rewritten."""

    def __init__(self, path: PathLike) -> None:
        self._path = path
        self._file: TextIO | None = None
        self._remote_lines: list[str] = []
        self._upload_due = 0.0

    def on_start(self, run: RunInfo) -> None:
        self.close()
        kept = read_metrics(self._path, run.first_step) if run.first_step else []
        lines = [_json_line(record) for record in kept]
        write_whole(self._path, "".join(lines))
        if is_remote(self._path):
            self._remote_lines = lines
        else:
            self._file = open(self._path, "a", buffering=1, encoding="utf-8")  # noqa: SIM115

    def _write(self, record: Record) -> None:
        if self._file:
            self._file.write(_json_line(record))
            return
        self._remote_lines.append(_json_line(record))
        if time.monotonic() >= self._upload_due:
            self.flush()

    def flush(self) -> None:
        """Make every record so far survive a crash of the machine."""
        if self._file:
            os.fsync(self._file.fileno())
        elif self._remote_lines:
            write_whole(self._path, "".join(self._remote_lines))
            self._upload_due = time.monotonic() + _UPLOAD_SECONDS

    def close(self) -> None:
        self.flush()
        if self._file:
            self._file.close()
        self._file, self._remote_lines = None, []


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
        id_file = epath.Path(self._folder) / "wandb_id.txt"
        run_id = id_file.read_text().strip() if run.first_step and id_file.exists() else uuid.uuid4().hex[:12]
        write_whole(id_file, run_id + "\n")
        try:
            self._run = self._wandb.init(
                project=self._project,
                id=run_id,
                resume="allow",
                dir=None if is_remote(self._folder) else os.fspath(self._folder),
            )
        except self._wandb.Error as error:
            raise UserError(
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
