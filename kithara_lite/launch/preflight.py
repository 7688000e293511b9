"""Refuses a job that can't succeed, before it costs money. What can't be known from here is only said."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kithara_lite import storage
from kithara_lite.config.schema import Config
from kithara_lite.console import format_bytes, say
from kithara_lite.data.from_config import datasets_as_trained
from kithara_lite.data.readers.sources import locate
from kithara_lite.data.tokenizer import check_shared_tokenizer
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.formats.checkpoint import lacks_safetensors
from kithara_lite.formats.keras_hub.presets import is_kaggle_name
from kithara_lite.formats.peft import lora_from_config, open_model
from kithara_lite.formats.source import CONFIG, ModelSource
from kithara_lite.formats.tensors import INDEX, SINGLE_FILE
from kithara_lite.launch.access import Unchecked, check_hub_access, check_wandb_key
from kithara_lite.launch.job import Job
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.mesh import mesh_shape
from kithara_lite.planning.advice import change_lines, changes_that_fit, smallest_slice, smallest_slices
from kithara_lite.planning.gpus import MEMORY_FRACTION
from kithara_lite.planning.job import Job as PlannedJob
from kithara_lite.planning.layout import choose_layout, describe_layout
from kithara_lite.planning.memory import estimate, with_remat_chosen
from kithara_lite.planning.published import listed_name, spec_for_planning
from kithara_lite.planning.workload import MOST_BYTES_READ, with_accumulation, workload_from_data
from kithara_lite.scoring.scorers import check_scorers


def check_job(job: Job, submits: bool) -> dict[str, str]:
    """Raise a UserError for a job that would fail. Returns what could not be checked, and why."""
    config = job.config.model_copy(update={"cache_dir": None})  # which is a folder of the job's machine
    model, unchecked = config.model, {}

    @contextmanager
    def checking(subject: str) -> Iterator[None]:
        try:
            yield
        except (Unchecked, TemporaryError) as reason:
            unchecked[subject] = str(reason).partition("\n")[0]

    check_scorers(config)
    with checking("the W&B key"):
        check_wandb_key(job, submits)
    with checking("access to the model"):
        check_hub_access(job, model.name, model.revision, CONFIG, submits)
    with checking("access to the adapter"):
        if model.adapter:
            check_hub_access(job, model.adapter, None, "adapter_config.json", submits)
    others = config.method.models()
    for key, (name, revision) in others.items():
        with checking(f"access to the {key}"):
            check_hub_access(
                job, name, revision, "adapter_config.json" if key == "adapter" else CONFIG, submits
            )
    spec = spec_for_planning(config)[1] if listed_name(model.name) and not model.revision else None
    tokenizer, trained = None, {}
    is_doubtful = any(subject.startswith("access") for subject in unchecked)
    with checking("the model's files"):
        if is_kaggle_name(model.name):
            raise Unchecked(f"{model.name} is a KerasHub preset, which is downloaded when the job starts.")
        with _fetching(is_doubtful or storage.in_bucket(model.name)):
            config, source = open_model(config)  # it fetches config.json
        spec = source.spec
        with _fetching(is_doubtful or storage.in_bucket(model.adapter or "")):
            tokenizer, trained = source.tokenizer(), source.prompt_format
            if source.folder.names.isdisjoint((SINGLE_FILE, INDEX)):
                raise lacks_safetensors(source.folder, "weights")
    for key, (name, revision) in others.items():
        if tokenizer is not None and key != "adapter" and not is_kaggle_name(name):
            with checking(f"the {key}'s tokenizer"):
                with _fetching(is_doubtful or storage.in_bucket(name)):
                    theirs = ModelSource(name, revision).tokenizer()
                check_shared_tokenizer(tokenizer, theirs, f"{config.train.objective}.{key}")
    with checking("that the job fits"):
        with _fetching("access to the adapter" in unchecked or storage.in_bucket(model.adapter or "")):
            lora = lora_from_config(config, spec) if spec else None
        in_bucket = any(storage.in_bucket(name) for name, _ in others.values())
        with _fetching(in_bucket or (is_doubtful and bool(others))):
            planned = (
                PlannedJob.from_config(config, spec, lora) if spec else None
            )  # it reads other models' sizes
        _check_fit(job, config, planned, has_tokenizer=tokenizer is not None)
    with checking("the data"):
        _check_data(config, tokenizer, trained)
    return unchecked


@contextmanager
def _fetching(is_doubtful: bool) -> Iterator[None]:
    """The job's network and account may reach a bucket or a repository that this machine's can't."""
    try:
        yield
    except UserError as error:
        if is_doubtful:
            raise Unchecked(str(error)) from error
        raise


