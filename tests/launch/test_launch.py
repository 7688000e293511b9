import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from kithara_lite.config.loading import load_config
from tests.support.stand_in_cloud import IMAGE, PLACES, calls, launch


def verbs_of(gcloud_calls):
    return [call[call.index("tpus") + 2] for call in gcloud_calls]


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
    assert verbs_of(calls()) == ["describe", *verbs, "scp", "ssh", "ssh"]
    assert all({"--zone=us-west4-a", "--project=mine"} <= set(call) for call in calls())
    assert all("--worker=all" in call for call in calls()[-3:])
    if verbs:
        flags = {"my-run", "--accelerator-type=v5litepod-16", "--version=v2-alpha-tpuv5-lite", "--spot"}
        assert flags | {"alpha", "--autocheckpoint-enabled"} <= set(calls()[-4])
    with tarfile.open("sent.tgz") as archive:
        assert {"./run.sh", "./config.yaml", "./kithara_lite/__main__.py"} <= set(archive.getnames())


def test_a_queued_resource_is_awaited(monkeypatch):
    monkeypatch.setenv("STATES", "SUSPENDED WAITING_FOR_RESOURCES ACTIVE")
    assert launch("queued", "--slices", "2", "--submit") == 0
    gcloud = [call for call in calls() if call[0] == "gcloud"]
    assert " ".join(verbs_of(gcloud)) == "describe delete create describe describe scp ssh ssh"
    assert {"--node-count=2", "--accelerator-type=v6e-16", "--runtime-version=v2-alpha-tpuv6e"} <= set(
        gcloud[2]
    )
    assert gcloud[2][1] == "alpha" and "--autocheckpoint-enabled" in gcloud[2]
    assert {"--node=all", "--worker=all"} <= set(gcloud[-1])


def test_a_request_that_fails_ends_the_wait(monkeypatch):
    monkeypatch.setenv("STATES", "missing FAILED")
    assert launch("queued", "--submit") == 2
    assert verbs_of(calls()) == ["describe", "create", "describe"]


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
        Path(part, "rows.jsonl").write_text(f'{{"text": "{part}"}}')
    assert launch("gke", 'data.train=["*/rows.jsonl", gs://bucket/more.jsonl]') == 0
    local, remote = load_config("out/config.yaml").data.train
    assert [path.read_text() for path in sorted(Path("out").glob(local))] == [
        '{"text": "a"}',
        '{"text": "b"}',
    ]
    assert remote == "gs://bucket/more.jsonl"
    where = "import kithara_lite.cli.main as main; print(main.__file__)"
    found = subprocess.check_output([sys.executable, "-c", where], cwd="out", text=True)
    assert Path(found.strip()).is_relative_to(Path("out").resolve())


@pytest.mark.parametrize(("more", "timeout"), [([], "2419200s"), (["--time", "9-12"], "820800s")])
def test_vertex_is_told_how_long_the_job_may_run(more, timeout):
    assert launch("vertex", *more) == 0
    assert yaml.safe_load(Path("out/vertex.yaml").read_text())["scheduling"]["timeout"] == timeout


@pytest.mark.parametrize("place", ["tpu-vm", "gke"])
def test_the_hub_token_and_the_wandb_key_are_fetched_where_the_job_runs(place, monkeypatch):
    secrets = ["--hf-secret", "hub", "--wandb-secret", "charts", "report.wandb_project=tides"]
    assert launch(place, "--project", "mine", *secrets) == 0
    monkeypatch.setenv("STATUSES", "0")
    printed = subprocess.check_output(["bash", "out/run.sh"], text=True)
    hub, charts = (f"from projects/mine/secrets/{name}/versions/latest" for name in ("hub", "charts"))
    assert printed.startswith(f"run 1 with {hub} and {charts}\n")
    assert "from projects" not in Path("calls").read_text()
    assert "google-cloud-secret-manager" in Path("out/requirements.txt").read_text()


