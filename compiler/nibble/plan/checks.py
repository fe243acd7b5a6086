"""Checks a plan that was read from text, so that a mistake in it is an error and not a wrong memory access."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from nibble.plan.ir import Constant, Plan, PlanBuffer, Port, Step, Temporary
from nibble_runtime.control import check_symbols, require_known
from nibble_runtime.errors import Error
from nibble_runtime.executable import ALIGNMENT
from nibble_runtime.shapes import given_symbols
from nibble_runtime.sizes import symbols_in

BUFFER_LISTS = ("inputs", "outputs", "constants", "temporaries")


class PlanError(Error):
    """A mistake in the part of a plan that `path` leads to, as `("steps", 2)` does to the third step."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def within(*path: str | int, subject: str = "") -> Iterator[None]:
    """An error in the block is about this part of the plan, and its message goes on from `subject`."""
    try:
        yield
    except Error as error:
        further = error.path if isinstance(error, PlanError) else ()
        raise PlanError(f"{subject} {error}".lstrip(), *path, *further) from None


def check_plan(plan: Plan) -> None:
    """Raises `PlanError` at the plan's first mistake. A temporary that has no offset yet overlaps nothing."""
    names: set[str] = set()
    for key in BUFFER_LISTS:
        for position, buffer in enumerate(getattr(plan, key)):
            with within(key, position, subject=f"buffer {buffer.name!r}"):
                if buffer.name in names:
                    raise Error("is declared twice")
                names.add(buffer.name)
                _check_buffer(buffer, plan)
    labels = [x.label for x in plan.inputs]
    for position, label in enumerate(labels):
        if label in labels[:position]:
            raise PlanError(f"two inputs have the label {label!r}", "inputs", position)
    memory = _Memory(plan)
    for position, step in enumerate(plan.steps):
        with within("steps", position, subject=f"launch {position + 1}"):
            memory.run(step, position + 1)
    for position, output in enumerate(plan.outputs):
        if output.size and output.name not in memory.written:
            raise PlanError(f"no step writes the output {output.name!r}", "outputs", position)


def check_plan_symbols(plan: Plan, taken: Mapping[str, Iterable[str]]) -> None:
    """Raises `Error` if a symbol is used before it has a value. `taken` has the symbols that each kernel takes."""
    if not plan.symbols and not any(taken.values()):
        return
    used = {name: {x.name for x in symbols_in(_lengths(buffer))} for name, buffer in plan.buffers.items()}

    def needed_by(position: int) -> set[str]:
        step = plan.steps[position]
        own = set(taken.get(step.kernel, ())).difference(dict(step.bindings))
        return own.union((x.name for x in symbols_in(step.bindings)), *(used[name] for name in step.arguments))

    given = given_symbols([x.shape.lens for x in plan.inputs])
    for x in plan.inputs:
        require_known(used[x.name], given, f"input {x.label!r}")
    known = check_symbols(plan.actions, given, needed_by)
    for y in plan.outputs:
        require_known(used[y.name], known, f"output {y.label!r}")


def _lengths(buffer: PlanBuffer) -> object:
    shape = () if buffer.shape.is_fixed else buffer.shape
    return shape, getattr(buffer, "index_limit", None), getattr(buffer, "row", None)


def _check_buffer(buffer: PlanBuffer, plan: Plan) -> None:
    match buffer:
        case Temporary(offset=int(offset)) if offset % ALIGNMENT:
            raise Error(f"has the offset {offset}, which is not a multiple of {ALIGNMENT}")
        case Temporary(offset=int(offset)) if offset + buffer.size > plan.arena:
            raise Error(f"takes bytes {offset} to {offset + buffer.size}, but the arena has {plan.arena}")
        case Port(index_limit=int()) if not buffer.shape.type.is_integer:
            raise Error(f"has an index_limit, but {buffer.shape.type} is no type of indices")
        case Constant(packing=packing) if packing:
            rank = buffer.shape.rank
            if len(packing.tiles) != rank or 0 in packing.tiles or sorted(packing.order) != list(range(2 * rank)):
                raise Error(f"needs a packing of {rank} positive tiles and an order of {2 * rank} axes, not {packing}")


class _Memory:
    """Follows which buffers hold a value as the steps run."""

    def __init__(self, plan: Plan) -> None:
        self.buffers = plan.buffers
        self.given = {buffer.name for buffer in (*plan.inputs, *plan.constants)}
        self.written: dict[str, PlanBuffer] = {}
        self.lost: dict[str, str] = {}  # How each overwritten temporary lost its value.

    def run(self, step: Step, number: int) -> None:
        if unknown := [name for name in step.arguments if name not in self.buffers]:
            raise Error(f"names the buffer {unknown[0]!r}, which the plan does not declare")
        if not step.writes:
            raise Error("writes nothing")
        for name in step.reads:
            if name not in self.given and name not in self.written:
                raise Error(f"reads {name!r} {self.lost.get(name, 'before any step has written it')}")
        for position, name in enumerate(step.writes, len(step.reads)):
            if name in self.given:
                raise Error(f"writes {name!r}, but inputs and constants are only read")
            if shared := [x for x in step.arguments[:position] if _overlap(self.buffers[x], self.buffers[name])]:
                raise Error(f"writes {name!r}, which overlaps its argument {shared[0]!r}")
            self._write(self.buffers[name], number)

    def _write(self, buffer: PlanBuffer, number: int) -> None:
        for name in [name for name, earlier in self.written.items() if _overlap(earlier, buffer)]:
            del self.written[name]
            self.lost[name] = f"after launch {number} has written {buffer.name!r}, which overlaps it in the arena"
        self.written[buffer.name] = buffer


def _overlap(a: PlanBuffer, b: PlanBuffer) -> bool:
    match a, b:
        case Temporary(offset=int(first)), Temporary(offset=int(second)):
            return first == second or (first < second + b.size and second < first + a.size)
    return a is b
