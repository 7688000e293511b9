"""What `plan` learns from the data: the batch, what its rows are like, and how many there are."""

import math
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kithara_lite.config.schema import Config
from kithara_lite.console import format_bytes, say
from kithara_lite.data.batches.batch_size import USUAL_ROWS
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.from_config import SPLITS, datasets_as_trained, files_at_hand, reading_cost
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.formats.peft import open_model
from kithara_lite.objectives import objective_from_config
from kithara_lite.planning.job import Job, planned_facts
from kithara_lite.planning.published import is_out_of_reach
from kithara_lite.training.spec import resolve_config

MOST_BYTES_READ = 32 * 2**20  # tokenising this takes seconds
_SAMPLE_BYTES, _SAMPLE_PLACES = 8 * 2**20, 64
_IN_LINES = (".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".md")


@dataclass(frozen=True)
class Workload:
    job: Job
    steps: int | None  # the run's length, where the config gives it
    epochs: int = 1
    rows_an_epoch: int | None = None
    tower_flops: float = 0  # of the frozen vision towers' one pass over all the images

    def updates(self, rows: int) -> int | None:
        return self.steps or (self.rows_an_epoch and self.epochs * math.ceil(self.rows_an_epoch / rows))

    def share_seen(self, rows: int) -> float:
        """Of the data, by a run that may end within its first epoch."""
        return min(self.steps * rows / self.rows_an_epoch, 1) if self.steps and self.rows_an_epoch else 1


def read_workload(config: Config, job: Job, reads_all: bool) -> Workload:
    """Data that can't be read, or not quickly, leaves the job as the config describes it."""
    try:
        if config.data.train and not reads_all and is_out_of_reach(config.model):
            raise UserError(f"The tokenizer of {config.model.name} is gated. Log in with `hf auth login`.")
        return workload_from_data(config, job, reads_all)
    except (UserError, TemporaryError) as error:
        say(f"Without the data, each row is taken as one example with every token trained. {error}")
        return Workload(job, config.train.steps)


def workload_from_data(config: Config, job: Job, reads_all: bool = False) -> Workload:
    with tempfile.TemporaryDirectory() as folder:
        read, scale = (config, 1.0) if reads_all else _sampled(config, Path(folder))
        return _workload(config, job, *read_data(read)[1:], scale)


def with_accumulation(job: Job) -> Job:
    """The costlier case for a batch that isn't known yet."""
    return job if job.rollout else replace(job, rows=2 * job.rows_per_micro_batch)


def read_data(config: Config) -> tuple[Config, Dataset, Dataset | None]:
    """As `train` would."""
    if not config.data.train:
        raise UserError("data.train is not set.")
    _, source = open_model(config)
    # Without access to the model, reading its context fails sooner than reading its tokenizer does.
    context, shape = source.spec.max_positions, objective_from_config(config).data
    config, train, held_out = datasets_as_trained(
        config, source.tokenizer(), shape, source.prompt_format, context=context
    )
    assert train is not None
    return config, train, held_out


def _workload(config: Config, job: Job, train: Dataset, held_out: Dataset | None, scale: float) -> Workload:
    """`scale` is how many times larger the whole data is than `train`."""
    # Where the devices decide the rows, a slice of the usual size stands in for them.
    model = planned_facts(config, job.spec, job.lora, 1 if config.train.rows else USUAL_ROWS)
    data: dict[str, Any] = {"train": train, "held_out": held_out, "scale": scale}
    run = resolve_config(model, {}, config=config, objective=objective_from_config(config), **data)
    job = replace(job, seq_len=run.train.dataset.max_seq_len).with_data(run.batch)
    if config.train.rows == "auto" and not run.batch.rollout:
        at_once = 1 if job.chooses_micro_batch else run.batch.rows_per_device
        job = replace(job, rows=run.batch.rows, rows_per_device=at_once, has_auto_batch=True)
    rows_an_epoch = None if train.stream else round(run.train.plan(run.batch_size).row_count * scale)
    tower = 0 if train.stream else scale * frozen_tower_flops(job, train)
    return Workload(job, config.train.steps, int(run.settings.epochs or 1), rows_an_epoch, tower)


def frozen_tower_flops(job: Job, train: Dataset) -> float:
    """Of one forward pass over each distinct image, by the frozen stages of the model and of any teacher."""
    images = {image.key: (image.tokens, image.tiles) for image in train.images()}
    towers = [vision for one in (job, *job.other_jobs) if (vision := one.spec.vision)]
    return sum(
        count * tokens * vision.flops(vision.frozen_stages, tile=tokens / tiles) / 3
        for (tokens, tiles), count in Counter(images.values()).items()
        for vision in towers
    )


def _sampled(config: Config, folder: Path) -> tuple[Config, float]:
    """A config whose data is quick to read, and how many times larger the real training data is."""
    data = config.data
    files, size = {}, 0
    for key, source in [(part, one) for part in SPLITS for one in data.sources(part)]:
        if not (paths := files_at_hand(data, key, source)):
            raise UserError(f"{source.path} would have to be downloaded. Add --read-data for that.")
        is_sampled = Path(paths[0]).suffix.lower() in _IN_LINES  # any other is better read than left out
        cost = reading_cost(data, key, source) if is_sampled else 1
        size += cost * sum(map(os.path.getsize, paths))
        files[key, source.path] = paths
    if size <= MOST_BYTES_READ:
        return config, 1.0

    entries, whole, taken = [], 0, 0
    for number, source in enumerate(data.sources("train")):
        paths = files["train", source.path]
        if Path(paths[0]).suffix.lower() not in _IN_LINES:
            raise UserError(f"{source.path} is large, and can't be sampled by lines. Add --read-data.")
        total, chosen = sum(map(os.path.getsize, paths)), paths[:: math.ceil(len(paths) / _SAMPLE_PLACES)]
        for index, path in enumerate(chosen):
            lines = _some_lines(path, _SAMPLE_BYTES * total // size // len(chosen))
            (own := folder / f"{number}-{index}").mkdir()  # a metadata file is known by its name
            taken += (own / Path(path).name).write_bytes(lines)
        images = source.image_folder or data.image_folder or os.path.dirname(os.path.abspath(paths[0]))
        entries.append(
            source.model_copy(update={"path": str(folder / f"{number}-*/*"), "image_folder": images})
        )
        whole += total
    scale = whole / max(taken, 1)
    say(f"The data's figures are scaled up from {format_bytes(taken)} of it. --read-data reads it all.")
    changes: dict[str, Any] = {"train": entries, "eval": data.eval if isinstance(data.eval, float) else None}
    changes["max_examples"] = data.max_examples and math.ceil(data.max_examples / scale)
    sampled = {"data": data.model_copy(update=changes), "cache_dir": str(folder / "cache")}
    return config.model_copy(update=sampled), scale


def _some_lines(path: str, most_bytes: int) -> bytes:
    """Whole lines from places all through a file, which may be sorted. The first holds any header."""
    size, lines = os.path.getsize(path), list[bytes]()
    with open(path, "rb") as file:
        for place in range(0, size, size // _SAMPLE_PLACES + 1):
            if place > file.tell():
                file.seek(place - 1)
                file.readline()
            lines += file.readlines(most_bytes // _SAMPLE_PLACES + 1)
    return b"".join(lines)
