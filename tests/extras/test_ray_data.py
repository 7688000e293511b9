"""A Ray data set as a source. Ray looks for cloud servers when it starts, so it runs with loopback alone."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.support.isolation import isolated

SCRIPT = """
import json, ray
from kithara_lite.data.datasets import SFTDataset
from tests.support.data import chat, make_tokenizer, trained

ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
rows = ray.data.from_items([chat("Q", str(number)) for number in range(6)], override_num_blocks=3)
print("\\n" + json.dumps(trained(SFTDataset(rows, make_tokenizer(), chat_template="plain"))))
"""


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Needs the ray extra.")
def test_rows_from_ray_keep_their_order(request):
    command = isolated(sys.executable, "-c", SCRIPT)
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=request.config.rootpath)
    assert done.returncode == 0, done.stderr
    assert json.dumps([[f"{number}</s>"] for number in range(6)]) in done.stdout
