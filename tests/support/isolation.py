"""Runs a program where it can reach nothing but itself: in a network namespace with loopback alone."""

import shutil
import subprocess

import pytest

_BRING_UP_LOOPBACK = 'ip link set lo up && exec "$@"'
# With a process namespace too, whatever the program starts ends with it.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


def isolated(*command):
    """The command line that runs `command` so. Skips the test where no namespace can be made."""
    prefix = [*_UNSHARE, "sh", "-c", _BRING_UP_LOOPBACK, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("No network namespace can be made here.")
    return [*prefix, *map(str, command)]
