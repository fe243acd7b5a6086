"""Files as MIGraphX's source says that it writes them, and damaged ones."""

import copy
import json
import random
from pathlib import Path

import msgpack
import numpy as np
import pytest

import nibble
from nibble import text
from nibble.frontends import migraphx
from nibble.frontends.migraphx.operators import text_composites
from nibble.graph import reference
from support.building import add, run, started
from support.command_line import refusal, succeed

pytestmark = pytest.mark.usefixtures("in_empty_folder")

X = np.float32([[1, 2, 3], [4, 5, 6]])
WANTED = [[22, 24], [37, 45]]


def shape(type, lens, strides):
    return {"type": type, "lens": lens, "strides": strides, "sub_shapes": [], "dynamic_dimensions": None}


def node(output, name, inputs=None, operator=(), **more):
    stated = shape("float_type", [9], [1])  # Only a parameter's counts.
    fields = {"name": name, "shape": stated, "normalized": False, "operator": dict(operator) or [], "inputs": inputs}
    return {"output": output, **fields, **more}


def literal(output, layout, array):
    return node(output, "@literal", literal={"shape": layout, "data": [array.tobytes()[:4], array.tobytes()[4:]]})


def tree():
    """`(x + [1, 0, 1]) @ w + [6, 4]`, with a module, and literals that are transposed, broadcast, scalar and empty."""
    main = [
        node("@0", "@literal", literal={"shape": shape("float_type", [], [])}),
        literal("@1", shape("float_type", [3, 2], [1, 3]), np.float32([1, 1, 3, 1, 3, 3])),
        literal("@2", shape("float_type", [2, 3], [0, 1]), np.float32([1, 0, 1])),
        literal("@3", shape("int64_type", [1], [0]), np.int64(1)),
        literal("@4", shape("half_type", [2, 2], [2, 1]), np.float16([0, 0, 6, 4])),
        node("x", "@param", [], {"parameter": "x"}, shape=shape("float_type", [2, 3], [3, 1])),
        node("@6", "@comment", [], {"text": "hello"}),
        node("@7", "pointwise", ["x", "@2"], module_inputs=["main:pointwise0"]),
        node("@8", "dot", ["@7", "@1"], debug_symbols=["/MatMul"]),
        node("@9", "gather", ["@4", "@3"], {"axis": 0}),
        node("@10", "convert", ["@9"], {"target_type": 2}),
        node("@11", "multibroadcast", ["@10"], {"out_lens": [2, 2], "out_dyn_dims": None}),
        node("@12", "add", ["@8", "@11"]),
    ]
    one = shape("float_type", [1], [0])
    inner = [node(f"main:pointwise0:{name}", "@param", [], {"parameter": name}, shape=one) for name in ("x1", "x0")]
    inner.append(node("main:pointwise0:@2", "add", [x["output"] for x in inner]))
    modules = {name: {"name": name, "nodes": nodes} for name, nodes in [("main:pointwise0", inner), ("main", main)]}
    return {"version": 8, "migraphx_version": "2.15.0", "targets": [], "contexts": None, "modules": modules}


