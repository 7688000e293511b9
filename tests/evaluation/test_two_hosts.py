"""Two real processes, over loopback."""

import json

from kithara_lite import Trainer
from tests.support.compiler import hasty_compiler  # noqa: F401
from tests.support.small_runs import finish, host_settings, small_config, start
from tests.support.training import on_devices

METRIC = """
import jax
def mine(completion_ids, trainer_state):
    assert jax.process_index() == 0
    return [1000 * (trainer_state.global_step == 2) + sum(one) / 1000 for one in completion_ids]
"""


def test_two_hosts_score_and_choose_as_one_does(tmp_path):
    config, one, two = small_config(tmp_path), tmp_path / "one", tmp_path / "two"
    (tmp_path / "mine.py").write_text(METRIC)
    keys = [f"data.eval={tmp_path}/rows.jsonl", "checkpoint.keep_best=true"]
    keys += ["train={steps: 12, eval_every: 2, early_stopping: 1}"]
    keys += [f"evaluation={{metrics: ['{tmp_path}/mine.py:mine'], best_by: mine, max_new_tokens: 3}}"]
    finish(*(start(config, two, *keys, *settings, devices=1) for settings in host_settings()))
    with on_devices(2):
        result = Trainer.from_config(config, [*keys, f"output_dir={one}"]).train()
    assert (result.steps, result.best_step) == (4, 2)
    for name in ("checkpoints/finished.json", "answers/before.jsonl", "answers/after.jsonl"):
        assert (two / name).read_text() == (one / name).read_text()
    logged = [json.loads(line).get("eval_mine") for line in (two / "metrics.jsonl").read_text().splitlines()]
    assert logged == [record.get("eval_mine") for record in result.history]
