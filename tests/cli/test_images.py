"""`init`, `data`, `generate` and `chat` on images, with a tiny model that sees."""

import io
import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import optax
import pytest
import transformers
import yaml

from kithara_lite import Checkpointer, Example, Model, SFTDataset, TrainingClient, UserError
from kithara_lite.cli.main import main
from kithara_lite.config.loading import load_config
from kithara_lite.data.processors import _Idefics3
from kithara_lite.data.survey import survey
from kithara_lite.formats.source import ModelSource
from kithara_lite.planning import workload
from kithara_lite.planning.first_config import suggest_model
from kithara_lite.planning.job import Job
from kithara_lite.planning.published import spec_for_planning
from tests.support.data import chat, write_jsonl
from tests.support.images import assistant, noise, user
from tests.support.tiny_vision import tiny_vision_model

COLOURS = ("red", "green", "blue")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(tiny_vision_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number in range(30):
        noise(number, 9, 7).save(f"photos/{number}.png")


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        assert main([*map(str, words), "--json"]) == status
        out, err = capsys.readouterr()
        return err if status else [json.loads(line) for line in out.splitlines()]

    return command


def table(make):
    rows = [make(f"{number}.png", COLOURS[number % 3]) for number in range(30)]
    return write_jsonl(Path("photos/metadata.jsonl"), rows)


@pytest.mark.parametrize(
    "make, kind, column, asking, answer",
    [
        (lambda file, colour: {"file_name": file, "colour": colour}, "labels", "image", (), "colour"),
        (
            lambda file, colour: {"image": file, "text": f"A {colour} {file[:-4]}"},
            "short answers",
            "image",
            (),
            "text",
        ),
        (
            lambda file, colour: {"photo": file, "question": "Colour?", "split": "a", "label": colour},
            *("labels", "photo", ("question",), "label"),
        ),
        (
            lambda file, colour: chat("<image>Colour?", colour) | {"images": [file]},
            "labels",
            "images",
            (),
            None,
        ),
        (
            lambda file, colour: {"messages": [user({"path": file}), assistant(colour)]},
            *("labels", None, (), None),
        ),
        (
            lambda file, colour: {"image": file, "prompt": "Colour?", "chosen": colour, "rejected": "no"},
            *("preference pairs", "image", (), None),
        ),
        (
            lambda file, colour: {"image": file, "question": "?", "choices": COLOURS, "answer": colour},
            *("labels", "image", ("question", "choices"), "answer"),
        ),
        (
            lambda file, colour: {
                "image_path": file,
                "image": file,
                "created_at": f"1 {file}.",
                "label": colour,
            },
            *("labels", "image", (), "label"),
        ),
        (
            lambda file, colour: {"scan": file.replace("0.", "gone."), "label": colour},
            *("labels", "scan", (), "label"),
        ),
    ],
)
def test_the_survey_finds_the_images(make, kind, column, asking, answer):
    found = survey(table(make))
    assert (found.kind, found.image_column, found.asking, found.answer) == (kind, column, asking, answer)
    assert "SmolVLM-256M" in suggest_model(found).value


def test_a_column_that_only_mentions_images_is_text(capsys):
    assert not survey(table(lambda file, colour: {"scan": "gone" + file, "label": colour})).has_images
    assert "The column scan names images" in capsys.readouterr().err
    shutil.copytree("photos", "photos/assets")
    assert not survey(
        table(lambda file, colour: {"text": file * (file == "3.png") or "a", "label": colour})
    ).has_images
    assert not capsys.readouterr().err


def test_init_finds_the_folder_beside_the_file(base, run):
    shutil.copytree("photos", "test")
    rows = [{"id": f"{number}.png", "label": COLOURS[number % 3]} for number in range(30)]
    [written] = run("init", write_jsonl(Path("photos.jsonl"), rows), "--to", "c.yaml", "--model", base)
    data = load_config("c.yaml").data
    assert (data.images, data.image_folder, written["kind"]) == ("id", None, "labels")
    assert data.sources("train")[0].image_folder == str(Path("photos").absolute())
    assert not survey(write_jsonl(Path("either.jsonl"), rows), "label").has_images


def test_init_takes_rows_that_fit_only_with_fewer_tiles(base, run, monkeypatch):
    noise(0, 48, 48).save("photos/large.png")
    file = table(lambda file, colour: {"images": ["large.png"] * 3, "label": colour})
    monkeypatch.setattr("kithara_lite.data.from_config.LONGEST_AUTO_ROW", 100)
    monkeypatch.setattr(
        _Idefics3, "economical", lambda *given, is_slow, own=_Idefics3.economical: own(*given, given[1] > 48)
    )
    [written] = run("init", file, "--to", "c.yaml", "--model", base)
    assert written["settings"]["model.processor"]["do_image_splitting"] is False
    assert "some rows would be too long" in Path("c.yaml").read_text()


@pytest.mark.parametrize("most_bytes", [10**6, 10**4])
def test_plan_reads_a_folder_of_images_whole_or_sampled_and_counts_the_tower(
    most_bytes, base, monkeypatch, capsys
):
    table(lambda file, colour: {"file_name": file, "text": colour})
    monkeypatch.setattr(workload, "MOST_BYTES_READ", most_bytes)
    model = {"name": base, "processor": {"do_image_splitting": False}}
    config, spec = spec_for_planning(load_config({"model": model, "data": {"train": "photos"}}))
    found = workload.workload_from_data(config, Job.from_config(config, spec, None))
    assert ("scaled up" in capsys.readouterr().out) == (most_bytes < 10**6)  # though the file is smaller
    # Each of a tile's 36 patches takes two layers of four projections, attention and an MLP.
    layers = 36 * 2 * 2 * (4 * 24 * 24 + 2 * 36 * 24 + 2 * 24 * 40)
    assert found.job.image_tokens and found.tower_flops == 30 * (layers + 4 * 2 * 9 * 24 * 48)


def test_init_writes_a_config_that_data_shows(base, run, capsys):
    file = table(lambda file, colour: {"photo": file, "colour": colour})
    assert "reads only text" in run("init", file, "--to", "c.yaml", "--model", "builtin:tiny", status=2)
    run("init", file, "--to", "c.yaml", "--model", base)
    written = yaml.safe_load(Path("c.yaml").read_text())
    assert written["model"]["processor"] == {"do_image_splitting": False, "size": {"longest_edge": 24}}
    assert written["data"].items() >= {"images": "photo", "completion": "{colour}", "chat": True}.items()
    first = run(
        "data", "--config", "c.yaml", "data.eval=null", "train.eval_every=null", "evaluation.metrics=[]"
    )[0]
    assert first["images"] == [{"file": str(Path("photos/0.png").absolute()), "tokens": 4}]
    assert "<fake_token_around_image>What is this image's colour?<|im_end|>" in first["text"]
    assert main(["data", "--config", "c.yaml"]) == 0
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "<image>×4" in printed and "Images: 27, in 27 examples. They take 108 tokens" in printed


def test_a_data_set_must_have_the_models_processor(base):
    model = Model.from_preset(base, lora_rank=2, processor={"do_image_splitting": False})
    with pytest.raises(UserError, match=r"other processor settings.*model\.tokenizer"):
        model.accept(SFTDataset([{"image": "photos/0.png", "text": "red"}], tokenizer_handle=base), True)


def test_processors_that_order_the_same_pixels_otherwise_differ(tmp_path):
    one, other = (
        ModelSource(str(tiny_vision_model(tmp_path / n, n))).processor for n in ("gemma4", "gemma4_unified")
    )
    with pytest.raises(UserError, match="prepared for another model"):
        one.check_is(other)


@pytest.mark.parametrize(
    ("family", "key"), [("gemma4", "default_output_length"), ("gemma4_unified", "num_soft_tokens")]
)
def test_an_export_tells_vllm_how_many_tokens_an_image_takes(family, key, tmp_path):
    """vLLM counts them by config.json, and beside an adapter it takes the base model's processor."""
    base = tiny_vision_model(tmp_path / "base", family)
    Model.from_preset(base, 2, processor={"max_soft_tokens": 140}).save_in_hf_format(
        "adapter", only_save_adapters=True
    )
    assert '`--mm-processor-kwargs`.\n\n    {"max_soft_tokens": 140}' in Path("adapter/README.md").read_text()
    Model.from_preset(base, adapter="adapter").save_in_hf_format("merged")
    assert json.loads(Path("merged/config.json").read_text())["vision_config"][key] == 140


def test_a_tokenizer_is_pickled_with_its_processor(base):
    tokenizer = Model.from_preset(base, processor={"do_image_splitting": False}).tokenizer
    rows, copied = [{"image": "photos/0.png", "text": "red"}], pickle.loads(pickle.dumps(tokenizer))
    assert SFTDataset(rows, copied).fingerprint == SFTDataset(rows, tokenizer).fingerprint


def test_a_prompt_is_never_answered_or_trained_without_its_image(base):
    model, row = Model.from_preset(base, lora_rank=2), {"image": "photos/0.png"}
    codec = model.text.codec()
    codec = replace(codec, data=codec.data.model_copy(update={"prompt": "Colour?"}))
    [ids] = codec.encode(row, chat=True)
    Path("photos/0.png").rename("photos/no_suffix")
    assert codec.encode({"image": "photos/no_suffix"}, chat=True)[0].images == ids.images != ()

    client = TrainingClient(model, optax.sgd(0.1))
    for call in (
        lambda: model.generate(ids[:]),
        lambda: model.logits(np.array([ids])),
        lambda: client.forward_backward([Example([*ids, 5], [0] * len(ids) + [1])]),
        lambda: client.forward_backward([Example([*ids, 5])]),
        lambda: client.sample([ids[:]]),
    ):
        with pytest.raises(UserError, match="placeholders, and not the image"):
            call()


@pytest.mark.slow
def test_a_run_and_its_exports_are_asked_with_images_as_it_was_trained(base, run, monkeypatch):
    file = table(lambda file, colour: {"file_name": file, "colour": colour})
    run("init", "photos", "--to", "c.yaml", "--model", base)
    run("train", "--config", "c.yaml", "train.steps=2", "report.samples=1")
    asked = ("generate", "--config", "c.yaml", "--max-new-tokens", 8, "--no-constraint")

    lines = run(*asked, "--input", file)
    [alone] = run(*asked, "--image", "photos/1.png")
    assert alone["token_ids"] == lines[1]["token_ids"] and alone["image_keys"] == lines[1]["image_keys"]
    assert len({tuple(line["log_probs"]) for line in lines}) == len(lines)
    question = "What is this image's colour?"
    assert (
        run(*asked, "--image", "photos/1.png", "--prompt", question)[0]["prompt_ids"] == alone["prompt_ids"]
    )
    theirs = transformers.AutoProcessor.from_pretrained("runs/c/adapter")
    turns = [user({"path": "photos/1.png"}, question)]
    turns[0]["content"][0]["image"] = "photos/1.png"
    assert [alone["prompt_ids"]] == theirs.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=True
    )

    monkeypatch.setattr("sys.stdin", io.StringIO(question + "\n"))
    [said] = run("chat", *asked[1:], "--image", "photos/1.png")
    assert said["token_ids"] == alone["token_ids"]
    model = Model.from_preset(base, adapter="runs/c/adapter")
    settings = {"max_new_tokens": 8, "return_decoded": False, "strip_prompt": True, "use_constraint": False}
    assert model.generate(question, images=noise(1, 9, 7), **settings) == [alone["token_ids"]]
    assert model.generate([turns, {"image": "photos/1.png"}], **settings) == [alone["token_ids"]] * 2

    run(*asked, "--input", file, "--output", "out.jsonl")
    noise(99, 9, 7).save("photos/3.png")
    assert "isn't this command's answer to row 4" in run(
        *asked, "--input", file, "--output", "out.jsonl", status=2
    )
    assert "gone.png is missing" in run(*asked, "--image", "gone.png", status=2)
    Path("text.yaml").write_text("model: {name: builtin:tiny}")
    assert "reads only text" in run("generate", "--config", "text.yaml", "--image", "photos/1.png", status=2)


@pytest.mark.slow
def test_a_processor_that_only_the_training_command_set_travels_with_the_run(base, run):
    table(lambda file, colour: {"file_name": file, "text": colour})
    config = {
        "model": {"name": base},
        "lora": {"rank": 2},
        "data": {"train": "photos"},
        "train": {"steps": 1},
    }
    Path("c.yaml").write_text(json.dumps(config))
    run("train", "--config", "c.yaml", "model.processor.do_image_splitting=false")
    asked = (
        "generate",
        "--config",
        "c.yaml",
        "--max-new-tokens",
        1,
        "--image",
        "photos/1.png",
        "--prompt",
        "?",
    )
    assert run(*asked)[0]["prompt_ids"].count(261) == 4
    run("export", "--config", "c.yaml", "--format", "merged", "--to", "merged")
    assert transformers.AutoProcessor.from_pretrained("merged").image_processor.do_image_splitting is False
    assert "model.processor: was" in run(*asked, "model.processor.do_image_splitting=true", status=2)
    with pytest.raises(UserError, match="was trained with processor="):
        Checkpointer("runs/c/checkpoints", Model.from_preset(base, lora={"rank": 2})).load()
