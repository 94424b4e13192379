"""Apply the findings' safe fixes, each after a fresh check of the edited source."""

from shapecheck.fix.result import FixResult
from shapecheck.fix.trials import find_fixes

__all__ = ["FixResult", "find_fixes"]
