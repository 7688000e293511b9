"""Runs a config over the workers of a Ray cluster. Needs the `ray` extra."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kithara_lite.config.loading import load_config
from kithara_lite.config.schema import Config
from kithara_lite.console import warn
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.launch.job import RESTART_SECONDS
from kithara_lite.reporting.events import TrainResult


def train_on_ray(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    workers: int,
    resources_per_worker: Mapping[str, float],
    max_restarts: int = 3,
    wait_minutes: float = 30,
) -> TrainResult:
    """Train on the cluster that `ray.init` joined. When a worker is lost, all start again and resume.

        train_on_ray("run.yaml", workers=4, resources_per_worker={"TPU": 4})

    `wait_minutes` is how long to wait for the cluster to have the resources, at first and after a loss.
    """
    try:
        import ray
    except ImportError as error:
        raise UserError("train_on_ray needs Ray. Run: pip install 'kithara-lite[ray]'") from error
    if workers < 1 or max_restarts < 0:
        raise UserError(
            f"workers must be 1 or more and max_restarts 0 or more, not {workers}, {max_restarts}."
        )
    loaded = load_config(config, overrides)
    if not ray.is_initialized():
        raise UserError('Ray is not connected. Call ray.init(address="auto") first.')
    for restarts in range(max_restarts + 1):
        try:
            result = _attempt(loaded, workers, dict(resources_per_worker), wait_minutes)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, TemporaryError) and restarts < max_restarts:
                warn(f"{cause}\nResuming from the latest checkpoint in {RESTART_SECONDS} seconds.")
                time.sleep(RESTART_SECONDS)
            elif isinstance(cause, UserError):
                raise cause from None
            elif restarts == max_restarts:
                raise
            else:
                warn(f"A worker was lost ({type(cause).__name__}). Resuming from the latest checkpoint.")
        else:
            if result.stop_reason != "signal":  # a signal is how a pre-empted machine says goodbye
                break
    return result


def _attempt(config: Config, workers: int, resources: dict[str, float], wait_minutes: float) -> TrainResult:
    """Each attempt has new processes, because JAX can join a group only once."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group, actors = ray.util.placement_group([resources] * workers), []
    try:
        if not group.wait(60 * wait_minutes):
            raise UserError(
                f"Ray found no room for {workers} workers with {resources} each in {wait_minutes} minutes. "
                f"The cluster has {ray.cluster_resources()}."
            )
        worker = ray.remote(
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            resources={
                name: count for name, count in resources.items() if name not in ("CPU", "GPU", "memory")
            },
        )(_Worker)
        for index in range(workers):
            actors.append(
                worker.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
            )
        coordinator = ray.get(actors[0].free_address.remote())
        running = []
        for index, actor in enumerate(actors):
            joining = {"coordinator": coordinator, "processes": workers, "process_id": index}
            # The hosts of a TPU slice find each other, and are numbered by their place in it.
            distributed = config.distributed.model_copy(update={} if "TPU" in resources else joining)
            running.append(
                actor.train.remote(config.model_copy(update={"distributed": distributed}), os.getcwd())
            )
        pending = running
        while pending:  # in the order that they end, since the others wait for one that has failed
            ended, pending = ray.wait(pending)
            ray.get(ended)
        return ray.get(running[0])
    finally:
        for actor in actors:
            ray.kill(actor)
        ray.util.remove_placement_group(group)


class _Worker:
    def free_address(self) -> str:
        import ray

        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as listener:
            return f"{host}:{listener.getsockname()[1]}"

    def train(self, config: Config, working_folder: str) -> TrainResult:
        from kithara_lite.api.trainer import Trainer

        if os.path.isdir(working_folder):  # relative paths then mean what they do for the caller
            os.chdir(working_folder)
        return Trainer.from_config(config).train()
