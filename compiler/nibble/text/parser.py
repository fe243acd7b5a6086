"""Reads instructions, and builds the modules that they describe."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from nibble.graph import OPERATORS, Array, ElementType, Module, Op, Shape, Value, ops, originating
from nibble.graph.shape import braces
from nibble.text.literals import parse_elements, slice_of_data
from nibble.text.printer import REPEAT_SUFFIX
from nibble.text.scanner import Scanner, abridged, quote
from nibble_runtime.errors import Error

Result = Value | tuple[Value, ...] | None
"""A tensor, a tuple, or nothing, which stands for an optional input that is left out."""

Composites = Callable[[str, Mapping[str, object]], Callable[[list[Result]], Result]]
"""Finds an operator that the graph lacks, by its name and attributes, and gives the function that builds it."""


@dataclass
class Section:
    """The lines of one module."""

    header: Scanner
    lines: list[Scanner] = field(default_factory=list)


@dataclass(frozen=True)
class _Tail:
    """What follows an instruction's operator and inputs: `-> SHAPE # ORIGIN`."""

    shape: Shape | None
    has_strides: bool
    column: int
    origin: str


def parse_modules(sections: Mapping[str, Section], data: Array | None, composites: Composites | None) -> Module:
    """The first module. The others are the kernels that it calls."""
    main, *others = sections.items()
    kernels = {label: _ModuleReader(data, composites, None).read(label, section) for label, section in others}
    return _ModuleReader(data, composites, kernels).read(*main)


def split_sections(lines: Iterable[Scanner]) -> dict[str, Section]:
    """The lines of each module, by its label."""
    sections: dict[str, Section] = {}
    label = "main"
    for line in lines:
        if "=" not in line.text.partition('"')[0] and line.accept("module:"):
            if (label := line.name("the module's name")) in sections:
                raise line.error(f"module {quote(label)} is defined twice", 0)
            line.expect_end()
            sections[label] = Section(line)
        else:
            sections.setdefault(label, Section(line)).lines.append(line)
    return sections


class _ModuleReader:
    def __init__(self, data: Array | None, composites: Composites | None, kernels: Mapping[str, Module] | None) -> None:
        self.data, self.composites, self.kernels = data, composites, kernels
        self.values: dict[str, Result] = {}
        self.parameters: dict[str, Value] = {}
        self.outputs: list[Value] | None = None
        self.output_names: list[str] = []

    def read(self, label: str, section: Section) -> Module:
        if not section.lines:
            raise section.header.error(f"module {quote(label)} has no instructions", 0)
        for line in section.lines:
            self.instruction(line)
        with section.lines[-1].blaming(0):
            outputs = _tensors(list(self.values.values())[-1:]) if self.outputs is None else self.outputs
        name = REPEAT_SUFFIX.sub("", label)
        return Module(tuple(self.parameters.values()), tuple(outputs), name, tuple(self.output_names))

    def instruction(self, line: Scanner) -> None:
        if self.outputs is not None:
            raise line.error("no instruction may follow @return")
        start, name = line.column, _reference(line)
        if name in self.values:
            raise line.error(f"{name} is defined twice", start)
        line.expect("=")
        with line.blaming(line.column):
            if line.accept("@return"):
                self.returned(line)
            else:
                self.values[name] = self.definition(line)

    def definition(self, line: Scanner) -> Result:
        inputs: list[Value] = []
        op: Op
        if line.accept("@param:"):
            name, tail = line.name("the parameter's name"), _tail(line)
            op = ops.Parameter(name, _required(tail, "a parameter"))
        elif line.accept("@literal"):
            op, tail = self.literal(line)
        elif (name := _operator_name(line)) not in OPERATORS and self.composites:
            return self.expanded(name, self.composites(name, _attributes(line)), line)
        else:
            op, inputs = self.operation(name, line)
            tail = _tail(line)
        with originating(tail.origin):
            value = op(*inputs)
        if isinstance(op, ops.Parameter) and self.parameters.setdefault(op.parameter, value) is not value:
            raise Error(f"parameter {quote(op.parameter)} is declared twice")
        if tail.shape and not _agree(value.shape, tail.shape, tail.has_strides):
            raise line.error(f"{op.name} gives {value.shape}, not {tail.shape}", tail.column)
        return value

    def literal(self, line: Scanner) -> tuple[Op, _Tail]:
        if line.accept("["):
            line.expect("offset")
            line.expect("=")
            offset = line.integer()
            line.expect("]")
            shape = _required(tail := _tail(line), "a literal")
            return ops.Literal(slice_of_data(self.data, offset, shape), shape.type), tail
        words = line.list("{}", lambda: line.word("a number"))
        shape = _required(tail := _tail(line), "a literal")
        return ops.Literal(parse_elements(words, shape), shape.type), tail

    def operation(self, name: str, line: Scanner) -> tuple[Op, list[Value]]:
        if name == ops.KernelCall.name:
            attributes, inputs = _attributes(line), _tensors(self.inputs(line))
            if type(result := attributes.pop("result", 0)) is not int or attributes:
                raise Error("the only attribute of kernel is result, which is a whole number")
            return ops.KernelCall(self.called_module(line), result), inputs
        return Op.create(name, _attributes(line)), _tensors(self.inputs(line))

    def expanded(self, name: str, build: Callable[[list[Result]], Result], line: Scanner) -> Result:
        """An operator of MIGraphX's that the graph lacks. Its strides are not checked, nor is a tuple's shape."""
        inputs, tail = self.inputs(line) if line.sees("(") else [], _tail(line, may_be_tuple=True)
        with originating(tail.origin):
            result = build(inputs)
        if isinstance(result, Value) and tail.shape and not _agree(result.shape, tail.shape, False):
            raise line.error(f"{name} gives {result.shape}, not {tail.shape}", tail.column)
        return result

    def called_module(self, line: Scanner) -> Module:
        if self.kernels is None:
            raise Error("only the first module may call a kernel")
        line.expect(",")
        line.expect("[")
        start, label = line.column, line.name("a module's name")
        if label not in self.kernels:
            raise line.error(f"no module {quote(label)} follows this one", start)
        line.expect("]")
        return self.kernels[label]

    def inputs(self, line: Scanner) -> list[Result]:
        def defined() -> Result:
            start, name = line.column, _reference(line)
            if name not in self.values:
                raise line.error(f"{name} is not defined above in this module", start)
            return self.values[name]

        return line.list("()", defined)

    def returned(self, line: Scanner) -> None:
        if line.accept("["):
            line.expect("names")
            line.expect("=")
            self.output_names = line.list("{}", lambda: line.name("an output's name"))
            line.expect("]")
        self.outputs = _tensors(self.inputs(line))
        if self.output_names and len(self.output_names) != len(self.outputs):
            raise Error(
                f"@return has {len(self.outputs)} values, but the names {braces(map(quote, self.output_names))}"
            )
        _origin(line)


