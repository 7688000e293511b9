"""Scripts run here against stand-ins for the providers' programs. The real ones are never on the PATH."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from kithara_lite.cli.main import main
from kithara_lite.config.loading import load_config

AWKWARD = "it's a $(touch hacked) file"
BUCKET = "output_dir=gs://bucket/My_Run"
IMAGE = ["--image", "us-docker.pkg.dev/project/repository/image"]
PLACES = {
    "tpu-vm": ["--tpu", "v5e:4x4", "--zone", "us-west4-a"],
    "queued": ["--tpu", "v6e-16", "--zone", "us-east5-b"],
    "vertex": ["--tpu", "v5e:4x4", "--region", "us-west1", *IMAGE],
    "gke": ["--tpu", "v5p-16", *IMAGE],
    "slurm": ["--time", "4-00:00:00"],
}
# Notes its arguments. `describe` answers with the next of STATES, `scp` keeps the file, and FAILING fails.
STAND_IN = """#!/bin/bash
{ printf '%s\\t' "${0##*/}" "$@"; echo; } >> "$HOME/calls"
if [[ $4 == describe ]]; then
  states=($STATES)
  state=${states[$(grep -c describe "$HOME/calls") - 1]}
  [[ $state != missing ]] && echo "$state" || exit 1
fi
[[ $4 != scp ]] || cp "$5" "$HOME/sent.tgz"
[[ $0 != */srun ]] || echo "$KITHARA_LITE_CACHE" > "$HOME/cache"
[[ $0 != */${FAILING:-none} ]] || exit "$STATUS"
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    programs, work = tmp_path / "bin", tmp_path / AWKWARD
    programs.mkdir()
    work.mkdir()
    for name in ("bash", "cat", "cp", "dirname", "grep", "gzip", "mktemp", "rm", "tar"):
        (programs / name).symlink_to(shutil.which(name))
    for name in ("gcloud", "kubectl", "sbatch", "scontrol", "sleep", "srun"):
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


def launch(place, *more):
    return main(
        ["launch", "--config", "run.yaml", "--on", place, "--to", "out", BUCKET, *PLACES[place], *more]
    )


def calls():
    return [line.split("\t")[:-1] for line in Path("calls").read_text().splitlines()]


