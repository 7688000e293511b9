"""Kithara's names and arguments work, or are refused with a reason."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import jax
import keras
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from kithara_lite import (
    Callback,
    Checkpointer,
    Dataloader,
    KerasHubModel,
    Model,
    Profiler,
    SFTDataset,
    TextCompletionDataset,
    Trainer,
    UserError,
)
from tests.support.tiny_models import tiny_model

ROWS = [{"question": f"{number}+{number}=", "sum": 2 * number} for number in range(16)]


class Recorder(Callback):
    """Notes what it is told, and presses Ctrl-C at one step."""

    def __init__(self, interrupt_at):
        self.events, self.interrupt_at = [], interrupt_at

    def on_start(self, run):
        self.events.append(f"start {run.first_step} to {run.last_step}")

    def on_step(self, record):
        if record["step"] == self.interrupt_at:
            os.kill(os.getpid(), signal.SIGINT)

    def on_evaluation(self, record):
        self.events.append(f"evaluation {record['step']}")

    def on_end(self, result):
        self.events.append(result.stop_reason)


def doubled_loss(predictions, batch):
    return 2 * optax.softmax_cross_entropy_with_integer_labels(predictions.logits(), batch["targets"])


def mean_loss(model, data):
    batch = Dataloader(data, shuffle=False).plan(16).batch(0, np.arange(16))
    losses = optax.softmax_cross_entropy_with_integer_labels(model.logits(batch["tokens"]), batch["targets"])
    return float(np.average(losses, weights=batch["weights"]))


@pytest.fixture(scope="module")
def handle(tmp_path_factory):
    return str(tiny_model(tmp_path_factory.mktemp("base"), "mistral", num_hidden_layers=1))


@pytest.fixture(scope="module")
def data(handle):
    return SFTDataset(
        source=ROWS,
        tokenizer_handle=handle,
        column_mapping={"prompt": "question", "answer": "text"},
        max_seq_len=16,
        custom_formatting_fn=lambda row: {"question": row["question"], "text": str(row["sum"])},
    )


@pytest.fixture(scope="module")
def run(handle, data, tmp_path_factory):
    """One trainer with every argument: interrupted, taken to its end, and then trained on."""
    folder, recorder = tmp_path_factory.mktemp("run"), Recorder(interrupt_at=3)
    model = KerasHubModel.from_preset(
        model_handle=handle, lora_rank=4, precision="float32", sharding_strategy=None
    )
    checkpointer = Checkpointer(
        checkpoint_dir=str(folder / "checkpoints"),
        model=model,
        use_async=True,
        save_interval_steps=-1,
        max_to_keep=2,
    )
    trainer = Trainer(
        model=model,
        optimizer=keras.optimizers.AdamW(learning_rate=0.02, weight_decay=0.01),
        train_dataloader=Dataloader(data, per_device_batch_size=1, dataset_is_sharded_per_host=False),
        eval_dataloader=Dataloader(data, per_device_batch_size=1),
        epochs=4,
        log_steps_interval=1,
        eval_epochs_interval=2,
        max_eval_samples=sys.maxsize,
        tensorboard_dir=str(folder / "tensorboard"),
        profiler=Profiler(
            mode="xplane",
            output_path=str(folder),
            optional_postfix="trace",
            max_profile_steps=1,
            skip_first_n_steps=6,
        ),
        checkpointer=checkpointer,
        loss=doubled_loss,
        callbacks=[recorder],
        steps_per_dispatch=1,
    )
    handler = signal.getsignal(signal.SIGINT)
    interrupted = trainer.train()
    meanwhile = mean_loss(model, data)
    finished, again = trainer.train(), trainer.train()
    assert signal.getsignal(signal.SIGINT) is handler
    return SimpleNamespace(**locals())


def test_ctrl_c_leaves_a_usable_model_and_train_goes_on(run):
    assert (run.interrupted.stop_reason, run.interrupted.steps) == ("signal", 4)
    assert 2 * run.meanwhile == pytest.approx(run.interrupted.eval_loss, abs=1e-4)
    assert (run.finished.stop_reason, run.finished.steps) == ("finished", 8)


def test_train_after_the_end_trains_as_long_again(run):
    assert [record["step"] for record in run.again.history if "loss" in record] == list(range(1, 17))
    assert run.again.eval_loss < run.finished.eval_loss < run.interrupted.eval_loss


def test_callbacks_hear_of_each_call_and_evaluation(run):
    assert run.recorder.events == [
        *("start 0 to 8", "evaluation 0", "evaluation 4", "signal"),
        *("start 4 to 8", "evaluation 8", "finished"),
        *("start 8 to 16", "evaluation 12", "evaluation 16", "finished"),
    ]


def test_evaluate_gives_the_mean_of_the_custom_loss(run, data):
    assert run.trainer.evaluate() == pytest.approx(2 * mean_loss(run.model, data), abs=1e-4)


def test_the_trace_and_tensorboards_events_are_written(run):
    (trace,) = run.folder.glob("trace/plugins/profile/*/*.xplane.pb")
    assert trace.stat().st_size > 1000
    events = b"".join(file.read_bytes() for file in run.folder.glob("tensorboard/**/events.out.tfevents.*"))
    assert np.float32(run.again.loss).tobytes() in events


def test_the_checkpointer_loads_and_saves_by_hand(run, data, tmp_path):
    assert sorted(int(folder.name) for folder in run.folder.glob("checkpoints/[0-9]*")) == [8, 16]
    by_hand = Checkpointer(str(tmp_path), run.model, use_async=False)
    by_hand.save(step=0, blocking=True)
    run.checkpointer.load(step=8)
    assert 2 * mean_loss(run.model, data) == pytest.approx(run.finished.eval_loss, abs=1e-4)
    by_hand.load()
    assert 2 * mean_loss(run.model, data) == pytest.approx(run.again.eval_loss, abs=1e-4)


def test_generate_takes_kitharas_arguments(run, handle):
    model, tokenizer = run.model, run.model.tokenizer
    prompt, endless = tokenizer.encode("3+3="), {"max_length": 12, "stop_token_ids": []}
    [whole] = model.generate(inputs=np.array(prompt), return_decoded=False, **endless)
    assert (whole[: len(prompt)], len(whole)) == (prompt, 12)
    for given in ({"tokenizer_handle": handle}, {"tokenizer": tokenizer}):
        assert model.generate("3+3=", skip_special_tokens=False, **given, **endless) == [
            tokenizer.decode(whole)
        ]
    assert model.generate(["3+3="], strip_prompt=True, **endless) == [
        tokenizer.decode(whole[len(prompt) :], skip_special_tokens=True)
    ]
    stopped = model.generate([prompt], 12, [whole[len(prompt)]], strip_prompt=True, return_decoded=False)
    assert stopped == [[whole[len(prompt)]]]


def test_save_in_hf_format_merges_or_keeps_the_adapter_apart(run, handle, tmp_path):
    def read(folder, name="model.layers.0.self_attn.q_proj.weight"):
        return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}[name]

    run.model.save_in_hf_format(output_dir=str(tmp_path / "merged"), dtype="float32")
    run.model.save_in_hf_format(tmp_path / "alone", only_save_adapters=True)
    run.model.save_in_hf_format(tmp_path / "apart", save_adapters_separately=True)
    base = read(type(tmp_path)(handle))
    np.testing.assert_array_equal(read(tmp_path / "apart"), base)
    for adapter in (tmp_path / "alone", tmp_path / "apart/adapter"):
        settings = json.loads((adapter / "adapter_config.json").read_text())
        assert (settings["r"], settings["lora_alpha"]) == (4, 4)
        assert sorted(settings["target_modules"]) == ["q_proj", "v_proj"]
        a, b = (
            read(adapter, f"base_model.model.model.layers.0.self_attn.q_proj.lora_{x}.weight") for x in "AB"
        )
        assert np.abs(b @ a).max() > 0.01
        np.testing.assert_allclose(read(tmp_path / "merged"), base + b @ a, atol=1e-6)


def test_max_eval_samples_limits_the_evaluation(run, data):
    loader = Dataloader(data)
    trainer = Trainer(
        run.model, optax.sgd(0.1), loader, loader, eval_steps_interval=sys.maxsize, max_eval_samples=3
    )
    assert trainer.evaluate() == pytest.approx(mean_loss(run.model, data.sample(3)), abs=1e-4)


def test_wandb_project_adds_that_sink(run, data, monkeypatch):
    monkeypatch.setattr("kithara_lite.api.trainer.WeightsAndBiases", lambda project, folder, config: project)
    assert Trainer(run.model, optax.sgd(0.1), Dataloader(data), wandb_project="mine").callbacks == ["mine"]


def test_plain_text_is_mapped_and_packed(run):
    text = TextCompletionDataset(
        ROWS, run.model.tokenizer, column_mapping={"text": "question"}, max_seq_len=32
    )
    assert Dataloader(text).plan(1).steps_per_epoch == 16
    assert Dataloader(text.to_packed_dataset()).plan(1).steps_per_epoch == 4


def test_sharding_strategy_chooses_the_mesh(handle):
    for strategy, sizes in [("data", (8, 1, 1, 1, 1)), ({"fsdp": -1, "tensor": 2}, (1, 4, 1, 1, 2))]:
        model = Model.from_preset(preset_handle=handle, sharding_strategy=strategy)
        assert tuple(jax.tree.leaves(model.trained)[0].sharding.mesh.shape.values()) == sizes


def test_what_cannot_apply_is_refused_with_the_reason(run, handle, data, tmp_path):
    class Subclassed(Trainer):
        loss_fn = keras.losses.SparseCategoricalCrossentropy()

    model, needed = run.model, (run.model, optax.sgd(0.1), Dataloader(data))
    (tmp_path / "config.json").write_text(
        '{"class_name": "GPT2Backbone", "registered_name": "keras_hub>GPT2Backbone"}'
    )
    for call, reason in [
        (lambda: Model.from_preset(), "needs a handle"),
        (lambda: Model.from_preset(tmp_path), "CustomModel"),
        (lambda: Model.from_preset(handle, precision="bfloat16"), "mixed_bfloat16"),
        (lambda: Model.from_preset(handle, sharding_strategy=object()), "logical axes"),
        (lambda: Model.from_preset(handle, scan_layers=True), "scan_layers"),
        (lambda: model.generate("a", stop_token_ids="eos"), "list of token ids"),
        (lambda: model.generate("a long prompt", max_length=4), "max_length"),
        (lambda: model.save_in_hf_format("hf://me/mine"), "hf upload me/mine"),
        (lambda: Dataloader(data, dataset_is_sharded_per_host=True), "whole data set"),
        (lambda: Trainer(*needed, steps=1, epochs=1), "both set"),
        (lambda: Trainer(*needed, eval_steps_interval=5), "eval_dataloader"),
        (lambda: Trainer(*needed, log_steps_interval=-1), "above zero"),
        (lambda: Trainer(*needed, callbacks=[keras.callbacks.History()]), "kithara_lite.Callback"),
        (lambda: Trainer(*needed, max_eval_samples=sys.maxsize).evaluate(), "no held-out data"),
        (
            lambda: Trainer(*needed, loss=lambda predictions, _: predictions.cross_entropy()).train(),
            "each position",
        ),
        (lambda: Profiler(mode="nsys"), "nsys profile"),
        (lambda: Subclassed(*needed), "loss="),
    ]:
        with pytest.raises(UserError, match=reason):
            call()
    with pytest.raises(ImportError, match='sharding_strategy="fsdp"'):
        from kithara_lite import PredefinedShardingStrategy  # noqa: F401


def python(program, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    return subprocess.run(
        [sys.executable, "-c", program], env=inherited | environment, capture_output=True, text=True
    )


def test_importing_is_silent_and_light_and_chooses_the_backend():
    loaded = "{'jax', 'keras', 'numpy', 'transformers'} & set(sys.modules)"
    ended = python(f"import os, sys, kithara_lite; print(os.environ['KERAS_BACKEND'], {loaded})")
    assert (ended.stdout, ended.stderr) == ("jax set()\n", "")


def test_another_keras_backend_is_refused_with_the_fix():
    ended = python("from kithara_lite import Trainer", KERAS_BACKEND="torch")
    assert "UserError: Keras is set to its torch backend" in ended.stderr
    assert "KERAS_BACKEND=jax" in ended.stderr
