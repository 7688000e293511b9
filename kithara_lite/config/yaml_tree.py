"""YAML and Python values as one kind of tree, with every value's place and no guess at its type."""

import json
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import chardet
import yaml

from kithara_lite.console import warn
from kithara_lite.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 5_000

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]"
# What word processors and web pages leave behind, where YAML would take it as part of a name or value.
_PASTED = {
    f"^ *{_ODD_SPACE}|:{_ODD_SPACE}|^-{_ODD_SPACE}|{_ODD_SPACE}$": (
        "there is a non-breaking or invisible space. Type a plain space in its place."
    ),
    "(^|: +|^ *- +)[“”„‘’]": 'there are curly quotes. Type straight ones (") in their place.',
}
_SYNTAX_HINTS = {
    "\t": "there is a tab. YAML takes only spaces for indenting and between a key and its value.",
    **_PASTED,
    "^```": "there is a Markdown code fence. Delete the lines that start with ```.",
    r'"[^"]*\\[^nt"\\]': "a backslash starts an escape inside double quotes. Use single quotes.",
    r"^ *[\w.]+: +([^\"'\[{].*:( |$)|[*@%`]|\{\w*\})": "this value needs quotes around it.",
    r"^ *[\w.]+( *=|:\S)": "write a key, a colon, a space and then the value.",
}


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    place: str  # such as "run.yaml, line 3"
    quoted: bool = False  # quoted text is never null, and stays text wherever text is allowed

    def refuse(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")


def decode(content: bytes, name: str) -> str:
    """A config file's text, in whichever encoding an editor saved it."""
    if len(content) > MAX_BYTES:
        raise UserError(f"{name} is over {MAX_BYTES // 1024} KiB, the limit for a config. Is it a data file?")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        guesses = chardet.detect_all(content, True, encoding_era=chardet.EncodingEra.MODERN_WEB)
    # A config has few accents to go by, so near ties are common. They go to the commonest code page.
    best = max(guesses, key=lambda one: one["confidence"] * (1.5 if one["encoding"] == "Windows-1252" else 1))
    if not best["encoding"] or "\ufffd" in (text := content.decode(best["encoding"], errors="replace")):
        raise UserError(f"{name} is not text. Save it as UTF-8.")
    warn(f"{name} is not UTF-8, so it was read as {best['encoding']}. If that is wrong, save it as UTF-8.")
    return text


def from_yaml(text: str, name: str, *, numbered: bool = True) -> Node:
    """Parse one YAML document. `numbered` adds line numbers to the places."""
    try:
        return _Parser(text, name, numbered).tree()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{name}, line {line}: there is a control character (U+{error.character:04X}). Delete it."
        ) from None
    except yaml.MarkedYAMLError as error:
        line, text, problem = _syntax_problem(error, re.split("\r\n|[\r\n\x85\u2028\u2029]", text))
        place = f"{name}, line {line + 1}" if numbered else name
        raise UserError(f"{place}: {problem}\n    {text[:200]}".rstrip()) from None


def _syntax_problem(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str, str]:
    """The line most likely at fault, its text, and what is wrong with it."""
    suspects = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    for line in suspects:
        if hint := _hint(lines[line][:500], _SYNTAX_HINTS):
            return line, lines[line], hint
    # An open quote or bracket, or a key without its colon, is noticed only on a later line.
    line = suspects[-1 if re.search("quoted|flow|simple key", str(error.context)) else 0]
    return line, lines[line], f"this is not valid YAML ({error.problem}). Check indents, quotes and brackets."


