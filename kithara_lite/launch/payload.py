"""What travels to a cloud machine: the config, its local data, this package, and a script that runs them."""

import glob
import importlib.metadata
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.config.loading import dump_config
from kithara_lite.console import format_bytes
from kithara_lite.data.chat import SHIPPED_TEMPLATES
from kithara_lite.errors import UserError
from kithara_lite.formats.keras_hub.presets import is_kaggle_name
from kithara_lite.launch.job import Bundle, Job, shell_script
from kithara_lite.locations import recipes_folder
from kithara_lite.parallel.machine import installed_version

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
DATA_FOLDER = "launch_data"
_MOST_DATA_BYTES = 2 * 2**30
_LOOKS_LIKE_A_FILE = re.compile(r"^[./~]|\*|\.(jsonl?|ndjson|csv|tsv|parquet|txt|md|jinja|gz)$")
_READ_SECRET = (
    "import sys; from google.cloud.secretmanager import SecretManagerServiceClient as Client; "
    "print(Client().access_secret_version(name=sys.argv[1]).payload.data.decode().strip())"
)


def payload(job: Job, disk_lasts: bool = False) -> Bundle:
    """`disk_lasts` says that there is one host, whose disk outlives the run."""
    config, bundle = job.config, Bundle()
    if not disk_lasts and not str(config.output_dir).startswith("gs://"):
        raise UserError(
            f"output_dir is {config.output_dir}, but this job needs a folder that its hosts share and that "
            "outlives them. Add: output_dir=gs://BUCKET/FOLDER"
        )
    for key, name in {"name": config.model.name, "adapter": config.model.adapter}.items():
        if name and os.path.exists(os.path.expanduser(name)):
            raise UserError(
                f"model.{key} is the local folder {name}. Copy it to gs://, and name that instead."
            )
    if is_kaggle_name(config.model.name):
        raise UserError(
            f"model.name is {config.model.name}, but the job has neither KerasHub nor a Kaggle login to read "
            "a preset with. Name the model on the Hugging Face hub, or such a folder in gs://."
        )
    keys = ["train", "eval"]
    if config.data.chat_template not in SHIPPED_TEMPLATES:  # which wins over a folder of the same name
        keys.append("chat_template")
    carried = {key: _carry(key, getattr(config.data, key), bundle) for key in keys}
    size = sum(path.stat().st_size for path in bundle.copies.values())
    if size > _MOST_DATA_BYTES:
        raise UserError(
            f"The local data is {format_bytes(size)}, and launch carries {format_bytes(_MOST_DATA_BYTES)} "
            "at most. Copy it to gs://, and name that in data.train."
        )
    _add_folder(Path(__file__).parents[1], "kithara_lite", bundle)
    _add_folder(recipes_folder(), "kithara_lite/configs", bundle)
    moved = config.model_copy(update={"data": config.data.model_copy(update=carried)})
    bundle.texts["config.yaml"] = dump_config(moved)
    bundle.texts["requirements.txt"] = "".join(f"{line}\n" for line in _requirements(job, moved.data))
    bundle.texts["run.sh"] = _run_script(job)
    return bundle


def _carry(key: str, value: Any, bundle: Bundle, index: int = 0) -> Any:
    """Add the local files of `data.<key>` to the bundle, and return the value that finds them there."""
    if isinstance(value, list):
        return [_carry(key, item, bundle, position) for position, item in enumerate(value)]
    if not isinstance(value, str) or "://" in value or value.startswith("bundled:"):
        return value
    path, place = os.path.expanduser(value), f"{DATA_FOLDER}/{key}/{index}"
    folder = re.sub(r"(:[\w.-]+)?(@[\w.-]+)?$", "", path)  # a data set may name its subset and split
    if os.path.isfile(path):
        bundle.copies[f"{place}/{Path(path).name}"] = Path(path)
        return f"{place}/{Path(path).name}"
    if os.path.isdir(folder):
        _add_folder(Path(folder), place, bundle)
        return place + path.removeprefix(folder)
    if matches := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
        bundle.copies |= {f"{place}/{n:06}-{Path(file).name}": Path(file) for n, file in enumerate(matches)}
        return f"{place}/*"
    if _LOOKS_LIKE_A_FILE.search(value):
        raise UserError(f"data.{key} is {value}, which is not on this machine. Check the path, or use gs://.")
    return value


def _add_folder(source: Path, place: str, bundle: Bundle) -> None:
    for path in source.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            bundle.copies[f"{place}/{path.relative_to(source)}"] = path


def _requirements(job: Job, data: DataConfig) -> list[str]:
    """Our dependencies, at the versions that are installed here, so that a restart gets the same ones."""
    needed = [line for line in importlib.metadata.requires("kithara-lite") or [] if "extra ==" not in line]
    needed += ["jax[tpu]", "gcsfs"]
    sources = [name for key in (data.train, data.eval) for name in (key if isinstance(key, list) else [key])]
    if any(isinstance(name, str) and not _LOOKS_LIKE_A_FILE.search(name) for name in sources):
        needed.append("datasets")
    if job.config.report.wandb_project:
        needed.append("wandb")
    if job.hf_secret:
        needed.append("google-cloud-secret-manager")
    return sorted(map(_pinned, needed))


def _pinned(requirement: str) -> str:
    name = re.split("[<>=!~; ]", requirement)[0]
    version = installed_version(name.partition("[")[0])
    return f"{name}=={version}" if version else requirement


def _run_script(job: Job) -> str:
    login = []
    if job.hf_secret:
        if not job.project:
            raise UserError("--hf-secret needs --project, to say whose Secret Manager holds it.")
        secret = f"projects/{job.project}/secrets/{job.hf_secret}/versions/latest"
        login = [f"HF_TOKEN=$({shlex.join(['python', '-c', _READ_SECRET, secret])})", "export HF_TOKEN"]
    return shell_script(*login, "exec python -u -m kithara_lite train --config config.yaml")
