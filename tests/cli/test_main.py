import errno
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from kithara_lite import __version__
from kithara_lite.cli.main import COMMANDS, main
from kithara_lite.config.loading import load_config, recipes
from kithara_lite.console import say
from kithara_lite.errors import TemporaryError, UserError


@pytest.fixture
def call(monkeypatch, tmp_path, capsys):
    """Runs a command line with `run` standing in for the data command."""
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text("model: {name: m}")

    def call_main(*argv, run=None):
        command = types.SimpleNamespace(
            TAKES_CONFIG=True, add_arguments=lambda parser: parser.add_argument("--limit", type=int), run=run
        )
        monkeypatch.setitem(sys.modules, "kithara_lite.cli.data", command)
        return main(argv), *capsys.readouterr()

    return call_main


def test_overrides_go_anywhere_among_the_flags(call):
    seen = []
    argv = ["lora.rank=8", "--config", "c.yaml", "data.prompt=A: {a}", "--limit", "2", "mesh.fsdp=-1"]
    assert call("data", *argv, run=seen.append)[0] == 0
    (args,) = seen
    assert (args.config.lora.rank, args.config.data.prompt, args.limit) == (8, "A: {a}", 2)
    assert args.config.mesh.model_fields_set == {"fsdp"}


def test_a_flag_given_twice_is_named(call):
    seen = []
    status, _, err = call("data", "--config", "c.yaml", "--limit", "2", "--limit", "3", run=seen.append)
    assert (status, seen[0].limit) == (0, 3)
    assert "--limit takes one value" in err


def test_json_is_strict_and_alone_on_standard_output(call):
    def run(args):
        say("chatter")
        yield {"loss": float("nan"), "ids": np.arange(2), "more": [np.float32("inf"), Path("a")]}
        yield {"text": "\x1bé"}

    status, out, err = call("data", "--config", "c.yaml", "--json", run=run)
    assert (status, err) == (0, "chatter\n")
    assert list(map(json.loads, out.splitlines())) == [
        {"loss": None, "ids": [0, 1], "more": [None, "a"]},
        {"text": "\x1bé"},
    ]
    assert call("data", "--config", "c.yaml", run=run) == (0, "chatter\n", "")


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("bad \x1b[2J row"), 2, "Error: bad \\x1b[2J row"),
        (OSError(errno.EACCES, "Permission denied", "runs"), 2, "runs: Permission denied. Change"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left on device. Free some"),
        (TemporaryError("Can't reach it"), 75, "Error: Can't reach it"),
        (KeyboardInterrupt(), 130, "Interrupted."),
    ],
)
def test_failures_end_in_a_few_lines(call, error, status, message):
    def run(args):
        raise error

    result = call("data", "--config", "c.yaml", run=run)
    assert result[:2] == (status, "")
    assert message in result[2]


def test_a_fault_of_ours_keeps_its_traceback(call):
    with pytest.raises(ZeroDivisionError):
        call("data", "--config", "c.yaml", run=lambda args: 1 / 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("data", "required: --config"),
        ("data --config c.yaml --limt 3", "Did you mean --limit?"),
        ("data --config c.yaml --train.steps=3", "takes no dashes: train.steps=VALUE"),
        ("configs tiny extra", "no use for extra"),
        ("configs tinny", "Did you mean tiny?"),
    ],
)
def test_a_wrong_command_line_exits_2_with_the_fix(call, line, message):
    status, out, err = call(*line.split())
    assert (status, out) == (2, "")
    assert message in err


def test_help_and_version(call):
    assert call("--version") == (0, f"kithara-lite {__version__}\n", "")
    assert all(f"  {name} " in call("--help")[1] for name in COMMANDS)


def test_a_printed_recipe_is_a_working_copy(call):
    listing = [json.loads(line) for line in call("configs", "--json")[1].splitlines()]
    assert [entry["name"] for entry in listing] == [path.name for path in recipes().values()]
    assert all(entry["summary"] for entry in listing)
    original = load_config("tiny")
    Path("tiny.yaml").write_text(call("configs", "tiny")[1], encoding="utf-8")
    assert Path("tiny.yaml").read_bytes() == recipes()["tiny"].read_bytes()
    assert load_config("tiny") == original


def test_a_bad_config_is_refused_before_anything_heavy_is_imported():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "kithara_lite.train",
        "--config",
        "tiny",
        "train.stps=1",
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    *imports, message = process.stderr.splitlines()
    assert process.returncode == 2
    assert message.endswith("Did you mean train.steps?")
    assert not {line.split()[-1] for line in imports} & {"jax", "keras", "transformers", "numpy"}


def test_no_command_imports_anything_heavy_before_it_runs():
    modules = ", ".join(f"kithara_lite.cli.{name}" for name in COMMANDS)
    script = f"import sys, {modules}; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not set(process.stdout.split()) & {"jax", "keras", "transformers"}


def test_json_keeps_child_processes_out_of_standard_output():
    script = (
        "import os, sys; from kithara_lite.cli import configs, main;"
        "configs.run = lambda args: {'status': os.system('echo child')};"
        "sys.exit(main.main(['configs', '--json']))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ('{"status": 0}\n', "child\n")


@pytest.mark.parametrize("argv", [["--help"], ["configs"]])
def test_a_closed_pipe_ends_quietly(argv):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "kithara_lite", *argv]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert process.returncode != 0
    assert process.stderr == ""
