"""`sweep`, beside the runs that it stands for."""

import contextlib
import io
import json
import os
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from kithara_lite import Model, storage
from kithara_lite.cli.main import main
from kithara_lite.config.loading import load_config
from kithara_lite.config.sweep import RATE, read_varied
from kithara_lite.formats import loading
from kithara_lite.run.halving import Trial, find_best, remarks
from kithara_lite.training.history import History
from tests.support.data import write_jsonl
from tests.support.small_runs import assert_same_run, weights_of
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices, uneven_rows

RATES = ("--vary", f"{RATE}=0,0.001,0.03,1e6")
HELD_OUT = uneven_rows(8, seed=1)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    data = {"train": write_jsonl(folder / "train.jsonl", uneven_rows(16)), "seq_len": 48, "packing": False}
    settings = {
        "model": {"name": str(tiny_model(folder / "model", num_hidden_layers=1))},
        "lora": {"rank": 4, "dropout": 0.1, "targets": "query-value"},
        "data": data | {"eval": write_jsonl(folder / "eval.jsonl", HELD_OUT)},
        "train": {"steps": 24, "per_device_batch_size": 2, "steps_per_dispatch": 4, "eval_every": 8},
        "optimizer": {"warmup_steps": 1},
        "checkpoint": {"keep_best": True},
        "report": {"samples": 0},
        "output_dir": str(folder / "run"),
    }
    (folder / "mine.yaml").write_text(json.dumps(settings))
    return folder / "mine.yaml"


def call(command, config, *words, status=0):
    """The rows of --json, and all else that was printed."""
    out, err = io.StringIO(), io.StringIO()
    with on_devices(2), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        found = main([command, "--config", *map(str, (config, *words)), "--json"])
    assert found == status, err.getvalue()
    return [json.loads(line) for line in out.getvalue().splitlines()], err.getvalue()


@contextlib.contextmanager
def counting_loads():
    with mock.patch.object(loading, "load_weights", wraps=loading.load_weights) as load:
        yield load


def log_of(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: one[key] for key in one if key != "seconds"} for one in lines]