def as_json(tree):
    def plain(item):
        if isinstance(item, dict):
            return {key: {"bytes": list(b"".join(x))} if key == "data" else plain(x) for key, x in item.items()}
        return list(map(plain, item)) if isinstance(item, list) else item

    return json.dumps(plain(tree), sort_keys=True, indent=1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.mxr", msgpack.packb(tree())),
        ("no suffix", msgpack.packb(tree())),
        ("m.json", as_json(tree()).encode()),
        ("m.txt", as_json(tree()).replace("\n", "\r\n").encode("utf-8-sig")),
        ("M.JSON", as_json(tree()).encode("utf-16")),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_file_is_read_by_the_api_and_the_driver(name, content):
    Path(name).write_bytes(content)
    np.save("x.npy", X)
    assert run(nibble.load(name), x=X)[0].tolist() == WANTED
    succeed("run", name, "--target", "ref", "--input", "x=x.npy", "--output", "output_0=y.npy")
    assert np.load("y.npy").tolist() == WANTED


def test_a_program_that_was_read_compiles_and_keeps_its_names():
    program = nibble.load_buffer(msgpack.packb(tree()))
    assert "# /MatMul" in repr(program)
    assert run(program, "cpu", x=X)[0].tolist() == WANTED


def main_node(tree, place):
    return tree["modules"]["main"]["nodes"][place]


DYNAMIC = [{"range": {"min": 1, "max": 4}, "optimals": [], "sym": None}]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.update(version=7), "of version 7, and only 8 can be read"),
        (lambda t: t.update(targets=[{"name": "gpu"}], contexts=[{}]), "was compiled by MIGraphX"),
        (lambda t: t.pop("modules"), "not a program of MIGraphX's"),
        (lambda t: t["modules"].pop("main"), "module 'main' is missing"),
        (lambda t: main_node(t, 8).update(name="gpu::gemm"), "node 8: 'gpu::gemm' is an operator of a compiled"),
        (lambda t: main_node(t, 8).update(inputs=["@7", "@12"]), "node 8: its input '@12' is not defined before it"),
        (lambda t: main_node(t, 8).update(inputs=["@7", "@7"]), r"module 'main', node 8: dot: \{2, 3\} and"),
        (lambda t: main_node(t, 7).update(module_inputs=["main"]), "module 'main' uses itself"),
        (lambda t: main_node(t, 5)["shape"].update(dynamic_dimensions=DYNAMIC), "a dynamic shape is not supported"),
        (lambda t: main_node(t, 1)["literal"].update(data=[b"12"]), "takes 24 bytes, but its data has 2"),
        (lambda t: main_node(t, 2)["literal"]["shape"].update(lens=[1 << 39, 1]), "past the limit of 64 GiB"),
        (lambda t: main_node(t, 4)["literal"]["shape"].update(lens=[2, 3], strides=[1, 1]), "strides of .* overlap"),
        (lambda t: main_node(t, 1)["literal"].update(data=msgpack.ExtType(5, b"")), "no extension types"),
    ],
)
def test_a_wrong_file_is_refused(damage, message):
    damage(damaged := tree())
    Path("m.mxr").write_bytes(msgpack.packb(damaged))
    with pytest.raises(nibble.Error, match=rf"^m\.mxr: .*{message}"):
        nibble.load("m.mxr")
    assert refusal("read", "m.mxr").startswith("error: m.mxr: ")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.mxr", b""),
        ("m.json", b""),
        ("m.json", b"[" * 100_000),
        ("m.mxr", b"\x91" * 100_000),
        ("m.mxr", b"\xdd\xff\xff\xff\xff"),
    ],
    ids=["empty", "empty JSON", "deep JSON", "deep", "long"],
)
def test_what_is_no_tree_is_refused(name, content):
    Path(name).write_bytes(content)
    assert name in refusal("read", name)


def test_a_file_that_is_cut_short_is_refused():
    for content in (msgpack.packb(tree()), as_json(tree()).encode()):
        for length in range(0, len(content), 61):
            with pytest.raises(nibble.Error):
                nibble.load_buffer(content[:length])


def test_modules_that_multiply_are_refused():
    deep = tree()
    for depth in range(30):
        calls = [node(f"{depth}:@{n}", "group", module_inputs=[f"{depth + 1}"]) for n in range(50)]
        deep["modules"][f"{depth}" if depth else "main"] = {"nodes": calls}
    deep["modules"]["30"] = {"nodes": [main_node(tree(), 3)] * 2000}
    with pytest.raises(nibble.Error, match="past the limit of 250000 nodes"):
        nibble.load_buffer(msgpack.packb(deep))


ODDITIES = [
    None,
    [],
    {},
    -1,
    0,
    3,
    1 << 62,
    0.5,
    True,
    "",
    "main",
    "@7",
    b"\0",
    [0],
    [-2, 1 << 40],
    [[]],
    ["x"],
    {"a": 1},
]


def places(item):
    for key in list(item) if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ():
        yield item, key
        yield from places(item[key])


def test_a_changed_field_ends_in_a_program_or_an_error():
    rng, names, loaded = random.Random(0), migraphx.operator_names(), 0
    for _ in range(600):
        owner, key = rng.choice(list(places(changed := tree())))
        owner[key] = rng.choice(names) if key == "name" else copy.deepcopy(rng.choice(ODDITIES))
        try:
            loaded += bool(repr(nibble.load_buffer(msgpack.packb(changed))))
        except nibble.Error as error:
            assert "<bytes>" in str(error)
    assert 100 < loaded < 500


