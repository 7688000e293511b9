"""`kithara-lite launch`: write what a TPU VM, Vertex AI, GKE or Slurm needs to run a config."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from kithara_lite.config.schema import DistributedConfig
from kithara_lite.console import say
from kithara_lite.errors import UserError
from kithara_lite.launch.containers import gke_jobset, vertex_job
from kithara_lite.launch.job import Job, job_name
from kithara_lite.launch.slurm import slurm_job
from kithara_lite.launch.tpu_vm import queued_resource, tpu_vm
from kithara_lite.planning.hardware import parse_slice

TAKES_CONFIG = True


class _Place(NamedTuple):
    needs: tuple[str, ...]
    takes: tuple[str, ...]
    programs: tuple[str, ...]


_CLOUD = ("project", "service_account", "hf_secret")
_PLACES = {
    "tpu-vm": _Place(("tpu", "zone"), (*_CLOUD, "spot"), ("gcloud",)),
    "queued": _Place(("tpu", "zone"), (*_CLOUD, "spot", "slices"), ("gcloud",)),
    "vertex": _Place(("tpu", "region", "image"), _CLOUD, ("gcloud",)),
    "gke": _Place(("tpu", "image"), (*_CLOUD, "spot", "slices", "grace_seconds"), ("gcloud", "kubectl")),
    "slurm": _Place(
        ("time",),
        ("nodes", "gpus", "cpus", "memory", "grace_seconds", "partition", "account", "scratch"),
        ("sbatch",),
    ),
}
_COUNTS = {
    "slices": "how many slices to train across (default 1)",
    "nodes": "how many nodes, with one process on each (default 1)",
    "cpus": "CPU cores a node",
    "grace_seconds": "time left for the last save (default 300)",
}
# These end up in #SBATCH lines and resource names, where quoting can't protect them.
_WORDS = {
    "zone": "such as us-west4-a",
    "region": "such as us-west1",
    "project": "the Google Cloud project (default: gcloud's)",
    "image": "the image to build and run, such as us-docker.pkg.dev/PROJECT/REPOSITORY/NAME",
    "service_account": "whom the job runs as; on GKE, a Kubernetes service account",
    "hf_secret": "the name of a Secret Manager secret that holds your hub token",
    "gpus": "GPUs a node, such as 2 or a100:4",
    "memory": "memory a node, such as 64G",
    "partition": "the Slurm partition",
    "account": "the Slurm account",
}
_OTHERS = {
    "tpu": "the slice, such as v5e:2x2 or v6e-8",
    "time": "the time limit of each job, such as 4-00:00:00",
    "scratch": "where caches go (default $SCRATCH)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--on", required=True, choices=_PLACES, help="where to run")
    parser.add_argument("--name", help="the job's name (default: from output_dir)")
    parser.add_argument("--to", metavar="DIR", help="the folder to write (default launch/NAME)")
    parser.add_argument("--submit", action="store_true", help="also run submit.sh, which may cost money")
    parser.add_argument("--spot", action="store_true", default=None, help=_help("spot", "use Spot capacity"))
    for option, meaning in (_OTHERS | _WORDS | _COUNTS).items():
        parser.add_argument(
            _flag(option), type=int if option in _COUNTS else str, help=_help(option, meaning)
        )


def run(args: argparse.Namespace) -> dict[str, Any]:
    job = _job(args)
    folder = Path(args.to or f"launch/{job.name}").expanduser().absolute()
    cloud = {"tpu-vm": tpu_vm, "queued": queued_resource, "vertex": vertex_job, "gke": gke_jobset}
    bundle = cloud[args.on](job) if args.on in cloud else slurm_job(job, str(folder))
    submit = ["bash", str(folder / "submit.sh")]
    try:
        bundle.write(folder)
    except OSError as error:
        raise UserError(f"Can't write {folder}: {error}. Choose another folder with --to.") from error
    say(f"Wrote {', '.join(sorted(bundle.texts))} in {folder}.")
    if args.submit:
        _submit(submit, _PLACES[args.on].programs)
    else:
        say(f"\n{bundle.texts['submit.sh']}", style="dim")
        say(f"Nothing was submitted. Add --submit, or run: {shlex.join(submit)}")
    return {"folder": str(folder), "files": sorted(bundle.texts), "submitted": args.submit}


def _job(args: argparse.Namespace) -> Job:
    place, config = _PLACES[args.on], args.config
    options = ["spot", *_OTHERS, *_WORDS, *_COUNTS]
    given = {option: getattr(args, option) for option in options if getattr(args, option) is not None}
    if missing := [_flag(option) for option in place.needs if option not in given]:
        raise UserError(f"--on {args.on} needs {' and '.join(missing)}. See kithara-lite launch --help.")
    for option, value in given.items():
        if option not in place.needs + place.takes:
            raise UserError(f"{_flag(option)} means nothing with --on {args.on}. Leave it out.")
        if option in _COUNTS and value < 1:
            raise UserError(f"{_flag(option)} is {value}. Give a number above zero.")
        if option in _WORDS and re.fullmatch("hf_[A-Za-z0-9]{30,}", value):
            raise UserError(
                f"{_flag(option)} looks like a token. Put it in Secret Manager, and give its name."
            )
        if option in _WORDS and not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_.,:/@+-]*", value):
            raise UserError(f"{_flag(option)} is {value!r}. Give one word: {_WORDS[option]}.")
    name = job_name(config.output_dir) if args.name is None else args.name
    if not re.fullmatch("[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise UserError(f"--name is {name!r}. Use up to 40 small letters, digits and hyphens, from a letter.")
    if not config.data.train:
        raise UserError(
            "data.train is not set, so the job would have nothing to train on. Add: data.train=FILE"
        )
    if config.distributed != DistributedConfig(timeout_seconds=config.distributed.timeout_seconds):
        raise UserError(
            "A launched job finds its own processes. Take the distributed settings out of the config."
        )
    if "tpu" in given:
        given["tpu"] = parse_slice(given["tpu"])
    return Job(config, name, **given)


def _submit(command: list[str], programs: tuple[str, ...]) -> None:
    for program in programs:
        if not shutil.which(program):
            raise UserError(f"{program} is not on the PATH. Install it, then run: {shlex.join(command)}")
    sys.stdout.flush()
    status = subprocess.run(command, stdout=sys.__stderr__).returncode
    if status:
        raise UserError(
            f"Submitting failed with status {status}, as shown above. To retry: {shlex.join(command)}"
        )


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _help(option: str, meaning: str) -> str:
    places = [name for name, place in _PLACES.items() if option in place.needs + place.takes]
    return f"{meaning} [{', '.join(places)}]"