@pytest.mark.parametrize("place", ["tpu-vm", "vertex"])
@pytest.mark.parametrize(
    ("name", "answer", "goes_on"),
    [
        ("secret=hub", "NOT_FOUND: Secret [hub] not found", False),
        ("gs://bucket", "gs://bucket not found: 404.", False),
        ("secret=hub", "PERMISSION_DENIED", True),
    ],
)
def test_nothing_is_rented_for_a_missing_secret_or_bucket(monkeypatch, place, name, answer, goes_on):
    for variable, value in {"ABSENT_NAME": name, "ABSENT": answer, "STATES": "READY"}.items():
        monkeypatch.setenv(variable, value)
    assert launch(place, "--project", "mine", "--hf-secret", "hub", "--submit") == (0 if goes_on else 2)
    assert bool(calls()) == goes_on


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(0, "", False), (2, "", False), (75, "", True), (75, "99", True), (75, "100", False)],
)
def test_a_slurm_job_requeues_itself_only_when_it_saved_unfinished(monkeypatch, status, restarts, requeued):
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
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
        ("tpu-vm", ["--wandb-secret", "0a" * 20], "looks like a token"),
        ("tpu-vm", ["--wandb-secret", "charts"], "needs --project"),
        ("tpu-vm", ["--tpu", "v5e-8", "--delete-when-done", "output_dir=runs/here"], "output_dir=gs://"),
        ("gke", ["--delete-when-done"], "means nothing with --on gke"),
        ("gke", ["--max-restarts", "-1"], "from 0 to"),
        ("vertex", ["--time", "0"], "no time to train"),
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


def test_a_source_with_templates_of_its_own_travels_with_them():
    Path("data [v2]").mkdir()
    Path("data [v2]/tides.csv").write_text("port,tide\nLeith,high\n")
    source = {"path": "data [v2]/*.csv", "prompt": "{port}:", "completion": " {tide}", "weight": 2}
    assert launch("gke", f"data.train={json.dumps([source])}") == 0
    (carried,) = load_config("out/config.yaml").data.train
    assert (carried.prompt, carried.weight) == ("{port}:", 2)
    assert [path.read_text() for path in Path("out").glob(carried.path)] == ["port,tide\nLeith,high\n"]
    assert "datasets" not in Path("out/requirements.txt").read_text()


def test_a_local_data_set_brings_the_library_that_reads_it():
    Path("saved").mkdir()
    Path("saved/rows.jsonl").write_text('{"text": "hello"}')
    for source, is_needed in (("./saved", True), ("./saved/*.jsonl", False)):
        assert launch("gke", f"data.train={source}") == 0
        assert ("datasets" in Path("out/requirements.txt").read_text()) == is_needed


def test_images_are_carried_with_their_folder_and_never_left_behind(capsys):
    Path("photos").mkdir()
    Path("photos/cat.png").write_bytes(b"")
    Path("photos/metadata.csv").write_text("file_name,text\ncat.png,A cat\n")
    assert launch("gke", "data.train=photos/metadata.csv", "--skip-checks") == 2
    assert "metadata.csv, line 2 names an image on this machine" in capsys.readouterr().err
    assert launch("gke", "data.train=gs://b/rows.csv", "data.image_folder=photos", "--skip-checks") == 2
    assert "image_folder is photos, on this machine" in capsys.readouterr().err
    assert launch("gke", "data.train=photos", "--skip-checks") == 0
    assert list(Path("out").rglob("cat.png")) and "pillow==" in Path("out/requirements.txt").read_text()


@pytest.mark.parametrize("name", ["../outside/cat.png", "{here}/photos/cat.png", "link/cat.png"])
def test_a_folder_whose_images_would_not_arrive_is_refused(name, capsys):
    for folder in ("photos", "outside"):
        Path(folder).mkdir()
        Path(folder, "cat.png").write_bytes(b"")
    Path("photos/link").symlink_to("../outside")
    Path("photos/metadata.csv").write_text(f"file_name,text\ncat.png,A\n{name.format(here=Path.cwd())},B\n")
    assert launch("gke", "data.train=photos", "--skip-checks") == 2
    assert "metadata.csv, line 3 names an image on this machine" in capsys.readouterr().err


def test_a_shipped_template_is_not_taken_for_a_folder_of_its_name():
    Path("gemma").mkdir()
    assert launch("gke", "data.chat_template=gemma") == 0
    assert load_config("out/config.yaml").data.chat_template == "gemma"


def test_a_preset_that_the_job_could_not_read_is_refused(capsys):
    assert launch("gke", "model.name=gemma2_2b_en") == 2
    assert "neither KerasHub nor a Kaggle login" in capsys.readouterr().err
