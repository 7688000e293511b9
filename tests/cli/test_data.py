"""`kithara-lite data`, from the command line to what it prints."""

import json

import pytest

from kithara_lite.cli.main import main
from tests.support.data import make_tokenizer, write_jsonl

ROWS = [{"prompt": f"Q{number}", "completion": "A" * (number + 1)} for number in range(10)]


@pytest.fixture
def data(tmp_path, capsys):
    """Runs the command on a model folder that has no weights."""
    model = tmp_path / "model"
    make_tokenizer().save_pretrained(model)

    def run(*arguments, rows=ROWS, vocab_size=512):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        (model / "config.json").write_text(
            json.dumps({"model_type": "llama", "vocab_size": vocab_size, **sizes})
        )
        train = write_jsonl(tmp_path / "rows.jsonl", rows)
        (tmp_path / "c.yaml").write_text(f"model: {{name: {model}}}\ndata: {{train: {train}, seq_len: 64}}")
        status = main(["data", "--config", str(tmp_path / "c.yaml"), *arguments])
        return status, *capsys.readouterr()

    return run


def test_json_is_a_line_an_example_in_file_order(data):
    status, out, err = data("--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and "10 examples" in err
    assert [line["trained"] for line in lines] == [[row["completion"] + "</s>"] for row in ROWS]
    assert lines[0] == {
        "token_ids": make_tokenizer().encode("Q0A</s>"),
        "text": "<s>Q0A</s>",
        "trained": ["A</s>"],
    }
    assert data("--json", "--limit", "2")[1].splitlines() == out.splitlines()[:2]


def test_the_report_has_examples_lengths_steps_and_overlap(data, tmp_path):
    held_out = write_jsonl(
        tmp_path / "eval.jsonl", [{"prompt": p, "completion": "B"} for p in (" q1", "New")]
    )
    _, out, _ = data(f"data.eval={held_out}", "data.packing=false", "train.batch_size=4")
    assert "<s>Q0[[A</s>]]" in out and "Q3" not in out
    assert "Not packed: 10 rows of 64 positions, 14.8% filled" in out
    assert "Steps an epoch: 3, at a batch size of 4\n" in out
    assert "case and spacing: 1 of 2" in out
    assert sum(int(line.split()[-1]) for line in out.splitlines() if " #" in line) == 12


def test_a_fraction_is_held_out_before_the_sample_is_drawn(data):
    _, out, _ = data("data.eval=0.2", "data.max_examples=5")
    assert "A seeded sample of 5 from 8" in out and "case and spacing: 0 of 2" in out
    assert "one device is assumed" not in out and "Epochs: " in out
    assert "one device is assumed" in data("train.per_device_batch_size=2")[1]


def test_control_characters_are_shown_and_not_obeyed(data):
    _, out, _ = data(rows=[{"prompt": "\x1b[2J[bold]", "completion": "A"}])
    assert "\\x1b[2J[bold]" in out and "\x1b" not in out


def test_ids_past_the_embedding_are_warned_of(data):
    assert "past the 16 rows of the model's embedding" in data(vocab_size=16)[2]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["data.train=bundled:quickstart_train.jsonl", "data.eval=bundled:quickstart_eval.jsonl"], "0 of 24"),
        (["data.train=bundled:preferences.jsonl", "train.objective=dpo", "data.seq_len=128"], "40 pairs"),
        (["data.train=bundled:notes.txt"], "(plain text)"),
        (["data.streaming=true", "train.steps=1"], "Streamed"),
    ],
)
def test_bundled_and_streamed_data(data, arguments, expected):
    status, out, _ = data(*arguments)
    assert status == 0 and expected in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.train=null"], "Set data.train"),
        (["data.train=nowhere.jsonl"], "No data file matches nowhere.jsonl"),
        (["data.weights=[1, 2]"], "one number for each"),
        (["data.streaming=true", "data.eval=0.1"], "can't go with"),
        (["--limit", "-1"], "0 or more"),
    ],
)
def test_mistakes_exit_with_status_two(data, arguments, message):
    status, _, err = data(*arguments)
    assert status == 2 and message in err


def test_for_grpo_it_shows_the_prompt_and_the_expected_answer_and_checks_the_rewards(data):
    rows = [{"prompt": "Two and two?", "answer": "4"}, {"prompt": "Colour?", "answer": "red"}]
    status, out, err = data("train.objective=grpo", "grpo.rewards=[number_match,tool_call_match]", rows=rows)
    assert status == 0 and "<s>Two and two?\nExpected answer: 4" in out and "</s>" not in out
    assert "number_match doesn't apply to: 1 of 2" in err and "tool_call_match applies to no row" in err
    status, out, err = data("train.objective=grpo", "grpo.rewards=[number_match]", "--json", rows=rows[1:])
    assert (status, json.loads(out)["expected"], json.loads(out)["trained"]) == (0, "red", [])
    assert "Training will refuse this" in err and "number_match applies to no row" in err


def test_tokenised_rows_are_shown_with_their_weights_and_fields(data):
    ids = make_tokenizer().encode("QAB")
    rows = [{"input_ids": ids, "loss_mask": [0, 0, 0.5, 1], "score": 2}]
    _, out, _ = data("data.fields=[score]", rows=rows)
    assert "<s>Q[[AB]]" in out and "token ids with a prompt" in out
    assert (
        "Loss weights of the trained tokens, in order: 0.5, 1\nscore of the trained tokens, in order: 2"
        in out
    )
    line = json.loads(data("data.fields=[score]", "--json", rows=rows)[1])
    assert (line["loss_mask"], line["fields"]) == ([0, 0, 0.5, 1], {"score": [2] * 4})
    assert "the tokenizer lacks (id 9,999)" in data(rows=[{"input_ids": [*ids, 9999]}])[2]
