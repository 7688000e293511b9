"""Records for testing reporting without training."""

from kithara_lite.reporting.events import RunInfo


def run_info(first_step=0, last_step=10, **more):
    return RunInfo(first_step, last_step, {"Devices": "4 x TPU v5e"}, ["90 examples"], **more)


def update(step, **changes):
    """Each update takes 2 s and 1,000 tokens, after a slow start."""
    record = {"step": step, "loss": 4 / step, "grad_norm": 1.5, "learning_rate": 1e-4}
    return record | {"tokens": 1000 * step, "seconds": 30.0 + 2 * step} | changes


def evaluation(step, loss):
    return {"step": step, "eval_loss": loss}


def feed(callback, run, records):
    callback.on_start(run)
    for record in records:
        (callback.on_evaluation if "eval_loss" in record else callback.on_step)(record)
