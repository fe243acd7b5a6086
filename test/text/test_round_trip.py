import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibble import Error, text
from nibble.graph import OPERATORS, ElementType, Module, Op, Shape, ops, originating, reference
from nibble.graph.value import literal, parameter
from nibble.passes.pipeline import fuse_for
from nibble.targets import get_target
from support.samples import mx_network

F32 = ElementType.F32


def written(listing):
    stream = io.BytesIO()
    text.write(listing, stream)
    return stream.getvalue()


def read_back(module, **header):
    first = written(text.Listing(module, **header))
    listing = text.parse(text.decode(first))
    assert written(listing) == first
    return listing


@pytest.mark.parametrize("type", ElementType)
@given(data=st.data(), lens=st.sampled_from([(), (0, 3), (2, 3), (5, 20)]))
def test_literals_keep_every_bit(type, data, lens):
    size = Shape(type, lens).elements * type.size
    bits = np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), np.uint8)
    array = (bits & 1 if type is ElementType.BOOL else bits).view(type.dtype).reshape(lens)
    [found] = read_back(Module((), (literal(array, type),))).module.outputs
    assert (found.shape, found.op.data.tobytes()) == (Shape(type, lens), array.tobytes())


def test_special_floats_are_spelt_out():
    values = np.float32([-0.0, np.inf, np.nan, 0.1, 1e-45, 3])
    payload = np.uint32([0x7FC00001]).view(np.float32)
    shown = text.show(text.Listing(Module((), (literal(np.concatenate([values, payload])),))))
    assert "@literal{-0, inf, nan, 0.1, 1e-45, 3, 0x7fc00001} -> float_type, {7}, {1}" in shown


AWKWARD = [
    "",
    "@1",
    "a b",
    "x->y",
    "module:",
    "data:",
    "data",
    "//",
    "# c",
    '"',
    "\\",
    "a\nb",
    "k.1",
    "\ud800",
    "\u2028",
]
names = st.sampled_from(AWKWARD) | st.text(max_size=5) | st.text("a1:./-@=", max_size=5)


@given(st.lists(names, min_size=2, max_size=2, unique=True), names, names, names)
def test_names_stay_text(inputs, output, origin, kernel_name):
    a, b, inner = (parameter(name, Shape(F32, [2])) for name in [*inputs, inputs[0]])
    with originating(origin):
        first, second = (ops.KernelCall(Module((inner,), (body,), kernel_name)) for body in (-inner, inner * 2))
        y = first(a) - second(b)
    module = read_back(Module((a, b), (y,), output_names=(output,))).module
    assert (list(module.named_parameters), module.output_names) == (inputs, (output,))
    assert module.outputs[0].origin == origin
    assert [operand.op.module.name for operand in module.outputs[0].inputs] == [kernel_name] * 2
    assert reference.run(module, [np.float32([1, 2]), np.float32([10, 20])])[0].tolist() == [-21, -42]


@pytest.mark.parametrize(
    "op",
    [
        ops.Pad(ops.PadMode.constant, (0, 0, 1, 0, 0, 0, 0, 2), -np.inf),
        ops.Pad(ops.PadMode.reflect, (0, 0, 1, 0, 0, 0, 0, 2), -0.0),
        ops.Pooling(ops.PoolingMode.max, lengths=(2, 2), ceil_mode=True),
        ops.LeakyRelu(1 / 3),
        ops.Elu(1e22),
        ops.Convert(ElementType.E8M0),
        ops.Slice((2, -1), (1, -3), (3, 100)),
        ops.Squeeze(),
    ],
    ids=repr,
)
def test_attributes_survive(op):
    x = parameter("x", Shape(F32, [1, 2, 4, 4], [0, 1, 2, 8]))
    [found] = read_back(Module((x,), (y := op(x),))).module.outputs
    assert (repr(found.op), found.shape, found.inputs[0].shape) == (repr(y.op), y.shape, x.shape)


def test_every_operator_has_defaults_that_text_can_leave_out():
    computed = [name for name, op in OPERATORS.items() if op not in (ops.Parameter, ops.Literal, ops.KernelCall)]
    assert [Op.create(name, {}).name for name in computed] == computed


def test_a_fused_graph_reads_back_and_gives_the_same_outputs():
    fused = fuse_for(mx_network(), get_target("gfx950"))
    listing = read_back(fused, stage="fused", target="gfx950:xnack-")
    assert (listing.stage, listing.target) == ("fused", "gfx950:xnack-")
    x = np.random.default_rng(0).standard_normal((16, 128), np.float32)
    np.testing.assert_array_equal(reference.run(listing.module, [x]), reference.run(fused, [x]))


def test_a_long_chain_needs_no_recursion():
    x = y = parameter("x", Shape(F32, [1]))
    for _ in range(3000):
        y = -y
    assert len(read_back(Module((x,), (y,))).module.values) == 3001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n"])
def test_text_as_editors_save_it(encoding, line_end):
    original = written(text.Listing(mx_network(depth=1, width=32), target="sm_90"))
    saved = original.decode().replace("\n", line_end).encode(encoding)
    assert written(text.parse(text.decode(saved))) == original


@pytest.fixture
def in_file(tmp_path):
    weights = np.arange(1000, dtype=np.float32)
    path = tmp_path / "a b.mxt"
    text.write_file(text.Listing(Module((), (literal(weights), literal(weights)))), path)
    return path


def parse_file(path):
    return text.parse(path.read_text(), path.name, path.parent)


def test_large_literals_go_once_to_a_side_file(in_file):
    assert in_file.with_name("a b.mxt.data").read_bytes() == np.arange(1000, dtype=np.float32).tobytes()
    assert [output.tolist() for output in reference.run(parse_file(in_file).module, [])] == [list(range(1000))] * 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda side: side.unlink(), "is not beside the text"),
        (lambda side: side.write_bytes(b""), "cannot read the data file"),
        (lambda side: side.write_bytes(side.read_bytes()[:-4]), "damaged or belongs to another text"),
        (lambda side: side.write_bytes(side.read_bytes()[::-1]), "damaged or belongs to another text"),
    ],
)
def test_a_wrong_side_file_is_refused(in_file, damage, message):
    damage(in_file.with_name("a b.mxt.data"))
    with pytest.raises(Error, match=f"^a b.mxt:7:7: .*{message}"):
        parse_file(in_file)
