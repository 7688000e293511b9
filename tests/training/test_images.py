"""Runs on images: the frozen tower's cache, resuming, hosts, and every objective."""

import json
import re
from unittest.mock import Mock

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite import Example, Model, SFTDataset, Trainer, TrainingClient
from kithara_lite.config.evaluation_schema import JudgeConfig
from kithara_lite.data.prompt_dataset import PromptDataset
from kithara_lite.data.readers.image_files import thumbnail
from kithara_lite.errors import UserError
from kithara_lite.inference import features
from kithara_lite.reporting.events import TrainResult
from kithara_lite.reporting.report import answers_table
from kithara_lite.training.judge import Judge
from tests.support.small_runs import assert_same_run, finish, host_settings, start
from tests.support.tiny_vision import asked, picture, tiny_vision_model, write_rows
from tests.support.training import curve, on_devices

ONE_TILE = {"do_image_splitting": False}
PICTURES = [picture(seed) for seed in range(6)]
ROWS = [asked([one], "Which?", "abcdef"[number]) for number, one in enumerate(PICTURES)]
ROWS.append(asked([], "And with no image?", "None."))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_vision_model(tmp_path_factory.mktemp("base"))


def config_for(base, folder, rows=ROWS):
    folder.mkdir(exist_ok=True)
    return {
        "model": {"name": str(base), "precision": "float32", "processor": ONE_TILE},
        "lora": {"rank": 4},
        "data": {"train": write_rows(folder, rows), "seq_len": 128},
        "train": {"steps": 4, "batch_size": 2, "steps_per_dispatch": 1},
        "optimizer": {"learning_rate": 1e-2, "warmup_steps": 0, "schedule": "constant", "eps": 1e-5},
        "report": {"samples": 0},
        "output_dir": str(folder / "run"),
    }


def trained(config, devices=1, **changes):
    with on_devices(devices):
        trainer = Trainer.from_config(config, {key.replace("__", "."): one for key, one in changes.items()})
        return trainer.model, trainer.train()


def test_features_are_kept_by_content_tower_and_processor_within_the_limit(base, tmp_path, monkeypatch):
    monkeypatch.setenv("KITHARA_LITE_CACHE", str(tmp_path / "cache"))

    def computed(folder=base, **settings):
        with on_devices(1):
            model = Model.from_preset(folder, precision="float32", **{"processor": ONE_TILE} | settings)
        store = SFTDataset(ROWS[:3] + ROWS[:1], model.tokenizer).store
        found = model.features.of([store[number].images[0] for number in range(4)])
        return model.features.computed, np.stack(list(found.values()))

    size = 4 * 48 * 4  # of an image's features
    count, first = computed(image_cache_gb=2.5 * size / 1e9)
    files = list((tmp_path / "cache/features").glob("*/*/*"))
    assert (count, [one.stat().st_size for one in files]) == (3, [size, size])
    files[0].write_bytes(files[0].read_bytes()[:-4])
    for expected in (2, 0):  # the one that didn't fit and the damaged one, and then none
        count, again = computed()
        assert count == expected and np.array_equal(again, first)
    for other in (
        {"processor": ONE_TILE | {"image_mean": 0.0}},
        {"folder": tiny_vision_model(tmp_path / "b", seed=1)},
    ):
        count, changed = computed(**other)
        assert count == 3 and not np.allclose(changed, first, atol=0.01)

    # The first three files are read again, so a full cache evicts the second three.
    computed()
    darker = {"processor": ONE_TILE | {"image_mean": 1.0}, "image_cache_gb": 9.5 * size / 1e9}
    assert [computed(**settings)[0] for settings in (darker, darker, {}, other)] == [3, 0, 0, 0]
    assert len(list((tmp_path / "cache/features").glob("*/*/*"))) == 9


def test_a_model_with_no_tower_refuses_train_vision():
    with pytest.raises(UserError, match=r"can't take images or model\.train_vision"):
        Model.from_preset("builtin:tiny", train_vision="projector")


