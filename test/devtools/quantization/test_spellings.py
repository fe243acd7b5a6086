"""Each spelling of MX in ONNX gives the same numbers on every target, and the scaled instruction where it may."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from onnx import TensorProto, helper

from nibble.compilation.stages import Options, emit
from nibble.devtools.quantization.report import native_nodes
from nibble.frontends.onnx.model import load
from nibble.targets import get_target
from support import onnx_graphs
from support.microscaling import E4M3, E5M2, E8M0, FP4, rounded, scales_of, spread, to_element
from support.onnx_graphs import gaussian, graph_of
from support.running import TARGETS, assert_close, on_every_target, run

GFX950 = get_target("gfx950")
QUARK_NAMES = {FP4: "fp4_e2m1", E4M3: "fp8_e4m3", E5M2: "fp8_e5m2"}


@dataclass
class Operand:
    """Nodes and constants whose last output holds `values`."""

    values: np.ndarray
    nodes: list
    constants: dict = field(default_factory=dict)


def code_of(element):
    return helper.np_dtype_to_tensor_dtype(np.dtype(element))


def dequantize(name, axis):
    blocks = {"axis": axis, "block_size": 32, "output_dtype": TensorProto.FLOAT}
    return helper.make_node("DequantizeLinear", [f"{name}q", f"{name}s"], [f"{name}d"], **blocks)


def pair(name, axis, element):
    blocks = {"axis": axis, "block_size": 32, "output_dtype": code_of(element)}
    return [helper.make_node("QuantizeLinear", [name, f"{name}s"], [f"{name}q"], **blocks), dequantize(name, axis)]


def plain(name, x, axis):
    return Operand(x, [helper.make_node("Identity", [name], [f"{name}d"])])


def quark(element=FP4):
    def spell(name, x, axis):
        choices = {"axis": axis, "block_size": 32, "element_dtype": QUARK_NAMES[element], "rounding_mode": 2}
        node = helper.make_node("MXQuantizeDequantize", [name], [f"{name}d"], domain="com.amd.quark", **choices)
        return Operand(rounded(x, axis, element), [node])

    return spell


def brevitas(element=FP4):
    def spell(name, x, axis):
        choices = {"group_size": 32, "output_dtype": code_of(element), "scale_selection_method": "floor"}
        scale = helper.make_node("DynamicScale", [name], [f"{name}s"], group_dim=axis, **choices)
        return Operand(rounded(x, axis, element), [scale, *pair(name, axis, element)])

    return spell


def stored(scale_type, packed, element=FP4, factor=1):
    """The scales are constants. With `packed`, so are the elements."""

    def spell(name, x, axis):
        scales = (scales_of(x, axis, element) * factor).astype(scale_type)
        each = spread(scales, axis, x.shape[axis])
        elements = to_element(x / each, element)
        nodes = [dequantize(name, axis)] if packed else pair(name, axis, element)
        return Operand(elements.astype(float) * each, nodes, {f"{name}s": scales, f"{name}q": elements})

    return spell


def results(model, inputs, target):
    return onnx_graphs.run(model, inputs) if target == "ref" else run(load(model).module(), target, inputs)


@dataclass(frozen=True)
class Case:
    left: object
    right: object
    native: bool
    axes: tuple[int, int] = (1, 0)
    depth: int = 96

    def build(self):
        """The model, its inputs, and the right result."""
        x, w = gaussian(5, self.depth), gaussian(self.depth, 37, seed=1)
        a, b = self.left("x", x, self.axes[0]), self.right("w", w, self.axes[1])
        nodes = [*a.nodes, *b.nodes, helper.make_node("MatMul", ["xd", "wd"], ["y"])]
        model = graph_of(nodes, {"x": x}, ["y"], {"w": w, **a.constants, **b.constants}, opset=24)
        return model, {"x": x}, (a.values.astype(float) @ b.values).astype(np.float32)


CASES = {
    "quark": Case(quark(), quark(), True),
    "packed, ragged": Case(brevitas(), stored(E8M0, packed=True), True, depth=71),
    "scales that are not powers of two": Case(quark(), stored(np.float32, packed=True, factor=1.25), False),
    "blocks across the sum": Case(quark(), quark(), False, axes=(1, 1)),
    "weights alone": Case(plain, stored(E8M0, packed=True), False),
    "mxfp8": Case(quark(E4M3), quark(E5M2), True, depth=71),
    "fp8 against fp4": Case(quark(E4M3), stored(E8M0, packed=True), True),
}
RESPELT = {  # These need no kind of kernel that those above do not.
    "brevitas": Case(brevitas(), brevitas(), True),
    "f32 scales": Case(brevitas(), stored(np.float32, packed=False), True),
    "e8m0 scales": Case(quark(), stored(E8M0, packed=False), True),
    "packed, f32 scales": Case(quark(), stored(np.float32, packed=True), True),
    "activations alone": Case(quark(), plain, False),
    "e5m2 against stored mxfp8": Case(brevitas(E5M2), stored(E8M0, packed=True, element=E4M3), True),
}


@pytest.mark.parametrize("name", CASES | RESPELT)
def test_the_meaning_and_the_choice_of_instruction(name):
    case = (CASES | RESPELT)[name]
    model, inputs, right = case.build()
    assert_close(*results(model, inputs, "ref"), right)
    assert native_nodes(load(model).module(), GFX950) == ({"y"} if case.native else set())


@on_every_target
@pytest.mark.parametrize("name", CASES)
def test_a_compiled_product_is_right(name, target):
    model, inputs, right = CASES[name].build()
    assert_close(*results(model, inputs, target), right)


@pytest.mark.parametrize("name", CASES)
def test_the_compiler_does_as_the_report_says(name):
    module = load(CASES[name].build()[0]).module()
    assert ("scaled_mfma" in emit(module, GFX950, "tiled", Options())) == CASES[name].native


@pytest.mark.parametrize("target", ["ref", *TARGETS])
def test_fp8_activations_with_one_scale_meet_fp4_weights(target):
    x, w = gaussian(5, 96), stored(E8M0, packed=True)("w", gaussian(96, 37, seed=1), 0)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s"], ["q"], output_dtype=TensorProto.FLOAT8E4M3FN),
        helper.make_node("DequantizeLinear", ["q", "s"], ["xd"]),
        *w.nodes,
        helper.make_node("MatMul", ["xd", "wd"], ["y"]),
    ]
    scale = np.float32(0.005)  # Some activations saturate.
    model = graph_of(nodes, {"x": x}, ["y"], {"s": scale, **w.constants}, opset=24)
    right = to_element(x / scale, E4M3).astype(float) * scale @ w.values
    assert_close(*results(model, {"x": x}, target), right.astype(np.float32))


@pytest.mark.parametrize("target", ["ref", *TARGETS])
def test_a_convolution_keeps_its_rounding(target):
    x, w = gaussian(1, 40, 4, 5), gaussian(6, 40, 2, 3, seed=1)
    a, b = quark()("x", x, 1), quark()("w", w, 1)
    model = graph_of([*a.nodes, *b.nodes, helper.make_node("Conv", ["xd", "wd"], ["y"])], {"x": x}, ["y"], {"w": w})
    windows = np.lib.stride_tricks.sliding_window_view(a.values, (2, 3), (2, 3))
    assert_close(*results(model, {"x": x}, target), np.einsum("nchwij,ocij->nohw", windows, b.values))