def _check_fit(job: Job, config: Config, anywhere: PlannedJob | None, has_tokenizer: bool) -> None:
    """By the estimate with which `train` would refuse the job, on the slice or the nodes' GPUs."""
    if (hardware := job.hardware) is None:
        raise Unchecked("The nodes' devices aren't known here. For GPUs, give --gpus and --card.")
    devices, mesh = hardware.devices * job.slices, config.first_mesh
    mesh_shape(mesh, devices, job.slices)
    if anywhere is None:
        raise Unchecked("The model's sizes aren't known here.")
    with suppress(UserError, TemporaryError):  # the data has a check of its own
        anywhere = workload_from_data(config, anywhere).job if has_tokenizer else anywhere
    placed = anywhere.on(mesh, devices, hardware.platform, job.slices)
    is_unknown = config.train.rows == "auto" and not placed.has_auto_batch
    placed = choose_layout(with_accumulation(placed) if is_unknown else placed, hardware)
    chip, capacity = hardware.chip, hardware.chip.hbm_bytes
    where = str(hardware) if job.tpu else f"{hardware} ({chip.sold_gigabytes} GB cards)"
    if config.train.check_memory and (peak := estimate(placed).peak) > capacity:
        lines = [
            f"This job needs about {format_bytes(peak)} on each chip of {where}, and they have "
            f"{format_bytes(capacity)}.",
            *change_lines(changes_that_fit(placed, capacity)),
        ]
        if job.tpu and (larger := smallest_slices(anywhere, mesh)):
            lines.append(f"The smallest slices that fit: {', '.join(map(str, larger))}.")
        if not job.tpu:
            fewest = smallest_slice(anywhere, mesh, chip)
            lines += [f"It fits on {fewest.devices} of these cards."] if fewest else []
            lines.append(f"If the nodes have another card, give --card. {MEMORY_FRACTION} lets JAX use more.")
        raise UserError("\n".join([*lines, "To try anyway, set train.check_memory=false."]))
    layout = describe_layout(with_remat_chosen(placed, capacity))
    say(f"Layout on {where}{'' if placed.longest_example else ', without the data'}: {layout}.")


def _check_data(config: Config, tokenizer: Any, trained: dict[str, Any]) -> None:
    """Tokenise the small local files as the job will. Without its tokenizer, only their shape is checked."""
    data = config.data
    unread = [one.path for one in data.sources("train") + data.sources("eval") if not _is_cheap(one.path)]
    changes: dict[str, Any] = {}
    if unread:
        changes = {
            key: [one for one in data.sources(key) if one.path not in unread] for key in ("train", "eval")
        }
        changes["weights"] = None
    if tokenizer is None:
        tokenizer = ModelSource("builtin:tiny").tokenizer()
        changes |= {"chat_template": "chatml", "chat_template_args": {}, "seq_len": MOST_BYTES_READ}
    config = config.model_copy(update={"data": data.model_copy(update=changes)})
    datasets_as_trained(config, tokenizer, objective_from_config(config).data, trained)
    if unread:
        raise Unchecked(
            f"Only local files of up to {format_bytes(MOST_BYTES_READ)} are read, and not "
            f"{', '.join(unread)}. `kithara-lite data` reads everything."
        )


def _is_cheap(name: str) -> bool:
    files = [] if storage.is_remote(name) else locate(name)
    return bool(files) and sum(map(os.path.getsize, files)) <= MOST_BYTES_READ
