"""run.sh: what each cloud machine runs. It fetches secrets, trains, and runs again when that may help."""

import shlex

from kithara_lite.launch.job import RESTART_SECONDS, Job, shell_script

_READ_SECRET = (
    "import sys; from google.cloud.secretmanager import SecretManagerServiceClient as Client; "
    "print(Client().access_secret_version(name=sys.argv[1]).payload.data.decode().strip())"
)
_TRAIN = "exec python -u -m kithara_lite train --config config.yaml"

# A host aborts when another is lost or never joins. The other may be starting again, or gone for good,
# which costs minutes to find out each time. So aborts have a small allowance of their own.
_RESTARTS = """\
stopped= child=
trap 'stopped=yes; kill -TERM $child 2>/dev/null || true' TERM INT
await() {  # in the background, or the trap would run only once the command had ended
  "$@" &
  child=$!
  while wait $child && status=0 || status=$?; kill -0 $child 2>/dev/null; do :; done  # a signal ends `wait`
}
while true; do
  await train
  [[ -z $stopped ]] || exit "$status"
  case $status in
    75) ;;  # the run saved and paused, or met an error that may pass
    134) ((aborts_left-- > 0)) || break ;;
    *) break ;;
  esac
  ((restarts_left-- > 0)) || break
  echo "The run ended with status $status. Starting it again in $pause seconds."
  await sleep "$pause"
  [[ -z $stopped ]] || exit 75
done
echo "The job has ended, with status $status."\
"""
_MOST_ABORTS = 3


def run_once(job: Job) -> str:
    """For a scheduler that restarts all the hosts itself."""
    return shell_script(*_attempt(job))


def run_with_restarts(job: Job, *at_the_end: str) -> str:
    """`at_the_end` runs when no restart will follow, unless the script was told to stop."""
    return shell_script(
        "train() {",
        *(f"  {line}" for line in _attempt(job)),
        "}",
        f"restarts_left={job.max_restarts} aborts_left={_MOST_ABORTS if job.hosts > 1 else 0}",
        f"pause={RESTART_SECONDS}",
        _RESTARTS,
        *at_the_end,
        'exit "$status"',
    )


def _attempt(job: Job) -> list[str]:
    lines = []
    for variable, name in job.secrets.items():
        read = ["python", "-c", _READ_SECRET, f"projects/{job.project}/secrets/{name}/versions/latest"]
        lines += [f"{variable}=$({shlex.join(read)})", f"export {variable}"]
    return [*lines, _TRAIN]
