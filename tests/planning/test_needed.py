from types import SimpleNamespace

import numpy as np
import pytest

from kithara_lite.config.schema import LoraConfig
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.families import spec_from_config
from kithara_lite.planning.fitting import needed_flops_per_token
from kithara_lite.reporting.events import RunInfo, TrainResult
from kithara_lite.run.summary import with_speed

SIZES = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 8, "num_hidden_layers": 3, "vocab_size": 100, "sliding_window": 5}


@pytest.mark.parametrize(("has_lora", "reference_passes"), [(False, 0), (True, 0), (True, 1)])
def test_needed_work_is_that_of_a_count_token_by_token(has_lora, reference_passes):
    spec, lengths, trained = spec_from_config({"model_type": "mistral", **SIZES}), [3, 9, 20], [1, 4, 2]
    lora = spec.lora_spec(LoraConfig()) if has_lora else None
    columns = {"length": np.array(lengths)[:, None], "trained": np.array(trained)[:, None]}
    found = needed_flops_per_token(
        Decoder(spec, lora, None, "float32", None), SimpleNamespace(column=columns.get), reference_passes
    )
    matrices = 3 * 16 * (32 + 16 + 16 + 32 + 3 * 40)
    products = 2 * (sum(lengths) * matrices + sum(trained) * 100 * 16)
    attention = sum(3 * 2 * 2 * 32 * min(place + 1, 5) for length in lengths for place in range(length))
    total = (2 if has_lora else 3) * products + 3 * attention + reference_passes * (products + attention)
    assert found == pytest.approx(total / sum(lengths))


def test_the_measured_speed_leaves_out_earlier_calls_and_pauses():
    ends = [100, 200, 260, 262, 264, 294, 296]
    history = [{"step": n, "loss": 1.0, "seconds": end, "tokens": 50 * n} for n, end in enumerate(ends, 1)]
    result, run = TrainResult(7, "finished", history), RunInfo(2, 7, {}, [], 4.0, 400.0, 1.5)
    timed = with_speed(result, run)
    assert (timed.step_seconds, timed.planned_step_seconds, timed.mfu) == (2, 1.5, 0.25)
    assert with_speed(result, RunInfo(2, 7, {}, [], 4.0)).mfu is None
