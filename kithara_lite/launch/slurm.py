"""A Slurm job that is signalled before its time limit, saves, and puts itself back in the queue."""

import os
import shlex
import sys

from kithara_lite.config.loading import dump_config
from kithara_lite.errors import UserError
from kithara_lite.launch.job import Bundle, Job, limit_seconds, shell_script

# HF_HOME stays where it is, since the hub's login is kept there.
_CACHES = """\
if [[ $scratch ]]; then
  export KITHARA_LITE_CACHE=${KITHARA_LITE_CACHE:-$scratch/kithara_lite}
  if [[ -z $HF_HOME ]]; then
    export HF_HUB_CACHE=${HF_HUB_CACHE:-$scratch/huggingface/hub}
    export HF_XET_CACHE=${HF_XET_CACHE:-$scratch/huggingface/xet}
    export HF_DATASETS_CACHE=${HF_DATASETS_CACHE:-$scratch/huggingface/datasets}
  fi
else
  echo "There is no SCRATCH and no --scratch, so models and caches go in your home folder." >&2
fi"""

_REQUEUE = """\
status=$?
# 75 means "run again". After scancel or pre-emption, what happens next is up to Slurm.
if [[ $status == 75 && -z $terminated ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "The job has restarted $max_restarts times, which is its limit. Run submit.sh to go on." >&2
  fi
fi
exit "$status"
"""


def slurm_job(job: Job, folder: str) -> Bundle:
    """The job runs with this Python, in this working folder, so relative paths keep their meaning."""
    assert job.time
    # Slurm may signal a minute early, and a job needs time to start before it can save anything.
    if limit_seconds(job.time) < job.grace_seconds + 120:
        raise UserError(
            f"--time {job.time} leaves no time to train before the signal, which comes {job.grace_seconds} "
            "seconds before the end. Ask for more time, or lower --grace-seconds."
        )
    directives = {
        "job-name": job.name,
        "partition": job.partition,
        "account": job.account,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "gres": job.gpus and f"gpu:{job.gpus}",
        "cpus-per-task": job.cpus,
        "mem": job.memory,
        "time": job.time,
        "signal": f"USR1@{job.grace_seconds}",
        "output": "slurm-%j.log",
        "open-mode": "append",
    }
    srun = ["srun", f"--cpus-per-task={job.cpus}"] if job.cpus else ["srun"]  # Slurm 22 doesn't pass it on
    train = [sys.executable, "-u", "-m", "kithara_lite", "train", "--config", f"{folder}/config.yaml"]
    scratch = shlex.quote(os.path.abspath(os.path.expanduser(job.scratch))) if job.scratch else "$SCRATCH"
    script = [
        "#!/bin/bash",
        *(f"#SBATCH --{name}={value}" for name, value in directives.items() if value),
        "#SBATCH --requeue",
        f"cd {shlex.quote(os.getcwd())} || exit",
        f"scratch={scratch}",
        _CACHES,
        f"terminated= max_restarts={job.max_restarts}",
        "trap terminated=yes TERM  # outlive the signal, so that the run has time to save",
        shlex.join([*srun, *train]),
        _REQUEUE,
    ]
    texts = {"job.sbatch": "\n".join(script), "submit.sh": shell_script("sbatch job.sbatch")}
    return Bundle(texts | {"config.yaml": dump_config(job.config)})
