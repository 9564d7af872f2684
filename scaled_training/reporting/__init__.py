"""`report` and `plan`: where a function loses precision, and what was decided for it. A step holds nothing of them."""

from .collect import report
from .planned import plan
from .tabulate import Report

__all__ = ["Report", "plan", "report"]