def from_python(value: Any, place: str, depth: int = 0) -> Node:
    if depth > MAX_DEPTH:
        raise UserError(f"{place}: values are nested more than {MAX_DEPTH} deep, which is the limit.")
    if isinstance(value, Mapping):
        return Node({str(key): from_python(item, place, depth + 1) for key, item in value.items()}, place)
    if isinstance(value, list | tuple):
        return Node([from_python(item, place, depth + 1) for item in value], place)
    if isinstance(value, str | os.PathLike):
        return Node(os.fsdecode(value), place, quoted=True)
    if value is None or isinstance(value, numbers.Real):
        return Node("null" if value is None else str(value), place)
    raise UserError(
        f"{place}: a config can't hold a {type(value).__name__}, only text, numbers, paths, lists and dicts. "
        "To train on objects in memory, give them to SFTDataset and Trainer."
    )


def _hint(text: str, hints: dict[str, str]) -> str | None:
    return next((hint for pattern, hint in hints.items() if re.search(pattern, text)), None)


class _Parser(yaml.BaseLoader):
    """Counts values and depth twice: as they are written, and again as aliases expand."""

    def __init__(self, text: str, name: str, numbered: bool) -> None:
        super().__init__(text)
        self.name, self.numbered = name, numbered
        self.depth = self.count = self.characters = 0

    def tree(self) -> Node:
        documents = []
        while self.check_node():
            document = self.get_node()
            if document is not None and document.value != "":
                documents.append(document)
        if not documents:
            raise UserError(f"{self.name} is empty. `kithara-lite configs` lists recipes to start from.")
        if len(documents) > 1:
            raise UserError(
                f"{self._place(documents[1].start_mark)}: a second YAML document starts here. "
                "A config is one document, so remove the --- above it."
            )
        self.count = 0
        return self._expand(documents[0], 0)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self._check_limits(self.depth, self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def scan_flow_scalar_non_spaces(self, double: bool, start_mark: Any) -> Any:
        try:
            return super().scan_flow_scalar_non_spaces(double, start_mark)
        except (ValueError, OverflowError):  # PyYAML doesn't check that \U names a character
            raise yaml.MarkedYAMLError(problem="no such character", problem_mark=start_mark) from None

    def _place(self, mark: Any) -> str:
        return f"{self.name}, line {mark.line + 1}" if self.numbered else self.name

    def _check_limits(self, depth: int, mark: Any) -> None:
        self.count += 1
        if depth > MAX_DEPTH or self.count > MAX_VALUES or self.characters > MAX_BYTES:
            raise UserError(
                f"{self._place(mark)}: the limits are {MAX_VALUES:,} values, {MAX_BYTES // 1024} KiB and "
                f"{MAX_DEPTH} levels, counting what aliases expand to. For many data files, use a glob."
            )

    def _expand(self, node: yaml.Node, depth: int, place: str | None = None) -> Node:
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        self._check_limits(depth, node.start_mark)
        place = place or self._place(node.start_mark)
        if node.tag not in _CORE_TAGS:
            raise UserError(
                f"{place}: the tag {node.tag} has no meaning here. If it is text, put it in quotes."
            )
        if isinstance(node, yaml.SequenceNode):
            return Node([self._expand(item, depth + 1) for item in node.value], place)
        if isinstance(node, yaml.MappingNode):
            return Node(self._entries(node, depth + 1), place)
        assert isinstance(node, yaml.ScalarNode)
        if not node.style and (hint := _hint(node.value, _PASTED)):
            place = self._place(node.start_mark)
            raise UserError(f"{place}: {hint} If that is meant, put the whole value in straight quotes.")
        return Node(node.value, place, quoted=bool(node.style))

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key_node, value_node in node.value:
            key = self._expand(key_node, depth)
            value = self._expand(value_node, depth, key.place)
            if not isinstance(key.value, str):
                raise key.refuse(
                    "a list or a mapping stands where a key should. If it is text, put it in quotes."
                )
            if key.value in entries:
                first = entries[key.value].place
                raise key.refuse(f"{key.value} is given twice (first at {first}). Keep one.")
            if key.value != "<<":
                entries[key.value] = value
                continue
            for source in value.value if isinstance(value.value, list) else [value]:
                if not isinstance(source.value, dict):
                    raise key.refuse("<< merges mappings, and this is not one.")
                merged = source.value | merged
        return merged | entries
