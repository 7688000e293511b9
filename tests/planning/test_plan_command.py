import gzip
import importlib.util
import json
import math
import os
import subprocess
import sys

import pytest

from kithara_lite import Trainer
from kithara_lite.cli.main import main
from kithara_lite.planning import workload
from kithara_lite.planning.hardware import parse_slice
from kithara_lite.planning.hlo import Program
from tests.support.data import write_jsonl
from tests.support.tiny_models import TINY_CONFIGS
from tests.support.training import uneven_rows

needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def plan(capsys):
    def run(recipe, *words):
        assert main(["plan", "--config", recipe, "--json", *words]) == 0
        output = capsys.readouterr()
        return json.loads(output.out), output.err

    return run


def config_alone(folder, **changes):
    sizes = {"hidden_size": 128, "head_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(TINY_CONFIGS["mistral"] | sizes | changes))
    return f"model.name={folder}"


def test_a_gated_recipe_is_planned_with_no_hub_and_no_device():
    script = (
        "import sys; from kithara_lite.cli.main import main\n"
        "assert main(['plan', '--config', 'llama8b_lora.yaml', '--json']) == 0\n"
        "assert not {'optax', 'flax', 'transformers'} & set(sys.modules)\n"
        "assert sys.modules['jax'].config.jax_platforms == 'cpu'\n"
        "assert not sys.modules['jax._src.xla_bridge'].backends_are_initialized()"
    )
    child = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu,cuda"},
    )
    assert child.returncode == 0, child.stderr
    result = json.loads(child.stdout)
    assert (result["fits"], result["source"]) == (True, "estimate")
    assert result["chips"] == parse_slice(result["tpu"]).chips
    assert result["remat"] != "auto" and result["peak_bytes_per_chip"] < result["hbm_bytes_per_chip"]
    assert [tpu["tpu"].partition(":")[0] for tpu in result["slices"]] == ["v4", "v5e", "v5p", "v6e", "tpu7x"]
    assert "--machine-type=tpu7x-standard-4t" in result["slices"][-1]["create"]
    for tpu in result["slices"][:-1]:
        assert f"--accelerator-type={tpu['name']}" in tpu["create"] and tpu["create"] in child.stderr
    costs, times = (result[f"by_{name}"] for name in ("cost", "time"))
    rates = [one["tokens_per_update"] / one["step_seconds"] for one in times]
    assert rates == sorted(rates, reverse=True) and costs[0]["tpu"] == result["tpu"] != times[0]["tpu"]
    assert "hf auth login" in child.stderr
    assert "dollars" not in result and "Modelled, not measured" in child.stderr
    assert "of 11 GB" in child.stderr and "Kithara's rule" in child.stderr


def test_a_job_that_does_not_fit_is_an_answer_with_changes(plan):
    result, text = plan("gemma2b_full.yaml", "--tpu", "v5litepod-1")
    assert (result["fits"], result["chips"], result["remat"]) == (False, 1, "full")
    assert result["excess_bytes"] == result["peak_bytes_per_chip"] - result["hbm_bytes_per_chip"] > 0
    assert "does not fit" in text and "lora.rank=16" in text
    assert all(f"  {part} " in text for part in ("weights", "gradients", "optimizer", "activations", "loss"))


def test_a_job_that_fits_nowhere_is_an_answer_too(plan):
    result, text = plan("gemma2b_full.yaml", "data.seq_len=100000000")
    assert (result["fits"], result["slices"], result["gpus"]) == (False, [], [])
    assert "No TPU slice fits" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tpu", "v5e:3x3"], "Choose from: v5e:1x1"),
        (["--tpu", "v5e:2x2", "mesh.tensor=3"], "doesn't fit 4 device"),
        (["--tpu", "v5e:4x4", "mesh.tensor=16"], "8 attention heads"),
        (["--gpu", "h1000:8"], "Did you mean h100?"),
        (["--gpu", "h100:0"], "count of GPUs from 1 to 8"),
        (["--gpu", "h100:12"], "multiple of 8"),
        (["--gpu", "h100:8", "--tpu", "v6e-8"], "--tpu"),
        (["--gpu", "h100:8", "mesh.tensor=3"], "doesn't fit 8 device"),
        (["--price", "2"], "such as v6e=1.35"),
        (["--tpu", "v6e-8", "--price", "nan"], "--price is 'nan'"),
        (["--dump-hlo", "no/such/folder/step.hlo"], "folder that exists"),
    ],
)
def test_mistakes_are_named(words, message, capsys):
    assert main(["plan", "--config", "gemma2b_full.yaml", *words]) == 2
    assert message in capsys.readouterr().err


