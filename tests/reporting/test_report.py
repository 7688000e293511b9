import random
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from kithara_lite.reporting.events import RunInfo, Sample, TrainResult
from kithara_lite.reporting.page import all_charts, loss_chart
from kithara_lite.reporting.report import Report
from tests.support.made_up_run import evaluation, run_info, update
from tests.support.memory_bucket import memory_bucket

MARKUP = '</pre></td></title><script>alert(1)</script><img src="a"> & more'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def write_report(path, run, result, config="model: {name: m}"):
    report = Report(path, config)
    report.on_start(run)
    report.on_end(result)
    return path.read_text(encoding="utf-8")


def points(chart, shape="polyline"):
    found = ElementTree.fromstring(chart).find(shape).get("points")
    return [tuple(map(float, point.split(","))) for point in found.split()]


def axis(chart):
    """Each labelled value, with the height of its grid line."""
    lines = re.findall(r'<path d="M\d+ ([\d.]+)H[^>]*><text[^>]*>([^<]*)', chart)
    return [(float(label.replace(",", "")), float(y)) for y, label in lines]


def test_users_text_stays_text_and_nothing_is_loaded(tmp_path):
    samples = [Sample(MARKUP, MARKUP, MARKUP, MARKUP + "\ud800\u202e")]
    result = TrainResult(1, "finished", [update(1)], samples, output_dir=MARKUP)
    page = Page(write_report(tmp_path / "r.html", RunInfo(0, 1, {MARKUP: MARKUP}, [MARKUP]), result, MARKUP))
    assert page.text.count(MARKUP) == 9
    assert "\\ud800\\u202e" in page.text and "kithara-lite" in page.text
    for names in (page.names, Page(result._repr_html_()).names):
        assert "svg" in names and not names & {"script", "img", "link", "src", "href"}


def test_a_run_with_no_records_is_reported_in_a_bucket(monkeypatch):
    source = write_report(memory_bucket(monkeypatch) / "report.html", run_info(), TrainResult(0, "signal"))
    assert "Stopped by a signal at step 0" in source and "<svg" not in source


def test_points_lie_where_the_axis_labels_say():
    rng = random.Random(0)
    for _ in range(100):
        scale, count = 10 ** rng.uniform(-8, 8), rng.choice([1, 2, 9])
        values = [scale * rng.choice([0, 1, rng.uniform(-1, 1)]) for _ in range(count)]
        chart = loss_chart([update(step, loss=value) for step, value in enumerate(values, start=1)])
        (low, bottom), *_, (high, top) = axis(chart)
        for value, (_, y) in zip(values, points(chart), strict=True):
            assert top <= y <= bottom
            assert abs(bottom + (top - bottom) * (value - low) / (high - low) - y) < 0.2


def test_a_long_curve_stays_small_and_keeps_its_spike():
    history = [{"step": step, "loss": 10.0 if step == 54_321 else 1.0} for step in range(1, 100_001)]
    chart = loss_chart(history)
    assert len(chart) < 20_000
    assert min(y for _, y in points(chart, "polygon")) == dict(axis(chart))[10]


def test_only_what_was_recorded_is_drawn():
    def titles(history):
        return [ElementTree.fromstring(chart).find("text").text for chart in all_charts(history)]

    skipped = update(2, loss=None, grad_norm=float("inf"), learning_rate=None)
    assert titles([skipped]) == ["Real tokens a second"]
    history = [evaluation(0, 1.0), update(1, reward_margin=-0.1, reward_accuracy=0.5), skipped, update(3)]
    assert {"Held-out loss", "Learning rate", "Reward margin", "Reward accuracy"} < set(titles(history))
    assert titles([{"step": 1, "eval_a_<b>": 0.5, "loss_scale": 8.0}]) == ["A <b>"]
    speed = all_charts(history)[3]
    assert {y for _, y in points(speed)} == {dict(axis(speed))[500]}


def test_the_speed_leaves_out_an_evaluations_time():
    history = [update(step, seconds=step + 50 * (step > 3), tokens=500 * step) for step in range(1, 6)]
    history.insert(3, evaluation(3, 1.0))
    [speed] = [chart for chart in all_charts(history) if "tokens a second" in chart]
    assert [y for _, y in points(speed)] == [dict(axis(speed))[500]] * 3


def test_a_result_has_a_short_repr():
    result = TrainResult(3, "finished", [update(3), evaluation(3, 0.5)] * 100)
    assert repr(result) == "TrainResult(steps=3, stop_reason='finished', loss=1.3333, eval_loss=0.5)"
