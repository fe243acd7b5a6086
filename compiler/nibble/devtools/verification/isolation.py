"""Cuts one launch out of an executable, so that it runs alone on the reference's inputs."""

from dataclasses import dataclass, replace

from nibble.compilation.assembly import tensor_of
from nibble.graph import Array, Value
from nibble.plan.ir import Constant, Plan
from nibble.plan.launches import GraphLaunch
from nibble.plan.planner import PlannedGraph
from nibble_runtime.executable import Buffer, Executable, Space
from nibble_runtime.sizes import Values, evaluate, substituted


@dataclass(frozen=True)
class Counterpart:
    """A step of the plan that runs, with the launch of the reference that it should agree with."""

    number: int
    """The step's number, from 1."""
    meaning: GraphLaunch
    operands: tuple[int | None, ...]
    """For each buffer that the step reads, its position among the inputs of `meaning`; None for a constant."""


def counterparts(plan: Plan, reference: PlannedGraph) -> dict[Value, Counterpart]:
    """The step that computes each result of the reference. `plan` may have been edited, so buffers go by name."""
    originals = {x.writes: (x, launch) for x, launch in zip(reference.plan.steps, reference.launches, strict=True)}
    found: dict[Value, Counterpart] = {}
    for number, step in enumerate(plan.steps, 1):
        if step.writes in originals:
            original, meaning = originals[step.writes]
            variable = [name for name in step.arguments if not isinstance(plan.buffers[name], Constant)]
            shapes = {name: reference.plan.buffers[name].shape for name in original.arguments}
            if all(plan.buffers[name].shape == shapes.get(name) for name in variable):
                operands = tuple(original.reads.index(name) if name in variable else None for name in step.reads)
                found |= dict.fromkeys(meaning.results, Counterpart(number, meaning, operands))
    return found


def isolated(executable: Executable, counterpart: Counterpart, sizes: Values) -> Executable:
    """An executable of one launch, with its code and its packed constants as they are in `executable`.

    Each operand that is not a constant becomes an input that is named by its position: "0", "1" and so on.
    `sizes` are the values of the program's symbols.
    """
    launch, meaning = executable.launches[counterpart.number - 1], counterpart.meaning
    positions = [position for position in dict.fromkeys(counterpart.operands) if position is not None]
    constants: list[Array] = []
    arguments: list[Buffer] = []
    for position, buffer in zip(counterpart.operands, launch.reads, strict=True):
        if position is None:
            arguments.append(replace(buffer, place=len(constants)))
            constants.append(executable.constants[buffer.place])
        else:
            arguments.append(Buffer(Space.INPUT, positions.index(position), evaluate(buffer.size, sizes)))
    arguments += [Buffer(Space.OUTPUT, n, evaluate(buffer.size, sizes)) for n, buffer in enumerate(launch.writes)]
    own = {**sizes, **{name: evaluate(length, sizes) for name, length in launch.bindings}}
    bindings = tuple((symbol.name, own[symbol.name]) for symbol in launch.kernel.symbols)
    return replace(
        executable,
        inputs=tuple(
            tensor_of(str(position), substituted(meaning.inputs[position].shape, sizes)) for position in positions
        ),
        outputs=tuple(
            tensor_of(f"result{position}", substituted(y.shape, sizes)) for position, y in enumerate(meaning.results)
        ),
        constants=tuple(constants),
        arena=0,
        launches=(replace(launch, arguments=tuple(arguments), bindings=bindings),),
        symbols=(),
        slots=0,
        control=(),
    )
