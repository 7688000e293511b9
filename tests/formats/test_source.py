import dataclasses
import json
import shutil
import subprocess
import sys

import pytest

from kithara_lite.errors import UserError
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.spec import ModelSpec
from tests.support.memory_bucket import bucket_in_memory
from tests.support.mock_hub import mock_hub
from tests.support.tiny_models import tiny_model


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model")


def test_a_hub_model_is_fetched_only_as_needed_and_then_works_offline(model, tmp_path, monkeypatch):
    (model / "pytorch_model.bin").write_text("never wanted")
    with mock_hub(monkeypatch, model, tmp_path / "cache") as hub:
        source = ModelSource("hf://acme/open")
        assert source.spec == ModelSource(model).spec
        assert hub.downloads == {"config.json"}
        assert source.tokenizer().chat_template == (model / "chat_template.jinja").read_text()
        assert "model.safetensors" not in hub.downloads
        assert source.fingerprint() == ModelSource(model).fingerprint()
        assert "pytorch_model.bin" not in hub.downloads
    offline = ModelSource("acme/open")
    assert offline.fingerprint() == source.fingerprint()
    assert offline.tokenizer().encode("hi") == source.tokenizer().encode("hi")


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("acme/gated", None, "gated: accept its licence at .*acme/gated.*hf auth login.*local folder"),
        ("acme/absent", None, "no folder acme/absent.*no such model.*private"),
        ("acme/open", "v9", "no such revision"),
    ],
)
def test_the_hub_s_refusals_say_what_to_do(model, tmp_path, monkeypatch, name, revision, message):
    with mock_hub(monkeypatch, model, tmp_path / "cache"), pytest.raises(UserError, match=message):
        ModelSource(name, revision).fingerprint()


def test_an_unreachable_hub_says_what_to_do(model, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, model, tmp_path / "cache"):
        assert ModelSource("acme/open").spec.family == "llama"
    with pytest.raises(UserError, match=r"(?s)Can't download acme/other.*network.*local folder"):
        ModelSource("acme/other").fingerprint()
    with pytest.raises(UserError, match=r"cached copy has no weights.*Can't download"):
        ModelSource("acme/open").fingerprint()


@pytest.mark.parametrize("name", ["modle", "./modle", "runs/modle"])
def test_a_mistyped_folder_is_called_a_folder(model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "runs/model")
    with mock_hub(monkeypatch, model, tmp_path / "cache"), pytest.raises(UserError) as refusal:
        ModelSource(name).fingerprint()
    assert refusal.match(f"no folder {name}. Did you mean (runs/)?model")


def test_other_wrong_names_are_explained(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    wrong = {
        "is a file": ModelSource(model / "config.json"),
        "is an adapter": ModelSource(tmp_path),
        "has no config.json": ModelSource(tmp_path / "empty"),
        "is no hub model": ModelSource(model, revision="v2"),
        "only built-in one": ModelSource("builtin:huge"),
    }
    for message, source in wrong.items():
        with pytest.raises(UserError, match=message):
            source.fingerprint()


@pytest.mark.parametrize("text", ["{", "[]", '{"model_type": "gpt2"}', '{"model_type": "llama", "moe": 8}'])
def test_a_bad_config_names_its_file(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=f"{tmp_path}/config.json"):
        ModelSource(tmp_path).fingerprint()


def test_a_bucket_is_read_and_read_again_when_it_changes(model, tmp_path, monkeypatch):
    bucket = bucket_in_memory(monkeypatch)
    for folder in (model, tiny_model(tmp_path / "other", seed=1)):
        bucket.pipe({f"models/tiny/{file.name}": file.read_bytes() for file in folder.iterdir()})
        source = ModelSource("gs://models/tiny/")
        assert source.fingerprint() == ModelSource(folder).fingerprint()
    assert source.tokenizer().eos_token == "<eos>"
    with pytest.raises(UserError, match="There is no gs://models/absent"):
        ModelSource("gs://models/absent").fingerprint()


def test_the_fingerprint_tells_models_apart_but_not_places(model, tmp_path):
    others = [tiny_model(tmp_path / "a", seed=1), tiny_model(tmp_path / "b", rope_theta=701.0)]
    prints = [
        ModelSource(one).fingerprint() for one in (model, shutil.copytree(model, tmp_path / "c"), *others)
    ]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


def test_a_switch_for_a_new_family_changes_no_fingerprint(model):
    source = ModelSource(model)
    source.spec = dataclasses.replace(source.spec, family="later")
    before = source.fingerprint()
    later = dataclasses.make_dataclass("Later", [("experts", int, 1)], bases=(ModelSpec,), frozen=True)
    source.spec = later(**{one.name: getattr(source.spec, one.name) for one in dataclasses.fields(ModelSpec)})
    assert source.fingerprint() == before
    source.spec = dataclasses.replace(source.spec, experts=8)
    assert source.fingerprint() != before


def test_stop_tokens_come_from_both_configs(model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [4, 9]}))
    assert ModelSource(model).stop_token_ids() == (4, 9, 1)


def test_new_tokens_take_spare_rows_and_no_more(tmp_path):
    folder = tiny_model(tmp_path, vocab_size=262)
    assert ModelSource(folder, new_tokens=["<a>"]).tokenizer().encode("<a>") == [2, 261]
    with pytest.raises(UserError, match="none to spare for '<b>'"):
        ModelSource(folder, new_tokens=["<a>", "<b>"]).tokenizer()


def test_reading_a_model_s_shape_touches_no_device():
    script = (
        "import sys, kithara_lite.formats.peft as peft; peft.ModelSource('builtin:tiny').fingerprint();"
        "assert not {'optax', 'transformers'} & set(sys.modules);"
        "assert not sys.modules['jax._src.xla_bridge'].backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
