"""What the HTML pages share. They load nothing else and run no script, and every text is escaped here."""

import html
from collections.abc import Mapping, Sequence

from kithara_lite.console import printable

HEAD = """<!doctype html>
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
pre, .sample td, .grid td { font: 13px/1.5 ui-monospace, monospace }
pre, .sample, svg { background: #8881; border-radius: 8px }
pre, .sample { padding: .7rem 1rem; margin: .7rem 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem }
.charts svg { width: 100% }
.scroll { max-height: 44rem; overflow: auto }
.grid { border-collapse: collapse; min-width: min(100%, 44rem) }
.grid th { position: sticky; top: 0; background: Canvas; opacity: 1; color: GrayText }
.grid th, .grid td { padding: .35rem 1rem .35rem .5rem; border-bottom: 1px solid #8884; min-width: 5rem }
.answers { table-layout: fixed; width: 100%; min-width: 44rem }
.answers th:first-child { width: 25% } .answers th:last-child { width: 5rem }
.wrong { background: #dc262614 } .wrong td:last-child { color: #e5484d }
.right td:last-child { color: #30a46c }
</style>
"""


def page(title: str, heading: str, opening: str, sections: Mapping[str, str]) -> str:
    """`opening` and the sections' bodies are HTML. An empty section is left out."""
    parts = [HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(heading)}</h1>", opening]
    parts += [f"<h2>{name}</h2>\n{body}" for name, body in sections.items() if body]
    return "\n".join(parts) + "\n</html>\n"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def grid(
    heads: Sequence[str], rows: Sequence[Sequence[str]], marks: Sequence[str] = (), kind: str = ""
) -> str:
    """`marks` are the rows' classes, and `kind` is the table's."""
    lines = ["<tr>" + "".join(f"<th>{escape(head)}</th>" for head in heads) + "</tr>"]
    for row, mark in zip(rows, marks or [""] * len(rows), strict=True):
        lines.append(f'<tr class="{mark}">' + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>")
    return f'<div class="scroll"><table class="grid {kind}">' + "\n".join(lines) + "</table></div>"


def shortened(text: str, most: int = 800) -> str:
    """Cut the middle out of a long text. A prompt's question and an answer's result usually come last."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-(most // 2) :]}"


def escape(text: str) -> str:
    return html.escape(printable(text))


def html_table(rows: dict[str, str]) -> str:
    cells = "".join(f"<tr><th>{escape(key)}</th><td>{escape(text)}</td></tr>" for key, text in rows.items())
    return cells and f"<table>{cells}</table>"
