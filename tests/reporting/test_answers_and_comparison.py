import json
import re
from html import unescape

import pytest
import yaml

from kithara_lite.cli.main import main
from kithara_lite.reporting.events import TrainResult, outcome
from kithara_lite.reporting.page import all_charts
from kithara_lite.reporting.report import answers_table, confused_labels
from tests.support.made_up_run import update

MARKUP = '</td></text><script>alert(1)</script><img src="a">'


def scored(step, accuracy, loss=1.0):
    return {"step": step, "eval_loss": loss, "eval_accuracy": accuracy, "eval_accuracy_stderr": 0.1}


def result_with(*cases):
    """Each case is the expected answer, the one before training, and the one after."""
    before, after = (
        [
            {
                "prompt": f"q{n}",
                "expected": case[0],
                "text": case[side],
                "accuracy": float(case[side] == case[0]),
            }
            for n, case in enumerate(cases)
        ]
        for side in (1, 2)
    )
    history = [scored(0, 0.25), update(1), scored(1, 0.5)]
    return TrainResult(1, "finished", history, predictions=after, predictions_before=before[::-1])


def cells(html):
    return [
        list(map(unescape, re.findall(r"<td>(.*?)</td>", row, re.DOTALL))) for row in html.split("<tr")[2:]
    ]


def test_wrong_answers_come_first_and_of_those_the_ones_that_were_right():
    result = result_with(
        ("a", "x", "a"), ("b", "x", "a"), ("b", "b", "a"), ("c", "x", MARKUP), ("b", "x", "b")
    )
    table = answers_table(result)
    assert "3 of 5 are wrong" in table and "1 of them were right before" in table
    assert cells(table)[:4] == [
        ["q2", "b", "b", "a", "wrong"],
        ["q1", "b", "x", "a", "wrong"],
        ["q3", "c", "x", MARKUP, "wrong"],
        ["q0", "a", "x", "a", "right"],
    ]
    assert cells(confused_labels(result)) == [["b", "2 of 3", "a ×2"], ["c", "1 of 1", f"{MARKUP} * ×1"]]
    assert "<script" not in table + confused_labels(result)
    assert outcome(result)["Held-out accuracy"] == "0.250 ± 0.100 -> 0.500 ± 0.100"


def test_a_page_of_many_long_answers_stays_small():
    table = answers_table(result_with(*[("a" * 5000, "b" * 5000, "c" * 5000)] * 1000))
    assert len(table) < 600_000 and "has all 1,000" in table


def test_a_metric_has_the_first_chart_with_its_error_bars():
    chart = all_charts([scored(0, 0.2), update(1), scored(1, 0.6)])[0]
    ys = {
        float(label): float(y) for y, label in re.findall(r'd="M\d+ ([\d.]+)H[^>]*><text[^>]*>([^<]*)', chart)
    }
    bars = [float(end) for bar in re.findall(r'd="M[\d.]+ ([\d.]+)V([\d.]+)"', chart) for end in bar]
    assert bars == pytest.approx(
        [ys[0] + (ys[0.2] - ys[0]) * value / 0.2 for value in (0.1, 0.3, 0.5, 0.7)], abs=0.3
    )


def stored_run(folder, records, finished=None, **config):
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "config.yaml").write_text(
        yaml.safe_dump({"output_dir": str(folder), "model": {"name": "m"}} | config)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    if finished:
        (folder / "checkpoints/finished.json").write_text(json.dumps(finished))
    return str(folder)


def test_compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = [scored(0, 0.0), update(1), scored(1, 0.9, 0.5), update(2), scored(2, 0.7, 0.4)]
    first = stored_run(tmp_path / "a", history, {"stop_reason": "finished", "best_step": 1}, lora={"rank": 4})
    second = stored_run(tmp_path / "<b>", [*history, update(3)], lora=None, data={"prompt": MARKUP + "\x1b"})
    for _ in range(2):  # it may replace its own page
        assert not main(["compare", first, second, "--json"])
        out, said = capsys.readouterr()
    rows = [json.loads(line) for line in out.splitlines()]
    assert [
        (row["run"], row["steps"], row["stop_reason"], row["saved_step"], row["eval_accuracy"])
        for row in rows
    ] == [
        (first, 2, "finished", 1, 0.9),
        (second, 3, "unfinished", 2, 0.7),
    ]
    assert [row["config"] for row in rows] == [
        {"lora.rank": 4, "data.prompt": None},
        {"lora.rank": None, "data.prompt": MARKUP + "\x1b"},
    ]
    assert re.search(r"eval_accuracy +0.900 ± 0.100 +0.700 ± 0.100", said) and "\x1b" not in said
    assert "may not measure the same thing, as these differ: data.prompt" in said
    page = (tmp_path / "compare.html").read_text()
    assert "<script" not in page and "<b>" not in page
    assert page.split("<svg")[1].count("<polyline") == 2

    (tmp_path / "mine.html").write_text("mine")
    for arguments, message in [
        ([first], "two or more"),
        ([first, "nowhere"], "nowhere has no config.yaml"),
        ([first, stored_run(tmp_path / "c", [])], "has logged nothing"),
        ([first, second, "--output", "mine.html"], "mine.html is already there"),
    ]:
        assert main(["compare", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert (tmp_path / "mine.html").read_text() == "mine"


def test_compare_says_when_runs_are_scored_by_other_rewards_or_teachers(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for section, key, values in [("grpo", "rewards", (["length"], ["chrf"])), ("distill", "teacher", "ab")]:
        runs = [
            stored_run(tmp_path / f"{key}{n}", [update(1)], **{section: {key: values[n]}}) for n in (0, 1)
        ]
        assert not main(["compare", *runs])
        assert f"as these differ: {section}.{key}." in capsys.readouterr().err
