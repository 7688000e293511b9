"""What travels to a cloud machine: the config, its local data, this package, and run.sh, which fetches
secrets, trains, and runs again when that may help."""

import importlib.metadata
import itertools
import os
import re
import shlex
import sys
from contextlib import suppress
from functools import partial
from modulefinder import ModuleFinder
from pathlib import Path

from kithara_lite import storage
from kithara_lite.config.data_schema import DataConfig, SourceConfig
from kithara_lite.config.loading import dump_config
from kithara_lite.config.schema import Config
from kithara_lite.console import format_bytes
from kithara_lite.data.chat.template import SHIPPED_TEMPLATES
from kithara_lite.data.from_config import SPLITS, files_at_hand, plain_opener
from kithara_lite.data.readers.files import local_files
from kithara_lite.data.readers.image_files import named_files
from kithara_lite.data.readers.sources import SourceOpener, read_records
from kithara_lite.data.records import Notes
from kithara_lite.errors import UserError
from kithara_lite.launch.job import RESTART_SECONDS, Bundle, Job, shell_script
from kithara_lite.locations import recipes_folder
from kithara_lite.parallel.machine import installed_version
from kithara_lite.scoring.scorers import listed_in, with_file

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
DATA_FOLDER = "launch_data"
_ROWS_LOOKED_AT = 10_000  # of a file, for images
_MOST_DATA_BYTES = 2 * 2**30
_LOOKS_LIKE_A_FILE = re.compile(r"^[./~]|\*|\.(jsonl?|ndjson|csv|tsv|parquet|txt|md|jinja|gz)$")


def payload(job: Job, disk_lasts: bool = False) -> Bundle:
    """`disk_lasts` says that there is one host, whose disk outlives the run."""
    from kithara_lite.formats.keras_hub.presets import is_kaggle_name  # it imports JAX

    config, bundle = job.config, Bundle()
    if not disk_lasts and not storage.in_bucket(str(config.output_dir)):
        raise UserError(
            f"output_dir is {config.output_dir}, but this job needs a folder that its hosts share and that "
            "outlives them. Add: output_dir=gs://BUCKET/FOLDER"
        )
    if job.secrets and not job.project:
        raise UserError("A secret needs --project, to say whose Secret Manager holds it.")
    names = {f"{config.train.objective}.{key}": name for key, (name, _) in config.method.models().items()}
    names |= {"judge.model": config.judge_model.name} if config.judge_model else {}
    for key, name in (
        {"model.name": config.model.name, "model.adapter": config.model.adapter} | names
    ).items():
        if name and os.path.exists(os.path.expanduser(name)):
            raise UserError(f"{key} is the local folder {name}. Copy it to gs://, and name that instead.")
    if is_kaggle_name(config.model.name):
        raise UserError(
            f"model.name is {config.model.name}, but the job has neither KerasHub nor a Kaggle login to read "
            "a preset with. Name the model on the Hugging Face hub, or such a folder in gs://."
        )
    _refuse_loose_images(config.data)
    data = config.data.with_paths(partial(_carry, bundle))
    if data.chat_template and data.chat_template not in SHIPPED_TEMPLATES:  # which wins over a folder
        data = data.model_copy(
            update={"chat_template": _carry(bundle, "chat_template", 0, data.chat_template)}
        )
    config, imported = _with_functions_carried(config, bundle)
    size = sum(path.stat().st_size for path in bundle.copies.values())
    if size > _MOST_DATA_BYTES:
        raise UserError(
            f"The local data is {format_bytes(size)}, and launch carries {format_bytes(_MOST_DATA_BYTES)} "
            "at most. Copy it to gs://, and name that in data.train."
        )
    _add_folder(Path(__file__).parents[1], "kithara_lite", bundle)
    _add_folder(recipes_folder(), "kithara_lite/configs", bundle)
    decoding = config.decoding.model_copy(update={"json_schema": config.decoding.read_schema()})
    bundle.texts["config.yaml"] = dump_config(config.model_copy(update={"data": data, "decoding": decoding}))
    bundle.texts["requirements.txt"] = "".join(f"{line}\n" for line in _requirements(job, data, imported))
    return bundle


