"""The report of what `torch.compile` compiled, and what it left to PyTorch."""

import logging
from collections import Counter
from dataclasses import dataclass, field

log = logging.getLogger("nibble.pytorch")


@dataclass(eq=False)
class Report:
    """Counts programs and fallbacks as new graphs and shapes are met. Give one as `options={"report": report}`."""

    programs: int = 0
    """The number of programs compiled. New shapes and new weights add to it."""
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many times each operator was left to PyTorch, by its name and the reason."""

    def __str__(self) -> str:
        lines = [f"  {count} x {operator}: {reason}" for (operator, reason), count in self.left.items()]
        return "\n".join([f"programs: {self.programs}, left to PyTorch: {self.left.total()}", *lines])

    def _leave(self, operator: str, reason: str, level: int = logging.INFO) -> None:
        if (operator, reason) not in self.left:
            log.log(level, "nibble: %s is left to PyTorch: %s", operator, reason)
        self.left[operator, reason] += 1

    def _warn(self, operators: str, reason: str) -> None:
        self._leave(operators, reason, logging.WARNING)
