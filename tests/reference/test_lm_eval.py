"""Local tasks through `evaluate --tasks`, against lm-eval's own `hf` model."""

import json
import random

import datasets
import lm_eval
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from kithara_lite import Model
from kithara_lite.cli.main import main
from kithara_lite.evaluation.harness import HarnessModel
from tests.support.data import write_jsonl
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices

CONTEXT = 160
ASKING = {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False}


@pytest.fixture(autouse=True)
def offline_on_two_devices(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it lists every package
    with on_devices(2):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(
        tmp_path_factory.mktemp("lm_eval"), num_hidden_layers=2, max_position_embeddings=CONTEXT
    )


@pytest.fixture(scope="module")
def theirs(folder):
    return HFLM(str(folder), device="cpu", dtype="float32", batch_size=1)


def words(draw, most):
    return " ".join(draw.choices(["ant", "bee", "cat", "dog", "élan", "fox"], k=draw.randint(1, most)))


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, number) for number, one in enumerate(arguments)]


def test_every_request_gets_the_same_reply(folder, theirs):
    model, draw = Model.from_preset(folder, precision="float32"), random.Random(0)
    ours = HarnessModel(model.engine(), model.tokenizer, model.text.stop_ids, CONTEXT)
    prompts = [words(draw, 60) for _ in range(20)]  # some are past the context
    asked = requests(
        *((one, ASKING | {"until": ["e"] if n % 2 else ["zz"]}) for n, one in enumerate(prompts))
    )
    answers = theirs.generate_until(asked)
    assert ours.generate_until(asked) == answers and len(set(answers)) > 10

    pairs = [("", "ant"), *((one, words(draw, 3)) for one in prompts)]
    pairs += [(one, answer[0]) for one, answer in zip(prompts, answers, strict=True) if answer]
    (log_probs, greedy), expected = (
        zip(*lm.loglikelihood(requests(*pairs)), strict=True) for lm in (ours, theirs)
    )
    assert log_probs == pytest.approx(next(expected), abs=1e-3)
    assert greedy == next(expected) and {*greedy} == {True, False}

    assert len(set(ours.loglikelihood(requests(*[("fox élan", " fox dog")] * 40)))) == 1  # ties stay ties

    texts = requests(*((words(draw, 120),) for _ in range(4)))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)


@pytest.mark.parametrize(
    "options", [[], ["--chat", "--num-fewshot", "1", "--limit", "12"]], ids=["plain", "chat"]
)
def test_a_multiple_choice_task_and_a_generative_one_score_the_same(
    folder, theirs, tmp_path, capsys, options
):
    draw = random.Random(1)
    rows = [
        {"q": words(draw, 4), "choices": [words(draw, 2) for _ in "abc"], "gold": n % 3} for n in range(30)
    ]
    said = theirs.generate_until(requests(*((row["q"], ASKING) for row in rows)))
    rows = [row | {"answer": text if row["gold"] else "wrong"} for row, text in zip(rows, said, strict=True)]
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": write_jsonl(tmp_path / "rows.jsonl", rows)}},
    }
    shared = data | {"test_split": "test", "fewshot_split": "test", "doc_to_text": "q"}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
        "write": {"output_type": "generate_until", "doc_to_target": "answer", "generation_kwargs": ASKING},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **shared, **task}))
    expected = lm_eval.simple_evaluate(
        theirs,
        tasks=list(tasks),
        task_manager=TaskManager(include_path=tmp_path, include_defaults=False),
        **({"apply_chat_template": True, "num_fewshot": 1, "limit": 12} if options else {}),
    )["results"]

    command = [
        "evaluate",
        "--config",
        "tiny.yaml",
        f"model.name={folder}",
        f"output_dir={tmp_path}/run",
        "--json",
    ]
    capsys.readouterr()
    assert not main(
        [*command, "--include-path", str(tmp_path), "--tasks", f"pick,{tmp_path}/write.yaml", *options]
    )
    scores = json.loads(capsys.readouterr().out)
    names = [("pick", "acc"), ("pick", "acc_norm"), ("write", "exact_match")]
    assert scores == {
        f"{task}/{metric}{end}": expected[task][f"{metric}{end},none"]
        for task, metric in names
        for end in ("", "_stderr")
    }
    assert 0 < scores["pick/acc"] < 1 and (options or 0.5 < scores["write/exact_match"] < 1)


def test_tasks_are_asked_in_the_config_s_template_with_its_variables(folder, tmp_path, monkeypatch):
    def scores(tasks, model):
        asked.append(model.apply_chat_template([{"role": "user", "content": "Hi"}]))
        return {}

    (template := tmp_path / "mine.jinja").write_text("{{ mood }}: {{ messages[0].content }}")
    (task := tmp_path / "task.yaml").write_text("task: mine")
    asked, keys = [], [f"data.chat_template={template}", "data.chat_template_args={mood: calm}"]
    monkeypatch.setattr("kithara_lite.evaluation.harness.Tasks.scores", scores)
    place = [f"model.name={folder}", f"output_dir={tmp_path}/run"]
    assert not main(["evaluate", "--config", "tiny.yaml", *place, *keys, "--chat", "--tasks", str(task)])
    assert asked == ["calm: Hi"]
