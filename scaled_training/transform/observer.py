"""`emit`'s hook for `report`. A training step has this observer, which adds no operation."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ..core.formats import Format
from .label import Labels
from .plan import Plan
from .program import Node, Program, Scan, Step


class Observer:
    is_reporting = False  # whether it tells the user what was reached
    compares = False  # whether quantized operands carry their original values too

    def taps(self, program: Program) -> list[Node]:
        """Values inside the program that it wants as results too. `tapped` then gets them."""
        return []

    def tapped(self, arrays: Sequence[Any]) -> None:
        """The program has been emitted."""

    def planned(self, plan: Plan, labels: Labels) -> None:
        """A plan is about to be emitted."""

    def counts(self, scan: Scan) -> bool:
        """Whether it tells this loop's iterations apart."""
        return False

    def iterating(self, index: Any) -> contextlib.AbstractContextManager[Any]:
        """A loop's body is being emitted. The index is None unless it `counts` the loop."""
        return contextlib.nullcontext()

    def computed(self, step: Step, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """A step has run on these `Value`s."""

    def rounded(self, step: Step, role: str, format: Format, parts: Callable[[], tuple[Any, Any, Any]]) -> None:
        """A tensor has been quantized. `parts()` gives its values before and after, and its scale or scales."""

    def multiplied(self, op: Any, operands: Sequence[Any], sizes: Sequence[Any], result: Any) -> None:
        """A matmul's `Op` has run on these quantized `Value`s, and on any group sizes."""

    def measured(self, step: Step) -> None:
        """A tensor's maximum has been measured."""

    def lacked_rule(self, step: Step) -> None:
        """A primitive without a rule has run in float32."""
