"""Whether a job will have the logins that it needs. No token or key is ever written down or shown."""

import netrc
import os
import re
from contextlib import suppress

from kithara_lite.errors import UserError
from kithara_lite.launch.job import Job
from kithara_lite.parallel.machine import installed_version
from kithara_lite.planning.published import listed_name

_HUB_TIMEOUT_SECONDS = 10


class Unchecked(Exception):
    """Why this machine can't tell whether the job would succeed."""


def check_wandb_key(job: Job, submits: bool) -> None:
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


def check_hub_access(job: Job, name: str, revision: str | None, file: str, submits: bool) -> None:
    """Ask the hub for a file as the job will: a cloud job has the secret's token, and a Slurm job ours."""
    import huggingface_hub as hub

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
    import huggingface_hub as hub
    from huggingface_hub import errors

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
