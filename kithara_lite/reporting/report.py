"""report.html: the whole run on one page, which loads nothing else and runs no script."""

import platform
from collections.abc import Callable

from kithara_lite import __version__, storage
from kithara_lite.parallel.machine import installed_version
from kithara_lite.reporting.charts import all_charts
from kithara_lite.reporting.events import Callback, RunInfo
from kithara_lite.reporting.page import page
from kithara_lite.reporting.predictions import answers_table, confused_labels
from kithara_lite.reporting.records import escape, html_table
from kithara_lite.reporting.result import Sample, TrainResult, headline, outcome

_LIBRARIES = ("jax", "jaxlib", "libtpu", "keras", "optax", "orbax-checkpoint", "transformers", "tokenizers")


class Report(Callback):
    def __init__(self, path: storage.PathLike, config_yaml: str) -> None:
        self._path, self._config_yaml = path, config_yaml
        self.best_and_worst: Callable[[], str] = str  # as HTML, of the answers that the run trained on

    def on_start(self, run: RunInfo) -> None:
        self._run = run

    def on_end(self, result: TrainResult) -> None:
        charts = "".join(all_charts(result.history))
        sections = {
            "Curves": charts and f'<div class="charts">{charts}</div>',
            "Most confused labels": confused_labels(result),
            "Held-out answers": answers_table(result) or "".join(map(_sample, result.samples)),
            "Best and worst answers in training": self.best_and_worst(),
            "Set-up": html_table(self._run.summary),
            "Data": _block("\n".join(self._run.data_summary)),
            "Config": _block(self._config_yaml),
            "Versions": html_table(_versions()),
        }
        summary = {label: text for label, text in outcome(result).items() if label != "Report"}
        title = result.output_dir or "Training run"
        storage.write_whole(self._path, page(title, headline(result), html_table(summary), sections))


def _block(text: str) -> str:
    return text and f"<pre>{escape(text)}</pre>"


def _sample(sample: Sample) -> str:
    return f'<div class="sample">{html_table(sample.labelled())}</div>'


def _versions() -> dict[str, str]:
    versions = {"kithara-lite": __version__, "Python": platform.python_version()}
    return versions | {name: version for name in _LIBRARIES if (version := installed_version(name))}
