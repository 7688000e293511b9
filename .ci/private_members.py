"""Fails if a module uses a private member of another module's class through inheritance, or imports a
private name. Ruff's SLF001 finds the other uses, but lets `self._name` pass."""

import ast
import sys
from pathlib import Path


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def private_names(node: ast.ClassDef) -> dict[str, int]:
    """Those that a class defines, or reaches through `self`, `cls` or `super()`, each with a line."""
    found = {}
    for one in node.body:
        for target in [one, getattr(one, "target", None), *getattr(one, "targets", [])]:
            found[getattr(target, "name", None) or getattr(target, "id", "")] = one.lineno
    for one in ast.walk(node):
        if isinstance(one, ast.Attribute) and ast.unparse(one.value) in ("self", "cls", "super()"):
            found[one.attr] = one.lineno
    return {name: line for name, line in found.items() if is_private(name)}


def findings(package: Path) -> list[str]:
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in sorted(package.rglob("*.py"))}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    classes = [(path, node) for path, node in nodes if isinstance(node, ast.ClassDef)]

    def ancestors(child: ast.ClassDef) -> list[tuple[Path, ast.ClassDef]]:
        names = set(map(ast.unparse, child.bases))
        parents = [(path, node) for path, node in classes if node.name in names and node is not child]
        return parents + [one for _, parent in parents for one in ancestors(parent)]

    inherited = [
        f"{path}:{line}: {name} is private to {parent.name} in {home}"
        for path, node in classes
        for name, line in private_names(node).items()
        for home, parent in ancestors(node)
        if home != path and name in private_names(parent)
    ]
    imported = [
        f"{path}:{node.lineno}: {alias.name} is private to {node.module}"
        for path, node in nodes
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(package.name)
        for alias in node.names
        if is_private(alias.name)
    ]
    return inherited + imported


if __name__ == "__main__":
    sys.exit("\n".join(findings(Path("kithara_lite"))) or 0)