SCRIPT = """\
p = migraphx.program()
m = p.get_main_module()
x_0 = m.add_literal(migraphx.create_argument(migraphx.shape(type="float_type", lens=[]), []))
x_1 = m.add_literal(migraphx.create_argument(migraphx.shape(type="float_type", lens=[3]), [-inf, 5, 1e+06]))
p_x = m.add_parameter("x", migraphx.shape(type="float_type", lens=[2, 3]))
x_3 = m.add_instruction(migraphx.op("multibroadcast", out_lens=[2,3]), [x_1]) # migraphx.shape(type="float_type")
x_4 = m.add_instruction(migraphx.op("min"), [p_x, x_3])
x_5 = m.add_instruction(migraphx.op("topk", axis=1, largest=false), [x_4])
m.add_instruction(migraphx.op("get_tuple_elem"), [x_5])
"""


@pytest.mark.parametrize("head", ["", "import migraphx\nprint('hello')\n", "\ufeffimport nibble as migraphx\r\n"])
def test_a_script_is_run_for_its_program(head):
    Path("m.py").write_text(head + SCRIPT)
    assert "hello" not in succeed("read", "m.py").text
    np.save("x.npy", X)
    succeed("run", "m.py", "--target", "ref", "--input", "x=x.npy", "--output", "output_0=y.npy")
    assert np.load("y.npy").tolist() == [[-np.inf], [-np.inf]]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("\nmigraphx.op('frobnicate')", "m.py:2: unknown operator 'frobnicate'"),
        ("1 / 0", "m.py:1: ZeroDivisionError: division by zero"),
        ("\n\np = (", "m.py:3: '(' was never closed"),
        ("raise SystemExit(4)", "m.py:1: SystemExit: 4"),
        ("", "m.py: the script must leave a program in `p`"),
    ],
)
def test_a_scripts_fault_is_located(script, message):
    Path("m.py").write_text(script)
    assert message in refusal("read", "m.py")


def test_only_a_file_named_as_a_script_is_run():
    for name in ("m.py", "m.txt"):
        Path(name).write_text("open('ran', 'w').close()\n" + SCRIPT)
    with pytest.raises(nibble.Error, match="not a saved program"):
        nibble.load("m.py")
    refusal("read", "m.txt")
    assert not Path("ran").exists()


def test_the_driver_runs_a_file_whose_shapes_depend_on_data():
    program, main, x = started(x=np.int64([0, 0, 0]))
    add(main, "get_tuple_elem", add(main, "unique", x))
    nibble.save(program, "m.mxr")
    np.save("x.npy", np.int64([3, 1, 3]))
    succeed("run", "m.mxr", "--target", "ref", "--input", "x=x.npy", "--output", "output_0=y.npy")
    assert np.load("y.npy").tolist() == [1, 3]
    assert "measure[" in succeed("read", "m.mxr").text


def test_graph_text_takes_migraphxs_operators():
    listing = read_text(
        "x = @param:x -> float_type, {2, 3}, {3, 1}\n"
        "@1 = topk[k=1,axis=1,largest=1](x) -> [float_type, {2, 1}, {1, 1}, int64_type, {2, 1}, {1, 1}]\n"
        "@2 = get_tuple_elem[index=0](@1) -> float_type, {2, 1}, {1, 1}\n"
    )
    assert reference.run(listing.module, [X])[0].tolist() == [[3], [6]]
    with pytest.raises(nibble.Error, match=r":2:\d+: only tensors may be used here"):
        read_text("x = @param:x -> float_type, {2}\n@1 = topk(x)\n")


@pytest.mark.parametrize(
    ("name", "options", "start"),
    [
        ("p.nib", {}, b"PK"),
        ("p.mxr", {}, b"\x85"),
        ("p", {}, b"\x85"),
        ("p.json", {}, b"{"),
        ("p", {"format": "json"}, b"{"),
    ],
)
def test_the_name_and_the_format_choose_what_is_saved(name, options, start):
    program = nibble.load_buffer(msgpack.packb(tree()))
    nibble.save(program, name, **options)
    assert Path(name).read_bytes().startswith(start)
    assert run(nibble.load(name, **options), x=X)[0].tolist() == WANTED


def test_what_migraphxs_form_would_lose_is_saved_in_nibbles():
    program, main, x = started(x=np.float32(2))
    add(main, "neg", x)
    assert nibble.load_buffer(nibble.save_buffer(program)).get_output_shapes() == [nibble.shape(lens=[])]
    program.compile(nibble.get_target("cpu"))
    nibble.save(program, "p.mxr")
    assert nibble.load("p.mxr").run({"x": np.float32(2)})[0].tolist() == [-2]
    with pytest.raises(nibble.Error, match="format 'json' is not supported for a compiled program"):
        nibble.save(program, "p.mxr", format="json")
    assert nibble.load("p.mxr").is_compiled()


def read_text(characters):
    return text.parse(characters, composites=text_composites())
