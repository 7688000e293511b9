"""Refuses a job that can't succeed, before it costs money. What can't be known from here is only said.

That includes the logins that the job will need. No token or key is ever written down or shown.
"""

import netrc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from kithara_lite import storage
from kithara_lite.config.data_schema import DataConfig, SourceConfig
from kithara_lite.config.schema import Config
from kithara_lite.console import format_bytes, say
from kithara_lite.data.encoder import BLIND
from kithara_lite.data.from_config import SPLITS, datasets_as_trained, files_at_hand, reading_cost
from kithara_lite.data.tokenizer import check_shared_tokenizer
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.formats.checkpoint import lacks_safetensors
from kithara_lite.formats.keras_hub.presets import is_kaggle_name
from kithara_lite.formats.peft import ADAPTER_CONFIG, lora_from_config, open_model
from kithara_lite.formats.source import CONFIG, ModelSource
from kithara_lite.formats.tensors import INDEX, SINGLE_FILE
from kithara_lite.launch.job import Job
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.machine import installed_version
from kithara_lite.parallel.mesh import mesh_shape
from kithara_lite.planning.advice import change_lines, changes_that_fit, smallest_slice, smallest_slices
from kithara_lite.planning.gpus import MEMORY_FRACTION
from kithara_lite.planning.job import Job as PlannedJob
from kithara_lite.planning.layout import choose_layout, describe_layout
from kithara_lite.planning.memory import estimate, with_remat_chosen
from kithara_lite.planning.published import listed_name, spec_for_planning
from kithara_lite.planning.workload import MOST_BYTES_READ, with_accumulation, workload_from_data
from kithara_lite.scoring.scorers import check_scorers

_HUB_TIMEOUT_SECONDS = 10


class Unchecked(Exception):
    """Why this machine can't tell whether the job would succeed."""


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
        _check_wandb_key(job, submits)
    with checking("the judge's key"):
        _check_judge_key(job, submits)
    others = config.method.models()
    own = [("model", (model.name, model.revision)), ("adapter", (model.adapter, None))]
    own += [("judge", (config.judge_model.name, None))] if config.judge_model else []
    for key, (name, revision) in [*own, *others.items()]:
        if name:
            file = ADAPTER_CONFIG if key == "adapter" else CONFIG
            with checking(f"access to the {key}"):
                _check_hub_access(job, name, revision, file, submits)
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
        with _fetching(in_bucket or (is_doubtful and bool(others))):  # it reads the other models' sizes
            planned = PlannedJob.from_config(config, spec, lora) if spec else None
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
    unread = [one.path for key in SPLITS for one in data.sources(key) if not _is_cheap(data, key, one)]
    changes: dict[str, Any] = {}
    if unread:
        changes = {
            key: [one for one in data.sources(key) if one.path not in unread] for key in ("train", "eval")
        }
        changes["weights"] = None
    if is_stand_in := tokenizer is None:
        tokenizer = ModelSource("builtin:tiny").tokenizer()
        changes |= {"chat_template": "chatml", "chat_template_args": {}, "seq_len": MOST_BYTES_READ}
    config = config.model_copy(update={"data": data.model_copy(update=changes)})
    try:
        datasets_as_trained(config, tokenizer, objective_from_config(config).data, trained)
    except UserError as error:
        if is_stand_in and BLIND in str(error):
            raise Unchecked("It has images, which can't be checked without the model's processor.") from None
        raise
    if unread:
        raise Unchecked(
            f"Only local files of up to {format_bytes(MOST_BYTES_READ)} are read, and not "
            f"{', '.join(unread)}. Rows that name images count for more. "
            "`kithara-lite data` reads everything."
        )


def _is_cheap(data: DataConfig, key: str, source: SourceConfig) -> bool:
    files = files_at_hand(data, key, source)
    size = sum(map(os.path.getsize, files))
    return bool(files) and size * reading_cost(data, key, source) <= MOST_BYTES_READ


