"""`generate` on files, and `chat`. Every command here has the same compiled shapes, or one of a few."""

import errno
import fcntl
import io
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from kithara_lite import Model, SFTDataset, UserError
from kithara_lite.cli.main import main
from kithara_lite.console import printable
from kithara_lite.data.chat.template import find_template
from kithara_lite.data.tokenizer import load_tokenizer
from kithara_lite.inference.answer_file import AnswerFile
from kithara_lite.inference.requests import Response
from kithara_lite.reporting import log
from tests.support.data import summary, write_jsonl
from tests.support.memory_bucket import bucket_in_memory
from tests.support.small_runs import finish, host_settings
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices

ROWS = [{"animal": animal, "n": n} for n, animal in enumerate(["cow", "cat\u2028", "dormouse", "eel"])]
WEATHER = {
    "name": "weather",
    "description": "Rain or not.",
    "parameters": {"type": "object", "properties": {}},
}
FILE = ("generate", "--input", "rows.jsonl", "--samples", 3, "--temperature", 1.1, "--max-new-tokens", 9)
TO_FILE = (*FILE, "--output", "out.jsonl")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), "mistral", num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(find_template(load_tokenizer(folder), "chatml"))  # has tools
    return folder


@pytest.fixture(scope="module")
def model(base):
    with on_devices(1):
        return Model.from_preset(base, precision="float32")


