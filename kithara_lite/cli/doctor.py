"""`kithara-lite doctor`: devices, versions, disk space and hub login, and why a TPU is not being used."""

import argparse
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kithara_lite import storage
from kithara_lite.console import format_bytes, say
from kithara_lite.errors import UserError
from kithara_lite.locations import cache_folder
from kithara_lite.parallel import machine
from kithara_lite.planning.hardware import chip_for_device_kind

TAKES_CONFIG = False
_PACKAGES = ("kithara-lite", "jax", "jaxlib", "libtpu", "keras", "orbax-checkpoint", "transformers", "gcsfs")
_LITTLE_SPACE = 20 * 2**30
_PATIENCE_SECONDS = 90
_LIST_DEVICES = (
    "import jax, json; print(json.dumps({'platform': jax.default_backend(), 'count': jax.device_count(), "
    "'kind': jax.devices()[0].device_kind, 'hosts': jax.process_count()}))"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with status 1 if it finds a problem. On a pod, run it on all workers at once."
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="hold the kernels, the mesh and checkpoints against plain float32; takes about two minutes",
    )
    parser.add_argument("--folder", help="where the self-test saves; on a pod, one that all hosts share")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    installed = {name: machine.installed_version(name) for name in _PACKAGES}
    versions = {"python": platform.python_version()} | installed
    listed = ", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items())
    if args.self_test:
        return _self_test(f"Versions: {listed}", args.folder)
    if args.folder is not None:
        raise UserError("--folder is where the self-test saves. Add --self-test, or leave it out.")
    say(f"Versions: {listed}")
    return _examine(versions)


def _self_test(versions: str, folder: str | None) -> Iterator[dict[str, Any]]:
    from kithara_lite.self_test.table import self_test

    counts = dict.fromkeys(("passed", "skipped", "failed"), 0)
    for row in self_test(versions, folder):
        counts[row.status] += 1
        yield vars(row)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    say(f"\n{summary}.", style="red" if counts["failed"] else "green")
    if counts["failed"]:
        raise SystemExit(1)


def _examine(versions: dict[str, str | None]) -> Iterator[dict[str, Any]]:
    from huggingface_hub import constants, get_token

    devices, problem = _devices()
    if devices:
        say(f"Devices: {devices['count']} x {devices['kind']}, hosts: {devices['hosts']}")
        if chip := chip_for_device_kind(devices["kind"]):
            devices["chips"] = devices["count"] // chip.devices
            memory = format_bytes(chip.hbm_bytes)
            say(f"That is {devices['chips']} {chip.generation} chip(s), with {memory} a device.")
    folders = {"runs": Path.cwd(), "cache": cache_folder(), "models": Path(constants.HF_HUB_CACHE)}
    free = {purpose: storage.free_bytes(folder) for purpose, folder in folders.items()}
    for purpose, folder in folders.items():
        remark = " That is little: an 8B model alone is 15 GiB." if free[purpose] < _LITTLE_SPACE else ""
        say(f"Disk for {purpose}: {format_bytes(free[purpose])} free at {folder}.{remark}")
    has_token = get_token() is not None
    say("Hub login: " + ("a token is set." if has_token else "none. Gated models need: hf auth login"))
    say(f"Problem: {problem}" if problem else "No problem found.", style="red" if problem else "green")
    yield {
        "versions": versions,
        "devices": devices,
        "free_bytes": free,
        "hub_token": has_token,
        "problem": problem,
    }
    if problem:
        raise SystemExit(1)


def _devices() -> tuple[dict[str, Any] | None, str | None]:
    """What JAX finds, and what is wrong with that. A child asks, because asking can hang or crash."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", _LIST_DEVICES], capture_output=True, text=True, timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None, f"JAX listed no devices in {_PATIENCE_SECONDS} seconds. {machine.why_no_accelerator()}"
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        return None, f"JAX could not start its devices: {last_line}\n{machine.why_no_accelerator()}"
    devices = json.loads(child.stdout.splitlines()[-1])
    if problem := machine.unused_accelerator(devices["platform"]):
        return devices, problem
    if os.environ.get("KERAS_BACKEND", "jax") != "jax":
        return devices, f"KERAS_BACKEND is {os.environ['KERAS_BACKEND']}. Unset it, or set it to jax."
    return devices, None