@pytest.mark.slow
def test_the_tower_runs_once_an_image_and_a_resumed_run_is_the_same(base, tmp_path):
    config = config_for(base, tmp_path) | {"cache_dir": str(tmp_path / "cache")}
    model, result = trained(config, train__steps=8)
    assert model.features.computed == 6 and curve(result)[-2:].mean() < curve(result)[:2].mean()
    other = config | {"output_dir": str(tmp_path / "other")}
    assert trained(other, train__steps=3)[0].features.computed == 0
    trained(other, train__steps=8, model__image_cache_gb=0)
    assert_same_run(tmp_path / "other", tmp_path / "run")
    with pytest.raises(UserError, match=r"model\.train_vision: was not set"):
        trained(other, train__steps=9, model__train_vision="projector")


@pytest.mark.slow
def test_two_hosts_train_the_projector_as_one_does(base, tmp_path):
    config = config_for(base, tmp_path) | {"lora": None}
    config["model"]["train_vision"] = "projector"
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    hosts = [start(tmp_path / "run.yaml", tmp_path / "two", *one, devices=1) for one in host_settings()]
    model, _ = trained(config)
    finish(*hosts)
    assert_same_run(tmp_path / "two", tmp_path / "run", tolerance=1e-4)
    with on_devices(1):
        before, after = (
            Model.from_preset(one, train_vision="all").trained for one in (base, tmp_path / "run/model")
        )
    moved = {name for name in before if "vision" in name and not np.array_equal(before[name], after[name])}
    assert moved == {name for name in model.trained if "vision" in name} != set()


def first_token(completion_ids, **_):
    return [ids[0] for ids in completion_ids]


def said(text):
    return [{"role": "assistant", "content": text}]


PROMPTS = [{"prompt": row["messages"][:1]} for row in ROWS]
OBJECTIVES = {
    "dpo": [row | {"chosen": said(f"a{n}"), "rejected": said(f"{n}bc")} for n, row in enumerate(PROMPTS)],
    "kto": [
        row | {"completion": said("abcdefg"[n] * 2), "label": n % 2 == 0} for n, row in enumerate(PROMPTS)
    ],
    "grpo": PROMPTS,
    "distill": ROWS,
}
OBJECTIVES |= dict.fromkeys(("orpo", "simpo"), OBJECTIVES["dpo"])


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_objective_learns_the_same_packed_as_unpacked_and_resumed(objective, base, tmp_path):
    """Each update has all the examples, so only their places in the rows differ. The teacher differs from
    the student in its projector alone, so there is something to learn only from its own features."""
    tensors = load_file(weights := tiny_vision_model(tmp_path / "teacher") / "model.safetensors")
    save_file({name: -one if "connector" in name else one for name, one in tensors.items()}, weights)
    own = {
        "grpo": {
            "grpo": {
                "rewards": [first_token],
                "generations": 2,
                "max_new_tokens": 3,
                "prompts": 7,
                "iterations": 2,
            }
        },
        "distill": {"distill": {"teacher": str(tmp_path / "teacher")}},
    }.get(objective, {})
    norms = []
    for packing in (True, False):
        config = config_for(base, tmp_path / str(packing), OBJECTIVES[objective]) | own
        changes = {"train__objective": objective, "train__batch_size": 7, "data__packing": packing}
        for steps in (2,) if packing else (1, 2):
            _, result = trained(config, train__steps=steps, **changes)
        norms.append(curve(result, "grad_norm"))
    assert norms[0].min() > 1e-3
    np.testing.assert_allclose(*norms, rtol=1e-3)


@pytest.mark.slow
def test_a_fully_tuned_tower_with_buffers_starts_equal_to_its_reference_model(tmp_path):
    config = config_for(tiny_vision_model(tmp_path / "base", "gemma4"), tmp_path, OBJECTIVES["kto"][:2])
    config["model"] |= {"processor": {}, "train_vision": "all"}
    _, result = trained(config | {"lora": None}, train__objective="kto", train__steps=2, data__seq_len=256)
    assert curve(result)[0] == pytest.approx(0.5, abs=1e-4) and curve(result)[1] < 0.49


