"""The advice at the end of a run, on made-up records."""

import math
import random

import pytest

from kithara_lite.data.encoder import PROMPT_TOO_LONG, SKIPPED
from kithara_lite.reporting.events import DataFacts, TrainResult
from kithara_lite.reporting.next_steps import next_steps
from tests.support.made_up_run import update

GOOD = (3.0, 1.0, 0.8, 0.76, 0.75)


def advice(losses=GOOD, scores=(), rows=200, expected="abcd", cut_off=0, updates=(), data=None, **more):
    """Of 100 steps with evenly spaced evaluations. `scores` are accuracies on `rows` held-out rows."""
    history = list(updates)
    for number, loss in enumerate(losses):
        record = {"step": 100 * number // (len(losses) - 1), "eval_loss": loss}
        for score in scores[number : number + 1]:
            record |= {
                "eval_accuracy": score,
                "eval_accuracy_stderr": math.sqrt(score * (1 - score) / (rows - 1)),
            }
        history.append(record)
    predictions = [
        {"expected": expected[n % len(expected)], "finish_reason": "length" if n < cut_off else "stop"}
        for n in range(rows)
    ]
    result = TrainResult(100, more.pop("stop_reason", "finished"), history, predictions=predictions, **more)
    return next_steps(result, DataFacts(**{"examples": 1000, "held_out_terms": 20 * rows} | (data or {})))


def updates(loss=lambda step: 1.0, **more):
    return [update(step, loss=loss(step), **more) for step in range(1, 101)]


FALLING = {"losses": (3, 1), "updates": updates(lambda step: 3 - step / 50)}
OVERFITTED = (3, 1, 0.8, 1.1, 1.4)
# A run, and the words of its one line.
ADVISED = [
    ({"losses": (3, 2, 1.5, 1.2, 0.9)}, ["Still improving since step 75", "1.2 to 0.9", "train.epochs"]),
    ({"scores": (0, 0.3, 0.5, 0.6, 0.8)}, ["Still improving", "accuracy went from 0.6 to 0.8"]),
    (FALLING | {"data": {"steps_per_epoch": 100}}, ["Still improving", "new batches"]),
    ({"losses": OVERFITTED}, ["Overfitted since step 50", "0.8 to 1.4", "checkpoint.keep_best=true."]),
    ({"scores": (0, 0.9, 0.8, 0.7, 0.7)}, ["Overfitted since step 25", "evaluation.best_by=accuracy"]),
    ({"scores": (1, 0.3, 0.4, 0.6, 0.6), "best_by": "-accuracy"}, ["step 25", "best_by=-accuracy"]),
    ({"losses": (1, 2)}, ["Worse than before training", "optimizer.learning_rate"]),
    ({"cut_off": 50}, ["cut off: 50 of the 200", "evaluation.max_new_tokens"]),
    ({"updates": updates(cut_off=0.4, reward=1)}, ["cut off: 40%", "grpo.max_new_tokens"]),
    ({"updates": updates(cut_off=0.4)}, ["distill.max_new_tokens"]),
    ({"data": {"notes": {PROMPT_TOO_LONG.format(64): 250}}}, ["Of 1,250", "250 dropped", "data.seq_len"]),
    (
        {"data": {"notes": {"Rows cut at data.seq_len (64), losing their end": 30}}},
        ["30 cut", "data.seq_len"],
    ),
    ({"data": {"notes": {SKIPPED: 30}}}, ["30 dropped", "Mend"]),
    (
        {"scores": (0, *[0.75] * 4), "expected": "aaab"},
        ["No better than the commonest", "75.0%", "data.prompt"],
    ),
    ({"scores": (0, *[0.52] * 4), "expected": "ab"}, ["No better than the commonest"]),
]
QUIET = {
    "a good run": {"scores": (0, 0.8, 0.9, 0.91, 0.92)},
    "a gain within the error": {"scores": (0, 0.5, 0.7, 0.8, 0.9), "rows": 20},
    "a drop within the error": {"scores": (0, 0.8, 0.95, 0.85, 0.85), "rows": 20},
    "a loss that moves on few tokens": {"losses": (3, 0.1, 0.04, 0.1, 0.08), "data": {"held_out_terms": 120}},
    "a loss that rises while more is right": {"losses": OVERFITTED, "scores": (0, 0.7, 0.8, 0.84, 0.85)},
    "overfitting, with the best kept": {"losses": OVERFITTED, "best_step": 50},
    "only a first and a last evaluation": {"losses": (3, 1)},
    "a training loss that falls on repeats": FALLING | {"data": {"steps_per_epoch": 34}},
    "a loss with nothing left to gain": {"losses": (3, 0.1, 0.02, 0.008, 0.001), "rows": 5000},
    "one miss on lopsided labels": {"scores": (0, *[0.95] * 4), "rows": 20, "expected": "aaaaaaaaab"},
    "too few answers to tell": {"scores": (0, *[0.75] * 4), "rows": 4, "expected": "aaab"},
    "a stray row and a stray answer": {"cut_off": 1, "rows": 5, "data": {"notes": {SKIPPED: 1}}},
    "remarks that lose nothing": {"data": {"notes": {"Rows whose column id isn't used": 1000}}},
    "a paused run": {"losses": OVERFITTED, "stop_reason": "signal"},
    "losses that aren't finite": {"losses": (None, None)},
}


@pytest.mark.parametrize(("run", "words"), ADVISED)
def test_a_fault_gets_one_line_with_its_key(run, words):
    [line] = advice(**run)
    assert [word for word in words if word not in line] == []


@pytest.mark.parametrize("name", QUIET)
def test_no_false_alarm(name):
    assert advice(**QUIET[name]) == []


def test_noise_alone_seldom_raises_an_alarm():
    draw, alarms = random.Random(0), 0
    for _ in range(200):
        scores = (0, *(sum(draw.random() < 0.8 for _ in range(50)) / 50 for _ in range(4)))
        noisy = updates(lambda step: draw.gauss(1, 0.3))
        alarms += bool(advice(scores=scores, rows=50))
        alarms += bool(advice((3, 1), updates=noisy, data={"steps_per_epoch": 100}))
    assert alarms <= 400 * 0.05


def test_three_lines_at_most_and_the_gravest_first():
    lines = advice(OVERFITTED, (0, *[0.25] * 4), cut_off=99, data={"notes": {SKIPPED: 99}})
    assert [line.split()[0] for line in lines] == ["No", "Overfitted", "Of"]