def _refuse_loose_images(data: DataConfig) -> None:
    """A data file is carried alone, and a folder with the files in it. The job would miss any other image."""
    for key in () if data.images is False else SPLITS:
        for source in data.sources(key):
            place, images = None, source.image_folder or data.image_folder
            if images and not storage.is_remote(images):
                raise UserError(
                    f"image_folder is {images}, on this machine, which launch doesn't carry. Copy it to "
                    "gs://, and name that instead."
                )
            with suppress(UserError):  # the data has a check of its own
                if not images and files_at_hand(data, key, source):
                    place = _first_loose_image(plain_opener(data, key), source)
            if place:
                raise UserError(
                    f"{place} names an image on this machine, which launch doesn't carry. Copy the file and "
                    "its images to gs://, or name a folder that holds a metadata file and its images."
                )


def _first_loose_image(opener: SourceOpener, source: SourceConfig) -> str | None:
    records, carried = read_records(opener.open(source), Notes()), set()
    if local_files(source.path):
        records = itertools.islice(records, _ROWS_LOOKED_AT)
    else:
        carried = {os.path.abspath(path) for path in _files_in(Path(_folder_named(source.path)))}
    for record in records:
        for name, path in named_files(record.row, record.folder):
            if path not in carried or name.startswith(("/", "~", "file://")):
                return record.place
    return None


def _folder_named(value: str) -> str:
    """A data set may name its subset and split."""
    return re.sub(r"(:[\w.-]+)?(@[\w.-]+)?$", "", os.path.expanduser(value))


def _carry(bundle: Bundle, key: str, index: int, value: str) -> str:
    """Add the local files of an entry of `data.<key>` to the bundle, and return the path that they get."""
    if storage.is_remote(value) or value.startswith("bundled:"):
        return value
    path, place = os.path.expanduser(value), f"{DATA_FOLDER}/{key}/{index}"
    folder = _folder_named(value)
    if os.path.isfile(path):
        bundle.copies[f"{place}/{Path(path).name}"] = Path(path)
        return f"{place}/{Path(path).name}"
    if os.path.isdir(folder):
        _add_folder(Path(folder), place, bundle)
        return place + path.removeprefix(folder)
    if matches := local_files(path):
        bundle.copies |= {f"{place}/{n:06}-{Path(file).name}": Path(file) for n, file in enumerate(matches)}
        return f"{place}/*"
    if _LOOKS_LIKE_A_FILE.search(value):
        raise UserError(f"data.{key} is {value}, which is not on this machine. Check the path, or use gs://.")
    return value


def _with_functions_carried(config: Config, bundle: Bundle) -> tuple[Config, set[str]]:
    """Add the files of the user's functions, and those beside them that they import. Names other imports."""
    places: dict[Path, str] = {}
    imported: set[str] = set()

    def carry(file: str) -> str:
        if not (path := Path(file).expanduser().resolve()).is_file():
            raise UserError(f"There is no file {file} to take a function from. Check the path.")
        place = places.setdefault(path.parent, f"{DATA_FOLDER}/functions/{len(places)}")
        finder = ModuleFinder([str(path.parent)])
        try:
            finder.run_script(str(path))
        except SyntaxError as error:
            raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}. Mend it first.") from None
        for source in filter(None, (vars(module)["__file__"] for module in finder.modules.values())):
            bundle.copies[f"{place}/{Path(source).relative_to(path.parent)}"] = Path(source)
        imported.update(name.partition(".")[0] for name in finder.any_missing())
        return f"{place}/{path.name}"

    for name, key, entries in listed_in(config):
        moved = (
            with_file(entries, carry)
            if isinstance(entries, str)
            else [with_file(one, carry) for one in entries]
        )
        section = getattr(config, name).model_copy(update={key: moved})
        config = config.model_copy(update={name: section})
    return config, imported - {*sys.stdlib_module_names, "kithara_lite"}


def _add_folder(source: Path, place: str, bundle: Bundle) -> None:
    bundle.copies |= {f"{place}/{path.relative_to(source)}": path for path in _files_in(source)}


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]