@pytest.mark.slow
def test_a_stream_trains_as_its_file_does(base, tmp_path):
    """Each update has all the examples, one to a row."""
    config = config_for(base, tmp_path)
    config["data"]["packing"] = False
    whole, streamed = (
        trained(
            config, train__batch_size=7, train__steps=2, data__streaming=one, output_dir=f"{tmp_path}/{one}"
        )[1]
        for one in (False, True)
    )
    np.testing.assert_allclose(curve(streamed), curve(whole), rtol=1e-4)


def test_a_judge_reads_text_alone_and_never_guesses_at_an_image(base):
    with on_devices(1):
        model = Model.from_preset(base, 2, processor=ONE_TILE)
        judge = Judge(JudgeConfig(model="builtin:tiny"), model)
    assert judge.model.feature_cache is model.feature_cache
    judge.check(PromptDataset(ROWS, model.tokenizer).read_prompts())
    with pytest.raises(UserError, match="row 1 has an image and no expected answer"):
        judge.check(PromptDataset(PROMPTS, model.tokenizer).read_prompts())


def test_the_report_pairs_answers_to_one_question_by_their_images():
    def answers(*texts):
        about = {"prompt": "Which?", "expected": "7"}
        return [
            about | {"text": one, "exact_match": one == "7", "image_keys": [n]} for n, one in enumerate(texts)
        ]

    result = TrainResult(
        1, "finished", [{"step": 1, "eval_loss": 1, "eval_exact_match": 0.5, "eval_exact_match_stderr": 0.5}]
    )
    result.predictions_before, result.predictions = answers("7", "2"), answers("1", "7")
    assert "1 of them were right before training" in answers_table(result)


def test_overlapping_calls_of_the_tower_are_timed_once(monkeypatch):
    watch, clock = features._Stopwatch(), Mock()
    monkeypatch.setattr(features, "time", clock)
    clock.perf_counter.side_effect = [1, 2, 3, 4, 5, 9]
    with watch.running():
        with watch.running():
            pass
        assert watch.seconds() == 3
    assert watch.seconds() == 4


@pytest.mark.slow
def test_a_sampled_answer_keeps_its_images_in_a_loop_of_your_own(base):
    with on_devices(1):
        model = Model.from_preset(base, 4, "float32", processor=ONE_TILE)
    client = TrainingClient(model, optax.sgd(0.1))
    answers = [one for (one,) in client.sample([row["prompt"] for row in PROMPTS[:2]], max_new_tokens=4)]
    masks = ([0] * len(one.prompt_ids) + [1] * len(one.token_ids) for one in answers)
    examples = [Example(one.prompt_ids + one.token_ids, next(masks)) for one in answers]
    sampled = np.concatenate([one.log_probs for one in answers])
    assert client.forward_backward(examples).loss == pytest.approx(-sampled.mean(), abs=1e-4)
    assert client.optim_step().grad_norm > 0


@pytest.mark.slow
def test_the_report_has_each_image_beside_its_answer(base, tmp_path):
    config = config_for(base, tmp_path) | {"report": {"samples": 2, "sample_tokens": 2}}
    config["data"]["eval"] = write_rows(tmp_path, ROWS[:2], "held_out")
    expected = [thumbnail((tmp_path / f"held_out-{number}.png").read_bytes()) for number in range(2)]
    for metrics in ([], ["exact_match"]):  # samples, and then the table of all answers
        folder = tmp_path / f"run{len(metrics)}"
        trained(config, train__steps=1, evaluation__metrics=metrics, output_dir=str(folder))
        page = (folder / "report.html").read_text()
        assert re.findall(r'<img src="([^"]*)', page) == expected and "img-src data:" in page
    answers = map(json.loads, (folder / "answers/before.jsonl").read_text().splitlines())
    assert len({key for one in answers for key in one["image_keys"]}) == 2
