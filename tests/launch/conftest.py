"""Scripts run here against stand-ins for the providers' programs. The real ones are never on the PATH."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.stand_in_cloud import AWKWARD, STAND_IN


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    programs, work = tmp_path / "bin", tmp_path / AWKWARD
    programs.mkdir()
    work.mkdir()
    for name in (
        "bash",
        "cat",
        "cp",
        "date",
        "dirname",
        "grep",
        "gzip",
        "ls",
        "mkdir",
        "mktemp",
        "rm",
        "tar",
    ):
        (programs / name).symlink_to(shutil.which(name))
    for name in ("gcloud", "kubectl", "python", "sbatch", "scontrol", "sleep", "srun"):
        (programs / name).write_text(STAND_IN)
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("HOME", str(work))
    monkeypatch.chdir(work)
    Path(f"{AWKWARD}.jsonl").write_text('{"text": "hello"}\n')
    Path("run.yaml").write_text(
        json.dumps({"model": {"name": "builtin:tiny"}, "data": {"train": f"{AWKWARD}.jsonl"}})
    )
    yield
    assert not list(tmp_path.rglob("hacked"))