def _check_wandb_key(job: Job, submits: bool) -> None:
    if not job.config.report.wandb_project:
        if job.wandb_secret:
            raise UserError("--wandb-secret is given, but report.wandb_project isn't set. Set it too.")
    elif job.tpu:
        if not job.wandb_secret:
            raise UserError(
                "report.wandb_project is set, but the job would have no key. Put yours in Secret Manager and "
                "pass --wandb-secret NAME, or set report.wandb_project=null."
            )
    elif not installed_version("wandb"):
        raise UserError("report.wandb_project needs the wandb extra: pip install 'kithara-lite[wandb]'")
    elif not _has_wandb_login():
        raise _lacking(submits, "There is no key here. Run `wandb login`, or set WANDB_MODE=offline.")


def _check_judge_key(job: Job, submits: bool) -> None:
    """An endpoint may need no key. It is taken to need one if the config names the variable or it is set."""
    if not ((judge := job.config.used_judge) and judge.url):
        if job.judge_secret:
            raise UserError("--judge-secret is given, but no reward or metric asks a judge with a url.")
        return
    variable = judge.key_variable
    is_set_here = bool(os.environ.get(variable))
    if variable in job.secrets if job.tpu else is_set_here:
        return
    fix = "Put it in Secret Manager and pass --judge-secret NAME" if job.tpu else f"Export {variable} first"
    if not is_set_here and "key_variable" not in judge.model_dump(exclude_defaults=True):
        raise Unchecked(f"The job will have no {variable}. Does judge.url need a key? {fix}.")
    raise _lacking(submits or bool(job.tpu), f"It has no {variable}, the key of judge.url. {fix}.")


def _check_hub_access(job: Job, name: str, revision: str | None, file: str, submits: bool) -> None:
    """Ask the hub for a file as the job will: a cloud job has the secret's token, and a Slurm job ours."""
    repo = name.removeprefix("hf://")
    if os.path.exists(name) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        return
    if not (barrier := _barrier(repo, revision, file, token=False)):
        return
    if job.tpu and not job.hf_secret:
        raise UserError(f"{barrier}, and put a hub token in Secret Manager and pass --hf-secret NAME.")
    if (token := hub.get_token()) and not _barrier(repo, revision, file, token):
        return
    if job.tpu:
        raise Unchecked(f"{barrier}. No login here opens it, and the secret's token isn't tried.")
    is_cached = isinstance(hub.try_to_load_from_cache(repo, file, revision=revision), str)
    raise _lacking(submits and not is_cached, f"{barrier}, and log in with `hf auth login`.")


def _barrier(repo: str, revision: str | None, file: str, token: str | bool) -> str | None:
    """What keeps the holder of this token from the file, if anything."""
    gated = f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}"
    try:
        url = hub.hf_hub_url(repo, file, revision=revision)
        hub.get_hf_file_metadata(url, token=token, timeout=_HUB_TIMEOUT_SECONDS)
    except errors.GatedRepoError:
        return gated
    except errors.RepositoryNotFoundError:
        return f"The hub shows no model {repo}. Check the spelling. If it is private, get access"
    except errors.RevisionNotFoundError:
        raise UserError(f"{repo} has no revision {revision}. Check model.revision.") from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(f"{repo} has no {file}. Name a repository in Hugging Face's layout.") from None
    except Exception as error:  # the client's HTTP library, and so its errors, differ by version
        if listed_name(repo):
            return gated
        cause = str(error).strip().partition("\n")[0]
        raise Unchecked(f"The hub didn't say whether {repo} exists or is gated: {cause}") from error
    return None


def _lacking(is_final: bool, message: str) -> Exception:
    """A Slurm job takes its logins from the shell that submits it, which may be another than this one."""
    return UserError(f"The job would lack a login. {message}") if is_final else Unchecked(message)


def _has_wandb_login() -> bool:
    if os.environ.get("WANDB_MODE", "online") not in ("online", "shared"):
        return True
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").rstrip("/").rpartition("/")[2]
    with suppress(OSError, netrc.NetrcParseError):  # where `wandb login` keeps the key
        return host in netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc")).hosts
    return False
