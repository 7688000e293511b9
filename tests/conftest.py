"""Every test runs on 8 forced host devices, and keeps libtpu from looking for a cloud."""

import gc
import os
from importlib.metadata import version

import pytest

# Most of the tests' time is compiling tiny models, which XLA's older emitters do in about half the time. XLA
# aborts on a flag that it doesn't know, so this is only for a version that has it.
_FASTER = "--xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",  # tests/reference/test_real_model.py has them all
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",  # recording pytest's deep stack slows lowering
    XLA_FLAGS=_FASTER,
    KERAS_BACKEND="jax",
    TPU_SKIP_MDS_QUERY="true",
    TPU_LOG_DIR="disabled",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
)
gc.set_threshold(100_000)  # tracing makes many short-lived objects, and each collection walks JAX's caches


@pytest.fixture(autouse=True)
def retries_without_waiting(monkeypatch):
    monkeypatch.setattr("kithara_lite.storage.RETRY_SECONDS", 0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole test run, so that tests share compiled programs and leave the user's alone."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["KITHARA_LITE_CACHE"] = str(shared_by_workers / "cache")
