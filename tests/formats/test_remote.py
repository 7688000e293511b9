"""Models that don't fit the disk, servers that fail for a while, and exports that are cut off."""

import json
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.formats import tensors
from kithara_lite.formats.destination import Destination
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from tests.support.exports import full_export, lora_export
from tests.support.memory_bucket import bucket_in_memory
from tests.support.mock_hub import mock_hub
from tests.support.tiny_models import tiny_model

LORA = LoraSpec(4, 12, ("v_proj", "down_proj"))
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"), "mistral", intermediate_size=512)


@pytest.fixture(scope="module")
def export(model):
    return lora_export(ModelSource(model), LORA)


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, model, tmp_path / "cache") as server:
        yield server


@pytest.fixture
def bucket(monkeypatch):
    return bucket_in_memory(monkeypatch)


def leave_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights_sent(hub):
    return sum(size for name, size in hub.sent if name == WEIGHTS)


def test_a_hub_model_larger_than_the_disk_is_read_once_and_never_stored(model, hub, tmp_path, monkeypatch):
    size = (model / WEIGHTS).stat().st_size
    leave_free(monkeypatch, size // 4)
    monkeypatch.setattr(tensors, "_WINDOW_BYTES", 30_000)
    remote, local = ModelSource("acme/open"), ModelSource(model)
    jax.tree.map(np.testing.assert_array_equal, full_export(remote).trained, full_export(local).trained)
    assert weights_sent(hub) == size  # though 8 devices split the columns, or share the rows
    assert remote.fingerprint() == local.fingerprint()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_ranges_follow_the_hub_s_redirect_without_the_token(model, hub, monkeypatch):
    leave_free(monkeypatch, 100_000)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    hub.redirects = True
    assert ModelSource("acme/open").fingerprint() == ModelSource(model).fingerprint()
    asked = [(path, headers["Authorization"]) for _, path, headers in hub.requests if WEIGHTS in path]
    assert {token for path, token in asked if path.startswith("/files/")} == {None}
    assert {token for path, token in asked if "/resolve/" in path} == {"Bearer made-up"}


def test_a_server_that_ignores_ranges_is_refused(hub, monkeypatch):
    leave_free(monkeypatch, 100_000)
    hub.serves_ranges = False
    with pytest.raises(UserError, match="only whole"):
        ModelSource("acme/open").fingerprint()


@pytest.mark.filterwarnings("ignore:Not enough free disk")
def test_a_file_that_must_be_downloaded_is_held_against_the_disk_first(hub, monkeypatch):
    source = ModelSource("acme/open")
    leave_free(monkeypatch, 10)
    with pytest.raises(UserError, match=r"takes .* has 10 B free"):
        source.tokenizer()
    assert {name for name, _ in hub.sent} == {"config.json"}


@pytest.mark.parametrize(("where", "status"), [("/api/", 503), ("/api/", 429), (WEIGHTS, 500)])
def test_a_busy_hub_is_asked_again_and_then_called_temporary(model, hub, monkeypatch, where, status):
    leave_free(monkeypatch, 100_000)
    failures = [status] * 3
    hub.trouble = lambda request: where in request.path and failures and failures.pop()
    assert ModelSource("acme/open").fingerprint() == ModelSource(model).fingerprint()
    assert not failures
    hub.trouble = lambda request: where in request.path and request.command == "GET" and status
    with pytest.raises(TemporaryError, match=str(status)):
        ModelSource("acme/open").fingerprint()


def test_a_dropped_connection_is_retried_also_when_the_config_is_cached(model, hub):
    assert ModelSource("acme/open").spec.family == "mistral"
    failures = ["hang up"] * 2
    hub.trouble = lambda request: failures and failures.pop()
    assert ModelSource("acme/open").fingerprint() == ModelSource(model).fingerprint()


def test_a_mistyped_folder_is_not_put_down_to_a_hub_that_is_down(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("runs/model")
    hub.trouble = lambda request: 503
    with pytest.raises(UserError, match="Did you mean runs/model") as caught:
        ModelSource("runs/modle").fingerprint()
    assert not isinstance(caught.value, TemporaryError) and len(hub.requests) == 1


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_final_at_once(hub, status):
    hub.trouble = lambda request: status
    with pytest.raises(UserError) as caught:
        ModelSource("acme/open").fingerprint()
    assert not isinstance(caught.value, TemporaryError) and len(hub.requests) == 1


def test_a_cached_model_waits_for_no_hub_and_needs_no_room(hub, monkeypatch):
    expected = ModelSource("acme/open").fingerprint()
    leave_free(monkeypatch, 0)
    hub.requests.clear()
    hub.trouble = lambda request: 503
    assert ModelSource("acme/open").fingerprint() == expected
    assert len(hub.requests) == 1


def test_a_merge_goes_from_bucket_to_bucket_with_no_room_on_the_disk(
    model, export, bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 200_000)
    export.write_model(tmp_path / "local", "float32")
    bucket.pipe({f"b/base/{name}": content for name, content in files_of(model).items()})
    bucket.pipe("b/out/.partial-0123abcd/model.safetensors", b"left by a killed export")
    leave_free(monkeypatch, 100_000)
    source = ModelSource("gs://b/base", cache_dir=str(tmp_path / "cache"))
    lora_export(source, LORA).write_model("gs://b/out", "float32")
    found = {path.removeprefix("/b/out/"): bucket.cat(path) for path in bucket.find("b/out")}
    expected = files_of(tmp_path / "local")
    assert found.keys() == expected.keys()
    assert all(found[name] == expected[name] for name in expected if name.startswith("model"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert Destination("gs://b/out").is_whole()


@pytest.mark.parametrize("operation", ["open", "put_file", "info", "cat_file"])
def test_a_bucket_that_fails_leaves_the_earlier_export(export, bucket, monkeypatch, operation):
    def fail(*arguments, **options):
        raise ConnectionResetError("reset")

    export.write_model("gs://b/out", "float32")
    before = bucket.cat(bucket.find("b"))
    with monkeypatch.context() as patch, pytest.raises(TemporaryError, match="gs://b/out"):
        patch.setattr(bucket, operation, fail)
        export.write_model("gs://b/out", "bfloat16")
    assert bucket.cat(bucket.find("b")) == before


def test_of_two_exports_to_one_bucket_folder_the_later_wins_whole(export, bucket):
    with pytest.raises(UserError, match="Another export"), Destination("gs://b/out").staged() as staging:
        (staging.local / "config.json").write_text("{}")
        export.write_model("gs://b/out", "float32")
    assert Destination("gs://b/out").is_whole()
    assert json.loads(bucket.cat("b/out/config.json"))["model_type"] == "mistral"


def test_an_export_too_large_for_the_disk_is_refused_before_any_weight_is_made(export, tmp_path, monkeypatch):
    leave_free(monkeypatch, 100_000)
    monkeypatch.setattr(tensors, "cast", None)
    with pytest.raises(UserError, match=r"The export takes .*97.66 KiB free.*gs://"):
        export.write_model(tmp_path / "out", "float32")
    assert not os.listdir(tmp_path)


def test_a_disk_that_fills_under_the_tokenizer_is_named(export, tmp_path, monkeypatch):
    def save_to_a_full_disk(self, folder):
        self.backend_tokenizer.save("/dev/full")

    if not os.path.exists("/dev/full"):
        pytest.skip("There is no /dev/full.")
    monkeypatch.setattr(type(export.tokenizer), "save_pretrained", save_to_a_full_disk)
    with pytest.raises(UserError, match=r"out: the disk is full.*Make room"):
        export.write_adapter(tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
@pytest.mark.parametrize("share", [None, 0, 0.5])
def test_an_export_that_is_cut_off_is_noticed_and_made_again(export, tmp_path, name, share):
    export.write_model(tmp_path, "float32")
    whole = files_of(tmp_path)
    os.remove(tmp_path / name) if share is None else os.truncate(
        tmp_path / name, int(len(whole[name]) * share)
    )
    assert not Destination(tmp_path).is_whole()
    export.write_model(tmp_path, "float32")
    assert files_of(tmp_path) == whole and Destination(tmp_path).is_whole()


def test_a_smaller_file_of_the_user_s_is_no_damage(export, tmp_path):
    assert not Destination(tmp_path / "absent").is_whole()
    export.write_model(tmp_path, "float32")
    (tmp_path / "README.md").unlink()
    (tmp_path / "generation_config.json").write_text("{}")
    tensors.write_file(tmp_path / WEIGHTS, {"x": (2,)}, "float32", iter([np.ones(2)]))
    assert Destination(tmp_path).is_whole()
    assert Destination(tmp_path).ours().keys().isdisjoint(["generation_config.json", WEIGHTS])


TWO_HOSTS = """
import sys, jax, pytest
address, host, out = sys.argv[1:]
jax.distributed.initialize(address, 2, int(host))
from kithara_lite.formats import loading
from kithara_lite.formats.source import ModelSource
from kithara_lite.formats.export import Export
from tests.support.exports import targets
loading.WHOLE_STACK_BYTES = 100_000
source = ModelSource("acme/open")
wanted = targets(source.spec.weights(), fsdp=2, tensor=2)
weights = loading.load_weights(source, wanted)
assert all(weights[name].sharding == wanted[name].sharding for name in wanted)
Export(source, weights, None, source.tokenizer()).write_model(out, "float32")
"""


def test_two_hosts_fetch_half_of_a_model_each(model, hub, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", TWO_HOSTS, f"127.0.0.1:{listener.getsockname()[1]}"]
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "2",
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_OFFLINE": "0",
    }
    root = os.path.join(os.path.dirname(__file__), "../..")
    hosts = [subprocess.Popen([*command, host, tmp_path / "out"], env=environment, cwd=root) for host in "01"]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    exported, original = load_file(tmp_path / "out" / WEIGHTS), load_file(model / WEIGHTS)
    jax.tree.map(np.testing.assert_array_equal, exported, original)
    assert 1 <= weights_sent(hub) / (model / WEIGHTS).stat().st_size < 1.05  # both read the header
