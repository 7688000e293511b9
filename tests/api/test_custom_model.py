"""A user's own Keras model or NNX module trains as it would in a plain loop, and keeps its weights."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx

from kithara_lite import (
    Callback,
    Checkpointer,
    CustomModel,
    Dataloader,
    PreferenceDataset,
    SFTDataset,
    Trainer,
    UserError,
)
from kithara_lite.formats.source import ModelSource

VOCAB, LENGTH = 264, 16
ROWS = [{"prompt": f"{number}+{number}=", "answer": str(2 * number)} for number in range(0, 400, 50)]


@pytest.fixture(scope="module")
def tokenizer():
    return ModelSource("builtin:tiny").tokenizer()


@pytest.fixture(scope="module")
def data(tokenizer):
    return SFTDataset(ROWS, tokenizer, max_seq_len=LENGTH)


class RunningMean(nnx.Module):
    """Each position sees those before it. The two embeddings are one variable."""

    def __init__(self, dropout=0.0, seed=0, dtype=jnp.float32):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCAB, 8, param_dtype=dtype, rngs=rngs)
        self.head = nnx.Embed(VOCAB, 8, rngs=rngs)
        self.head.embedding = self.embed.embedding
        self.mix = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)

    def __call__(self, tokens):
        hidden = self.embed(tokens).cumsum(1) / jnp.arange(1, tokens.shape[1] + 1)[:, None]
        return self.head.attend(self.dropout(self.mix(4 * hidden)))


def keras_model(*middle, **head):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(VOCAB, 8), *middle, keras.layers.Dense(VOCAB, **head)]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *layers])


def whole_batch(data):
    return Dataloader(data, shuffle=False).plan(8).batch(0, np.arange(8))


def mean_loss(logits, batch):
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), batch["targets"][..., None], -1)[..., 0]
    return -(picked * batch["weights"]).sum() / batch["weights"].sum()


def losses(result):
    return [record["loss"] for record in result.history if "loss" in record]


def test_an_nnx_module_with_tied_weights_trains_as_in_a_plain_loop(data, capsys):
    module, batch = RunningMean(), whole_batch(data)
    graph, weights = nnx.split(nnx.clone(module))  # shares the module's first arrays, which must survive
    result = Trainer(module, optax.sgd(0.5), Dataloader(data), steps=3).train()

    step = jax.jit(jax.value_and_grad(lambda w: mean_loss(nnx.merge(graph, w)(batch["tokens"]), batch)))
    for found in losses(result):
        loss, gradients = step(weights)
        weights = jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients)
        assert found == pytest.approx(float(loss), abs=1e-5)
    for ours, theirs in zip(jax.tree.leaves(nnx.state(module)), jax.tree.leaves(weights), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert module.head.embedding is module.embed.embedding
    assert module.embed.embedding[...].addressable_shards[0].data.shape == (VOCAB // 8, 8)
    assert "no packing, fused attention" in capsys.readouterr().out


def test_a_keras_model_trains_as_under_fit_and_leaves_frozen_layers_alone(data):
    ours, theirs = (keras_model(keras.layers.Conv1D(8, 2, padding="causal", trainable=False)) for _ in "ab")
    theirs.set_weights(ours.get_weights())
    batch, frozen = whole_batch(data), ours.layers[1].get_weights()
    Trainer(ours, keras.optimizers.AdamW(0.01, weight_decay=0.1), Dataloader(data), steps=3).train()

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")
    theirs.compile(keras.optimizers.AdamW(0.01, weight_decay=0.1), loss)
    shares = batch["weights"] / batch["weights"].sum()
    theirs.fit(batch["tokens"], batch["targets"], sample_weight=shares, batch_size=8, epochs=3, verbose=0)
    for found, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(ours.layers[1].get_weights()[0], frozen[0])
    np.testing.assert_allclose(ours(batch["tokens"]), theirs(batch["tokens"]), atol=1e-5)


@pytest.mark.parametrize("library", ["keras", "nnx"])
def test_dropout_changes_with_the_step_but_not_the_mesh_and_is_off_in_evaluation(library, data):
    def run(rows_per_device, strategy):
        model = RunningMean(0.5) if library == "nnx" else keras_model(keras.layers.Dropout(0.5))
        loader = Dataloader(data, rows_per_device, batch_size=8, shuffle=False)
        held_out = Dataloader(data) if strategy == "fsdp" else None
        return model, Trainer(CustomModel(model, strategy), optax.sgd(0.0), loader, held_out, steps=3).train()

    (model, result), (_, other) = run(1, "fsdp"), run(2, "data")
    np.testing.assert_allclose(losses(result), losses(other), atol=1e-5)
    assert np.diff(sorted([*losses(result), result.eval_loss])).min() > 2e-5
    if library == "nnx":
        assert not model.dropout.deterministic
        model.eval()
    batch = whole_batch(data)
    assert result.eval_loss == pytest.approx(float(mean_loss(model(batch["tokens"]), batch)), abs=1e-5)


def test_dpo_scores_the_two_answers_apart_and_a_filter_chooses_the_weights(tokenizer):
    rows = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in ROWS]
    pairs, module = PreferenceDataset(rows, tokenizer, max_seq_len=LENGTH), RunningMean()
    model = CustomModel(module, trainable=nnx.LoRAParam)
    trainer = Trainer(model, optax.adam(0.1), Dataloader(pairs), Dataloader(pairs), steps=3, beta=0.5)
    assert losses(trainer.train())[0] == pytest.approx(np.log(2), abs=1e-5)

    def gain(column):
        alone = SFTDataset(rows, tokenizer, max_seq_len=LENGTH, prompt="{prompt}", completion=column)
        batch = whole_batch(alone)
        after, before = (jax.nn.log_softmax(one(batch["tokens"])) for one in (module, RunningMean()))
        picked = np.take_along_axis(np.asarray(after - before), batch["targets"][..., None], -1)[..., 0]
        return (picked * batch["weights"]).sum(1)

    expected = np.log1p(np.exp(-0.5 * (gain("{chosen}") - gain("{rejected}")))).mean()
    assert trainer.evaluate() == pytest.approx(expected, abs=1e-5)
    assert expected < 0.68
    assert sorted(model.trained) == ["mix/lora/lora_a", "mix/lora/lora_b"]
    np.testing.assert_array_equal(module.mix.kernel[...], RunningMean().mix.kernel[...])


class FailAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, record):
        if record["step"] == self.step:
            raise KeyboardInterrupt


def test_the_model_is_usable_after_an_interruption_and_a_rebuilt_one_resumes(data, tmp_path):
    def start(*callbacks):
        model = keras_model(keras.layers.Dropout(0.2))
        saver = Checkpointer(tmp_path, model, save_interval_steps=2)
        optimizer, loader = keras.optimizers.Adam(0.05), Dataloader(data)
        settings = {"steps": 4, "steps_per_dispatch": 1, "checkpointer": saver, "callbacks": callbacks}
        return model, Trainer(model, optimizer, loader, **settings), saver

    (first, trainer, saver), batch = start(FailAt(3)), whole_batch(data)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    saver.wait()
    assert mean_loss(first(batch["tokens"]), batch) < 0.95 * np.log(VOCAB)
    second, resumed, saver = start()
    assert [record["step"] for record in resumed.train().history] == [3, 4]
    np.testing.assert_array_equal(second.get_weights()[0], first.get_weights()[0])

    saver.load(2)
    assert np.abs(second.get_weights()[0] - first.get_weights()[0]).max() > 0.01


def test_resuming_over_other_frozen_weights_is_refused(data, tmp_path):
    def train(seed):
        model = CustomModel(RunningMean(seed=seed), trainable=nnx.LoRAParam)
        Trainer(model, optax.sgd(0.1), Dataloader(data), steps=1, checkpointer=Checkpointer(tmp_path)).train()

    train(seed=0)
    with pytest.raises(UserError, match="frozen weights"):
        train(seed=1)


def test_bfloat16_variables_are_trained_in_float32_and_assignments_are_taken_up():
    module = RunningMean(dtype=jnp.bfloat16)
    model = CustomModel(module)
    model.trained = {name: jnp.full_like(one, 1.0001) for name, one in model.trained.items()}
    assert module.embed.embedding.dtype == jnp.bfloat16
    assert model.trained["embed/embedding"][0, 0] == np.float32(1.0001)
    module.embed.embedding.set_value(jnp.zeros((VOCAB, 8), jnp.bfloat16))
    assert not model.trained["embed/embedding"].any()


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_the_precision_is_read_from_the_model(policy, data):
    model = CustomModel(keras_model(keras.layers.Dense(8, dtype=policy)))
    model.accept(data, for_training=True)
    assert model.network.precision == policy


def test_losses_that_are_left_out_are_reported(data, capsys):
    for head in ({"kernel_regularizer": "l2"}, {"activity_regularizer": "l2"}):
        CustomModel(keras_model(**head)).accept(data, for_training=True)
        assert "left out" in capsys.readouterr().err


def test_what_cannot_be_right_is_refused(data):
    embedding, frozen = nnx.Embed(VOCAB, 8, rngs=nnx.Rngs(0)), keras_model()
    frozen.trainable = False
    fixed = nnx.Sequential(embedding, lambda hidden: hidden + jnp.zeros((4, 8)))  # four positions at most
    for model, rows, reason in [
        (RunningMean(), data.to_packed_dataset(), "packed"),
        (keras_model(keras.layers.BatchNormalization()), data, "changes .*moving_mean"),
        (nnx.Sequential(embedding, nnx.BatchNorm(8, rngs=nnx.Rngs(0))), data, "changes .*mean"),
        (keras_model(kernel_constraint="non_neg"), data, "constraint"),
        (keras_model(keras.layers.GlobalAveragePooling1D()), data, r"logits \[rows, seq, vocab\]"),
        (embedding, data, "8 logits"),
        (fixed, data, "max_seq_len"),
        (frozen, data, "no trainable"),
        (keras.Sequential([keras.layers.Embedding(VOCAB, 8)]), data, "Call it once"),
        (len, data, "from_preset"),
    ]:
        with pytest.raises(UserError, match=reason):
            Trainer(model, optax.sgd(0.1), Dataloader(rows)).train()
    with pytest.raises(UserError, match="tensor axis"):
        CustomModel(embedding, "tensor")
    with pytest.raises(UserError, match="NNX filter"):
        CustomModel(frozen, trainable=nnx.Param)
