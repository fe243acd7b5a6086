"""The ops of the `kernel` dialect, as dataclasses whose fields are the ops' attributes.

A form is a loop nest with holes, and each hole names a scalar function. Such a function takes the kernel's buffers,
then the indices and values listed here.
"""

from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

from mlir import ir

from nibble.targets import Gpu, Machine
from nibble_runtime.errors import Error


def mx_lanes(target: Machine) -> int:
    """The `lanes` of a map or a row whose body holds `kernel.store_mxfp4`. A GPU's row has four `threads` or more."""
    return 8 if isinstance(target, Gpu) else 32


class ScalarFunction(str):
    """The name of a scalar function."""


@dataclass(frozen=True)
class Map:
    """`body(outer, inner)` stores one element. `lanes` neighbours along `inner` go together."""

    outer: int
    inner: int
    lanes: int
    body: ScalarFunction


@dataclass(frozen=True)
class Reduction:
    """Combines `element(outer, inner, column, *earlier results)` over `length` columns, with the `arith` op named."""

    length: int
    combine: str
    element: ScalarFunction


@dataclass(frozen=True)
class Row:
    """For each row the reductions in turn, and then `body(outer, inner, column, *results)` stores `columns` elements.

    `threads` share a row. The `lanes` run along a row, or with `across` over neighbouring rows.
    """

    outer: int
    inner: int
    columns: int
    threads: int
    lanes: int
    across: bool
    reductions: tuple[Reduction, ...]
    body: ScalarFunction
    per_row: tuple[ScalarFunction, ...] = ()
    """Each is called once for a row, with `(outer, inner, *results)`, to store results that have one element a row."""


@dataclass(frozen=True)
class Tile:
    """A workgroup, or a task of the CPU, computes `m` by `n` results, `k` products at a time.

    It is cut into parts of `part_m` by `part_n`, each of which stays in the registers of one wave or one core.
    """

    m: int
    n: int
    k: int
    part_m: int
    part_n: int


@dataclass(frozen=True)
class Operand:
    """`element(batch, row, k)` gives the operand, where a row is an `m` or an `n`.

    With `scales`, an element is fp8 or a byte of two fp4 numbers, and `scales[0](batch, row, block)` scales 32 numbers.
    `along_k` says that neighbours in memory are neighbours in k. If `staged`, tiles are copied to a buffer first.
    On AMD, an operand that is not staged promises that each 16 bytes along k are one aligned load, or all zeros.
    """

    element: ScalarFunction
    scales: tuple[ScalarFunction, ...]
    along_k: bool
    staged: bool


@dataclass(frozen=True)
class Contraction:
    """`body(batch, m, n, sum)` stores one result. `k` counts the operands' elements, and in a scaled product pairs."""

    batch: int
    m: int
    n: int
    k: int
    tile: Tile
    a: Operand
    b: Operand
    body: ScalarFunction


@dataclass(frozen=True)
class Attention:
    """A softmax over `score(batch, query, key, product)` weighs the values; `body(batch, query, n, sum)` stores one.

    The rows of `q` and `k` are `depth` long, and `v` has `width` rows of `keys`. `tile.k` keys go at a time.
    """

    batch: int
    queries: int
    keys: int
    depth: int
    width: int
    tile: Tile
    q: Operand
    k: Operand
    v: Operand
    score: ScalarFunction
    body: ScalarFunction
    per_row: tuple[ScalarFunction, ...] = ()
    """Each is called once for a query, with `(batch, query, log-sum-exp of its scores)`, to store what follows it."""


@dataclass(frozen=True)
class Phase:
    steps: int
    body: ScalarFunction


@dataclass(frozen=True)
class Serial:
    """For each of `items`, independently, every step of every phase in order: `body(item, step)`."""

    items: int
    phases: tuple[Phase, ...]


Form = Map | Row | Contraction | Attention | Serial

FORMS = {f"kernel.{form.__name__.lower()}": form for form in get_args(Form)}


def create(form: Form) -> None:
    attributes = {field.name: to_attribute(getattr(form, field.name)) for field in fields(form)}
    ir.Operation.create(f"kernel.{type(form).__name__.lower()}", attributes=attributes)


def read(op: ir.Operation) -> Form:
    attributes = ir.DictAttr.get({name: op.attributes[name] for name in op.attributes})
    return from_attribute(attributes, FORMS[op.name], op.name)


def to_attribute(value: Any) -> ir.Attribute:
    if is_dataclass(value):
        return ir.DictAttr.get({field.name: to_attribute(getattr(value, field.name)) for field in fields(value)})
    match value:
        case tuple():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
        case ScalarFunction():
            return ir.FlatSymbolRefAttr.get(value)
        case str():
            return ir.StringAttr.get(value)
        case bool():
            return ir.BoolAttr.get(value)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


_KINDS = {ScalarFunction: ir.FlatSymbolRefAttr, str: ir.StringAttr, bool: ir.BoolAttr, int: ir.IntegerAttr}


def from_attribute(attribute: ir.Attribute, wanted: Any, name: str, least: int = 1) -> Any:
    """The inverse of `to_attribute`. Whole numbers must be `least` or more."""
    if is_dataclass(wanted) and isinstance(wanted, type) and isinstance(attribute, ir.DictAttr):
        types = get_type_hints(wanted)
        if missing := [x.name for x in fields(wanted) if x.name not in attribute and x.default is MISSING]:
            raise Error(f"{name} has no {missing[0]}")
        return wanted(
            **{key: from_attribute(attribute[key], types[key], key, least) for key in types if key in attribute}
        )
    if get_origin(wanted) is tuple and isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item, get_args(wanted)[0], name, least) for item in attribute)
    if isinstance(attribute, _KINDS.get(wanted, ())) and (wanted is not int or attribute.value >= least):
        return wanted(attribute.value)
    raise Error(f"{attribute} is not a valid {name}")
