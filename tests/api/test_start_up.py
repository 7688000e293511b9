"""What a run finds out, says and refuses before its first update."""

import math

import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite import UserError
from kithara_lite.run.summary import run_info, warn_of_waste
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows

ROWS = uneven_rows(4)
CHAT_LORA = {"lora": {"rank": 2}, "data.chat": True, "data.seq_len": 96}


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "model", num_hidden_layers=1)


def test_chat_tokens_that_the_model_never_learned_get_trained_rows(folder, tmp_path, capsys):
    assert make_trainer(tmp_path, folder, ROWS, CHAT_LORA).run.prepare().network.lora.token_ids == ()
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][4] = tensors["lm_head.weight"][280]
    save_file(tensors, folder / "model.safetensors")

    trainer = make_trainer(tmp_path, folder, ROWS, CHAT_LORA)
    assert trainer.run.prepare().network.lora.token_ids == (4,)
    assert "embedding rows of <|im_end|>" in capsys.readouterr().out
    assert trainer.model.trained["lm_head.rows"].tolist() == [tensors["lm_head.weight"][4].tolist()]


def test_token_ids_past_the_embedding_are_refused(folder, tmp_path):
    trainer = make_trainer(tmp_path, folder, [{"prompt": "a", "completion": "b"}])
    trainer.run.spec.train.dataset.store.token_ids = [2, 288]
    with pytest.raises(UserError, match="Token id 288 is outside the model's embedding of 288 rows"):
        trainer.train()


def test_so_are_those_that_a_stream_brings_later(tmp_path, monkeypatch):
    monkeypatch.setattr("kithara_lite.data.readers.mixing.WINDOW_RECORDS", 2)
    narrow = tiny_model(tmp_path / "narrow", num_hidden_layers=1, vocab_size=128)
    rows = [{"prompt": "a", "completion": answer} for answer in ("b", "c", "d", "e\nf")]
    with pytest.raises(UserError, match="Token id 203 is outside the model's embedding of 128 rows"):
        make_trainer(tmp_path, narrow, rows, {"data.streaming": True}).train()


def test_a_stream_needs_a_length_in_steps(folder, tmp_path):
    with pytest.raises(UserError, match="no known epoch"):
        make_trainer(tmp_path, folder, ROWS, {"data.streaming": True, "train.epochs": 1}).train()


@pytest.mark.parametrize(
    ("mesh", "warns"), [({"fsdp": 4}, False), ({"data": 4, "fsdp": 1}, False), ({"fsdp": 7}, True)]
)
def test_the_summary_and_the_warning_of_a_large_unsharded_array(
    mesh, warns, folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("kithara_lite.run.summary.LARGE_ARRAY_BYTES", 288 * 48 * 4)
    run = make_trainer(tmp_path, folder, ROWS, {"mesh": mesh}, devices=math.prod(mesh.values())).run
    warn_of_waste(run.prepare(), run.spec, run.spec.train.plan(4))
    assert ("2 large array(s) are left unsharded" in capsys.readouterr().err) == warns
    count = sum(tensor.size for tensor in load_file(folder / "model.safetensors").values())
    summary = run_info(run.spec, run.prepare(), 0, 6, chose_mesh=False).summary
    assert summary["Parameters"] == f"{count:,} trained, 0 frozen"
    assert f"{count * (1 if mesh['fsdp'] == 4 else 4) / 1024:.2f} KiB trained" in summary["Bytes a device"]
