"""The places that a model's files come from: a local folder, a bucket, or the Hugging Face hub."""

import difflib
import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from kithara_lite.data.buckets import bucket_errors, bucket_filesystem
from kithara_lite.errors import UserError
from kithara_lite.locations import cache_folder

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_TIMEOUT_SECONDS = 30
_LARGEST_JSON = 64 * 2**20


class Folder:
    """A local folder. The subclasses copy a file to `path` when it is first asked for."""

    hub_id: str | None = None

    def __init__(self, label: str, path: Path, names: set[str], fixed: bool = False) -> None:
        """`fixed` says that whatever is at `path` never changes, as in a cache that is kept by version."""
        self.label = label
        self.path = path
        self.names = names
        self._fixed = fixed

    def version(self) -> str:
        """Text that changes when any of the files does."""
        files = [] if self._fixed else [self.path / name for name in sorted(self.names)]
        stamps = [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()
        ]
        return f"{self.path.resolve()} {stamps}"

    def fetch(self, name: str) -> Path:
        if name not in self.names:
            raise self.lacks(name)
        if not (self.path / name).is_file():
            self._download(name)
        return self.path / name

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.fetch(name)
        if path.stat().st_size > _LARGEST_JSON:
            raise UserError(f"{self.label}/{name} is over 64 MiB, too large to be what its name says.")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError, OSError) as error:
            raise UserError(f"{self.label}/{name} can't be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise UserError(f"{self.label}/{name} must hold a JSON object.")
        return content

    def lacks(self, what: str) -> UserError:
        return UserError(f"{self.label} has no {what}. Give a folder or a hub id that holds the whole model.")

    def _download(self, name: str) -> None:
        raise self.lacks(name)


class _Bucket(Folder):
    def __init__(self, url: str, cache_dir: str | None) -> None:
        with bucket_errors(url):
            listing = bucket_filesystem(url).find(url, maxdepth=3, detail=True)
            if not listing:
                raise FileNotFoundError(url)
        start = len(url.removeprefix("gs://")) + 1
        versions = {
            path.lstrip("/")[start:]: (entry["size"], str(entry.get("generation") or entry.get("created")))
            for path, entry in listing.items()
            if ".." not in path.split("/")
        }
        key = hashlib.sha256(repr((url, sorted(versions.items()))).encode()).hexdigest()[:16]
        super().__init__(url, cache_folder(cache_dir) / "models" / key, set(versions), fixed=True)

    def _download(self, name: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path) as partial, bucket_errors(self.label):
            bucket_filesystem(self.label).get_file(f"{self.label}/{name}", f"{partial}/file")
            os.replace(f"{partial}/file", self.path / name)


class _HubRepository(Folder):
    """One commit of a repository, in the hub's own cache. Without the hub, it is what that cache holds."""

    def __init__(self, repo_id: str, revision: str | None, first_file: str) -> None:
        import huggingface_hub as hub

        self.hub_id = repo_id
        self._failure: Exception | None = None
        try:
            listing = hub.HfApi().model_info(repo_id, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
            names = {file.rfilename for file in listing.siblings or ()}
            if first_file not in names:
                raise Folder(repo_id, Path(), names).lacks(first_file)
            # Asking by the revision's name leaves the reference that a later offline run follows.
            first = hub.hf_hub_download(repo_id, first_file, revision=revision)
        except UserError:
            raise
        except Exception as error:  # the client's HTTP library, and so its errors, differ by version
            cached = hub.try_to_load_from_cache(repo_id, first_file, revision=revision)
            if not isinstance(cached, str):
                raise _hub_failure(repo_id, error) from error
            first, names, self._failure = cached, _listing(Path(cached).parent), error
        super().__init__(repo_id, Path(first).parent, names, fixed=True)

    def lacks(self, what: str) -> UserError:
        if self._failure is None:
            return super().lacks(what)
        return UserError(f"The cached copy has no {what}. {_hub_failure(self.label, self._failure)}")

    def _download(self, name: str) -> None:
        import huggingface_hub as hub

        try:
            hub.hf_hub_download(self.label, name, revision=self.path.name)
        except Exception as error:
            raise _hub_failure(self.label, error) from error


def open_folder(
    name: str, first_file: str, revision: str | None = None, cache_dir: str | None = None
) -> Folder:
    """The folder, bucket or hub repository called `name`, which is expected to hold `first_file`."""
    path, repo_id = Path(os.path.expanduser(name)), name.removeprefix("hf://")
    if not os.path.isdir(path) and _HUB_ID.fullmatch(repo_id) and not os.path.isfile(path):
        return _HubRepository(repo_id, revision, first_file)
    if revision is not None:
        raise UserError(f"model.revision is {revision}, but {name} is no hub model. Remove the revision.")
    if name.startswith("gs://"):
        return _Bucket(name.rstrip("/"), cache_dir)
    if os.path.isfile(path):
        raise UserError(f"{name} is a file. Give the folder that holds {first_file} and the weights.")
    if not os.path.isdir(path):
        raise UserError(
            f"There is no folder {name}.{_similar_folder(path)} "
            "Give a folder, a hub id such as google/gemma-2-2b, a gs:// folder or a KerasHub preset."
        )
    try:
        return Folder(name, path, _listing(path))
    except OSError as error:
        raise UserError(f"Can't read the folder {name}: {error.strerror}.") from error


def _hub_failure(repo_id: str, error: Exception) -> UserError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    licence = f"accept its licence at https://huggingface.co/{repo_id}, then {log_in}"
    no_folder = f"There is no folder {repo_id}.{_similar_folder(Path(repo_id))}"
    if isinstance(error, errors.GatedRepoError):
        cause = f"{repo_id} is gated: {licence}."
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"{repo_id} has no such revision. Check model.revision."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        cause = (
            f"{no_folder} The hub has no such model either. Check the spelling; if it is private, {log_in}."
        )
    elif status in (401, 403):
        cause = f"The hub refused access to {repo_id} (HTTP {status}). If it is gated, {licence}."
    else:
        cause = (
            f"Can't download {repo_id} from the hub: {str(error).strip().partition(chr(10))[0]}\n{no_folder} "
            f"Check the network, HF_ENDPOINT and HF_HUB_OFFLINE. If the model is gated, {licence}."
        )
    return UserError(f"{cause} Or give a local folder that holds the model.")


def _listing(path: Path) -> set[str]:
    nested = [*path.glob("additional_chat_templates/*"), *path.glob("assets/*/*")]
    return {*os.listdir(path), *(file.relative_to(path).as_posix() for file in nested)}


def _similar_folder(path: Path) -> str:
    try:
        siblings = [entry.name for entry in os.scandir(path.parent) if entry.is_dir()]
    except (OSError, ValueError):
        return ""
    return "".join(
        f" Did you mean {path.parent / one}?" for one in difflib.get_close_matches(path.name, siblings, 1)
    )
