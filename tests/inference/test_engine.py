"""The engine against whole passes, which have no cache. tests/reference holds it against transformers."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from kithara_lite import Model
from kithara_lite.inference import layout
from kithara_lite.inference.requests import Decoding, Load, Request
from kithara_lite.inference.sampling import choose_sampling
from tests.support.compiler import hasty_compiler  # noqa: F401
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices

RANDOM = np.random.default_rng(0)
REQUESTS = [
    Request(
        index, RANDOM.integers(5, 260, length).tolist(), int(RANDOM.integers(1, 50)), range(1 + index % 3)
    )
    for index, length in enumerate([1, 75, 64, 63, *RANDOM.integers(1, 70, 26)])
]
DECODING = Decoding(range(10, 20), choose_sampling(1.3, None, None), seed=3, step=7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "gemma3_text", tie_word_embeddings=False)


@pytest.fixture(scope="module")
def model(folder):
    with on_devices(1):
        return Model.from_preset(folder, precision="float32")


@pytest.fixture(scope="module")
def shape(model):
    """Far fewer rows than answers, and halved at the end."""
    return replace(model._engine().shape_for(Load.of(REQUESTS)), rows=8, fewest_rows=4, width=128)


@pytest.fixture(scope="module")
def answers(model, shape):
    return list(model._engine().stream(iter(REQUESTS), DECODING, shape))


def assert_same(answers, others):
    assert [replace(one, log_probs=[]) for one in answers] == [replace(one, log_probs=[]) for one in others]
    flat = (np.concatenate([one.log_probs for one in each]) for each in (answers, others))
    np.testing.assert_allclose(*flat, atol=1e-4)


def test_refilled_rows_give_the_log_probabilities_of_whole_passes(model, answers):
    asked = [(request, sample) for request in REQUESTS for sample in request.samples]
    assert [(one.index, one.sample) for one in answers] == [(one.index, sample) for one, sample in asked]
    assert {one.finish_reason for one in answers} == {"stop", "length"}
    texts = [REQUESTS[one.index].prompt + one.token_ids for one in answers]
    every = np.asarray(
        jax.nn.log_softmax(model.logits([ids + [0] * (128 - len(ids)) for ids in texts]) / 1.3)
    )
    for (request, _), answer, log_probs in zip(asked, answers, every, strict=True):
        *earlier, last = answer.token_ids
        assert not set(earlier) & set(DECODING.stop_ids)
        assert (last in DECODING.stop_ids) == (answer.finish_reason == "stop")
        assert answer.finish_reason == "stop" or len(answer.token_ids) == request.limit
        places = len(request.prompt) - 1 + np.arange(len(answer.token_ids))
        np.testing.assert_allclose(answer.log_probs, log_probs[places, answer.token_ids], atol=1e-4)


@pytest.mark.parametrize(
    ("stored", "copy_bytes", "decoding"),
    [
        ({"fsdp": 8}, 2**30, {"data": 4, "tensor": 2}),
        ({"data": 2, "fsdp": 4}, 100_000, {"data": 2, "context": 2, "tensor": 2}),
        ({"fsdp": 2, "tensor": 4}, 0, {"context": 2, "tensor": 4}),
    ],
)
def test_the_mesh_changes_no_answer(folder, answers, monkeypatch, stored, copy_bytes, decoding):
    monkeypatch.setattr(layout, "COPY_BYTES", copy_bytes)
    engine = Model.from_preset(folder, precision="float32", sharding_strategy=stored)._engine()
    assert {axis: size for axis, size in engine._decoder().mesh.shape.items() if size > 1} == decoding
    shape = replace(engine.shape_for(Load.of(REQUESTS)), rows=16)
    with jax.transfer_guard_device_to_host("disallow"):
        assert_same(list(engine.stream(REQUESTS, DECODING, shape)), answers)
