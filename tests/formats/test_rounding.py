"""An export keeps a small update, as measured on the files that it writes."""

import json
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite import Model
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from tests.support.exports import full_export, lora_export
from tests.support.tiny_models import tiny_model

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """In bfloat16, as models are published, and deep enough that only some layers are sampled."""
    folder = tiny_model(tmp_path_factory.mktemp("base"), "mistral", num_hidden_layers=9)
    tensors = {name: one.astype(ml_dtypes.bfloat16) for name, one in load_file(folder / WEIGHTS).items()}
    save_file(tensors, folder / WEIGHTS)
    return folder


def export_of(base, kind, size):
    """With an update whose numbers are of about this size."""
    if kind == "lora":
        lora = LoraSpec(4, 200 * size, ("v_proj", "up_proj"))
        return lora_export(ModelSource(base), lora, computed_in="bfloat16")
    export, random = full_export(ModelSource(base), computed_in="bfloat16"), np.random.default_rng(0)
    trained = {name: one + random.normal(0, size, one.shape) for name, one in export.trained.items()}
    return replace(export, trained=trained)


def update(folder, base):
    before, after = load_file(base / WEIGHTS), load_file(folder / WEIGHTS)
    [dtype] = {one.dtype.name for one in after.values()}
    assert json.loads((folder / "config.json").read_text())["dtype"] == dtype
    changes = [after[name].astype(float) - before[name].astype(float) for name in sorted(before)]
    return dtype, np.concatenate(changes, axis=None)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_small_update_widens_the_type_unless_one_is_asked_for(base, kind, tmp_path, capsys):
    export = export_of(base, kind, 1e-4)
    export.write_model(tmp_path / "auto", "auto")
    dtype, exact = update(tmp_path / "auto", base)
    assert (dtype, exact[exact != 0].std()) == ("float32", pytest.approx(1e-4, rel=0.2))
    assert "so the weights are in float32" in (tmp_path / "auto/README.md").read_text()
    capsys.readouterr()

    export.write_model(tmp_path / "asked", "bfloat16")
    dtype, rounded = update(tmp_path / "asked", base)
    share, warning = rounded @ exact / (exact @ exact), capsys.readouterr().err
    assert dtype == "bfloat16" and share < 0.6
    assert int(re.search(r"keeps only (\d+)%", warning)[1]) == pytest.approx(100 * share, abs=2)
    assert ("serve the adapter" in warning) == (kind == "lora")


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_large_update_stays_in_the_type_of_the_run(base, kind, tmp_path, capsys):
    export = export_of(base, kind, 3e-3)
    export.write_model(tmp_path / "exact", "float32")
    export.write_model(tmp_path / "auto", "auto")
    (_, exact), (dtype, rounded) = update(tmp_path / "exact", base), update(tmp_path / "auto", base)
    assert dtype == "bfloat16" and rounded @ exact / (exact @ exact) > 0.95
    assert "Rounding" not in "".join(capsys.readouterr())


def test_a_model_s_precision_is_the_type_that_is_tried_first(base, tmp_path):
    model = Model.from_preset(base, lora_rank=2, precision="mixed_bfloat16")
    model.save_in_hf_format(tmp_path / "untrained")
    model.trained = {name: one + 1e-4 for name, one in model.trained.items()}
    model.save_in_hf_format(tmp_path / "trained")
    model.save_in_hf_format(tmp_path / "apart", save_adapters_separately=True)
    types = [update(tmp_path / name, base)[0] for name in ("untrained", "trained", "apart")]
    assert types == ["bfloat16", "float32", "bfloat16"]
