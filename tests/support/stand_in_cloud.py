"""Stand-ins for the providers' programs, and a command line for each place."""

from pathlib import Path

from kithara_lite.cli.main import main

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
# The folder `bucket` stands for any bucket, and gcloud says ABSENT of a secret or a bucket.
STAND_IN = """#!/bin/bash
if [[ $3 == describe ]]; then
  [[ $* != *${ABSENT_NAME:-none}* ]] || { echo "$ABSENT" >&2; exit 1; }
  exit
fi
{ printf '%s\\t' "${0##*/}" "$@"; echo; } >> "$HOME/calls"
if [[ $4 == describe ]]; then
  states=($STATES)
  state=${states[$(grep -c describe "$HOME/calls") - 1]}
  [[ $state != missing ]] && echo "$state" || exit 1
fi
[[ $4 != scp ]] || cp "$5" "$HOME/sent.tgz"
[[ $0 != */srun ]] || echo "$KITHARA_LITE_CACHE" > "$HOME/cache"
[[ $0 != */${FAILING:-none} ]] || exit "$STATUS"
[[ "$1 $2" != "storage cp" ]] || { mkdir -p "$HOME/${4:5}"; cp "$3" "$HOME/${4:5}"; }
[[ "$1 $2" != "storage ls" ]] || ls "$HOME/${3:5}"
if [[ $0 == */python ]]; then  # ends with the next of STATUSES, and then always with the last
  [[ $1 != -c ]] || { echo "from $3"; exit; }
  statuses=($STATUSES)
  runs=$(grep -c kithara_lite "$HOME/calls")
  echo "run $runs with ${HF_TOKEN:-no token} and ${WANDB_API_KEY:-no key}"
  exit "${statuses[runs - 1]:-${statuses[-1]}}"
fi
"""


def launch(place, *more):
    return main(
        ["launch", "--config", "run.yaml", "--on", place, "--to", "out", BUCKET, *PLACES[place], *more]
    )


def calls():
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    return [line.split("\t")[:-1] for line in lines]
