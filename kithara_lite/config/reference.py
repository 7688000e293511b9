"""Writes docs/config.md from the schema: `python -m kithara_lite.config.reference`."""

import json
from pathlib import Path

from kithara_lite.config import checks, keys, yaml_tree
from kithara_lite.config.keys import Schema

PAGE = Path(__file__).parents[2] / "docs" / "config.md"
_MARKER = "<!-- The rest is generated from the schema by `python -m kithara_lite.config.reference`. -->"


def current_page() -> str:
    """The page's own introduction, then everything that the code decides."""
    introduction = PAGE.read_text(encoding="utf-8").partition(_MARKER)[0]
    lines = [introduction + _MARKER, *_table("Top-level keys", keys.section_keys(keys.root()))]
    for name, schema in keys.all_keys(keys.root()):
        if section := keys.section_keys(schema):
            lines += _table(f"`{name}`", section, schema.get("description"))
        elif name != "data.eval" and (entry := keys.section_keys(keys.child(schema, 0))):
            lines += _table(f"A mapping in the list `{name}`", entry)
    lines += ["", "## Keys that need others", "", "Changing one of these without what it needs is refused."]
    lines += ["", "| Key | Needs |", "|---|---|"]
    lines += [f"| `{key}` | {need} |" for key, need, _ in checks.NEEDS]
    lines += ["", "## Limits", "", f"A config has at most {yaml_tree.LIMITS}."]
    return "\n".join(lines) + "\n"


def _table(title: str, section: dict[str, Schema], description: str | None = None) -> list[str]:
    lines = ["", f"## {title}", "", *([description, ""] if description else [])]
    lines += ["| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
    for name, schema in section.items():
        if not keys.section_keys(schema):
            meaning = " ".join(schema["description"].split()).replace("|", "\\|")
            lines.append(f"| `{name}` | {_default(schema)} | {keys.describe(schema)} | {meaning} |")
    return lines


def _default(schema: Schema) -> str:
    if "default" in schema:
        return f"`{json.dumps(schema['default'])}`".replace('"', "")
    return {"object": "`{}`", "array": "`[]`"}.get(schema["type"], "required")  # factories leave no default


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
