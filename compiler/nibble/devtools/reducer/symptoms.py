"""How a program fails, told coarsely enough that a smaller program can fail in the same way."""

import re
import subprocess
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory

from nibble import text
from nibble.devtools.reducer.case import Case
from nibble.devtools.verification.comparison import Tolerance
from nibble.devtools.verification.oracles import reference_outputs
from nibble.devtools.verification.verifier import Verifier
from nibble.plan.fusing import listing_of
from nibble.programs.runners import compile_graph
from nibble.targets import Target
from nibble_runtime.errors import Error, InternalError

_PARTICULARS = re.compile(r'node ".*": |"[^"]*"|<.*>|\[.*?\]|\w*\d\w*')
"""Names, types and numbers, which change as a program shrinks."""


class Check(Enum):
    """The checks, in the order of trial. A kernel's is the tighter one, and so misleads a search less."""

    COMPILING = "compiling"
    KERNELS = "checking each kernel"
    OUTPUTS = "checking the outputs"


@dataclass(frozen=True)
class Symptom:
    check: Check
    kind: str
    description: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.check.value}: {self.description}"


@dataclass(frozen=True)
class Examiner:
    target: Target
    tolerance: Tolerance
    """The tolerance of the program as it came, which must not tighten as narrow types go."""
    fast_math: bool = True

    def first_symptom(self, case: Case) -> Symptom | None:
        """The symptom of the first check that fails. Raises the `Error` of a program that is refused."""
        return next((symptom for check in Check for symptom in self._symptoms(case, check)), None)

    def shows(self, symptom: Symptom, case: Case) -> bool:
        try:
            return symptom in self._symptoms(case, symptom.check)
        except Error:
            return False

    def _symptoms(self, case: Case, check: Check) -> Iterator[Symptom]:
        from nibble_runtime.emulator import Fault  # The emulator is slow to import.

        try:
            for problem in self._problems(case, check):
                yield Symptom(check, "special values" if "NaN or infinite" in problem else "wrong values", problem)
        except Fault as fault:
            cause = re.split(r", wave \d+(?:, lane \d+)?: ", str(fault))[-1]
            yield Symptom(check, _PARTICULARS.sub("", cause), str(fault))
        except (Error, MemoryError):
            raise
        except InternalError as fault:
            if fault.reproducer:
                fault.reproducer.unlink(missing_ok=True)
            yield _crash(check, fault.message)
        except Exception:
            yield _crash(check, traceback.format_exc().strip())

    def _problems(self, case: Case, check: Check) -> Iterable[str]:
        if check is Check.COMPILING:
            compile_graph(case.module, self.target, self.fast_math)
            return ()
        verifier = Verifier(case.module, case.inputs, self.target, self.tolerance, self.fast_math)
        if check is Check.KERNELS:
            findings = verifier.kernels()
        else:
            findings = verifier.outputs(reference_outputs(case.module, case.inputs)[0])
        return (f"{x.subject}: {x.verdict.problem}" for x in findings if x.verdict.problem)


def _crash(check: Check, report: str) -> Symptom:
    """An exception is told by the line that raised it, and any other crash by its words."""
    lines, frames = report.splitlines(), re.findall(r'^  File ".*", line \d+', report, re.MULTILINE)
    if frames:
        return Symptom(check, frames[-1], f"{lines[0].partition('Traceback')[0]}{lines[-1]}")
    return Symptom(check, _PARTICULARS.sub("", " ".join(lines[:2])), " ".join(lines[:2]))


def succeeds(command: Sequence[str], target: Target, case: Case) -> bool:
    """Whether `command`, given the name of a file that holds the program, ends with status 0."""
    with TemporaryDirectory(prefix="nibble-reduce-") as folder:
        text.write_file(listing_of(case.module, target), path := Path(folder, "candidate.mxt"))
        try:
            return not subprocess.run([*command, path], stdin=subprocess.DEVNULL, capture_output=True).returncode
        except OSError as error:
            raise Error(f"cannot run the test {command[0]!r}: {error.strerror}") from None