@pytest.mark.parametrize("place", PLACES)
def test_nothing_is_submitted_unasked_and_no_token_is_written(place, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    assert launch(place) == 0
    assert not Path("calls").exists()
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert "made-up-token" not in capsys.readouterr().out + "".join(path.read_text() for path in files)
    for script in [*Path("out").glob("*.sh"), *Path("out").glob("*.sbatch")]:
        subprocess.run(["bash", "-n", script], check=True)


@pytest.mark.parametrize(
    ("state", "verbs"), [("missing", ["create"]), ("READY", []), ("PREEMPTED", ["delete", "create"])]
)
def test_a_tpu_vm_is_created_if_needed_and_all_workers_start(monkeypatch, state, verbs):
    monkeypatch.setenv("STATES", state)
    assert launch("tpu-vm", "--spot", "--project", "mine", "--submit") == 0
    assert [call[4] for call in calls()] == ["describe", *verbs, "scp", "ssh", "ssh"]
    assert all({"--zone=us-west4-a", "--project=mine"} <= set(call) for call in calls())
    assert all("--worker=all" in call for call in calls()[-3:])
    if verbs:
        flags = {"my-run", "--accelerator-type=v5litepod-16", "--version=v2-alpha-tpuv5-lite", "--spot"}
        assert flags <= set(calls()[-4])
    with tarfile.open("sent.tgz") as archive:
        assert {"./run.sh", "./config.yaml", "./kithara_lite/__main__.py"} <= set(archive.getnames())


def test_a_queued_resource_is_awaited(monkeypatch):
    monkeypatch.setenv("STATES", "SUSPENDED WAITING_FOR_RESOURCES ACTIVE")
    assert launch("queued", "--slices", "2", "--submit") == 0
    gcloud = [call for call in calls() if call[0] == "gcloud"]
    assert " ".join(call[4] for call in gcloud) == "describe delete create describe describe scp ssh ssh"
    assert {"--node-count=2", "--accelerator-type=v6e-16", "--runtime-version=v2-alpha-tpuv6e"} <= set(
        gcloud[2]
    )
    assert {"--node=all", "--worker=all"} <= set(gcloud[-1])


def test_a_request_that_fails_ends_the_wait(monkeypatch):
    monkeypatch.setenv("STATES", "missing FAILED")
    assert launch("queued", "--submit") == 2
    assert [call[4] for call in calls()] == ["describe", "create", "describe"]


def test_vertex_gets_one_replica_for_a_whole_slice():
    assert launch("vertex", "--submit") == 0
    assert [call[1:3] for call in calls()] == [["builds", "submit"], ["ai", "custom-jobs"]]
    assert yaml.safe_load(Path("out/vertex.yaml").read_text())["workerPoolSpecs"] == [
        {
            "machineSpec": {"machineType": "ct5lp-hightpu-4t", "tpuTopology": "4x4"},
            "replicaCount": 1,
            "containerSpec": {"imageUri": IMAGE[1]},
        }
    ]


def test_a_jobset_has_a_job_for_each_slice_and_a_pod_for_each_host():
    assert launch("gke", "--slices", "3", "--spot", "--submit") == 0
    assert calls()[-1] == ["kubectl", "apply", "-f", "jobset.yaml"]
    (slices,) = yaml.safe_load(Path("out/jobset.yaml").read_text())["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    pod = job["template"]["spec"]
    assert (slices["replicas"], job["completions"], job["parallelism"]) == (3, 2, 2)
    assert list(pod["nodeSelector"].values()) == ["tpu-v5p-slice", "2x2x2", "true"]
    assert pod["containers"][0]["resources"] == {"limits": {"google.com/tpu": 4}}


def test_local_data_travels_and_the_bundle_runs_by_itself(tmp_path):
    for part in "ab":
        Path(part).mkdir()
        Path(part, "rows.jsonl").write_text(part)
    assert launch("gke", 'data.train=["*/rows.jsonl", gs://bucket/more.jsonl]') == 0
    local, remote = load_config("out/config.yaml").data.train
    assert [path.read_text() for path in sorted(Path("out").glob(local))] == ["a", "b"]
    assert remote == "gs://bucket/more.jsonl"
    where = "import kithara_lite.cli.main as main; print(main.__file__)"
    found = subprocess.check_output([sys.executable, "-c", where], cwd="out", text=True)
    assert Path(found.strip()).is_relative_to(Path("out").resolve())


def test_the_hub_token_is_fetched_where_the_job_runs(tmp_path):
    assert launch("gke", "--project", "mine", "--hf-secret", "hub") == 0
    (tmp_path / "bin/python").write_text('#!/bin/bash\n[[ $1 == -c ]] && echo "from $3" || echo "$HF_TOKEN"')
    (tmp_path / "bin/python").chmod(0o755)
    printed = subprocess.check_output(["bash", "out/run.sh"], text=True)
    assert printed == "from projects/mine/secrets/hub/versions/latest\n"


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (2, False), (75, True)])
def test_a_slurm_job_requeues_itself_only_when_it_saved_unfinished(monkeypatch, status, requeued):
    assert launch("slurm", "--gpus", "rtx2080:2", "--scratch", "scratch", "--submit") == 0
    directives = {"#SBATCH --gres=gpu:rtx2080:2", "#SBATCH --signal=USR1@300", "#SBATCH --requeue"}
    assert directives <= set(Path("out/job.sbatch").read_text().splitlines())
    monkeypatch.delenv("KITHARA_LITE_CACHE")
    for name, value in {"FAILING": "srun", "STATUS": str(status), "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    assert subprocess.run(["bash", "out/job.sbatch"]).returncode == status
    sbatch, srun, *rest = calls()
    assert (sbatch, srun[-1]) == (["sbatch", "job.sbatch"], str(Path("out/config.yaml").absolute()))
    assert rest == [["scontrol", "requeue", "7"]] * requeued
    assert Path("cache").read_text() == f"{Path('scratch/kithara_lite').absolute()}\n"


@pytest.mark.parametrize(
    ("place", "more", "message"),
    [
        ("tpu-vm", ["output_dir=runs/here"], "output_dir=gs://"),
        ("tpu-vm", ["--nodes", "2"], "--nodes means nothing with --on tpu-vm"),
        ("tpu-vm", ["--name", "a; rm"], "--name is"),
        ("tpu-vm", ["--hf-secret", "hf_" + "x" * 34], "looks like a token"),
        ("queued", ["--slices", "0"], "above zero"),
        ("vertex", ["--tpu", "v4-8"], "v5e and v6e"),
        ("gke", ["data.train=absent.jsonl"], "not on this machine"),
        ("gke", ["model.name=."], "Copy it to gs://"),
        ("slurm", ["--partition", "gpu\ntouch hacked"], "Give one word"),
        ("slurm", ["--time", "4 days"], "Write it as Slurm does"),
        ("slurm", ["--time", "5:00"], "no time to train"),
        ("slurm", ["--to", "."], "files that launch didn't write"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(capsys, place, more, message):
    assert launch(place, *more) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_local_data_set_brings_the_library_that_reads_it():
    Path("saved").mkdir()
    Path("saved/rows.jsonl").write_text("{}")
    for source, is_needed in (("./saved", True), ("./saved/*.jsonl", False)):
        assert launch("gke", f"data.train={source}") == 0
        assert ("datasets" in Path("out/requirements.txt").read_text()) == is_needed


def test_a_shipped_template_is_not_taken_for_a_folder_of_its_name():
    Path("gemma").mkdir()
    assert launch("gke", "data.chat_template=gemma") == 0
    assert load_config("out/config.yaml").data.chat_template == "gemma"


def test_a_preset_that_the_job_could_not_read_is_refused(capsys):
    assert launch("gke", "model.name=gemma2_2b_en") == 2
    assert "neither KerasHub nor a Kaggle login" in capsys.readouterr().err
