import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from kithara_lite import Model, UserError
from kithara_lite.data.batches.collator import collate
from kithara_lite.inference.programs import decode
from kithara_lite.inference.sampling import allowed_logits, choose_sampling, next_tokens
from tests.support.tiny_models import tiny_model

PROMPTS = [[2, *range(40, 60)], [2, 77], [2, 9, 10, 11, 12]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), "gemma3_text", tie_word_embeddings=False)
    return Model.from_preset(folder, precision="float32", sharding_strategy={"data": 2, "tensor": 2})


def new_ids(model, prompts, **options):
    options = {"max_new_tokens": 12, "stop_token_ids": []} | options
    return model.generate(prompts, strip_prompt=True, return_decoded=False, **options)


def test_the_cache_gives_what_whole_passes_give(model):
    answers = new_ids(model, PROMPTS)
    whole = [prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)]
    best = model.logits([ids + [0] * (40 - len(ids)) for ids in whole]).argmax(-1)
    for row, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True)):
        assert len(set(answer)) > 3
        assert answer == best[row, len(prompt) - 1 : len(prompt) + 11].tolist()


def test_log_probs_are_the_trained_targets_own(model):
    batch = collate([[]] * 4, 12)
    batch["tokens"], batch["targets"] = np.random.default_rng(0).integers(5, 260, (2, 4, 12), np.int32)
    batch["positions"][:], batch["segments"][:], batch["weights"][:, 3:] = np.arange(12), 1, 1
    every = jax.nn.log_softmax(model.logits(batch["tokens"]))
    expected = np.take_along_axis(every, batch["targets"][..., None], -1)[..., 0] * batch["weights"]
    np.testing.assert_allclose(model.engine().log_probs(batch), expected, atol=1e-4)


def test_stops_limits_and_other_lengths_reuse_the_program(model):
    answers = new_ids(model, PROMPTS)
    programs = decode._cache_size()
    stop = answers[0][4]
    expected = [answer[: answer.index(stop) + 1] if stop in answer else answer for answer in answers]
    assert new_ids(model, PROMPTS, stop_token_ids=[stop]) == expected
    assert new_ids(model, PROMPTS[1], max_new_tokens=None, max_length=7) == [answers[1][:5]]
    assert model.generate("Hello", max_length=9)[0].startswith("Hello")
    chat = model.generate("Hi", chat=True, max_new_tokens=1, skip_special_tokens=False)[0]
    assert "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n" in chat
    assert decode._cache_size() == programs


def test_sampling_is_seeded_and_top_k_of_one_is_greedy(model):
    first = new_ids(model, PROMPTS, temperature=1.5, seed=1)
    assert first == new_ids(model, PROMPTS, temperature=1.5, seed=1)
    assert first != new_ids(model, PROMPTS, temperature=1.5, seed=2)
    assert new_ids(model, PROMPTS, temperature=1.5) != new_ids(model, PROMPTS, temperature=1.5)
    assert new_ids(model, PROMPTS, top_k=1) == new_ids(model, PROMPTS)


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(2, None, [1, 3]), (None, 0.75, [0, 1, 3]), (3, 0.75, [1, 3]), (None, 0.01, [1])],
)
def test_top_k_comes_before_top_p(top_k, top_p, kept):
    logits = allowed_logits(np.log([[0.2, 0.4, 0.1, 0.3]]), choose_sampling(None, top_k, top_p))
    assert np.flatnonzero(np.isfinite(logits)).tolist() == kept


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (150, 0.9)])
def test_tokens_are_drawn_at_their_tempered_rates(top_k, top_p):
    logits, draws = np.random.default_rng(0).normal(size=300).astype(np.float32), 30_000
    tempered = np.exp(logits / 1.4) / np.exp(logits / 1.4).sum()
    order = np.argsort(-logits)[:top_k]
    kept = order[np.cumsum(tempered[order]) - tempered[order] < (top_p or 2) * tempered[order].sum()]
    keys, sampling = jax.random.split(jax.random.key(0), draws), choose_sampling(1.4, top_k, top_p)
    drawn, log_probs = jax.device_get(
        jax.jit(next_tokens)(*[np.tile(logits, (draws, 1))] * 2, sampling, keys)
    )
    assert set(drawn) == set(kept)
    expected = draws * tempered[kept].astype(float) / tempered[kept].astype(float).sum()
    assert chisquare(np.bincount(drawn)[kept], expected).pvalue > 0.01
    np.testing.assert_allclose(log_probs, np.log(tempered[drawn]), atol=1e-5)


def test_a_text_stays_within_the_context(model, tmp_path, monkeypatch, capsys):
    engine = model.engine()  # so that its programs serve
    model = Model.from_preset(tiny_model(tmp_path, max_position_embeddings=24), precision="float32")
    monkeypatch.setattr(model, "engine", lambda: engine)
    assert list(map(len, new_ids(model, PROMPTS))) == [3, 12, 12]
    assert "Answer 1 ends at the model's context of 24" in capsys.readouterr().err
    with pytest.raises(UserError, match="Prompt 2 has 24 tokens"):
        new_ids(model, [[2], [2] * 24])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "A prompt is a string"),
        ([2, 999], {}, "Token id 999 is outside"),
        ("Hello", {"max_length": 3}, "already has 6 tokens"),
        ("Hello", {"max_new_tokens": 0}, "from 1 to"),
        ("Hello", {"top_p": 1.5}, "top_p is 1.5"),
        ("Hello", {"temperature": -1}, "temperature is -1"),
    ],
)
def test_bad_requests_are_refused(model, inputs, options, message):
    with pytest.raises(UserError, match=message):
        model.generate(inputs, **options)
