import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from kithara_lite import UserError, train_on_ray
from kithara_lite.errors import TemporaryError
from kithara_lite.launch import ray_cluster
from tests.support.stand_in_cloud import calls, launch


def run_on(host, statuses):
    """run.sh's status on one host, and how many times it started the run."""
    Path("calls").write_text("")
    with open("out/train.log", "w") as log:
        settings = os.environ | {"STATUSES": statuses, "HOSTNAME": host}
        status = subprocess.run(["bash", "out/run.sh"], env=settings, stdout=log).returncode
    return status, sum("kithara_lite" in call for call in calls())


def deletions():
    return [call for call in calls() if "delete" in call]


@pytest.mark.parametrize("place", ["tpu-vm", "queued", "vertex"])
def test_a_run_starts_again_only_when_that_may_help_and_not_for_ever(place):
    assert launch(place, "--max-restarts", "5") == 0
    endings = {"0": (0, 1), "2": (2, 1), "1": (1, 1), "75 134 75 0": (0, 4), "75 2": (2, 2), "75": (75, 6)}
    for statuses, ending in (endings | {"134": (134, 4)}).items():
        assert run_on("w0", statuses) == ending, statuses
        assert not deletions()


def test_a_lone_host_that_aborts_has_lost_no_other():
    assert launch("tpu-vm", "--tpu", "v5e-8") == 0
    assert run_on("w0", "134") == (134, 1)


def test_gke_leaves_restarts_to_the_jobset_which_gives_up_on_a_mistake_alone():
    assert launch("gke", "--max-restarts", "7") == 0
    assert run_on("w0", "75") == (75, 1)
    spec = yaml.safe_load(Path("out/jobset.yaml").read_text())["spec"]
    (rule,) = spec["replicatedJobs"][0]["template"]["spec"]["podFailurePolicy"]["rules"]
    assert (spec["failurePolicy"]["maxRestarts"], rule["onExitCodes"]["values"]) == (7, [2])


def submit_deleting(monkeypatch, place, *more):
    monkeypatch.setenv("STATES", "ACTIVE ACTIVE")
    assert launch(place, "--delete-when-done", "--submit", *more) == 0
    return Path("bucket/My_Run/logs", Path("out/submitted_at").read_text().strip())


@pytest.mark.parametrize(("place", "group"), [("tpu-vm", "tpu-vm"), ("queued", "queued-resources")])
@pytest.mark.parametrize("last_status", [0, 2])
def test_the_slice_is_deleted_once_every_hosts_log_is_in_the_bucket(monkeypatch, place, group, last_status):
    logs = submit_deleting(monkeypatch, place)
    for host in ("w2", "w0", "w3"):
        run_on(host, f"75 {last_status}")
        assert not deletions()
    assert run_on("w1", f"75 {last_status}") == (last_status, 2)
    assert deletions() == calls()[-1:] and calls()[-1][3:6] == [group, "delete", "my-run"]
    assert ("--force" in calls()[-1]) == (place == "queued")
    assert "run 2 with" in (logs / "w1.log/ended.log").read_text()


def test_the_slice_stays_if_the_log_could_not_be_copied(monkeypatch):
    submit_deleting(monkeypatch, "tpu-vm", "--tpu", "v5e-8")
    monkeypatch.setenv("FAILING", "gcloud")
    monkeypatch.setenv("STATUS", "1")
    run_on("w0", "0")
    assert not deletions()
    assert "not deleted, and is still billed" in Path("out/train.log").read_text()


def test_a_signal_reaches_the_run_which_saves_and_nothing_restarts_or_is_deleted(monkeypatch, tmp_path):
    submit_deleting(monkeypatch, "tpu-vm", "--tpu", "v5e-8")
    pause = f"{shutil.which('sleep', path=os.defpath)} 0.05"
    saving = f"trap '{pause}; echo saved; exit 75' TERM; echo training; while true; do {pause}; done"
    (tmp_path / "bin/python").write_text(f"#!/bin/bash\n{saving}")
    script = subprocess.Popen(["bash", "out/run.sh"], stdout=subprocess.PIPE, text=True)
    assert script.stdout.readline() == "training\n"
    script.send_signal(signal.SIGTERM)
    assert script.communicate(timeout=60)[0] == "saved\n"
    assert script.returncode == 75 and not deletions()


def test_submitting_again_leaves_a_running_job_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("STATES", "READY")
    assert launch("tpu-vm", "--submit") == 0
    unpack = calls()[-2][-1].removeprefix("--command=")
    (tmp_path / "bin/flock").symlink_to(shutil.which("flock", path=os.defpath))
    (tmp_path / "bin/true").symlink_to(shutil.which("true", path=os.defpath))
    Path("kithara/my-run/launch_data").mkdir(parents=True)
    held = subprocess.run(["flock", "kithara/my-run/run.lock", "bash", "-c", unpack], capture_output=True)
    assert held.returncode == 1 and b"still running" in held.stdout
    assert Path("kithara/my-run/launch_data").exists()
    subprocess.run(["bash", "-c", unpack], capture_output=True)
    assert not Path("kithara/my-run/launch_data").exists()


@pytest.mark.parametrize(("kind", "attempts"), [(TemporaryError, 3), (UserError, 1)])
def test_ray_starts_again_after_an_error_that_may_pass(monkeypatch, kind, attempts):
    class RayError(Exception):
        cause = kind("The hub is down.")

    def attempt(*_):
        made.append(1)
        raise RayError

    made, ray = (
        [],
        SimpleNamespace(is_initialized=lambda: True, exceptions=SimpleNamespace(RayError=RayError)),
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(ray_cluster, "_attempt", attempt)
    monkeypatch.setattr(ray_cluster, "RESTART_SECONDS", 0)
    with pytest.raises(kind, match="hub is down"):
        train_on_ray("run.yaml", workers=2, resources_per_worker={"CPU": 1}, max_restarts=2)
    assert len(made) == attempts