def _operator_name(line: Scanner) -> str:
    if (name := line.word("an operator")).startswith("@"):
        raise Error(f"expected an operator, @param:NAME, @literal or @return, not {abridged(name)}")
    return name


def _tensors(results: list[Result]) -> list[Value]:
    tensors = [result for result in results if isinstance(result, Value)]
    if len(tensors) < len(results):
        raise Error("only tensors may be used here; take a tuple's with get_tuple_elem")
    return tensors


def _reference(line: Scanner) -> str:
    """An instruction's name as it is printed, so that `x` is `"x"`, but `@1` is not `"@1"`."""
    is_quoted = line.sees('"')
    name = line.name("an instruction's name")
    return name if "@" in name and not is_quoted else quote(name)


def _attributes(line: Scanner) -> dict[str, object]:
    attributes: dict[str, object] = {}

    def attribute() -> None:
        start, name = line.column, line.word("an attribute's name")
        if name in attributes:
            raise line.error(f"attribute {name} is given twice", start)
        line.expect("=")
        attributes[name] = line.list("{}", lambda: _scalar(line)) if line.sees("{") else _scalar(line)

    if line.sees("["):
        line.list("[]", attribute)
    return attributes


def _scalar(line: Scanner) -> object:
    if line.sees('"'):
        return line.name("a value")
    word = line.word("a value")
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    return {"nullopt": None, "true": True, "false": False}.get(word, word)


def _tail(line: Scanner, may_be_tuple: bool = False) -> _Tail:
    if not line.accept("->"):
        return _Tail(None, False, line.column, _origin(line))
    start = line.column
    with line.blaming(start):
        if may_be_tuple and line.sees("["):
            line.list("[]", lambda: line.list("{}", line.integer) if line.sees("{") else line.word("a type"))
            return _Tail(None, False, start, _origin(line))
        type = ElementType.parse(line.word("an element type"))
        line.expect(",")
        lens = line.list("{}", line.integer)
        strides = line.list("{}", line.integer) if line.accept(",") else None
        return _Tail(Shape(type, lens, strides), strides is not None, start, _origin(line))


def _origin(line: Scanner) -> str:
    origin = ""
    if line.accept("#"):
        origin = line.name("a node's name") if line.sees('"') else line.rest()
    line.expect_end()
    return origin


def _required(tail: _Tail, owner: str) -> Shape:
    if tail.shape is None:
        raise Error(f"{owner} needs its shape, as in '-> float_type, {{2, 3}}'")
    return tail.shape


def _agree(found: Shape, stated: Shape, has_strides: bool) -> bool:
    """The stride of an axis of length 1 does not matter."""
    if (found.type, found.lens) != (stated.type, stated.lens):
        return False
    return not has_strides or all(
        n <= 1 or a == b for n, a, b in zip(found.lens, found.strides, stated.strides, strict=True)
    )
