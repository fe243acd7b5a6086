"""Cuts one launch out of an executable, so that it runs alone on inputs of the caller's choice."""

from dataclasses import replace

from nibble.compilation.compiler import tensor_of
from nibble.graph import Array, Value
from nibble_runtime.executable import Buffer, Executable, Launch, Space, Tensor


def isolated(executable: Executable, launch: Launch, call: Value) -> Executable:
    """An executable of `launch` alone, with its code and its packed constants as they are in `executable`.

    `call` is the launch's value in the fused graph. Each operand that is not a constant becomes an input, with the
    strides that it has in the program, and is named by its place among the operands: "0", "1" and so on.
    """
    *operands, result = launch.arguments
    inputs: list[Tensor] = []
    constants: list[Array] = []
    arguments: list[Buffer] = []
    for place, (operand, buffer) in enumerate(zip(call.inputs, operands, strict=True)):
        if buffer.space is Space.CONSTANT:
            arguments.append(replace(buffer, place=len(constants)))
            constants.append(executable.constants[buffer.place])
        else:
            arguments.append(Buffer(Space.INPUT, len(inputs), buffer.size))
            inputs.append(tensor_of(str(place), operand))
    alone = replace(launch, arguments=(*arguments, Buffer(Space.OUTPUT, 0, result.size)))
    outputs = (tensor_of("result", call),)
    return replace(
        executable, inputs=tuple(inputs), outputs=outputs, constants=tuple(constants), arena=0, launches=(alone,)
    )
