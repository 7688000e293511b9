"""Programs with images at published sizes, lowered and partitioned for each chip. Nothing is run."""

import json

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from kithara_lite.data.batches.collator import collate
from kithara_lite.inference.features import frozen_pass, image_fields, on_this_host
from kithara_lite.parallel.sharding import ROWS, replicated
from tests.accelerators import checks
from tests.accelerators.cases import FROZEN_TOWERS, IMAGE_PREFILLS, TRAINED_TOWERS
from tests.support.accelerators import lower_generation, partitioned, planned
from tests.support.published_models import SEEING


def step_of(case, folder):
    (folder / "config.json").write_text(json.dumps(SEEING[case.model]))
    return planned(case.target, folder, *case.settings.split())


@pytest.mark.parametrize("case", TRAINED_TOWERS, ids=str)
def test_a_step_with_images_has_its_kernels(case, tmp_path):
    lowered = step_of(case, tmp_path).lower()
    checks.check_kernel_memory(lowered, case.kernels)
    program = partitioned(lowered)
    checks.check_kernels(program, case.kernels)
    if "cudnn_forward" in case.kernels:
        checks.check_no_waits_for_the_host(program)


@pytest.mark.parametrize("case", FROZEN_TOWERS, ids=str)
def test_a_frozen_tower_has_its_kernels_and_no_collective(case, tmp_path):
    """It runs in a thread beside the training step, where a collective could deadlock."""
    decoder = on_this_host(step_of(case, tmp_path).network)
    vision, mesh = decoder.spec.vision, decoder.mesh
    weights = {
        name: jax.ShapeDtypeStruct(info.shape, decoder.dtype, sharding=replicated(mesh))
        for name, info in vision.weights(vision.frozen_stages).items()
    }
    x, places = (
        jax.ShapeDtypeStruct((mesh.size, 256, size), dtype, sharding=NamedSharding(mesh, PartitionSpec(ROWS)))
        for size, dtype in ((vision.merge**2 * vision.patch_values, decoder.dtype), (5, np.int32))
    )
    lowered = frozen_pass.lower(decoder, weights, x, places)
    checks.check_kernel_memory(lowered, case.kernels)
    program = partitioned(lowered)
    checks.check_kernels(program, case.kernels)
    assert program.traffic_bytes == 0


@pytest.mark.parametrize("case", IMAGE_PREFILLS, ids=str)
def test_a_prefill_with_images_has_its_kernels(case, tmp_path, monkeypatch):
    step = step_of(case, tmp_path)

    def with_images(rows, width, distinct, image_tokens):
        batch = collate(rows, width, distinct, image_tokens=distinct or width)
        shape, dtype = image_fields(step.network, distinct or width)["image_inputs"]
        del batch["images"]
        return batch | {"image_inputs": jax.ShapeDtypeStruct((len(rows), *shape), dtype)}

    text_alone = lower_generation(step, "prefill")
    monkeypatch.setattr("kithara_lite.inference.batcher.collate", with_images)
    lowered = lower_generation(step, "prefill")
    assert len(lowered.in_avals[0][2]) > len(text_alone.in_avals[0][2])
    checks.check_kernel_memory(lowered, case.kernels)
    checks.check_kernels(partitioned(lowered), case.kernels)
