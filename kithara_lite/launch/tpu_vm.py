"""TPU VMs, created directly or through the queue. Running submit.sh again replaces a pre-empted one."""

import shlex

from kithara_lite.launch.job import Bundle, Job, shell_script
from kithara_lite.launch.payload import DATA_FOLDER, PYTHON_VERSION, payload
from kithara_lite.planning.hardware import create_command


def tpu_vm(job: Job) -> Bundle:
    assert job.tpu and job.zone
    create = [*create_command(job.tpu, job.name, job.zone, job.spot), *job.project_flags, *_identity(job)]
    acquire = [
        f"state=$({_gcloud(job, 'tpu-vm describe', '--format=value(state)')} 2>/dev/null || true)",
        "if [[ $state == PREEMPTED ]]; then",
        f"  {_gcloud(job, 'tpu-vm delete', '--quiet')}",
        "  state=",
        "fi",
        f"[[ $state ]] || {shlex.join(create)}",
    ]
    return _bundle(job, "tpu-vm", acquire, ["--worker=all"])


def queued_resource(job: Job) -> Bundle:
    assert job.tpu
    request = [f"--accelerator-type={job.tpu.name}", f"--runtime-version={job.tpu.runtime_version}"]
    request.append(f"--node-id={job.name}" if job.slices == 1 else f"--node-count={job.slices}")
    request += ["--spot"] * job.spot + _identity(job)
    describe = _gcloud(job, "queued-resources describe", "--format=value(state.state)")
    acquire = [
        f"state=$({describe} 2>/dev/null || true)",
        "if [[ $state == SUSPENDED || $state == FAILED ]]; then",
        f"  {_gcloud(job, 'queued-resources delete', '--quiet')}",
        "  state=",
        "fi",
        f"[[ $state ]] || {_gcloud(job, 'queued-resources create', *request)}",
        "while true; do",
        f"  state=$({describe})",
        '  echo "The request is $state."',
        "  case $state in",
        "    ACTIVE) break ;;",
        "    FAILED | SUSPENDED) exit 1 ;;",
        "  esac",
        "  sleep 30",
        "done",
    ]
    return _bundle(job, "queued-resources", acquire, ["--node=all", "--worker=all"])


def _bundle(job: Job, group: str, acquire: list[str], everywhere: list[str]) -> Bundle:
    assert job.tpu
    bundle = payload(job, disk_lasts=job.tpu.hosts * job.slices == 1 and not job.spot)
    bundle.texts["setup.sh"] = shell_script(
        "python3 -m pip install --quiet --user uv",
        f"python3 -m uv venv --allow-existing --python {PYTHON_VERSION} .venv",
        "python3 -m uv pip install --quiet --python .venv/bin/python -r requirements.txt",
    )
    home = f"kithara/{job.name}"
    # An earlier launch's data goes first, or a glob would find it too.
    unpack = (
        f"mkdir -p {home} && cd {home} && rm -rf {DATA_FOLDER} && tar -xzf ~/{job.name}.tgz && bash setup.sh"
    )
    start = f"cd {home} && . .venv/bin/activate && {{ nohup bash run.sh >>train.log 2>&1 </dev/null & }}"
    copy = shlex.join([f"{job.name}:{job.name}.tgz", f"--zone={job.zone}", *job.project_flags, *everywhere])
    watch = _gcloud(job, f"{group} ssh", *everywhere, f"--command=tail -f {home}/train.log")
    delete = _gcloud(job, f"{group} delete", *(["--force"] if group == "queued-resources" else []))
    bundle.texts["submit.sh"] = shell_script(
        *acquire,
        "archive=$(mktemp)",
        """trap 'rm -f "$archive"' EXIT""",
        'tar -czf "$archive" .',
        f'gcloud compute tpus {group} scp "$archive" {copy}',
        _gcloud(job, f"{group} ssh", *everywhere, f"--command={unpack}"),
        _gcloud(job, f"{group} ssh", *everywhere, f"--command={start}"),
        "cat <<'END'",
        f"Started. Watch it with:\n  {watch}",
        f"The TPU is billed until you delete it:\n  {delete}",
        "END",
    )
    return bundle


def _gcloud(job: Job, verb: str, *flags: str) -> str:
    command = ["gcloud", "compute", "tpus", *verb.split(), job.name, f"--zone={job.zone}"]
    return shlex.join([*command, *job.project_flags, *flags])


def _identity(job: Job) -> list[str]:
    return [f"--service-account={job.service_account}"] if job.service_account else []
