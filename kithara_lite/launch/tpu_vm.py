"""TPU VMs, created directly or through the queue. Running submit.sh again replaces a pre-empted one."""

import shlex

from kithara_lite.launch.job import Bundle, Job, shell_script
from kithara_lite.launch.payload import DATA_FOLDER, PYTHON_VERSION, cloud_checks, payload, run_with_restarts
from kithara_lite.planning.hardware import AUTOCHECKPOINT, create_command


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
    request += [AUTOCHECKPOINT, *["--spot"] * job.spot, *_identity(job)]
    describe = _gcloud(job, "queued-resources describe", "--format=value(state.state)")
    acquire = [
        f"state=$({describe} 2>/dev/null || true)",
        "if [[ $state == SUSPENDED || $state == FAILED ]]; then",
        f"  {_gcloud(job, 'queued-resources delete', '--quiet')}",
        "  state=",
        "fi",
        f"[[ $state ]] || {_gcloud(job, 'queued-resources create', *request, alpha=True)}",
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
    bundle = payload(job, disk_lasts=job.hosts == 1 and not job.spot and not job.delete_when_done)
    delete = _gcloud(job, f"{group} delete", *(["--force"] if group == "queued-resources" else []))
    bundle.texts["run.sh"] = run_with_restarts(job, *(_deletion(job, delete) if job.delete_when_done else []))
    bundle.texts["setup.sh"] = shell_script(
        "python3 -m pip install --quiet --user uv",
        f"python3 -m uv venv --allow-existing --python {PYTHON_VERSION} .venv",
        "python3 -m uv pip install --quiet --python .venv/bin/python -r requirements.txt",
    )
    home = f"kithara/{job.name}"
    running = "This job is still running. To replace it, first run on every worker: pkill -xf 'bash run.sh'"
    unpack = " && ".join(
        [
            f"mkdir -p {home} && cd {home}",
            f'{{ flock -n run.lock true || {{ echo "{running}"; exit 1; }}; }}',
            f"rm -rf {DATA_FOLDER}",  # or a glob would find an earlier launch's data too
            f"tar -xzf ~/{job.name}.tgz && bash setup.sh",
        ]
    )
    run = "nohup flock -n --no-fork run.lock bash run.sh >>train.log 2>&1 </dev/null"
    start = f"cd {home} && . .venv/bin/activate && {{ {run} & }}"
    copy = shlex.join([f"{job.name}:{job.name}.tgz", f"--zone={job.zone}", *job.project_flags, *everywhere])
    watch = _gcloud(job, f"{group} ssh", *everywhere, f"--command=tail -f {home}/train.log")
    billed = shlex.quote(f"The TPU is billed until it is deleted. To do that now:\n  {delete}")
    bundle.texts["submit.sh"] = shell_script(
        *cloud_checks(job),
        *acquire,
        f"billed={billed}",
        "archive=$(mktemp)",
        """trap 'rm -f "$archive"; echo "$billed"' EXIT""",
        *["date -u +%Y%m%d-%H%M%S >submitted_at"] * job.delete_when_done,
        'tar -czf "$archive" .',
        f'gcloud compute tpus {group} scp "$archive" {copy}',
        _gcloud(job, f"{group} ssh", *everywhere, f"--command={unpack}"),
        _gcloud(job, f"{group} ssh", *everywhere, f"--command={start}"),
        "cat <<'END'",
        f"Started. Watch it with:\n  {watch}",
        *["The TPU deletes itself when the job has ended."] * job.delete_when_done,
        "END",
    )
    return bundle


def _deletion(job: Job, delete: str) -> list[str]:
    """Each host copies its log when its run is over. So whoever finds them all knows that nothing is left."""
    logs = shlex.quote(f"{str(job.config.output_dir).rstrip('/')}/logs")
    return [
        f"logs={logs}/$(<submitted_at)",
        """trap 'echo "The TPU was not deleted, and is still billed."' ERR""",
        "cp train.log ended.log  # gcloud's own output makes train.log grow",
        'gcloud storage cp ended.log "$logs/$HOSTNAME.log"',
        'copied=$(gcloud storage ls "$logs/" | grep -c "[.]log$")',
        f"if ((copied >= {job.hosts})); then",
        f"  {delete} --async --quiet",
        "fi",
    ]


def _gcloud(job: Job, verb: str, *flags: str, alpha: bool = False) -> str:
    command = ["gcloud", *["alpha"] * alpha, "compute", "tpus", *verb.split(), job.name, f"--zone={job.zone}"]
    return shlex.join([*command, *job.project_flags, *flags])


def _identity(job: Job) -> list[str]:
    return [f"--service-account={job.service_account}"] if job.service_account else []