@pytest.fixture(scope="module")
def swept(config):
    """The rows, the printed text, the loads of the weights, and what was compiled after the first trial."""
    late = []

    def note(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration") and (config.parent / "run/trials/2").exists():
            late.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with counting_loads() as load:
            return *call("sweep", config, *RATES), load.call_count, late
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_losers_are_dropped_and_a_diverged_trial_is_passed(config, swept):
    rows, printed, _, _ = swept
    assert [(one["config"][RATE], one["status"]) for one in rows] == [
        (0, "dropped"), (0.001, "dropped"), (0.03, "best"), (1e6, "diverged"),
    ]  # fmt: skip
    assert [one["steps"] for one in rows[:3]] == [6, 12, 24]
    assert rows[2]["at_edge"] == [] and "The best is trial 3" in printed
    page = (config.parent / "run/sweep.html").read_text()
    assert all(text in page for text in ("The best is trial 3", "(diverged)", f"2: {RATE}=0.001"))
    for number in range(1, 5):
        left = (config.parent / f"run/trials/{number}").rglob("*")
        assert {path.name for path in left if path.is_file()} == {"config.yaml", "metrics.jsonl"}


def test_one_load_and_no_compilation_for_a_second_rate(swept):
    _, _, loads, compiled_later = swept
    assert loads == 1
    assert compiled_later in ([], ["jit(_checksums)"])  # for keep_best, as it reads the result


def test_the_winner_equals_the_run_alone(config, swept, tmp_path):
    [alone], _ = call("train", config, f"{RATE}=0.03", f"output_dir={tmp_path}")
    run = config.parent / "run"
    assert_same_run(run, tmp_path)
    assert log_of(run) == log_of(tmp_path) and swept[0][2]["eval_loss"] == alone["eval_loss"]
    assert (run / "config.yaml").read_text().replace(str(run), str(tmp_path)) == (
        tmp_path / "config.yaml"
    ).read_text()
    for given in (config, run / "config.yaml"):
        assert "Nothing was changed" in call("train", given)[1]


def test_the_standard_error_is_that_of_the_rows(config, swept):
    """The trial at a rate of 0 is the base model. Two micro-batches are too few, so each row is a sample."""
    with on_devices(1):
        model = Model.from_preset(config.parent / "model")
    tokens, counts, tokenizer = np.zeros((len(HELD_OUT), 48), int), [], model.tokenizer
    is_trained = np.zeros(tokens.shape, bool)
    for number, row in enumerate(HELD_OUT):
        ids = [*tokenizer(row["prompt"] + row["completion"])["input_ids"], tokenizer.eos_token_id]
        tokens[number, : len(ids)] = ids
        is_trained[number, len(tokenizer(row["prompt"])["input_ids"]) : len(ids)] = True
    picked = np.take_along_axis(log_softmax(model.logits(tokens), -1)[:, :-1], tokens[:, 1:, None], -1)
    sums, counts = -(picked[..., 0] * is_trained[:, 1:]).sum(1), is_trained.sum(1)
    loss = sums.sum() / counts.sum()
    error = np.std(sums - loss * counts, ddof=1) / np.sqrt(len(sums)) / counts.mean()
    assert (swept[0][0]["eval_loss"], swept[0][0]["eval_loss_stderr"]) == pytest.approx((loss, error), 1e-4)


def test_it_goes_on_after_a_signal_and_after_kills(config, swept, tmp_path):
    command, add_steps = ("sweep", config, *RATES, f"output_dir={tmp_path}"), History.add_steps

    def signalled(history, span, metrics):
        if span.start >= 8:
            os.kill(os.getpid(), signal.SIGTERM)
        return add_steps(history, span, metrics)

    with mock.patch.object(History, "add_steps", signalled):
        assert "The same command goes on" in call(*command, status=75)[1]
    files, moves = type(storage.filesystem(tmp_path)), iter(range(3))
    move = files.mv

    def killed_while_moving_the_winner(*arguments):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        move(*arguments)

    with mock.patch.object(files, "mv", killed_while_moving_the_winner):
        printed = call(*command, status=130)[1]
    assert "Resuming from step 12" in printed and "to step 6 " not in printed
    rows, printed = call(*command)
    assert "Training trial" not in printed
    assert [one | {"output_dir": ""} for one in rows] == [one | {"output_dir": ""} for one in swept[0]]
    assert_same_run(tmp_path, config.parent / "run")


def test_another_rank_shares_the_weights_and_the_first_config_finds_the_winner(config, tmp_path):
    keys = ("train.steps=6", f"{RATE}=0.02", "train.steps_per_dispatch=1", f"output_dir={tmp_path / 'run'}")
    with counting_loads() as load:
        rows, printed = call("sweep", config, "--vary", "lora.rank=1,2", *keys)
    [best] = [one for one in rows if one["status"] == "best"]
    assert load.call_count == 1 and best["at_edge"] == ["lora.rank"] and "at the edge" in printed
    printed = call("export", config, "--to", tmp_path / "adapter", *keys)[1]
    assert f"chose: lora.rank={best['config']['lora.rank']}" in printed
    np.testing.assert_equal(weights_of(tmp_path), weights_of(tmp_path / "run"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary lora.rnak=1,2", "Did you mean"),
        ("--vary lora.rank=2,many", "lora.rank"),
        ("--vary lora.rank=2", "two or more values"),
        ("--vary lora.rank=2,,4", "two or more values"),
        (f"--vary {RATE}=0.001,1e-3", "are the same"),
        ("--vary lora.rank=2,4 lora.rank=8", "given twice"),
        ("--vary output_dir=a,b", "all the trials share"),
        ("--vary lora.targets=[q_proj,v_proj],[nowhere]", "nowhere"),
        ("data.eval=null train.eval_every=null checkpoint.keep_best=false", "data.eval=0.1"),
        ("--vary lora.rank=2,4", f"holds another sweep: {' '.join(RATES)}."),
        ("", "holds another sweep"),
        (f"{' '.join(RATES)} train.seed=1", "train.seed: was 0, is now 1"),
        ("output_dir=RUN/trials/1", "already holds config.yaml"),
    ],
)
def test_refusals_read_no_weight_and_change_nothing(config, swept, words, message):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in config.parent.rglob("*.*") if path.name != ".lock"}

    before, words = snapshot(), words.replace("RUN", str(config.parent / "run")).split()
    with counting_loads() as load:
        assert message in call("sweep", config, *words, status=2)[1]
    assert not load.called and snapshot() == before


def test_commas_in_brackets_and_quotes_divide_nothing():
    flags = ["lora.targets=[a,b],all-linear", """data.prompt="{a}, {b}",it's {a},'x,[',that's"""]
    assert list(read_varied(flags, []).values()) == [
        ["[a,b]", "all-linear"],
        ['"{a}, {b}"', "it's {a}", "'x,['", "that's"],
    ]


def race(loss_of, heats=(0,) * 6):
    """Trials of 80 steps with made-up losses, where None is a divergence."""
    config = load_config({"model": {"name": "none"}})
    trials = [Trial(number, {}, config, 80, 2, heat) for number, heat in enumerate(heats, 1)]

    def train(trial, step):
        loss = loss_of(trial.number, step)
        scores = {"diverged": "yes"} if loss is None else {"eval_loss": loss, "eval_loss_stderr": 1.5}
        trial.scores[str(step)] = scores

    best = find_best(trials, train, lambda trial: None)
    assert find_best(trials, None, lambda trial: None) is best  # as when it is resumed
    return trials, best, [int(one.last_rung) for one in trials]


def test_the_rungs():
    trials, best, steps = race(lambda number, step: number)
    assert (best.number, steps) == (1, [80, 40, 20, 10, 10, 10])
    assert list(remarks(trials, best))[-1].endswith("within the error, when last compared, for trial 2 ().")
    _, best, steps = race(lambda number, step: None if number < 3 and step > 20 else number)
    assert (best.number, steps) == (3, [40, 40, 80, 40, 20, 10])
    assert race(lambda number, step: None)[1] is None
    _, best, steps = race(lambda number, step: -number if step == 80 else number, heats=(0, 0, 1, 1))
    assert (best.number, steps) == (3, [80, 40, 80, 40])
