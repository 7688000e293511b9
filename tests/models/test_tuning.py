from types import SimpleNamespace

import numpy as np

from kithara_lite.models.tuning import tuning_for

SCRATCH = "xla_tpu_scoped_vmem_limit_kib"


def options(kind, fsdp=1, context=1, is_wide=True, positions=2048):
    device = SimpleNamespace(device_kind=kind)
    mesh = SimpleNamespace(shape={"fsdp": fsdp, "expert": 1, "context": context}, devices=np.array([device]))
    return tuning_for(mesh).compiler_options(mesh, is_wide, positions)


def test_devices_without_a_tuning_get_no_option():
    assert options("cpu", fsdp=8) == options("NVIDIA H100", fsdp=8) == options("TPU v4", fsdp=8) == {}


def test_scratch_memory_follows_the_chip_the_width_and_the_length():
    assert options("TPU v5 lite", fsdp=4, positions=8192) == {SCRATCH: 32768}
    assert options("TPU v6 lite") == {SCRATCH: 65536}
    assert options("TPU v6 lite", positions=8192) == {SCRATCH: 98304}
    assert options("TPU v6 lite", is_wide=False, positions=8192) == {}


def test_v6e_offloads_collectives_wherever_weights_are_split_and_never_fuses_them():
    found = options("TPU v6 lite", fsdp=8)
    assert found["xla_tpu_enable_sparse_core_collective_offload_all_gather"] == "true"
    assert found == options("TPU v6 lite", context=8)
    assert not any("async_collective_fusion" in name for name in found)