def test_gpus_are_planned_with_the_keys_of_a_slice_and_the_basis_of_their_figures(plan):
    words = ("llama8b_lora.yaml", "train.steps=10", "data.train=null")
    (tpu, _), (gpu, text) = plan(*words, "--tpu", "v6e-8"), plan(*words, "--gpu", "H100:8")
    assert gpu.keys() == tpu.keys()
    assert (gpu["tpu"], gpu["chips"], gpu["hosts"], gpu["fits"]) == ("h100:8", 8, 1, True)
    assert gpu["mesh"]["data"] == 8 and gpu["padding"] == []
    assert gpu["dollars"] == pytest.approx(gpu["hours"] * 8 * gpu["dollars_per_chip_hour"])
    assert "989 TFLOP/s" in gpu["basis"]["time"] and all(one in text for one in gpu["basis"].values())


def test_a_small_card_is_told_what_would_fit_and_has_a_cost_only_with_a_price(plan, monkeypatch):
    words = ("llama8b_lora.yaml", "train.steps=10", "data.train=null", "--gpu", "rtx2080ti")
    result, text = plan(*words)
    assert (result["fits"], result["dollars"], result["hbm_bytes_per_chip"]) == (False, None, 8.25 * 2**30)
    assert "model.quantize=nf4" in text and "no list price" in text
    assert plan(*words[:-2], "--gpu", result["gpus"][0]["gpu"])[0]["fits"]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    result, _ = plan(*words, "model.quantize=nf4", "--price", "2")
    assert result["fits"] and result["hbm_bytes_per_chip"] == int(0.9 * 11 * 2**30)
    assert result["dollars"] == pytest.approx(2 * result["hours"])


@pytest.mark.parametrize(("words", "extra"), [([], "tpu"), (["--gpu", "h100"], "gpu-compiler")])
def test_a_missing_compiler_is_explained(words, extra, monkeypatch, capsys):
    find_spec, missing = importlib.util.find_spec, ("libtpu", "jax_cuda12_plugin", "jax_cuda13_plugin")
    monkeypatch.setattr("importlib.util.find_spec", lambda n, *a: None if n in missing else find_spec(n, *a))
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    assert main(["plan", "--config", "gemma2b_full.yaml", "--compile", *words]) == 2
    assert f"kithara-lite[{extra}]" in capsys.readouterr().err


@needs_compiler
@pytest.mark.parametrize("name", ["v5e:1x1", "v6e-8", "v4-8", "v5p-16", "tpu7x-16"])
def test_a_described_slice_has_the_devices_of_a_real_one(name):
    from kithara_lite.planning.compiler import described_devices
    from kithara_lite.planning.hardware import chip_for_device_kind

    tpu = parse_slice(name)
    devices = described_devices(tpu)
    assert len(devices) == tpu.chips * (2 if "7x" in name else 1) == tpu.devices
    assert chip_for_device_kind(devices[0].device_kind) is tpu.chip


@needs_compiler
def test_the_compiler_answers_with_memory_cycles_and_the_program(plan, tmp_path):
    dump = tmp_path / "step.hlo.gz"
    words = (config_alone(tmp_path), "data.seq_len=128", "train.batch_size=1", "--tpu", "v5e:1x1")
    estimate, _ = plan("tiny.yaml", *words)
    result, text = plan("tiny.yaml", *words, "--compile", "--dump-hlo", str(dump))
    assert (result["fits"], result["source"], result["remat"]) == (True, "compiler", estimate["remat"])
    assert result["peak_bytes_per_chip"] > estimate["estimated_bytes"]["weights"]
    hlo = gzip.decompress(dump.read_bytes()).decode()
    assert "splash_mha" in hlo
    assert result["estimated_step_seconds"] * 1.5e9 == pytest.approx(Program(hlo).costs["cycles"])
    assert result["step_seconds"] >= result["estimated_step_seconds"] and result["mesh"] == estimate["mesh"]
    assert result["cycles"] > 0 and "no timing" in text


