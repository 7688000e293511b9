"""A run's curves as SVG, which needs no script or style sheet and takes its text colour from the page."""

import itertools
import math
from statistics import fmean

from kithara_lite.reporting.records import Record, escape, extra_metrics, is_number

_Points = list[tuple[int, float]]  # step, value

_WIDTH, _HEIGHT = 480, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 448, 36, 222
_MAX_POINTS = 400
_MAX_DOTS = 30
_COLOURS = {"training": "#3b82f6", "held-out": "#e8710a"}  # both read on white and on black


def loss_chart(history: list[Record]) -> str:
    return _chart("Loss", _series(history, "loss"), _series(history, "eval_loss"))


def all_charts(history: list[Record]) -> list[str]:
    """A chart for each quantity that the run recorded."""
    charts = [
        loss_chart(history),
        _chart("Held-out loss", [], _series(history, "eval_loss")),
        _chart("Learning rate", _series(history, "learning_rate"), []),
        _chart("Real tokens a second", _throughput(history), []),
        _chart("Gradient norm", _series(history, "grad_norm"), []),
    ]
    for key in dict.fromkeys(name for record in history for name in extra_metrics(record)):
        title = escape(key.replace("_", " ").capitalize())
        charts.append(_chart(title, _series(history, key), _series(history, f"eval_{key}")))
    return [chart for chart in charts if chart]


def _series(history: list[Record], key: str) -> _Points:
    return [(record["step"], record[key]) for record in history if is_number(record.get(key))]


def _throughput(history: list[Record]) -> _Points:
    """The first update includes compilation, so it counts only when it is all there is."""
    latest_by_time = {record["seconds"]: record for record in history if "seconds" in record}
    marks = list(latest_by_time.values())
    if len(marks) == 1:
        marks.insert(0, {"tokens": 0, "seconds": 0})
    return [
        (end["step"], (end["tokens"] - start["tokens"]) / (end["seconds"] - start["seconds"]))
        for start, end in itertools.pairwise(marks)
        if end["seconds"] > start["seconds"]
    ]


def _ticks(low: float, high: float, smallest_gap: float = 0) -> list[float]:
    """A few round numbers, from `low` or under to `high` or over."""
    if high - low <= 1e-6 * abs(high):
        margin = abs(high) / 10 or 1
        low, high = low and low - margin, high + margin
    rough = max((high - low) / 5, smallest_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(size * power for size in (1, 2, 5, 10, 20) if size * power >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _label(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e7:
        mantissa, exponent = f"{value:.3e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,.7g}"


def _text(x: float, y: float, content: str, anchor: str, colour: str = "currentColor") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{content}</text>'


def _chart(title: str, training: _Points, held_out: _Points) -> str:
    if not training and not held_out:
        return ""
    steps, values = zip(*training, *held_out, strict=True)
    last_step, y_ticks = max(1, *steps), _ticks(min(values), max(values))

    def place(step: float, value: float) -> tuple[float, float]:
        height = (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        x, y = _LEFT + (_RIGHT - _LEFT) * step / last_step, _BOTTOM - (_BOTTOM - _TOP) * height
        return round(x, 1), round(y, 1)

    parts = [f'<text x="8" y="18" font-size="14" font-weight="600" fill="currentColor">{title}</text>']
    for tick in y_ticks:
        y = place(0, tick)[1]
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="currentColor" opacity=".15"/>')
        parts.append(_text(_LEFT - 8, y + 4, _label(tick), "end"))
    for tick in _ticks(0, last_step, smallest_gap=1):
        if tick <= last_step:
            parts.append(_text(place(tick, 0)[0], _BOTTOM + 17, _label(tick), "middle"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "step", "middle"))
    for name, points, legend_x in (("training", training, _RIGHT - 70), ("held-out", held_out, _RIGHT)):
        if points:
            parts += _curve([place(*point) for point in points], _COLOURS[name])
        if training and held_out:
            parts.append(_text(legend_x, 18, name, "end", _COLOURS[name]))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" aria-label="{title} by step" '
        f'font-family="system-ui, sans-serif" font-size="11">{"".join(parts)}</svg>'
    )


def _curve(places: list[tuple[float, float]], colour: str) -> list[str]:
    """A long curve is drawn as the means of its stretches, over a band of their extremes, so spikes show."""
    size = math.ceil(len(places) / _MAX_POINTS)
    stretches = [tuple(zip(*places[at : at + size], strict=True)) for at in range(0, len(places), size)]
    line, top, bottom = (
        [f"{fmean(xs):.1f},{pick(ys):.1f}" for xs, ys in stretches] for pick in (fmean, min, max)
    )
    parts = [f'<polyline points="{" ".join(line)}" fill="none" stroke="{colour}" stroke-width="1.5"/>']
    if size > 1:
        band = " ".join(top + bottom[::-1])
        parts.append(f'<polygon points="{band}" fill="{colour}" stroke="{colour}" opacity=".25"/>')
    if len(places) <= _MAX_DOTS:
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in places]
    return parts
