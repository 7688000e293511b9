import os
import socket

import jax
import pytest
from jax._src import cloud_tpu_init, hardware_utils

from kithara_lite.config.schema import DistributedConfig
from kithara_lite.errors import UserError
from kithara_lite.parallel import hosts, machine
from tests.support.machines import attach_tpus


@pytest.fixture
def environment(monkeypatch):
    """Sets the variables that describe a machine, and no others. JAX has already started on the CPU."""
    jax.devices()
    for name in list(os.environ):
        if name.startswith(("TPU_", "SLURM_", "MEGASCALE_", "JAX_PLATFORMS", "CUDA_")):
            monkeypatch.delenv(name)
    hosts._check_accelerators.cache_clear()
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


def test_a_plain_process_opens_no_socket(environment, monkeypatch):
    environment(TPU_WORKER_HOSTNAMES="a,b", SLURM_JOB_ID=1, SLURM_NTASKS=4)
    for name in ("socket", "getaddrinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, lambda *_: pytest.fail("The network was used."))
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("A cluster was looked for."))
    assert hosts._joining_arguments(DistributedConfig()) is None
    hosts.start_runtime(DistributedConfig())


def test_without_a_tpu_jax_tells_libtpu_to_skip_the_metadata_server(environment, monkeypatch):
    """`start_runtime` and `doctor` rely on this step of `import jax`. No backend is started here."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: "libtpu.so")
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (0, None))
    assert "TPU_SKIP_MDS_QUERY" not in os.environ
    cloud_tpu_init.cloud_tpu_init()
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"


@pytest.mark.parametrize(
    ("variables", "is_pod"),
    [
        ({}, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": 1}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": 2}, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_SKIP_MDS_QUERY": 1}, False),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, False),
        ({"JAX_PLATFORMS": "cpu"}, False),
    ],
)
def test_a_tpu_machine_joins_a_pod_unless_it_says_it_is_alone(
    environment, monkeypatch, tmp_path, variables, is_pod
):
    attach_tpus(monkeypatch, tmp_path)
    environment(**variables)
    assert machine.may_be_tpu_pod() == is_pod


@pytest.mark.parametrize(
    ("variables", "tasks"),
    [
        ({"SLURM_NTASKS": 4}, 1),
        ({"SLURM_STEP_NUM_TASKS": 1}, 1),
        ({"SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 40000}, 1),
        ({"SLURM_STEP_NUM_TASKS": 4}, 4),
    ],
)
def test_only_the_tasks_of_one_srun_are_joined(environment, variables, tasks):
    environment(**variables)
    assert machine.slurm_tasks() == tasks


@pytest.mark.parametrize(
    ("tasks", "visible", "share"), [(2, "0,1,2,3", []), (4, "0,1,2,3", [2, 3]), (4, "3", [])]
)
def test_slurm_tasks_use_all_of_their_gpus(environment, tasks, visible, share):
    environment(
        SLURM_STEP_NUM_TASKS=tasks, SLURM_STEP_NUM_NODES=2, SLURM_LOCALID=1, CUDA_VISIBLE_DEVICES=visible
    )
    assert machine.slurm_gpu_share() == share


def test_the_cpu_on_a_tpu_machine_is_an_error_unless_it_was_asked_for(
    environment, monkeypatch, tmp_path, capsys
):
    attach_tpus(monkeypatch, tmp_path)
    environment(TPU_WORKER_HOSTNAMES="localhost")
    with pytest.raises(UserError, match="has 4 TPU chips, but JAX runs on the CPU"):
        hosts.start_runtime(DistributedConfig())
    environment(JAX_PLATFORMS="cpu")
    hosts.start_runtime(DistributedConfig())
    assert "JAX_PLATFORMS is set to cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processes": 2}, "coordinator is not set"),
        ({"coordinator": "localhost", "processes": 2, "process_id": 0}, "Write host:port"),
        ({"coordinator": "localhost:1", "processes": 2, "process_id": 2}, "from 0 to 1"),
        ({"coordinator": "localhost:1", "processes": 2, "process_id": 0}, "used before they were joined"),
    ],
)
def test_settings_that_cannot_work_are_refused(environment, settings, message):
    with pytest.raises(UserError, match=message):
        hosts.start_runtime(DistributedConfig.model_construct(**settings))
