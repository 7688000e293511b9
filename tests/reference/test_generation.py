"""200 prompts of uneven length against transformers' greedy answers, through `generate --input`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from kithara_lite import Model
from kithara_lite.cli.main import main
from tests.support.data import write_jsonl
from tests.support.small_runs import finish, host_settings
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices, random_text

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

RANDOM = np.random.default_rng(0)
PROMPTS = [random_text(RANDOM, 0, 90) for _ in range(200)]
NEW_TOKENS, STOPS = 24, [1, *range(40, 50)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    model = tiny_model(folder / "model", "gemma2", tie_word_embeddings=False)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    write_jsonl(folder / "rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    (folder / "run.yaml").write_text(json.dumps({"model": {"name": str(model), "precision": "float32"}}))
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """Each answer's tokens and log-probabilities."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", padding_side="left")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    result = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)
    best = torch.stack(result.logits, 1).log_softmax(-1).amax(-1).tolist()
    answers = result.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    ends = [next((at + 1 for at, token in enumerate(ids) if token in STOPS), NEW_TOKENS) for ids in answers]
    assert len(set(ends)) > 10
    return [(ids[:end], log_probs[:end]) for ids, log_probs, end in zip(answers, best, ends, strict=True)]


@pytest.mark.parametrize(("processes", "devices"), [(1, 1), (1, 8), (2, 2)])
def test_greedy_answers_and_log_probabilities(folder, expected, tmp_path, processes, devices):
    files = {
        "--config": folder / "run.yaml",
        "--input": folder / "rows.jsonl",
        "--output": tmp_path / "out.jsonl",
    }
    command = [
        "generate",
        *(f"{flag}={path}" for flag, path in files.items()),
        f"--max-new-tokens={NEW_TOKENS}",
    ]
    if processes == 1:
        with on_devices(devices):
            assert main(command) == 0
    else:
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        program = [sys.executable, "-m", "kithara_lite", *command]
        finish(*(subprocess.Popen([*program, *settings], **options) for settings in host_settings()))
    lines = [json.loads(line) for line in files["--output"].read_text().splitlines()]
    assert [line["token_ids"] for line in lines] == [ids for ids, _ in expected]
    assert [line["finish_reason"] == "stop" for line in lines] == [ids[-1] in STOPS for ids, _ in expected]
    ours = np.concatenate([line["log_probs"] for line in lines])
    np.testing.assert_allclose(ours, np.concatenate([log_probs for _, log_probs in expected]), atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "devices"),
    [
        (["repetition_penalty"], 1),
        (["repetition_penalty", "suppress_tokens", "begin_suppress_tokens"], 8),
    ],
)
def test_the_generation_config_changes_the_tokens_as_in_transformers(tmp_path, keys, devices):
    """Answers are longer than one call of the decode program, so the penalty must outlast a call."""
    folder, prompts = (
        tiny_model(tmp_path, "mistral", num_hidden_layers=1),
        [[9], [7, 80, 7], [*range(20, 90)]],
    )
    options = {"max_new_tokens": 45, "return_decoded": False, "strip_prompt": True}
    with on_devices(devices):
        plain = Model.from_preset(folder, precision="float32").generate(prompts, **options)
        settings = {
            "repetition_penalty": 1.4,
            "suppress_tokens": [plain[1][0], plain[2][0], 9999],
            "begin_suppress_tokens": plain[0][:20],
        }
        settings = {"eos_token_id": 1} | {key: settings[key] for key in keys}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        model = Model.from_preset(folder, precision="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = [
        theirs.generate(torch.tensor([ids]), max_new_tokens=45)[0, len(ids) :].tolist() for ids in prompts
    ]
    assert model.generate(prompts, **options) == expected != plain
    assert max(map(len, expected)) == 45
    assert model.generate(prompts, use_generation_config=False, **options) == plain
