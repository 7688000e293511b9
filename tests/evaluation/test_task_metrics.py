"""Task metrics in training, in `evaluate` and in Python."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from kithara_lite import (
    Checkpointer,
    Dataloader,
    Model,
    PromptDataset,
    SFTDataset,
    Trainer,
    UserError,
    evaluate,
)
from kithara_lite.cli.main import main
from kithara_lite.config.loading import load_config
from kithara_lite.config.schema import OptimizerConfig
from kithara_lite.evaluation.task_metrics import _as_trained
from tests.support.data import write_jsonl
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices

SOUNDS = {"cow": "moo", "cat": "mew", "dog": "woof", "hen": "cluck"}
ROWS = [
    {"prompt": f"{animal}:", "completion": sound, "legs": 4 - 2 * (animal == "hen")}
    for animal, sound in SOUNDS.items()
]
# The last row's label is wrong, so a model that has learned the rest scores 3 of 4.
HELD_OUT = [*ROWS[:3], ROWS[3] | {"completion": "moo"}]
METRICS = """
import os
def peak(trainer_state, legs, **_):
    if str(trainer_state.global_step) == os.environ.get("DIE_AT"):
        raise KeyboardInterrupt
    if str(trainer_state.global_step) == os.environ.get("FAIL_AT"):
        raise ValueError("out of order")
    return [-abs(trainer_state.global_step - 20) + one for one in legs]
def too_few(completions, **_):
    return [1.0]
"""


@pytest.fixture(autouse=True)
def one_device():
    with on_devices(1):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a finished run, in `run`, that kept the best by `peak`: step 20."""
    folder = tmp_path_factory.mktemp("metrics")
    (folder / "mine.py").write_text(METRICS)
    train, held_out = write_jsonl(folder / "train.jsonl", ROWS), write_jsonl(folder / "eval.jsonl", HELD_OUT)
    settings = {
        "model": {"name": str(tiny_model(folder / "model", num_hidden_layers=1))},
        "data": {"train": train, "eval": held_out, "seq_len": 48},
        "train": {"steps": 60, "eval_every": 10, "per_device_batch_size": 1},
        "optimizer": {"learning_rate": 0.01},
        "evaluation": {
            "metrics": ["accuracy", f"{folder}/mine.py:peak"],
            "best_by": "peak",
            "max_new_tokens": 8,
        },
        "checkpoint": {"keep_best": True, "keep": 1},
        "report": {"samples": 0},
        "output_dir": str(folder / "run"),
    }
    (folder / "mine.yaml").write_text(json.dumps(settings))
    with on_devices(1):
        assert not main(["train", "--config", str(folder / "mine.yaml"), "report.tensorboard=true"])
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def evaluations(run):
    return [record for record in lines(run / "metrics.jsonl") if "eval_loss" in record]


def command(capsys, folder, *arguments, status=0):
    capsys.readouterr()
    assert (
        main([arguments[0], "--config", str(folder / "mine.yaml"), *map(str, arguments[1:]), "--json"])
        == status
    )
    out, err = capsys.readouterr()
    return json.loads(out or "null"), err


def test_a_run_logs_its_metrics_and_keeps_the_best(folder):
    run = folder / "run"
    logged = evaluations(run)
    best = max(logged, key=lambda record: record["eval_peak"])
    assert (logged[0]["eval_accuracy"], best["eval_accuracy"], best["eval_accuracy_stderr"]) == (
        0,
        0.75,
        0.25,
    )
    assert [record["eval_peak"] for record in logged] == [3.5 - abs(step - 20) for step in range(0, 61, 10)]
    assert best["step"] != min(logged, key=lambda record: record["eval_loss"])["step"]
    assert json.loads((run / "checkpoints/finished.json").read_text())["best_step"] == best["step"]
    assert [one["text"] for one in lines(run / "answers/after.jsonl")] == list(SOUNDS.values())
    assert [one["accuracy"] for one in lines(run / "answers/before.jsonl")] == [0] * 4
    assert "accuracy: 0.750 ± 0.250" in (run / "model/README.md").read_text()
    assert "1 of the 3 labels are missed" in (run / "report.html").read_text()
    assert b"eval/accuracy_stderr" in next((run / "tensorboard").iterdir()).read_bytes()


