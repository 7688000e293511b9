"""Signals, and output that nobody reads."""

import gc
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from kithara_lite.interrupts import never_losing_ctrl_c
from tests.support.small_runs import small_config, steps_of

# Stands in for the train command, with what follows as its body.
COMMAND = """
import atexit, hashlib, os, signal, sys, time
from kithara_lite import UserError
from kithara_lite.cli import main, train
from kithara_lite.console import say, warn
signal.signal(signal.SIGINT, signal.default_int_handler)
def run(args):
    {}
train.run = run
sys.exit(main.main())
"""


def train_with(body, *flags, **streams):
    command = [sys.executable, "-c", COMMAND.format(body), "train", "--config", "tiny", *flags]
    return subprocess.Popen(command, **streams)


def dead_end(kind):
    if kind == "full disk":
        return os.open("/dev/full", os.O_WRONLY)
    other_end, ours = os.pipe() if kind == "closed pipe" else pty.openpty()
    os.close(other_end)
    return ours


@pytest.mark.parametrize(
    ("kind", "ending", "status"),
    [
        ("closed pipe", "return {'a': 1}", 0),
        ("full disk", "sys.exit(75)", 75),
        ("hung up", "raise UserError", 2),
    ],
)
def test_output_that_cannot_be_written_changes_neither_the_work_nor_the_status(
    tmp_path, kind, ending, status
):
    body = f"say('a'); warn('b'); print('c' * 99999); print('d'); os.mkdir(r'{tmp_path}/done'); {ending}"
    for flags in ([], ["--json"]):
        output = dead_end(kind)
        assert train_with(body, *flags, stdout=output, stderr=output).wait(120) == status
        os.close(output)
        (tmp_path / "done").rmdir()


@pytest.mark.parametrize(
    "body",
    [
        "print(flush=True); hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
        "atexit.register(os.abort); print(flush=True); time.sleep(999)",
    ],
    ids=["a call that never returns to Python", "a library that can't shut down"],
)
def test_ctrl_c_ends_the_process_despite(body):
    with train_with(body, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
            assert b"Interrupted." in process.stderr.read()
        finally:
            process.kill()


def test_a_ctrl_c_that_lands_in_a_finalizer_is_not_lost():
    class Unlucky:
        def __del__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), never_losing_ctrl_c():
        Unlucky()
        gc.collect()


def test_ctrl_c_under_tee_saves_and_the_json_says_where_the_run_is(tmp_path):
    """Ctrl-C ends `tee` too, so the log's pipe closes just as the signal comes."""
    command = [sys.executable, "-m", "kithara_lite.train", "--config", small_config(tmp_path), "--json"]
    command += [f"output_dir={tmp_path}/run", "train.steps=100000", "checkpoint.every_steps=null"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"step"))
            process.stderr.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(300) == 75
            result = json.load(process.stdout)
        finally:
            process.kill()
    assert (result["stop_reason"], result["export_dir"]) == ("signal", None)
    assert result["saved_step"] == len(steps_of(tmp_path / "run"))
    assert os.listdir(tmp_path / "run/checkpoints") == [str(result["steps"])]