@pytest.fixture
def command(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config = {"model": {"name": str(base), "precision": "float32"}, "data": {"prompt": "The {animal} says"}}
    (tmp_path / "run.yaml").write_text(json.dumps(config))

    def run(name, *arguments, status=0):
        capsys.readouterr()
        with on_devices(1):
            found = main([name, "--config", "run.yaml", "--json", *map(str, arguments)])
        out, run.said = capsys.readouterr()
        assert found == status, run.said
        return [json.loads(line) for line in out.splitlines()]

    return run


def tokens_of(content):
    return [
        (line["index"], line["sample"], line["token_ids"]) for line in map(json.loads, content.splitlines())
    ]


def test_a_file_is_answered_in_order_and_goes_on_from_any_cut(command, model, tmp_path):
    assert command(*TO_FILE) == [{"output": "out.jsonl", "answers": 12, "new_answers": 12}]
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    lines = [json.loads(line) for line in whole.decode().splitlines()]
    assert [(line["row"], line["sample"]) for line in lines] == [(row, n) for row in ROWS for n in range(3)]
    assert len({tuple(line["token_ids"]) for line in lines}) == 12
    for line in lines:
        assert line["prompt_ids"] == model.tokenizer.encode(f"The {line['row']['animal']} says")
        assert line["text"] == model.tokenizer.decode(line["token_ids"], skip_special_tokens=True)
        assert len(line["log_probs"]) == len(line["token_ids"])
    assert [line | {"made_with": lines[0]["made_with"]} for line in command(*FILE, "--seed", 0)] == lines
    assert command(*FILE) != command(*FILE)

    fifth = len(b"".join(whole.splitlines(keepends=True)[:4]))
    for size, kept in ((0, 0), (5, 0), (fifth, 4), (fifth + 200, 4), (len(whole) - 1, 11), (len(whole), 12)):
        out.write_bytes(whole[:size])
        assert command(*TO_FILE)[0]["new_answers"] == 12 - kept
        assert tokens_of(out.read_bytes()) == tokens_of(whole)


def test_an_output_that_is_not_this_command_s_is_left_alone(command, tmp_path):
    command(*TO_FILE)
    out, rows = tmp_path / "out.jsonl", (tmp_path / "rows.jsonl").read_bytes()
    cut = out.read_bytes()[:-40]
    write_jsonl(tmp_path / "other.jsonl", [ROWS[0], ROWS[1] | {"n": 7}])
    write_jsonl(tmp_path / "fewer.jsonl", ROWS[:1])
    retrained = tiny_model(tmp_path / "retrained", "mistral", seed=1, num_hidden_layers=1)
    for content, change, reason in [
        (b"my notes", [], "line 1 isn't"),
        (b"\xff\n[]\n", [], "line 1 isn't"),
        (rows, [], "line 1 isn't"),
        (cut, ["--input", "other.jsonl"], "line 4 isn't this command's answer to row 2"),
        (cut, ["--input", "fewer.jsonl"], "more lines than the 3"),
        (cut, ["--samples", 2], "line 3 isn't"),
        (cut, ["--seed", 1], "other weights, or other"),
        (cut, ["--max-new-tokens", 8], "other weights, or other"),
        (cut, [f"model.name={retrained}"], "other weights, or other"),
    ]:
        out.write_bytes(content)
        command(*TO_FILE, *change, status=2)
        assert reason in command.said
        assert out.read_bytes() == content
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        command(*TO_FILE, status=2)
    assert "Another process is writing" in command.said


def test_an_interrupted_run_in_a_bucket_goes_on(command, monkeypatch):
    bucket, add = bucket_in_memory(monkeypatch), AnswerFile.add

    def interrupted(file, line):
        if line["index"] == 2:
            raise KeyboardInterrupt
        add(file, line)

    with monkeypatch.context() as patch:
        patch.setattr(AnswerFile, "add", interrupted)
        command(*FILE, "--output", "gs://bucket/out.jsonl", status=130)
    assert command(*FILE, "--output", "gs://bucket/out.jsonl")[0]["new_answers"] == 6
    expected = [(line["index"], line["sample"], line["token_ids"]) for line in command(*FILE, "--seed", 0)]
    assert tokens_of(bucket.cat("gs://bucket/out.jsonl")) == expected


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([*ROWS, {"animal": "a" * 2000}], [], "line 5) has 2,010 tokens, and the model's context of 1,024"),
        ([], [], "rows.jsonl"),
        (ROWS, ["--samples", 0], "--samples is 0"),
        (ROWS, ["--max-new-tokens", 0], "from 1 to"),
        (ROWS, ["--stop", ""], "isn't empty"),
        (ROWS, ["--stop-token-id", 999], "Token id 999"),
        (ROWS, ["--output", "."], "is not a file"),
        (ROWS, ["--tools", "absent.json"], "no file absent.json"),
        (ROWS, ["--tools", "rows.jsonl"], "isn't JSON"),
        (ROWS, ["--tools", '[{"description": "x"}]'], "Tool 1 has no name"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, tmp_path, rows, arguments, message):
    write_jsonl(tmp_path / "rows.jsonl", rows)
    command(*TO_FILE, *arguments, status=2)
    assert message in command.said
    assert not (tmp_path / "out.jsonl").exists()


def test_a_model_s_own_template_is_used_where_it_fits(command, base, model, tmp_path):
    tuned = shutil.copytree(base, tmp_path / "tuned")
    (tuned / "prompt_format.json").write_text(json.dumps({"prompt": "A {animal}:", "completion": " {sound}"}))
    write_jsonl(tmp_path / "plain.jsonl", [{"prompt": "Hi"}])
    for file, prompt in (("rows.jsonl", "A cow:"), ("plain.jsonl", "Hi")):
        lines = command(
            "generate", "--input", file, "--max-new-tokens", 1, f"model.name={tuned}", "data.prompt=null"
        )
        assert lines[0]["prompt_ids"] == model.tokenizer.encode(prompt)
    assert "doesn't fit the prompt template" in command.said


@pytest.mark.parametrize(
    "use", [("generate", "--input", "gap.jsonl"), ("evaluate", "data.eval=gap.jsonl")], ids=lambda use: use[0]
)
def test_one_bad_row_is_no_reason_to_drop_the_model_s_template(command, base, tmp_path, use):
    tuned = shutil.copytree(base, tmp_path / "tuned")
    (tuned / "prompt_format.json").write_text(json.dumps({"prompt": "{title}: {text}", "completion": " x"}))
    write_jsonl(tmp_path / "gap.jsonl", [{"title": None, "text": "a"}, {"title": "b", "text": "c"}])
    command(*use, f"model.name={tuned}", "data.prompt=null", status=2)
    assert "gap.jsonl, line 1" in command.said


def test_a_stop_string_ends_the_answer_and_is_cut_from_its_text(model):
    options = {
        "temperature": 1.0,
        "seed": 0,
        "max_new_tokens": 50,
        "strip_prompt": True,
        "stop_token_ids": [],
    }
    [ids] = model.generate("Hi", return_decoded=False, **options)
    letters = [model.tokenizer.decode(token) for token in ids]
    at = next(
        at for at in range(2, 49) if (pair := letters[at] + letters[at + 1]).isascii() and len(pair) == 2
    )
    [(text, log_probs)] = model.generate("Hi", stop=["never", pair], return_log_probs=True, **options)
    assert (text, len(log_probs)) == (model.tokenizer.decode(ids[:at], skip_special_tokens=True), at + 2)


def test_system_and_tools_go_into_the_chat_template(command, model, tmp_path):
    own = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Rain?"}]
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Rain?"}, {"messages": own}])
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    flags = ("--system", "Be brief.", "--tools", "tools.json", "--max-new-tokens", 1, "data.prompt=null")
    lines = command("generate", "--input", "chats.jsonl", *flags)
    assert "keep their own system message" in command.said
    for line, system in zip(lines, ("Be brief.", "Mine."), strict=True):
        messages, tools = [own[0] | {"content": system}, own[1]], [{"type": "function", "function": WEATHER}]
        expected = model.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
        assert line["prompt_ids"] == expected["input_ids"]
        assert "Rain or not." in model.tokenizer.decode(line["prompt_ids"])
    [whole] = model.generate(
        "Rain?", system="Be brief.", tools=[WEATHER], max_new_tokens=1, return_decoded=False
    )
    assert whole == lines[0]["prompt_ids"] + lines[0]["token_ids"]


def test_a_function_is_a_tool(model):
    def weather(city: str):
        """Rain or not.

        Args:
            city: Where.
        """

    codec = model.text.codec().asking(False, None, [weather], None)
    assert '"description": "Where."' in model.tokenizer.decode(codec.encode("Rain?", False)[0])
    with pytest.raises(UserError, match="Can't use the tools"):
        model.generate("Rain?", tools=[lambda: None])


def test_chat_remembers_resets_and_outlives_a_message_that_is_too_long(command, model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n\n{'a' * 2000}\nMore\n/reset\nHi\n/exit\nUnread\n"))
    first, second, again = command("chat", "--system", "Be brief.", "--max-new-tokens", 6)
    assert "That message is left out" in command.said
    assert printable(first["text"]) in command.said
    turns = [("user", "Hi"), ("assistant", first["text"]), ("user", "More")]
    messages = [{"role": role, "content": content} for role, content in turns]
    options = {"system": "Be brief.", "max_new_tokens": 6, "strip_prompt": True, "return_decoded": False}
    expected = model.generate([messages[:1], messages], **options)
    assert [first["token_ids"], second["token_ids"], again] == [*expected, first]


@pytest.mark.parametrize(
    ("said", "kept"), [("Yes <bos> no", "Yes <bos> no"), ("<think>Hm</think>Yes", "Yes")]
)
def test_chat_leaves_only_reasoning_out_of_the_history(command, model, monkeypatch, said, kept):
    answer = Response(0, 0, model.tokenizer.encode(said, add_special_tokens=False), [], "stop")
    monkeypatch.setattr("kithara_lite.inference.batcher.Batcher.submit", lambda *_: [answer])
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert command("chat")[0]["text"] == kept


@pytest.mark.parametrize(("reason", "kept"), [("length", ""), ("stop", "Hm")])
def test_chat_drops_cut_off_reasoning_that_the_template_opened(
    command, model, monkeypatch, tmp_path, reason, kept
):
    turns = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    (tmp_path / "thinks.jinja").write_text(turns + "{% if add_generation_prompt %}<think>{% endif %}")
    answer = Response(0, 0, model.tokenizer.encode("Hm", add_special_tokens=False), [], reason)
    monkeypatch.setattr("kithara_lite.inference.batcher.Batcher.submit", lambda *_: [answer])
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert command("chat", "data.chat_template=thinks.jinja")[0]["text"] == kept


def with_generation_config(base, tmp_path, **settings):
    folder = shutil.copytree(base, tmp_path / "configured", dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return f"model.name={folder}"


def test_the_generation_config_is_applied_unless_it_is_turned_off(command, base, tmp_path):
    asked = ("generate", "--prompt", "Hi", "--max-new-tokens", 9)
    [plain] = command(*asked)
    settings = {"suppress_tokens": plain["token_ids"], "repetition_penalty": 50, "num_beams": 1}
    name = with_generation_config(base, tmp_path, **settings, do_sample=True, top_k=20)
    [changed] = command(*asked, name)
    assert "do_sample: true, top_k: 20" in command.said
    assert len({*changed["token_ids"]} - {*plain["token_ids"], *plain["prompt_ids"]}) == 9
    assert changed["log_probs"][0] < plain["log_probs"][0]  # it is the model's own, for a less likely token
    assert command(*asked, name, "--no-generation-config") == [plain]
    command(*asked, "--output", "out.jsonl")
    command(*asked, "--output", "out.jsonl", name, status=2)


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"forced_bos_token_id": 0},
        {"repetition_penalty": -1},
        {"suppress_tokens": "all"},
    ],
)
def test_a_generation_config_that_cannot_be_followed_is_refused(command, base, tmp_path, setting):
    command("generate", "--prompt", "Hi", with_generation_config(base, tmp_path, **setting), status=2)
    assert f"generation_config.json: {next(iter(setting))} is" in command.said


