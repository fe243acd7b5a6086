"""Lists what an executable does, for people to read. Machine code has no text that could be read back."""

from nibble.graph import Shape
from nibble.text.scanner import quote
from nibble_runtime.executable import Batch, Buffer, Executable, Space, Tensor


def show_executable(executable: Executable) -> str:
    constant_bytes = sum(constant.nbytes for constant in executable.constants)
    lines = [
        f"// compiled for {executable.chip}: {constant_bytes} bytes of constants, {executable.arena} bytes of arena",
        *(_batch(batch) for batch in [executable.batch] if batch),
        *(f"input {_tensor(tensor)}" for tensor in executable.inputs),
        *(f"output {_tensor(tensor)}" for tensor in executable.outputs),
        *(f"launch {_launch(number, executable)}" for number, _ in enumerate(executable.launches, 1)),
    ]
    return "\n".join(lines) + "\n"


def _batch(batch: Batch) -> str:
    return f"// batch {batch.size}" + (f", and padded to it: {', '.join(map(str, batch.pads))}" if batch.pads else "")


def _tensor(tensor: Tensor) -> str:
    return f"{quote(tensor.name)}: {Shape(tensor.type, tensor.lens, tensor.strides)}"


def _launch(number: int, executable: Executable) -> str:
    launch = executable.launches[number - 1]
    kernel = launch.kernel
    arguments = ",".join(_buffer(buffer, executable) for buffer in launch.arguments)
    origins = f": {', '.join(map(quote, launch.origins))}" if launch.origins else ""
    sizes = f"grid={kernel.grid},block={kernel.block},shared={kernel.shared}"
    results = f",results={launch.results}" if launch.results > 1 else ""
    numbers = f"{number}, of kernel {executable.kernel_numbers[number - 1]}"
    return f"{kernel.symbol}[{sizes}{results}]({arguments}) # {numbers}{origins}"


def _buffer(buffer: Buffer, executable: Executable) -> str:
    match buffer.space:
        case Space.INPUT:
            return quote(executable.inputs[buffer.place].name)
        case Space.OUTPUT:
            return quote(executable.outputs[buffer.place].name)
        case Space.CONSTANT:
            return f"constant[{buffer.place}]"
        case Space.SLOT:
            return f"slot[{buffer.place}]" + (f"[{buffer.start}:]" if buffer.start else "")
    return f"arena[{buffer.place}:{buffer.place + buffer.size}]"
