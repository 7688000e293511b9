"""A toy family whose layers differ in blocks, weights and shapes, and which has a block of its own."""

import json
from collections import Counter
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from kithara_lite import Model, Trainer, UserError
from kithara_lite.config.loading import load_config
from kithara_lite.formats.keras_hub.configs import backbone_arguments
from kithara_lite.formats.random_model import write_random_model
from kithara_lite.models.blocks.base import Block
from kithara_lite.models.blocks.basic import Linear
from kithara_lite.models.blocks.layer import Branch, Layer
from kithara_lite.models.families import FAMILIES, common, spec_from_config
from kithara_lite.planning.job import Job
from kithara_lite.planning.memory import estimate
from tests.support.data import write_jsonl
from tests.support.training import on_devices

CONFIG = {
    "model_type": "toy", "vocab_size": 288, "hidden_size": 24, "intermediate_size": 40, "echo_size": 12,
    "num_hidden_layers": 5, "num_attention_heads": 2, "rms_norm_eps": 1e-3, "rope_theta": 50.0,
}  # fmt: skip
TOKENS = np.random.default_rng(0).integers(5, 260, (2, 14))


class Echo(Block):
    """Mixes each token with the one before it, so it has a state to carry through decoding."""

    size: int

    def build(self, width):
        self.inward = self.add_part("in_proj", Linear(self.size, ("mlp", "hidden")), width)
        self.gain = self.declare("gain", (self.size,), ("mlp",))
        self.outward = self.add_part("out_proj", Linear(width, ("hidden", "mlp")), self.size)
        self.last = self.declare_state("last", (self.size,), ("mlp",))

    def call(self, x, context):
        now = self.inward(x, context=context)
        before = context.state[self.last][:, None] if context.is_decode else jnp.roll(now, 1, axis=1)
        if state := context.state:
            state.write(self.last, now[:, 0] if context.is_decode else state.last(now, 1)[:, :, 0])
        before = jnp.where(context.positions[..., None] > 0, before, 0)
        return self.outward(jnp.tanh(now + self.gain.value * before), context=context)

    def kept(self, tensor, lanes):
        return super().kept(tensor, lanes) + Counter(working=3 * self.size // tensor)


def read(settings):
    norm, mlp = common.norm(settings), common.mlp(settings)
    echo = Branch("echo", Echo(settings.count("echo_size")), "echo_norm")
    narrow = Branch("mlp", replace(mlp, size=mlp.size // 2), None, "mlp_norm")
    usual = common.layer(common.attention(settings), mlp, norm)
    return common.model(settings, usual, Layer((echo, narrow), norm))


@pytest.fixture(autouse=True)
def toy_family(monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", common.Family("ToyForCausalLM", common.DEFAULTS, read))


@pytest.fixture
def folder(tmp_path):
    return write_random_model(tmp_path / "base", CONFIG, gain=1.3, jitter=0.5)


def plain_logits(folder, tokens):
    """The toy in NumPy, a layer at a time, from its checkpoint. tokens [seq] -> [seq, vocab]."""
    tensors = load_file(folder / "model.safetensors")

    def norm(x, weight):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * weight

    def mlp(x, w):
        gate = x @ w["mlp.gate_proj"].T
        return (gate / (1 + np.exp(-gate)) * (x @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T

    def attention(x, w):
        q, k, v = ((x @ w[f"self_attn.{name}_proj"].T).reshape(-1, 2, 12) for name in "qkv")
        turns = np.exp(1j * np.arange(len(x))[:, None, None] * 50.0 ** -(np.arange(6) / 6))
        q, k = ((one[..., :6] + 1j * one[..., 6:]) * turns for one in (q, k))
        weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k.conj()).real / 12**0.5))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        return mixed.reshape(len(x), -1) @ w["self_attn.o_proj"].T

    x = tensors["model.embed_tokens.weight"][tokens].astype(np.float64)
    for number in range(5):
        prefix = f"model.layers.{number}."
        w = {name.removeprefix(prefix).removesuffix(".weight"): value for name, value in tensors.items()}
        if number % 2:
            now = norm(x, w["echo_norm"]) @ w["echo.in_proj"].T
            x = x + np.tanh(now + w["echo.gain"] * np.pad(now, ((1, 0), (0, 0)))[:-1]) @ w["echo.out_proj"].T
            x = x + norm(mlp(x, w), w["mlp_norm"])
        else:
            x = x + attention(norm(x, w["input_layernorm"]), w)
            x = x + mlp(norm(x, w["post_attention_layernorm"]), w)
    return norm(x, tensors["model.norm.weight"]) @ tensors["lm_head.weight"].T


def test_layers_are_stacked_by_their_place_in_the_group():
    weights = spec_from_config(CONFIG).weights()
    shapes = {name: info.shape for name, info in weights.items() if name.endswith("up_proj.weight")}
    assert shapes == {
        "layers.0.mlp.up_proj.weight": (2, 40, 24),
        "layers.1.mlp.up_proj.weight": (2, 20, 24),
        "layers.4.mlp.up_proj.weight": (1, 40, 24),
    }
    assert weights["layers.1.echo.gain"].tensors == ("model.layers.1.echo.gain", "model.layers.3.echo.gain")


def test_any_order_of_layers_is_grouped_without_losing_or_moving_one():
    spec, random = spec_from_config(CONFIG), np.random.default_rng(0)
    for _ in range(200):
        kinds = [*random.integers(0, 2, random.integers(1, 5))] * random.integers(1, 4)
        kinds = [
            *random.integers(0, 2, random.integers(3)),
            *kinds,
            *random.integers(0, 2, random.integers(3)),
        ]
        groups = replace(spec, layers=tuple(spec.layers[kind] for kind in kinds)).groups
        in_order = [n for group in groups for turn in zip(*group.values(), strict=True) for n in turn]
        assert in_order == list(range(len(kinds)))
        assert all(len({kinds[n] for n in numbers}) == 1 for group in groups for numbers in group.values())


@pytest.mark.parametrize("unroll", [False, True])
def test_logits_are_those_of_the_layers_in_order(folder, unroll):
    with on_devices(1):
        model = Model.from_preset(folder, precision="float32", unroll=unroll)
    np.testing.assert_allclose(model.logits(TOKENS), [plain_logits(folder, row) for row in TOKENS], atol=1e-4)


def test_it_trains_on_a_mesh_and_then_generates_and_exports(folder, tmp_path):
    rows = [{"prompt": f"Count to {n}:", "completion": " " + " ".join("123456"[:n])} for n in range(2, 6)]
    rows = write_jsonl(tmp_path / "rows.jsonl", rows)
    config = {
        "model": {"name": str(folder), "precision": "float32"},
        "lora": {"rank": 4, "targets": ["in_proj", "v_proj", "down_proj"]},
        "data": {"train": rows, "seq_len": 48},
        "train": {"steps": 4},
        "optimizer": {"learning_rate": 1e-2},
        "mesh": {"fsdp": 2, "tensor": 2},
        "report": {"samples": 0},
        "output_dir": str(tmp_path / "run"),
    }
    with on_devices(4):
        trainer = Trainer.from_config(config)
        trainer.train()
        adapted = Model.from_preset(folder, precision="float32", adapter=str(tmp_path / "run" / "adapter"))
    for name, weight in trainer.model.trained.items():
        assert np.abs(weight).max(axis=(1, 2)).all(), f"a layer of {name} was not trained"
        np.testing.assert_array_equal(adapted.trained[name], weight)
    trainer.model.save_in_hf_format(merged := tmp_path / "merged", "float32")
    assert json.loads((merged / "config.json").read_text())["architectures"] == ["ToyForCausalLM"]
    assert np.abs(plain_logits(merged, TOKENS[0]) - plain_logits(folder, TOKENS[0])).max() > 0.1

    prompts = [TOKENS[0].tolist(), TOKENS[1, :3].tolist()]
    wholes = trainer.model.generate(prompts, max_new_tokens=10, stop_token_ids=[], return_decoded=False)
    for prompt, whole in zip(prompts, wholes, strict=True):
        assert len(set(whole[len(prompt) :])) > 3
        assert whole[len(prompt) :] == plain_logits(merged, whole).argmax(-1)[len(prompt) - 1 : -1].tolist()


def test_the_planner_counts_each_kind_of_layer():
    config = load_config({"model": {"name": "toy", "remat": "gate", "unroll": False}}, ["data.seq_len=128"])
    memory = estimate(Job.from_config(config, spec := spec_from_config(CONFIG), None))
    assert memory.weights == 4 * sum(info.size for info in spec.weights().values())
    deeper = estimate(Job.from_config(config, spec_from_config(CONFIG | {"num_hidden_layers": 6}), None))
    assert deeper.activations - memory.activations == 128 * 2 * (24 + 2 * 24 + 20)  # input, results, gate


def test_a_misspelt_target_gets_the_family_s_nearest_name_before_any_weight_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with pytest.raises(UserError, match=r"lora.targets: there is no layer out_prj. Did you mean out_proj\?"):
        Model.from_preset(tmp_path, lora={"targets": ["out_prj"]})


def test_keras_hub_has_no_backbone_for_it():
    with pytest.raises(UserError, match=r"A toy model can't be written as a KerasHub preset.*merged"):
        backbone_arguments(CONFIG)
