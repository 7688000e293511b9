import json

from kithara_lite.cli.main import main
from tests.support.machines import attach_tpus


def test_doctor_reports_the_machine_and_never_the_token(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    assert main(["doctor", "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert report["devices"] == {"platform": "cpu", "count": 8, "kind": "cpu", "hosts": 1}
    assert report["hub_token"] is True
    assert report["versions"]["jax"] in printed.err
    assert "made-up-token" not in printed.out + printed.err


def test_doctor_says_why_a_tpu_is_not_used(monkeypatch, tmp_path, capsys):
    attach_tpus(monkeypatch, tmp_path)
    try:
        status = main(["doctor"])
    except SystemExit as leaving:
        status = leaving.code
    assert status == 1
    assert "4 TPU chips, but JAX runs on the CPU. JAX_PLATFORMS is set to cpu" in capsys.readouterr().out


def test_doctor_counts_two_ironwood_devices_as_one_chip(monkeypatch, capsys):
    found = {"platform": "tpu", "count": 8, "kind": "TPU7x", "hosts": 1}
    monkeypatch.setattr("kithara_lite.cli.doctor._devices", lambda: (found, None))
    assert main(["doctor"]) == 0
    assert "4 tpu7x chip(s)" in capsys.readouterr().out
