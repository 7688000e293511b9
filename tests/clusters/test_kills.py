from benchmarks.kill_and_resume import compare
from tests.support.small_runs import small_config


def test_a_run_killed_in_a_save_and_in_its_export_ends_as_the_unbroken_one(tmp_path):
    arguments = ["--config", str(small_config(tmp_path)), "train.steps=60"]
    outcome = compare(arguments, tmp_path / "runs", kills=2, devices=[2])
    assert outcome["each_step_once"]
    assert outcome["largest_weight_difference"] == outcome["largest_loss_difference"] == 0
