"""Writes api.md from the docstrings: `python docs/make_api.py`. A test checks that the page is current."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flax import nnx

# Each public module, and the name that the docs give it.
MODULES = {
    "scaled_training": "st",
    "scaled_training.optim": "st.optim",
    "scaled_training.tree": "st.tree",
    "scaled_training.nn": "st.nn",
    "scaled_training.nnx": "st.nnx",
    "scaled_training.experiments": "experiments",
}
# The other methods of these classes are for the library's own use.
METHODS = {
    "st.Policy": ("auto", "of", "presets", "override"),
    "st.TrainState": ("create", "apply_gradients"),
    "st.nnx.TrainState": ("create", "apply_gradients"),
    "st.nnx.Optimizer": ("update",),
}
_HEADING = """# API

Generated from the docstrings by `python docs/make_api.py`. `help(st.autoscale)` shows a whole one.
"""


def _signature(member: Any) -> str:
    """Without types, which read differently under each release of Python and JAX."""
    is_nnx = inspect.isclass(member) and issubclass(member, nnx.Pytree)  # whose metaclass hides the signature
    parameters = inspect.signature(member.__init__ if is_nnx else member).parameters.values()
    shown = [_plain(each) for each in parameters if each.name != "self" and not each.name.startswith("_")]
    return str(inspect.Signature(shown))


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    if default is not parameter.empty and not isinstance(default, str | int | float | tuple | None):
        default = _Shown(getattr(default, "__name__", str(default)))
    return parameter.replace(annotation=parameter.empty, default=default)


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _takes_arguments_of_its_own(member: Any) -> bool:
    """A layer takes its Flax parent's, an exception a message, and a train state is made by `create`."""
    if not inspect.isclass(member):
        return inspect.isroutine(member)
    is_flax = any(parent.__module__.startswith("flax") for parent in member.__mro__)
    return hasattr(member, "update") or not (is_flax or issubclass(member, BaseException))


def _entry(name: str, member: Any) -> str:
    summary = " ".join((inspect.getdoc(member) or "").split("\n\n")[0].split())
    if not summary:
        raise ValueError(f"{name} is public, so it needs a docstring.")
    return f"- `{name}{_signature(member) if _takes_arguments_of_its_own(member) else ''}`  \n  {summary}"


def _section(module_name: str, prefix: str) -> Iterator[str]:
    module, seen = importlib.import_module(module_name), dict[int, str]()
    yield f"\n## `{module_name}`\n"
    for name in sorted(module.__all__, key=str.lower):
        member, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(member):
            continue
        first_name = seen.setdefault(id(member), path)
        yield _entry(path, member) if first_name == path else f"- `{path}`  \n  Another name for `{first_name}`."
        yield from (_entry(f"{path}.{method}", getattr(member, method)) for method in METHODS.get(path, ()))


def page() -> str:
    return _HEADING + "\n".join(line for name, prefix in MODULES.items() for line in _section(name, prefix)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
