"""Cuts the graph into kernels.

Going from the outputs back, each value joins the kernel of its users if it can, and otherwise becomes the result of a
new one. Views and decoding cost next to nothing, so they are copied into every kernel that uses them. A kernel holds
one product, one serial operator, or any reductions over the same rows.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf

from nibble.graph import Module, Value, ops, originating
from nibble.graph.access import Rows, beneath_views, operand_points
from nibble.graph.index import Point, ravel, variables
from nibble.graph.module import in_order, with_inputs
from nibble.graph.value import parameter

MOST_OPERATORS = 48
MOST_DEPTH = 64
MOST_DIVISIONS = 32
MOST_PLACES = 3
"""In how many places a kernel may compute the same value. A norm needs three: mean, variance and result."""

MOST_REPEATS = 1.5
"""How often, on average, one place may compute each element. Above 1, so that a little padding is no obstacle."""


@dataclass(frozen=True)
class Access:
    """One place where a kernel needs a value."""

    point: Point
    visits: float
    """How many elements are asked for, repeats included."""
    one_to_one: bool
    """Whether each element of the value goes into exactly one element of the result."""


@dataclass(eq=False)
class Group:
    """A kernel in the making."""

    result: Value
    members: set[Value] = field(default_factory=set)
    operators: int = 0
    anchored: bool = False
    rows: Rows | None = None

    @property
    def computed(self) -> Value:
        """The result, or what is quantised as it is stored."""
        return self.result.inputs[0] if isinstance(self.result.op, ops.PackMxfp4) else self.result


def is_product(value: Value) -> bool:
    """The transpose that makes a convolution channels-last counts as part of it, so that it decides what is stored."""
    match value:
        case Value(ops.Transpose(), [Value(ops.Convolution())]):
            return True
    return isinstance(value.op, ops.Product)


def is_free(value: Value) -> bool:
    match value:
        case _ if is_product(value) or isinstance(value.op, ops.Layout):
            return False
        case Value(ops.View() | ops.Pad() | ops.UnpackFp4() | ops.DequantizeLinear() | ops.BitCast()):
            return True
        case Value(ops.Convert(), [x]):
            return x.type.size <= value.type.size or isinstance(beneath_views(x).op, ops.DequantizeLinear)
        case Value(ops.Literal()):
            return value.shape.elements == 1
    return False


class Grouping:
    def __init__(self, module: Module) -> None:
        self.groups: dict[Value, Group] = {}
        self.accesses: dict[Value, dict[Group, set[Access]]] = defaultdict(lambda: defaultdict(set))
        self.depth: Counter[Value] = Counter()
        self.reduction_of: dict[Value, Value] = {}  # For values with one element for each row of a reduction.
        self.epilogues: set[Value] = set()  # Values that could be computed as a product is stored.
        for value in module.values:
            self._classify(value, module)
        outputs = set(module.outputs)
        for value in reversed(module.values):
            self._place(value, value in outputs)

    def _classify(self, value: Value, module: Module) -> None:
        if isinstance(value.op, ops.Reduce):
            self.reduction_of[value] = value
        elif is_product(value):
            self.epilogues.add(value)
        elif isinstance(value.op, ops.Elementwise | ops.Reshaping):
            for x in value.inputs:
                if x in self.reduction_of:
                    self.reduction_of[value] = self.reduction_of[x]
                if x in self.epilogues and len(module.users[x]) == 1:
                    self.epilogues.add(value)

    def _place(self, value: Value, is_output: bool) -> None:
        users = self.accesses.pop(value, {})
        if not value.inputs:
            for group in users if is_free(value) else ():
                group.members.add(value)
            return
        if isinstance(value.op, ops.PackMxfp4):
            group = self.groups[value] = Group(value, members={value})
            x = group.computed  # Not one to one, as a product's sums do not lie in blocks.
            self.accesses[x][group].add(Access(variables("i", x.lens), x.shape.elements, one_to_one=False))
            return
        if is_output or not self._joins(value, users):
            group = self.groups[value] = Group(value)
            users = {group: {Access(variables("i", value.lens), value.shape.elements, one_to_one=True)}}
            self.depth[value] = 0
            if isinstance(value.op, ops.Reduce):
                self._shares_rows(value, group, users[group])
        for group, accesses in users.items():
            self._add(value, group, accesses)

    def _joins(self, value: Value, users: dict[Group, set[Access]]) -> bool:
        points = {access.point for accesses in users.values() for access in accesses}
        if self.depth[value] > MOST_DEPTH or any(sum(i.cost for i in point) > MOST_DIVISIONS for point in points):
            return False
        if is_free(value):
            return all(len(accesses) <= 4 * MOST_PLACES for accesses in users.values())
        if len(users) > 1 or isinstance(value.op, ops.Serial):
            return False
        [(group, accesses)] = users.items()
        if group.operators >= MOST_OPERATORS:
            return False
        if is_product(value):
            return not (group.anchored or group.rows) and len(points) == 1 and all(a.one_to_one for a in accesses)
        if isinstance(value.op, ops.Reduce):
            return self._shares_rows(value, group, accesses)
        if len(points) > (1 if value in self.epilogues else MOST_PLACES):
            return False
        once = all(access.visits <= MOST_REPEATS * value.shape.elements for access in accesses)
        return once or (value in self.reduction_of and self._shares_rows(value, group, accesses))

    def _shares_rows(self, value: Value, group: Group, accesses: set[Access]) -> bool:
        """Whether each row of the group needs just its own element of `value`. If so, the rows are now settled."""
        positions = {ravel(access.point, value.lens) for access in accesses}
        if group.anchored or len(positions) > 1:
            return False
        [position] = positions
        rows = group.rows or Rows.find(group.computed, self.reduction_of[value], position)
        if rows is None or rows.count != value.shape.elements or not rows.is_own(position):
            return False
        if group.computed is not group.result and not rows.are_blocks(ops.MX_BLOCK):
            return False
        group.rows = rows
        return True

    def _add(self, value: Value, group: Group, accesses: set[Access]) -> None:
        group.members.add(value)
        group.operators += not is_free(value)
        group.anchored |= isinstance(value.op, ops.Product | ops.Serial)
        one_to_one = isinstance(value.op, ops.Elementwise | ops.Bijection)
        for access in accesses:
            for x, point in operand_points(value, access.point):
                self.depth[x] = max(self.depth[x], self.depth[value] + 1)
                self.accesses[x][group].add(Access(point, _visits(value, x, access), access.one_to_one and one_to_one))


def _visits(user: Value, x: Value, access: Access) -> float:
    match user.op:
        case ops.Attention() if x in user.inputs[3:]:
            return x.shape.elements
        case ops.Product():
            return inf
        case ops.Gather() if x is user.inputs[0]:
            return inf
        case ops.Reduce() | ops.Serial():
            return x.shape.elements
    return access.visits


def kernel_name(module: Module) -> str:
    """As MIGraphX names its kernels: after the operators in them, here the first few."""
    hidden = (ops.Parameter, ops.Literal, ops.Multibroadcast, ops.Contiguous, ops.Identity)
    names = [value.op.name for value in module.values if not isinstance(value.op, hidden)]
    return "_".join(["mlir", *(names[:16] or ["noop"])])


def _outline(group: Group) -> tuple[Module, list[Value]]:
    """The group as a module of its own, and the values that it takes."""
    copies: dict[Value, Value] = {}
    arguments: list[Value] = []
    for value in in_order([group.result], stop=lambda value: value not in group.members):
        if value in group.members:
            copies[value] = with_inputs(value, (copies[x] for x in value.inputs))
        else:
            copies[value] = parameter(f"x{len(arguments)}", _stored(value).shape)
            arguments.append(value)
    return Module(tuple(copies[x] for x in arguments), (_stored(copies[group.result]),)), arguments


def _stored(value: Value) -> Value:
    """`value` as a kernel writes it: densely, even if it is a view."""
    is_dense = not isinstance(value.op, ops.View) or isinstance(value.op, ops.Reshaping)
    return value if is_dense else ops.Contiguous()(value)


def fuse(module: Module) -> Module:
    """A module of nothing but parameters, literals and kernels, in which each output has its own kernel."""
    outputs: dict[Value, None] = {}
    for value in module.outputs:
        outputs[value if value.inputs and value not in outputs else ops.Contiguous()(value)] = None
    module = module.returning(outputs)
    groups = Grouping(module).groups
    results: dict[Value, Value] = {}
    names: Counter[str] = Counter()
    for value in filter(groups.__contains__, module.values):
        body, arguments = _outline(groups[value])
        name = kernel_name(body)
        kernel = ops.KernelCall(Module(body.parameters, body.outputs, f"{name}_{names[name]}" if names[name] else name))
        names[name] += 1
        with originating(value.origin):
            results[value] = kernel(*(results.get(x, x) for x in arguments))
    return module.returning(results[value] for value in module.outputs)
