"""report.html: the whole run on one page, which loads nothing else and runs no script."""

import platform
from collections.abc import Callable

from kithara_lite import __version__, storage
from kithara_lite.parallel.machine import installed_version
from kithara_lite.reporting.charts import all_charts
from kithara_lite.reporting.events import Callback, RunInfo
from kithara_lite.reporting.records import escape, html_table
from kithara_lite.reporting.result import Sample, TrainResult, headline, outcome

_LIBRARIES = ("jax", "jaxlib", "libtpu", "keras", "optax", "orbax-checkpoint", "transformers", "tokenizers")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem } h2 { font-size: 1.15rem; margin-top: 2.2rem }
th { text-align: left; font-weight: normal; opacity: .7; padding-right: 1.5rem; white-space: nowrap }
th, td { vertical-align: baseline }
td, pre { white-space: pre-wrap; overflow-wrap: anywhere }
pre, .sample td { font: 13px/1.5 ui-monospace, monospace }
pre, .sample, svg { background: #8881; border-radius: 8px }
pre, .sample { padding: .7rem 1rem; margin: .7rem 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem }
.charts svg { width: 100% }
</style>
"""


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
            "Held-out answers": "".join(map(_sample, result.samples)),
            "Best and worst answers in training": self.best_and_worst(),
            "Set-up": html_table(self._run.summary),
            "Data": _block("\n".join(self._run.data_summary)),
            "Config": _block(self._config_yaml),
            "Versions": html_table(_versions()),
        }
        title = escape(result.output_dir or "Training run")
        summary = {label: text for label, text in outcome(result).items() if label != "Report"}
        page = [_HEAD, f"<title>{title}</title>", f"<h1>{headline(result)}</h1>", html_table(summary)]
        page += [f"<h2>{heading}</h2>\n{body}" for heading, body in sections.items() if body]
        storage.write_whole(self._path, "\n".join(page) + "\n</html>\n")


def _block(text: str) -> str:
    return text and f"<pre>{escape(text)}</pre>"


def _sample(sample: Sample) -> str:
    return f'<div class="sample">{html_table(sample.labelled())}</div>'


def _versions() -> dict[str, str]:
    versions = {"kithara-lite": __version__, "Python": platform.python_version()}
    return versions | {name: version for name in _LIBRARIES if (version := installed_version(name))}
