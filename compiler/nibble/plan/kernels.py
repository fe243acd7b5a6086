"""A kernel before and after it is compiled, and what makes two kernels the same."""

from dataclasses import dataclass, replace
from functools import cached_property

from nibble.graph import Module, Value, ops
from nibble.graph.value import Origins
from nibble.passes.fusion import kernel_name
from nibble.plan.packing import Packing
from nibble_runtime.executable import Kernel


@dataclass(frozen=True)
class KernelSource:
    module: Module
    constants: tuple[int, ...]
    """The places of the arguments that are known at compile time, and so may be packed."""
    perf_config: str = ""
    """The tile of its product, if not the default."""
    debug: bool = False
    """Whether the code is to carry the names of its nodes."""

    @staticmethod
    def of(call: Value, debug: bool = False) -> "KernelSource":
        assert isinstance(call.op, ops.KernelCall)
        constants = tuple(place for place, x in enumerate(call.inputs) if isinstance(x.op, ops.Literal))
        return KernelSource(call.op.module, constants, debug=debug)

    def anonymous(self) -> "KernelSource":
        """Under a name that depends on its operators alone."""
        return replace(self, module=replace(self.module, name=kernel_name(self.module)))

    def choosing(self, perf_config: str | None, choices: "Choices") -> "KernelSource":
        """With this `perf_config`, if it is among the choices and not the default."""
        return replace(self, perf_config=perf_config if perf_config and perf_config in choices.perf_configs[1:] else "")

    @cached_property
    def structure(self) -> str:
        """Everything that the code depends on: no weights, and no names unless it carries them."""
        places = {value: place for place, value in enumerate(self.module.values)}
        lines = [f"{_describe(value)} {[places[x] for x in value.inputs]} {value.shape}" for value in places]
        last = f"return {places[self.module.outputs[0]]}, constants {self.constants} {self.perf_config}"
        return "\n".join([*lines, last, *(ascii(value.origin) for value in places if self.debug)])

    @property
    def nodes(self) -> tuple[str, ...]:
        """The model's nodes that it computes."""
        return Origins.of(self.module.values).nodes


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


def launched(fused: Module) -> list[Value]:
    """The calls of kernels that have anything to compute, in order."""
    return [value for value in fused.values if isinstance(value.op, ops.KernelCall) and value.shape.elements]


def distinct_kernels(fused: Module) -> list[KernelSource]:
    """Equal layers share a kernel, which has the name of the first."""
    found: dict[str, KernelSource] = {}
    for source in map(KernelSource.of, launched(fused)):
        found.setdefault(source.structure, source)
    return list(found.values())


@dataclass(frozen=True)
class Choices:
    """What there is to tune in a kernel."""

    problem: str
    perf_configs: tuple[str, ...]
    """The default comes first."""


@dataclass(frozen=True)
class CompiledKernel:
    kernel: Kernel
    packings: tuple[Packing | None, ...]
    """How each argument must be packed."""
    choices: Choices | None = None