def _requirements(job: Job, data: DataConfig, imported: set[str]) -> list[str]:
    """Our dependencies and the user's, at the versions installed here, so that a restart gets the same."""
    needed = [line for line in importlib.metadata.requires("kithara-lite") or [] if "extra ==" not in line]
    needed += ["jax[tpu]", "gcsfs", "pillow"]  # data in a bucket isn't read here, and may have images
    if not all(_LOOKS_LIKE_A_FILE.search(one.path) for one in data.sources("train") + data.sources("eval")):
        needed.append("datasets")
    if job.config.report.wandb_project:
        needed.append("wandb")
    if job.secrets:
        needed.append("google-cloud-secret-manager")
    providers = importlib.metadata.packages_distributions() if imported else {}
    needed += [package for module in imported for package in providers.get(module, ())]
    return sorted(set(map(_pinned, needed)))


def _pinned(requirement: str) -> str:
    name = re.split("[<>=!~; ]", requirement)[0]
    version = installed_version(name.partition("[")[0])
    return f"{name}=={version.partition('+')[0]}" if version else requirement


def cloud_checks(job: Job) -> list[str]:
    """submit.sh's first lines. Only "not found" stops it: the job's account may see more than the user's."""
    wanted = {
        f"secret {name}": (["secrets", "versions", "describe", "latest", f"--secret={name}"], "NOT_FOUND")
        for name in job.secrets.values()
    }
    if storage.in_bucket(output_dir := str(job.config.output_dir)):
        bucket = "/".join(output_dir.split("/")[:3])
        wanted[f"bucket {bucket}"] = (["storage", "buckets", "describe", bucket], "not found: 404")
    lines = []
    for thing, (describe, absent) in wanted.items():
        ask = shlex.join(["gcloud", *describe, *job.project_flags, "--quiet"])
        complaint = shlex.quote(f"There is no {thing}. Create it, or check its name.")
        lines += [
            f'if [[ $({ask} 2>&1) == *"{absent}"* ]]; then',
            f"  echo {complaint} >&2",
            "  exit 2",
            "fi",
        ]
    return lines


_READ_SECRET = (
    "import sys; from google.cloud.secretmanager import SecretManagerServiceClient as Client; "
    "print(Client().access_secret_version(name=sys.argv[1]).payload.data.decode().strip())"
)
_TRAIN = "exec python -u -m kithara_lite train --config config.yaml"

# A host aborts when another is lost or never joins. The other may be starting again, or gone for good,
# which costs minutes to find out each time. So aborts have a small allowance of their own.
_RESTARTS = """\
stopped= child=
trap 'stopped=yes; kill -TERM $child 2>/dev/null || true' TERM INT
await() {  # in the background, or the trap would run only once the command had ended
  "$@" &
  child=$!
  while wait $child && status=0 || status=$?; kill -0 $child 2>/dev/null; do :; done  # a signal ends `wait`
}
while true; do
  await train
  [[ -z $stopped ]] || exit "$status"
  case $status in
    75) ;;  # the run saved and paused, or met an error that may pass
    134) ((aborts_left-- > 0)) || break ;;
    *) break ;;
  esac
  ((restarts_left-- > 0)) || break
  echo "The run ended with status $status. Starting it again in $pause seconds."
  await sleep "$pause"
  [[ -z $stopped ]] || exit 75
done
echo "The job has ended, with status $status."\
"""
_MOST_ABORTS = 3


def run_once(job: Job) -> str:
    """For a scheduler that restarts all the hosts itself."""
    return shell_script(*_attempt(job))


def run_with_restarts(job: Job, *at_the_end: str) -> str:
    """`at_the_end` runs when no restart will follow, unless the script was told to stop."""
    return shell_script(
        "train() {",
        *(f"  {line}" for line in _attempt(job)),
        "}",
        f"restarts_left={job.max_restarts} aborts_left={_MOST_ABORTS if job.hosts > 1 else 0}",
        f"pause={RESTART_SECONDS}",
        _RESTARTS,
        *at_the_end,
        'exit "$status"',
    )


def _attempt(job: Job) -> list[str]:
    lines = []
    for variable, name in job.secrets.items():
        read = ["python", "-c", _READ_SECRET, f"projects/{job.project}/secrets/{name}/versions/latest"]
        lines += [f"{variable}=$({shlex.join(read)})", f"export {variable}"]
    return [*lines, _TRAIN]