@needs_compiler
def test_the_compilers_refusal_is_an_answer(plan, tmp_path):
    deep = config_alone(tmp_path, num_hidden_layers=4096)
    words = (deep, "data.seq_len=512", "train.per_device_batch_size=32", "model.attention=xla")
    result, text = plan("tiny.yaml", *words, "train.steps_per_dispatch=1", "--tpu", "v5e:1x1", "--compile")
    assert (result["fits"], result["source"]) == (False, "compiler")
    assert result["excess_bytes"] > 2**30
    assert "train.per_device_batch_size=1" in text


@pytest.mark.parametrize(
    ("target", "message"),
    [("v_prj", "there is no layer v_prj. Did you mean v_proj?"), ("lm_head", "lm_head takes no adapter")],
)
def test_a_target_that_the_model_lacks_is_refused(target, message, capsys):
    assert main(["plan", "--config", "llama8b_lora.yaml", f"lora.targets=[{target}]"]) == 2
    assert f"lora.targets: {message}" in capsys.readouterr().err


def test_with_data_it_gives_the_runs_own_updates_and_their_time_and_cost(plan, tmp_path):
    words = ["train.epochs=3", "train.batch_size=auto", f"output_dir={tmp_path}"]
    result, text = plan("tiny.yaml", *words, "--tpu", "tpu7x-8", "--price", "5")
    spec = Trainer.from_config("tiny.yaml", words).run.spec
    assert result["updates"] == spec.steps
    assert result["tokens_per_update"] == spec.batch_size * spec.train.dataset.max_seq_len
    assert result["hours"] == pytest.approx(spec.steps * result["step_seconds"] / 3600)
    assert result["dollars"] == pytest.approx(result["hours"] * 4 * 5) and "from --price" in text
    assert (result["chips"], math.prod(result["mesh"].values())) == (4, 8)


def test_large_data_is_sampled_from_all_through(plan, tmp_path, monkeypatch):
    rows = sorted(uneven_rows(4000), key=lambda row: len(row["completion"]))
    words = ["train.epochs=1", f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "--tpu", "v5e-4"]
    monkeypatch.setattr(workload, "MOST_BYTES_READ", 50_000)
    monkeypatch.setattr(workload, "_SAMPLE_BYTES", 30_000)
    (sampled, text), (whole, _) = plan("tiny.yaml", *words), plan("tiny.yaml", *words, "--read-data")
    assert "scaled up from" in text
    assert sampled["updates"] == pytest.approx(whole["updates"], rel=0.05)


def test_an_unknown_batch_is_said_to_add_its_accumulated_gradient(plan):
    result, text = plan("gemma2b_full.yaml", "data.train=null", "--tpu", "v5e-4")
    assert f"adds {result['estimated_bytes']['gradients'] / 2**30:.2f} GiB" in text


def test_grpos_answers_wait_for_the_traffic_of_decoding(plan, monkeypatch):
    words = ["llama8b_lora.yaml", "data.train=null", "train.objective=grpo", "grpo.rewards=[number_match]"]
    words += ["grpo.max_new_tokens=512", "mesh.fsdp=-1", "--gpu", "l40s:8"]
    priced = plan(*words)[0]["step_parts"]["generating"]
    monkeypatch.setattr("kithara_lite.planning.timing.decoding_traffic", lambda *_: (0, 0))
    # Each of the 512 tokens adds up 64 branches' outputs, and each sum takes at least 5 microseconds.
    assert priced - plan(*words)[0]["step_parts"]["generating"] > 512 * 64 * 5e-6
