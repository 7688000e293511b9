import os
import subprocess
import sys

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
