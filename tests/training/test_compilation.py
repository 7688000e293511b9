import os
import subprocess
import sys

from kithara_lite.models.decoder import Decoder
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows

SCRIPT = """
import pathlib, sys, jax
from kithara_lite.training.compilation import keep_compiled_programs

keep_compiled_programs(pathlib.Path(sys.argv[1]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for _ in range(2):
    jax.clear_caches()
    assert jax.jit(lambda x: x * 3)(2) == 6
    [entry] = pathlib.Path(sys.argv[1], "compiled").glob("*lambda*")
    assert len(entry.read_bytes()) > 100
    entry.write_bytes(entry.read_bytes()[:100])
"""


def test_a_cut_off_entry_is_made_again_without_a_warning(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, tmp_path], env=environment, check=True
    )


def test_a_run_goes_on_without_a_default_option_that_is_refused_or_removed(tmp_path, monkeypatch, capsys):
    defaults = {"xla_unknown": 1, "xla_removed": 1, "xla_cpu_enable_fast_math": False}
    monkeypatch.setattr(Decoder, "compiler_options", lambda *_: defaults)
    model = tiny_model(tmp_path / "model", num_hidden_layers=1)
    keys = {"train.compiler_options.xla_removed": None, "train.steps": 2}
    assert len(make_trainer(tmp_path, model, uneven_rows(2), keys).train().history) == 2
    said = capsys.readouterr().err
    assert "without our own options xla_unknown, which" in said and "xla_removed" not in said