def test_evaluate_and_export_use_that_checkpoint(folder, capsys, tmp_path):
    best, file = (
        max(evaluations(folder / "run"), key=lambda one: one["eval_peak"]),
        tmp_path / "new/out.jsonl",
    )
    scores, _ = command(capsys, folder, "evaluate")
    assert (scores["loss"], scores["accuracy"]) == pytest.approx((best["eval_loss"], 0.75))
    arguments = [
        "--predictions",
        file,
        "--metric",
        "macro_f1,valid_json",
        "format:[a-z]{3,4}",
        "evaluation.max_new_tokens=4",
    ]
    scores, said = command(capsys, folder, "evaluate", *arguments)
    assert "accuracy" not in scores and "Answers cut off at 4 tokens: 2 of 4" in said
    assert (scores["macro_f1"], scores["valid_json"], scores["format"]) == pytest.approx((8 / 9, 0, 1))
    assert lines(file)[3] == {
        "index": 3,
        "place": f"{folder}/eval.jsonl, line 4",
        "prompt": "hen:",
        "expected": "moo",
        "text": "cluc",
        "finish_reason": "length",
        "macro_f1": 0,
        "valid_json": 0,
        "format": 1,
    }
    command(capsys, folder, "export", "--to", tmp_path / "export")
    assert (tmp_path / "export/README.md").read_text() == (folder / "run/model/README.md").read_text()


def test_evaluate_loses_no_file_and_no_answer(folder, capsys, tmp_path):
    file = tmp_path / "out.jsonl"
    _, said = command(
        capsys, folder, "evaluate", "--metric", f"{folder}/mine.py:too_few", "--predictions", file, status=2
    )
    assert "too_few gave 1 value(s) for 4 answers" in said and not file.exists()
    assert [one["text"] for one in lines(tmp_path / "out.unscored.jsonl")] == list(SOUNDS.values())
    file.write_text("mine")
    for arguments, message in [
        (["--predictions", file], "is already there"),
        (["--predictions", file / "below.jsonl"], "Can't use"),
        (["--metric", "acuracy"], "Did you mean accuracy"),
        (["--metric", "tool_call_match"], "applies to no held-out row"),
        (["--limit", "3"], "--limit works only with --tasks"),
        (["--tasks", "a", "--metric", "accuracy"], "Run --tasks apart"),
    ]:
        assert message in command(capsys, folder, "evaluate", *arguments, status=2)[1]
    assert file.read_text() == "mine"


