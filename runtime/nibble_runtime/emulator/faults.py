"""The exceptions with which the emulator refuses a kernel or a call."""

from nibble_runtime.errors import Error


class Fault(Error):
    """Something that the emulator refuses. From a kernel, it names the instruction, the wave and the cause."""


class Violation(Exception):
    """The cause of a fault in a running kernel. The scheduler, which knows the place, turns it into a `Fault`.

    `thread` numbers the guilty lane within its batch. `pc` is set when an earlier instruction is to blame.
    """

    def __init__(self, cause: str, thread: int | None = None, pc: int | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.thread = thread
        self.pc = pc


class Unimplemented(Violation):
    """An instruction, or a form of one, that the hardware has and the emulator lacks."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the emulator does not implement {what}")
