"""Every name, argument, flag and config key of release 0.1.0 is still there. Additions pass."""

import dataclasses
import inspect
import json
import re
from inspect import Parameter
from pathlib import Path

import pytest
import yaml

import kithara_lite
from kithara_lite import Callback, Checkpointer, CustomModel, Dataloader, Model, Trainer
from kithara_lite.cli.main import main
from tests.release import custom_runs

INTERFACE = json.loads((Path(__file__).with_name("stored") / "interface.json").read_text())
# Flags that were removed on purpose, each with the one that does its job. CHANGELOG.md has the upgrade step.
REMOVED_FLAGS = {("evaluate", "--exact-match"): "--metric"}
# Likewise, the defaults that changed: of arguments, and of config keys as they resolve for defaults.yaml.
CHANGED_ARGUMENTS = {("Model.generate", "seed"): "None", ("KerasHubModel.generate", "seed"): "None"}
CHANGED_DEFAULTS = {
    "data.seq_len": "auto",
    "train.epochs": 1,
    "train.batch_size": 1,
    "optimizer.learning_rate": 2e-3,
}


def parameters(name):
    """Of a public function, class or `Class.method`, each as [name, kind, default]."""
    owner, _, method = name.partition(".")
    function = getattr(kithara_lite, owner)
    found = inspect.signature(getattr(function, method) if method else function).parameters.values()
    return [
        [one.name, one.kind.name, None if one.default is Parameter.empty else repr(one.default)]
        for one in found
    ]


def test_every_name_is_exported():
    assert set(INTERFACE["names"]) <= set(kithara_lite.__all__)
    assert issubclass(kithara_lite.UserError, Exception)


def test_every_signature_takes_the_same_calls():
    for name, released in INTERFACE["signatures"].items():
        today = parameters(name)
        by_name = {one[0]: one for one in today}
        for index, (argument, kind, default) in enumerate(released):
            if kind.startswith("VAR_"):
                assert kind in [one[1] for one in today], name
                continue
            assert argument in by_name, f"{name} lost {argument}"
            if kind != "KEYWORD_ONLY":
                assert today[index][:2] == [argument, kind], f"{name} moved {argument}"
            default = CHANGED_ARGUMENTS.get((name, argument), default)
            assert default in (None, by_name[argument][2]), f"{name} has another default for {argument}"
        required = {one[0] for one in today if one[2] is None and not one[1].startswith("VAR_")}
        assert required <= {one[0] for one in released}, f"{name} needs a new argument"


def test_every_property_is_there():
    model = Model.from_preset("models/base", lora_rank=2, precision="float32")
    objects = {
        "Model": model,
        "KerasHubModel": model,
        "CustomModel": CustomModel(custom_runs.keras_run()[0]),
        "SFTDataset": kithara_lite.SFTDataset("data/answers.jsonl", model.tokenizer),
        "PreferenceDataset": kithara_lite.PreferenceDataset("data/pairs.jsonl", model.tokenizer),
        "TextCompletionDataset": kithara_lite.TextCompletionDataset("data/text.jsonl", model.tokenizer),
        "Checkpointer": Checkpointer("checkpoints", model),
    }
    objects["Dataloader"] = Dataloader(objects["SFTDataset"])
    objects["Trainer"] = custom_runs.trainer("nnx")
    for owner, names in INTERFACE["properties"].items():
        assert [name for name in names if not hasattr(objects[owner], name)] == [], owner


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_every_flag_is_there(name, capsys):
    try:
        status = main([name, "--help"])
    except SystemExit as stop:
        status = stop.code
    usage = " ".join(capsys.readouterr().out.partition("\n\n")[0].split())
    assert status == 0
    flags = INTERFACE["commands"][name]
    for flag, released in flags.items():
        if replacement := REMOVED_FLAGS.get((name, flag)):
            assert replacement in usage and flag not in usage
            continue
        found = re.search(rf"{flag}(?![\w-])(?: \[?(\{{.*?\}}|[A-Z]\w*))?", usage)
        assert found, f"{flag} is gone"
        assert bool(found[1]) == released["takes_value"], flag
        if found[1] and found[1].startswith("{"):
            assert released["choices"], f"{flag} took any value"
            assert set(released["choices"]) <= set(found[1][1:-1].split(",")), flag
    while "[" in usage:
        usage = re.sub(r"\[[^][]*\]|\([^()]*\)", "", usage)  # what is optional, or one of several
    assert set(re.findall(r"--[\w-]+", usage)) <= {flag for flag in flags if flags[flag]["required"]}


def test_a_run_has_the_same_defaults_and_results():
    """`train.beta`'s default is held by the stored preference runs, which leave it out."""

    class Listener(Callback):
        def on_start(self, run):
            self.run = run

    listener = Listener()
    result = Trainer.from_config("configs/defaults.yaml", callbacks=[listener]).train()
    resolved = yaml.safe_load(Path("runs/defaults/config.yaml").read_text())
    for key, default in (INTERFACE["defaults"] | CHANGED_DEFAULTS).items():
        section, _, name = key.rpartition(".")
        assert (resolved[section] if section else resolved)[name] == default, key
    fields = [field.name for field in dataclasses.fields(result)]
    assert fields[: len(INTERFACE["result_fields"])] == INTERFACE["result_fields"]
    assert result.loss > 0 and result.eval_loss is None
    assert set(INTERFACE["step_record"]) <= result.history[-1].keys()
    assert [name for name in INTERFACE["run_info"] if not hasattr(listener.run, name)] == []


@pytest.mark.parametrize("section", INTERFACE["settings"])
def test_every_key_takes_its_values(section, capsys):
    for line in INTERFACE["settings"][section]:
        status = main(["data", "--config", "configs/defaults.yaml", "data.seq_len=64", *line.split()])
        assert status == 0, f"{line}: {capsys.readouterr().err}"