def test_a_failed_metric_saves_the_run_which_then_ends_as_an_unbroken_one(
    folder, capsys, tmp_path, monkeypatch
):
    keys = ["train.early_stopping=2"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    result, _ = command(capsys, folder, "train", *keys, f"output_dir={whole}")
    assert (result["steps"], result["stop_reason"], result["saved_step"]) == (40, "early_stopping", 20)
    monkeypatch.setenv("FAIL_AT", "30")
    _, said = command(capsys, folder, "train", *keys, f"output_dir={broken}", status=2)
    assert "peak raised ValueError: out of order" in said and "Step 30 is saved" in said
    monkeypatch.delenv("FAIL_AT")
    _, said = command(
        capsys, folder, "train", "evaluation.best_by=accuracy", f"output_dir={broken}", status=2
    )
    assert "evaluation.best_by: was peak, is now accuracy" in said
    command(capsys, folder, "train", *keys, f"output_dir={broken}")
    assert evaluations(broken) == evaluations(whole)
    for name in ("answers/before.jsonl", "answers/after.jsonl", "model/README.md"):
        assert (broken / name).read_text() == (whole / name).read_text()
    theirs, ours = (load_file(next(run.glob("model/*.safetensors"))) for run in (whole, broken))
    assert all(np.array_equal(theirs[name], ours[name]) for name in theirs)


def test_the_metric_to_go_by_may_be_dropped_along_with_its_use(folder, capsys, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run")
    keys = [
        "evaluation.best_by=eval_loss",
        "checkpoint.keep_best=false",
        "evaluation.metrics=[]",
        "train.steps=61",
    ]
    assert command(capsys, folder, "train", *keys, f"output_dir={tmp_path}/run")[0]["saved_step"] == 61
    assert not (tmp_path / "run/answers/after.jsonl").exists()


def test_a_metric_that_is_added_on_resuming_is_taken_of_the_earlier_best(folder, capsys, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run")
    keys = [f"evaluation.metrics=[exact_match, {folder}/mine.py:peak]", "train.steps=61"]
    assert command(capsys, folder, "train", *keys, f"output_dir={tmp_path}/run")[0]["saved_step"] == 20
    assert "exact_match: 0.750" in (tmp_path / "run/model/README.md").read_text()


def test_a_run_that_is_ended_while_it_answers_has_been_saved(folder, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("DIE_AT", "30")
    command(capsys, folder, "train", f"output_dir={tmp_path}", status=130)
    monkeypatch.delenv("DIE_AT")
    assert "Resuming from step 30" in command(capsys, folder, "train", f"output_dir={tmp_path}")[1]
    assert evaluations(tmp_path) == evaluations(folder / "run")


def test_evaluate_in_python_counts_the_rows_that_it_leaves_out(folder, capsys):
    model, rows = Model.from_preset(folder / "model"), [*HELD_OUT, {"prompt": "a" * 99, "completion": "b"}]
    evaluate(model, SFTDataset(rows, model.tokenizer, max_seq_len=48), ["accuracy"], max_new_tokens=8)
    assert "row 5" in "".join(capsys.readouterr())


def test_in_python_a_metric_is_a_callable(folder, tmp_path):
    def distance(trainer_state, completions):
        return [max(0, 10 - trainer_state.global_step)] * len(completions)  # a tie is no improvement

    model = Model.from_preset(folder / "model")
    train, held_out = (
        SFTDataset(rows, model.tokenizer, max_seq_len=48).to_packed_dataset() for rows in (ROWS, HELD_OUT)
    )
    result = Trainer(
        *(model, OptimizerConfig(learning_rate=0.01), Dataloader(train), Dataloader(held_out, shuffle=False)),
        steps=60,
        eval_steps_interval=10,
        early_stopping=1,
        metrics=[distance, "chrf"],
        best_by="-distance",
        eval_max_new_tokens=8,
        checkpointer=Checkpointer(tmp_path, keep_best=True),
    ).train()
    assert (result.steps, result.best_step, result.scores["distance"]) == (20, 10, 0)
    scores = evaluate(model, held_out, ["chrf"], max_new_tokens=8, predictions=tmp_path / "out.jsonl")
    assert scores == {key: result.scores[key] for key in ("chrf", "chrf_stderr")}
    assert [one["text"] for one in lines(tmp_path / "out.jsonl")] == [
        one["text"] for one in result.predictions
    ]


def test_a_prompt_past_the_context_is_refused_with_its_row(tmp_path):
    model = Model.from_preset(tiny_model(tmp_path, num_hidden_layers=1, max_position_embeddings=32))
    rows = write_jsonl(tmp_path / "rows.jsonl", [ROWS[0], {"prompt": "a" * 40, "completion": "b"}])
    with pytest.raises(UserError, match=r"rows.jsonl, line 2: its prompt has 41 tokens"):
        evaluate(model, SFTDataset(rows, model.tokenizer), ["accuracy"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("evaluation.metrics=[accuracy] data.eval=null", "evaluation.metrics works only with data.eval"),
        ("evaluation.metrics=[rouge]", "Did you mean rouge"),
        ("evaluation.metrics=[a.py:loss]", "can't be named loss"),
        ("evaluation.best_by=accuracy checkpoint.keep_best=true", "isn't in evaluation.metrics"),
        ("evaluation.best_by=chrf evaluation.metrics=[chrf]", "works only with checkpoint.keep_best or"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny.yaml", keys.split())


def test_a_metric_expects_what_a_reward_does_and_no_stop_token(folder):
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    row = {"messages": [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": [call]}]}
    tokenizer = Model.from_preset(folder / "model").tokenizer
    [of_metric] = _as_trained(SFTDataset([row], tokenizer, chat_template="chatml"))
    assert [of_metric] == PromptDataset([row], tokenizer, chat_template="chatml").all_prompts
    assert json.loads(of_metric.expected) == {"name": "weather", "arguments": {"city": "Oslo"}}
    [plain] = _as_trained(SFTDataset([{"prompt": "a", "completion": "b<eos>"}], tokenizer))
    assert plain.expected == "b"


def test_the_best_is_chosen_again_when_its_metric_has_changed(folder, capsys, tmp_path):
    shutil.copytree(folder / "run", run := tmp_path / "run")  # it has kept steps 20 and 60
    (tmp_path / "mine.py").write_text("def peak(trainer_state): return [trainer_state.global_step - 99] * 4")
    keys = [f"output_dir={run}", f"evaluation.metrics=[{tmp_path}/mine.py:peak]"]
    result, said = command(capsys, folder, "train", *keys, "train.steps=61")
    assert "peak of step 20, the best so far, was 3.5 and is now -79" in said
    assert result["saved_step"] == 61
    result, said = command(capsys, folder, "train", *keys, "train.steps=62")
    assert result["saved_step"] == 62 and "the best so far" not in said
    logged = [(one["step"], one["eval_peak"]) for one in evaluations(run)]
    assert logged[2] == (20, -79) and logged[-3:] == [(60, -39), (61, -38), (62, -37)]
