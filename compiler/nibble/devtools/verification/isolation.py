"""Cuts one launch out of an executable, so that it runs alone on inputs of the caller's choice."""

from dataclasses import replace

from nibble.compilation.assembly import tensor_of
from nibble.graph import Array
from nibble.plan.launches import GraphLaunch
from nibble_runtime.executable import Buffer, Executable, Launch, Space, Tensor


def isolated(executable: Executable, launch: Launch, meaning: GraphLaunch) -> Executable:
    """An executable of `launch` alone, with its code and its packed constants as they are in `executable`.

    Each operand that is not a constant becomes an input, with the strides that it has in `meaning`, and is named by its
    position among the operands: "0", "1" and so on. Each result becomes an output.
    """
    inputs: list[Tensor] = []
    constants: list[Array] = []
    arguments: list[Buffer] = []
    for position, (operand, buffer) in enumerate(zip(meaning.inputs, launch.reads, strict=True)):
        if buffer.space is Space.CONSTANT:
            arguments.append(replace(buffer, place=len(constants)))
            constants.append(executable.constants[buffer.place])
        else:
            arguments.append(Buffer(Space.INPUT, len(inputs), buffer.size))
            inputs.append(tensor_of(str(position), operand.shape))
    arguments += [Buffer(Space.OUTPUT, position, buffer.size) for position, buffer in enumerate(launch.writes)]
    outputs = tuple(tensor_of(f"result{position}", y.shape) for position, y in enumerate(meaning.results))
    alone = replace(launch, arguments=tuple(arguments))
    return replace(
        executable, inputs=tuple(inputs), outputs=outputs, constants=tuple(constants), arena=0, launches=(alone,)
    )
