"""Joins this process to the others of its run, and checks that it got the machine's accelerators."""

import functools
import os
from typing import Any

import jax
from jax._src import xla_bridge

from kithara_lite.config.schema import DistributedConfig
from kithara_lite.console import console, say, warn
from kithara_lite.errors import UserError
from kithara_lite.parallel import machine

# Together these end the other hosts within two minutes of one that dies or leaves early.
_HEARTBEAT_TIMEOUT_SECONDS = 45
_SHUTDOWN_TIMEOUT_SECONDS = 60


def start_runtime(config: DistributedConfig) -> None:
    """Call before any use of a device. Calling it again does nothing."""
    arguments = None if jax.distributed.is_initialized() else _joining_arguments(config)
    if arguments is not None and not xla_bridge.backends_are_initialized():
        say(f"Joining the run's processes. All must start within {config.timeout_seconds} seconds.")
        # The service would swallow SIGTERM, which training handles itself.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            **arguments,
            initialization_timeout=config.timeout_seconds,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
        )
    elif arguments or (arguments is not None and jax.process_count() > 1):
        raise UserError(
            "This run has several processes, but JAX was used before they were joined. "
            "Call jax.distributed.initialize() before anything that makes an array or lists devices."
        )
    _check_accelerators()
    if jax.process_index() > 0:
        console.quiet = True


def _joining_arguments(config: DistributedConfig) -> dict[str, Any] | None:
    """What `jax.distributed.initialize` needs to be told, or None for a single process."""
    if (config.coordinator, config.processes, config.process_id) != (None, None, None):
        return _explicit_arguments(config)
    if machine.slurm_tasks() > 1:
        return {"cluster_detection_method": "slurm", "local_device_ids": machine.slurm_gpu_share()}
    return {} if machine.may_be_tpu_pod() else None


def _explicit_arguments(config: DistributedConfig) -> dict[str, Any] | None:
    if config.processes == 1 and not config.process_id:
        return None
    if config.coordinator is None or config.processes is None or config.process_id is None:
        missing = [key for key in ("coordinator", "processes", "process_id") if getattr(config, key) is None]
        raise UserError(
            f"distributed.{missing[0]} is not set. Set coordinator, processes and process_id together, "
            "or none of them on a TPU pod or under Slurm."
        )
    host, _, port = config.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(
            f"distributed.coordinator is {config.coordinator!r}. Write host:port, as in node1:8476."
        )
    if config.process_id >= config.processes:
        raise UserError(
            f"distributed.process_id is {config.process_id}, but {config.processes} processes are "
            f"numbered from 0 to {config.processes - 1}."
        )
    return {
        "coordinator_address": config.coordinator,
        "num_processes": config.processes,
        "process_id": config.process_id,
        "cluster_detection_method": "deactivate",
        # A run that lives on one machine shouldn't listen to the network.
        "coordinator_bind_address": config.coordinator if host in ("localhost", "127.0.0.1") else None,
    }


@functools.cache
def _check_accelerators() -> None:
    try:
        platform = jax.default_backend()
    except RuntimeError as error:
        raise UserError(
            f"JAX could not start its devices: {error}\n{machine.why_no_accelerator()}"
        ) from error
    if not (problem := machine.unused_accelerator(platform)):
        return
    if machine.attached_tpu_chips() and not os.environ.get("JAX_PLATFORMS", "").startswith("cpu"):
        raise UserError(f"{problem}\nTo use the CPU on purpose, set JAX_PLATFORMS=cpu.")
    warn(problem)
