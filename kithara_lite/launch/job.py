"""What `launch` is asked for, and the folder that it writes."""

import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from kithara_lite.config.schema import Config
from kithara_lite.errors import UserError
from kithara_lite.planning.hardware import Slice

_MARK = ".kithara-launch"


@dataclass(frozen=True)
class Job:
    """A config and where to run it. The command line explains each field."""

    config: Config
    name: str
    tpu: Slice | None = None
    slices: int = 1
    spot: bool = False
    project: str | None = None
    zone: str | None = None
    region: str | None = None
    image: str | None = None
    service_account: str | None = None
    hf_secret: str | None = None
    nodes: int = 1
    gpus: str | None = None
    cpus: int | None = None
    memory: str | None = None
    time: str | None = None
    grace_seconds: int = 300
    partition: str | None = None
    account: str | None = None
    scratch: str | None = None

    @property
    def project_flags(self) -> list[str]:
        return [f"--project={self.project}"] if self.project else []


@dataclass
class Bundle:
    """The files of a launch, by their place in its folder. `submit.sh` starts the job."""

    texts: dict[str, str] = field(default_factory=dict)
    copies: dict[str, Path] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        """Replace an earlier launch's files of the same names, and nobody else's."""
        if folder.exists() and not (folder / _MARK).exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(
                f"{folder} holds files that launch didn't write. Choose another folder with --to."
            )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
        with tempfile.TemporaryDirectory(dir=folder) as staging:  # a copy's source may be in the folder
            for name, source in self.copies.items():
                Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, Path(staging, name))
            for name, text in self.texts.items():
                Path(staging, name).write_text(text, encoding="utf-8")
            for entry in Path(staging).iterdir():
                if entry.is_dir() and (folder / entry.name).exists():
                    shutil.rmtree(folder / entry.name)
                entry.replace(folder / entry.name)


def job_name(output_dir: str) -> str:
    """The run folder's name, in the letters that TPUs, Kubernetes and Slurm all accept."""
    words = re.sub("[^a-z0-9]+", "-", output_dir.rstrip("/").rpartition("/")[2].lower()).strip("-")
    return (words if words[:1].isalpha() else f"run-{words}")[:40].rstrip("-")


def shell_script(*lines: str) -> str:
    """A script that runs in its own folder and stops at the first failure."""
    return "\n".join(["#!/bin/bash", "set -euo pipefail", 'cd "$(dirname "$0")"', *lines, ""])
