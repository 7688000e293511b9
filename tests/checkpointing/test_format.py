import dataclasses

from kithara_lite.checkpointing.files import flatten, run_notes
from kithara_lite.training.history import Tally
from kithara_lite.training.state import LossScale, TrainState


def test_the_stored_names_are_those_of_version_one():
    assert flatten(TrainState(0, {"a.b": 1}, ({"mu": 2},), LossScale(3, 4), 5)) == {
        "step": 0,
        "weights.a.b": 1,
        "optimizer.0.mu": 2,
        "loss_scale.value": 3,
        "loss_scale.calm_steps": 4,
        "skipped_in_a_row": 5,
    }
    tally = Tally(1, 2, 3.0, 4, 5.0, 6, ["7"])
    notes = run_notes({}, dataclasses.asdict(tally), 9, {})
    assert list(notes) == ["identity", "tally", "last_step", "diverged", "model"]
    assert notes["tally"] == {
        "step": 1,
        "tokens": 2,
        "seconds": 3.0,
        "evaluated_step": 4,
        "best_eval_loss": 5.0,
        "evaluations_since_best": 6,
        "answers_before": ["7"],
    }
    assert Tally(**notes["tally"]) == tally
