"""The driver's folders import in one direction, and use the library as any other program would."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import scaled_training as st

ROOT = Path(__file__).parents[2]
DRIVER = "scaled_training.experiments"
# Each may import only those after it.
ORDER = [
    *("cli", "sweeps", "training", "tasks.registry", "tasks.image", "tasks.language", "tasks.readers", "tasks.task"),
    *("workdir", "config", "processes", "errors"),
]


def imports(path):
    """The full name of everything that a file imports, or reads from `st`."""
    package = ".".join(["scaled_training", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "st":
            yield f"scaled_training.{node.attr}"


def files_of(part):
    path = ROOT / "experiments" / part.replace(".", "/")
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def test_every_file_has_a_place():
    files = {path for path in (ROOT / "experiments").rglob("*.py") if "benchmarks" not in path.parts}
    unplaced = files.difference(*map(files_of, ORDER))
    assert unplaced == {ROOT / "experiments/__init__.py", ROOT / "experiments/tasks/__init__.py"}


@pytest.mark.parametrize("part", ORDER)
def test_imports_go_one_way_and_take_only_the_librarys_public_names(part):
    later = set(ORDER[ORDER.index(part) :]) - ({"tasks.language"} if part == "tasks.image" else set())
    allowed = (*(f"{DRIVER}.{name}." for name in later), *(f"scaled_training.{name}." for name in st.__all__))
    ours = [(path.name, x) for path in files_of(part) for x in imports(path) if x.startswith("scaled_training.")]
    assert [(file, name) for file, name in ours if not f"{name}.".startswith(allowed)] == []
