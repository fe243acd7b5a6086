"""Writes one kernel of the `kernel` stage: its scalar functions, and the function that holds its form."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from mlir import ir
from mlir.dialects import func, memref

from nibble.graph import Array, Module, Value, ops
from nibble.graph.index import Index
from nibble.lowering.backends import backend_for
from nibble.lowering.emit.ssa import Val, type_of
from nibble.lowering.kernel.scalars import BufferLayout, Scalars
from nibble.lowering.schedules.matmul import Packings
from nibble.lowering.schedules.schedule import Backend
from nibble.lowering.translate.literals import to_dense
from nibble.targets import Machine
from nibble_dialects import records
from nibble_dialects.kernel import forms, operations
from nibble_runtime.executable import LEAST_ALIGNMENT

PACKING = "nibble.packing"


@dataclass
class KernelWriter:
    graph: Module
    target: Machine
    constants: Collection[Value]
    perf_config: str = ""
    packings: Packings = field(default_factory=dict)
    """How constant arguments are rearranged. It must be settled before the first function is written."""
    tables: dict[ops.Literal, memref.GlobalOp] = field(default_factory=dict)

    @property
    def backend(self) -> Backend:
        return backend_for(self.target)

    @property
    def results(self) -> tuple[Value, ...]:
        return self.graph.outputs

    def _layouts(self) -> dict[Value | int, BufferLayout]:
        """Maps each parameter, and the number of each result, to the layout of its buffer."""
        inputs = [(x, BufferLayout(x.shape, self.packings.get(x))) for x in self.graph.parameters]
        return dict([*inputs, *((number, BufferLayout(result.shape)) for number, result in enumerate(self.results))])

    def function(
        self, role: str, extents: Sequence[int], write: Callable[..., Val | None], values: Sequence[str] = ()
    ) -> records.SymbolRef:
        """Writes a scalar function of one index for each of `extents`, and of further `values` of the types named.

        `write(scalars, *indices, *values)` writes the body, and returns the result if there is one.
        """
        buffers = self._layouts()
        inputs = [*(layout.type for layout in buffers.values()), *map(type_of, ["index"] * len(extents) + [*values])]
        function = func.FuncOp(f"{self.graph.name}.{role}", (inputs, []))
        block = function.add_entry_block()
        arguments = list(map(Val, list(block.arguments)[len(buffers) :]))
        indices = [Index.below(f"d{place}", extent) for place, extent in enumerate(extents)]
        with ir.InsertionPoint(block):
            scalars = Scalars(
                dict(zip(buffers, zip(buffers.values(), block.arguments, strict=False), strict=True)),
                {index: argument for index, argument in zip(indices, arguments, strict=False) if index.terms},
                partial(self._table, function),
            )
            result = write(scalars, *indices, *arguments[len(extents) :])
            results = [] if result is None else [result.ir]
            func.return_(results)
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, [x.type for x in results]))
        return records.SymbolRef(function.name.value)

    def _table(self, user: func.FuncOp, literal: ops.Literal) -> ir.Value:
        if literal not in self.tables:
            with ir.InsertionPoint(user):
                name = f"{self.graph.name}.table{len(self.tables)}"
                self.tables[literal] = _add_table(name, literal.data, self.backend.frame.table_space)
        table = self.tables[literal]
        return memref.get_global(table.attributes["type"].value, table.sym_name.value)

    def finish(self, form: forms.Form) -> func.FuncOp:
        storages = self._layouts().values()
        function = func.FuncOp(self.graph.name, ([storage.type for storage in storages], []))
        records.declare_symbols(function, self.graph.symbols)
        if self.packings:
            packed = [{PACKING: records.write(s.packing)} if s.packing else {} for s in storages]
            function.arg_attrs = [ir.DictAttr.get(attributes) for attributes in packed]
        with ir.InsertionPoint(block := function.add_entry_block()):
            buffers, inputs = list(block.arguments), len(self.graph.parameters)
            operations.create(form, buffers[:inputs], buffers[inputs:])
            func.return_([])
        return function


def _add_table(name: str, data: Array, address_space: int | None) -> memref.GlobalOp:
    """Adds a literal to the kernel's binary as a flat table of bits, since LLVM does not know the narrow floats."""
    bits = to_dense(data.reshape(-1), f"i{8 * data.itemsize}")
    space = None if address_space is None else ir.Attribute.parse(str(address_space))
    type = ir.MemRefType.get([data.size], bits.type.element_type, memory_space=space)
    return memref.GlobalOp(
        name, type, sym_visibility="private", initial_value=bits, constant=True, alignment=LEAST_ALIGNMENT
    )