def test_an_output_goes_on_only_in_its_own_precision(command, tmp_path):
    command(*TO_FILE)
    (out := tmp_path / "out.jsonl").write_bytes(cut := out.read_bytes()[:-40])
    command(*TO_FILE, "model.precision=mixed_bfloat16", status=2)
    assert "made with model.precision=float32, not mixed_bfloat16" in command.said
    assert out.read_bytes() == cut


class FullDisk(io.FileIO):
    room = 0

    def write(self, data):
        if not (room := self.room - os.path.getsize(self.name)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(data[:room])


def test_a_full_disk_is_named_and_the_file_goes_on_afterwards(command, tmp_path, monkeypatch):
    def opened(file, mode, **options):
        return FullDisk(file, mode) if "a" in mode else open(file, mode, **options)

    command(*FILE, "--output", "whole.jsonl")
    whole = (tmp_path / "whole.jsonl").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(FullDisk, "room", len(b"".join(whole.splitlines(keepends=True)[:5])) + 30)
        patch.setattr(log, "open", opened, raising=False)
        command(*TO_FILE, status=2)
    assert "out.jsonl: the disk is full" in command.said
    assert command(*TO_FILE)[0]["new_answers"] == 7
    assert tokens_of((tmp_path / "out.jsonl").read_bytes()) == tokens_of(whole)


def test_only_a_prompt_s_own_assistant_turn_is_continued(command, model, tmp_path):
    begun = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "I would say"}]
    last = {"role": "assistant", "content": " no."}
    rows = [
        {"prompt": begun},
        {"prompt": begun, "completion": [last]},
        {"messages": [*begun, last]},
        {"messages": begun},
    ]
    write_jsonl(tmp_path / "chats.jsonl", rows)
    lines = command("generate", "--input", "chats.jsonl", "--max-new-tokens", 1, "data.prompt=null")
    render = model.tokenizer.apply_chat_template
    continued = render(begun, continue_final_message=True)["input_ids"]
    asked_anew = [render(turns, add_generation_prompt=True)["input_ids"] for turns in (begun, begun[:1])]
    assert [line["prompt_ids"] for line in lines] == [continued, continued, *asked_anew]
    assert model.generate(begun, max_new_tokens=1, return_decoded=False)[0][:-1] == continued
    assert "generation continues that one" in summary(SFTDataset(rows[1:2], model.tokenizer))
    assert "generation continues that one" not in summary(SFTDataset(rows[2:], model.tokenizer))


TWO_HOSTS = """
import sys, jax
address, host = sys.argv[1:]
jax.distributed.initialize(address, 2, int(host))
from kithara_lite.inference.sampling import choose_sampling, choose_seed
print("seeds", [choose_seed(None, choose_sampling(1.0, None, None)) for _ in range(2)])

import pytest
from types import SimpleNamespace
from kithara_lite import UserError
from kithara_lite.cli.generate import LINES_BETWEEN_CHECKS, _add_lines
def add(line):
    raise UserError("the disk is full")
lines = ({"finish_reason": "stop", "index": index} for index in range(1000))
with pytest.raises(UserError, match="the disk is full"):
    _add_lines([SimpleNamespace(add=add)] if host == "0" else [], lines, 1000)
assert next(lines)["index"] == LINES_BETWEEN_CHECKS
"""


def test_hosts_share_a_new_seed_and_stop_together_when_the_first_cannot_write():
    address = host_settings()[0][0].partition("=")[2]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    printed = finish(
        *(subprocess.Popen([sys.executable, "-c", TWO_HOSTS, address, host], **pipes) for host in "01")
    )
    first, second = (json.loads(re.search(r"seeds (.*)", one)[1]) for one in printed)
    assert first == second and first[0] != first[1]
