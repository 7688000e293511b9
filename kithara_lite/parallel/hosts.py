"""Multi-host runs: joining the processes at start-up, and agreeing on values and errors afterwards.

Values go through the coordinator's key-value store, so they never queue behind work on the devices.
Every host must make the same calls in the same order, from one thread.
"""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import distributed, xla_bridge  # JAX has no public handle on the store; Orbax does the same

from kithara_lite.config.schema import DistributedConfig
from kithara_lite.console import console, say, warn
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.parallel import machine

# Together these end the other hosts within two minutes of one that dies or leaves early.
_HEARTBEAT_TIMEOUT_SECONDS = 45
_SHUTDOWN_TIMEOUT_SECONDS = 60
# A host may be hours behind while it writes an export. Heartbeats notice a dead one long before this.
_PATIENCE_MS = 24 * 3600 * 1000
_rounds = itertools.count()


def start_runtime(config: DistributedConfig) -> None:
    """Join the run's other processes, and check the accelerators. Call it before any use of a device."""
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


def gather_from_hosts(value: Any) -> list[Any]:
    """Every host's JSON value, in host order. Returns once all hosts have called it."""
    if jax.process_count() == 1:
        return [value]
    client, this_round = distributed.global_state.client, next(_rounds)
    assert client is not None
    client.key_value_set(f"kithara/{this_round}/{jax.process_index():06}", json.dumps(value))
    client.wait_at_barrier("kithara", _PATIENCE_MS)
    if jax.process_index() == 0:
        client.key_value_delete(f"kithara/{this_round - 1}/")  # whoever passed the barrier has read it
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"kithara/{this_round}/"))]


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every host the UserError that the block raised on any, so that none is left waiting."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = error
    reports = gather_from_hosts(failure and [str(failure), isinstance(failure, TemporaryError)])
    if failures := [(host, *report) for host, report in enumerate(reports) if report]:
        # All exit alike, or a launcher would restart some. A lasting failure outweighs a passing one.
        host, message, may_pass = min(failures, key=lambda one: one[2])
        if failure and isinstance(failure, TemporaryError) == may_pass:
            raise failure
        raise (TemporaryError if may_pass else UserError)(f"On host {host}: {message}")


def from_first_host(function: Callable[[], Any]) -> Any:
    """Call a function on host 0 alone, and give every host its JSON result or its UserError."""
    with failing_together():
        result = function() if jax.process_index() == 0 else None
    return gather_from_hosts(result)[0]
