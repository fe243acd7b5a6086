"""A kernel before and after it is compiled, and what makes two kernels the same."""

from dataclasses import dataclass, replace
from functools import cached_property

from nibble.graph import Module, Value, ops
from nibble.passes.fusion import kernel_name
from nibble.plan.launches import GraphLaunch
from nibble.plan.packing import Packing
from nibble_runtime.executable import Kernel


@dataclass(frozen=True)
class KernelSource:
    module: Module
    constants: tuple[int, ...]
    """The positions of the arguments that are known at compile time, and so may be packed."""
    perf_config: str = ""
    """The tile of its product, if not the default."""
    debug: bool = False
    """Whether the code is to carry the names of its nodes."""

    @staticmethod
    def of(launch: GraphLaunch) -> "KernelSource":
        constants = tuple(position for position, x in enumerate(launch.inputs) if isinstance(x.op, ops.Literal))
        return KernelSource(launch.module, constants)

    def named(self, name: str) -> "KernelSource":
        return self if name == self.module.name else replace(self, module=replace(self.module, name=name))

    def anonymous(self) -> "KernelSource":
        """The same kernel, under a name that depends on its operators alone."""
        return self.named(kernel_name(self.module))

    def choosing(self, perf_config: str | None, choices: "Choices") -> "KernelSource":
        """The kernel with this `perf_config`, if it is among the choices and not the default."""
        return replace(self, perf_config=perf_config if perf_config and perf_config in choices.perf_configs[1:] else "")

    @cached_property
    def structure(self) -> str:
        """Everything that the code depends on: no weights, and no names unless it carries them."""
        places = {value: place for place, value in enumerate(self.module.values)}
        lines = [f"{_describe(value)} {[places[x] for x in value.inputs]} {value.shape}" for value in places]
        last = f"return {[places[y] for y in self.module.outputs]}, constants {self.constants} {self.perf_config}"
        symbols = sorted(symbol.key for symbol in self.module.symbols)
        return "\n".join([*lines, last, *symbols, *(ascii(value.origin) for value in places if self.debug)])


@dataclass(frozen=True)
class KernelText:
    """A kernel that was read at the `kernel` stage or a later one, as the text of a module of its own."""

    name: str
    text: str
    """The module, with its locations in the user's file, for errors."""
    structure: str
    """Everything that the code depends on."""
    debug: bool = False


def _describe(value: Value) -> str:
    match value.op:
        case ops.Parameter():
            return value.op.name
        case ops.Literal(data):
            return data.tobytes().hex()
    attributes = {name: _plain(attribute) for name, attribute in value.op.attributes().items()}
    return f"{value.op.name} {attributes}"


def _plain(attribute: object) -> object:
    """Text that is the same for Python's numbers and NumPy's, in every version of either."""
    return [_plain(item) for item in attribute] if isinstance(attribute, tuple) else str(attribute)


@dataclass(frozen=True)
class Choices:
    """A kernel's tuning problem, and the tiles that it offers."""

    problem: str
    perf_configs: tuple[str, ...]
    """Every `perf_config`, the default first."""


@dataclass(frozen=True)
class CompiledKernel:
    kernel: Kernel
    packings: tuple[Packing | None, ...]
    """How each argument must be packed."""
    choices: Choices | None = None
