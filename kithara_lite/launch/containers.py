"""A Vertex AI custom job and a GKE JobSet. Both run an image that Cloud Build makes from the bundle."""

import shlex
from typing import Any

import yaml

from kithara_lite.errors import UserError
from kithara_lite.launch.job import Bundle, Job, limit_seconds, shell_script
from kithara_lite.launch.payload import PYTHON_VERSION, cloud_checks, payload, run_once, run_with_restarts

_DOCKERFILE = f"""\
FROM python:{PYTHON_VERSION}-slim
WORKDIR /job
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY . .
ENTRYPOINT ["bash", "/job/run.sh"]
"""
_SPOT = "cloud.google.com/gke-spot"
_VERTEX_TIME = "28-0"  # unless it is told, Vertex AI ends a job after 7 days
_USER_ERROR_STATUS = 2


def vertex_job(job: Job) -> Bundle:
    assert job.tpu
    if job.tpu.generation not in ("v5e", "v6e"):
        raise UserError(
            f"Vertex AI trains on v5e and v6e, not on {job.tpu.generation}. Try --on queued or gke."
        )
    pool = {
        "machineSpec": {"machineType": job.tpu.machine_type, "tpuTopology": job.tpu.topology},
        "replicaCount": 1,  # one slice, however many hosts it has
        "containerSpec": {"imageUri": job.image},
    }
    if not (seconds := limit_seconds(job.time or _VERTEX_TIME)):
        raise UserError(f"--time {job.time} leaves no time to train. Ask for more.")
    scheduling = {"restartJobOnWorkerRestart": True, "timeout": f"{seconds}s"}
    spec: dict[str, Any] = {"workerPoolSpecs": [pool], "scheduling": scheduling}
    if job.service_account:
        spec["serviceAccount"] = job.service_account
    create = ["gcloud", "ai", "custom-jobs", "create", f"--region={job.region}", f"--display-name={job.name}"]
    create += ["--config=vertex.yaml", *job.project_flags]
    # Vertex AI takes status 75 as final, so the container starts the run again by itself.
    return _bundle(job, run_with_restarts(job), "vertex.yaml", spec, create)


def gke_jobset(job: Job) -> Bundle:
    assert job.tpu
    # A mistake in the config or the data ends the JobSet. Any other failure restarts it, and it resumes.
    mistake = {"containerName": "train", "operator": "In", "values": [_USER_ERROR_STATUS]}
    one_slice = {
        "completionMode": "Indexed",
        "completions": job.tpu.hosts,
        "parallelism": job.tpu.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": mistake}]},
        "template": {"spec": _pod(job)},
    }
    give_up = {"name": "mistake", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}
    jobset = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": job.name,
            "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"},
        },
        "spec": {
            "failurePolicy": {
                "maxRestarts": job.max_restarts,
                "restartStrategy": "BlockingRecreate",  # the old pods finish saving before new ones start
                "rules": [give_up],
            },
            "replicatedJobs": [{"name": "slice", "replicas": job.slices, "template": {"spec": one_slice}}],
        },
    }
    return _bundle(job, run_once(job), "jobset.yaml", jobset, ["kubectl", "apply", "-f", "jobset.yaml"])


def _pod(job: Job) -> dict[str, Any]:
    assert job.tpu
    nodes = {
        "cloud.google.com/gke-tpu-accelerator": job.tpu.chip.gke_accelerator,
        "cloud.google.com/gke-tpu-topology": job.tpu.topology,
    }
    container = {
        "name": "train",
        "image": job.image,
        "imagePullPolicy": "Always",  # each launch builds the image again under the same name
        "ports": [{"containerPort": 8471}, {"containerPort": 8080}],  # within a slice, and between slices
        "resources": {"limits": {"google.com/tpu": job.tpu.chips_per_host}},
    }
    pod: dict[str, Any] = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": job.grace_seconds,
        "nodeSelector": nodes,
        "containers": [container],
    }
    if job.spot:
        pod["nodeSelector"] = nodes | {_SPOT: "true"}
        pod["tolerations"] = [{"key": _SPOT, "operator": "Equal", "value": "true", "effect": "NoSchedule"}]
    if job.service_account:
        pod["serviceAccountName"] = job.service_account
    return pod


def _bundle(job: Job, run: str, file_name: str, spec: dict[str, Any], submit: list[str]) -> Bundle:
    bundle = payload(job)
    build = ["gcloud", "builds", "submit", ".", f"--tag={job.image}", *job.project_flags]
    bundle.texts |= {"Dockerfile": _DOCKERFILE, "run.sh": run}
    bundle.texts[file_name] = yaml.safe_dump(spec, sort_keys=False)
    bundle.texts["submit.sh"] = shell_script(*cloud_checks(job), shlex.join(build), shlex.join(submit))
    return bundle
