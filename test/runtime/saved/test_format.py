import io
import json
import mmap
import random
import zipfile
from dataclasses import fields, replace

import numpy as np
import pytest

from nibble_runtime import saved
from nibble_runtime.element_type import ElementType
from nibble_runtime.errors import Error
from nibble_runtime.executable import ALIGNMENT, Batch, Buffer, Executable, Kernel, Launch, Platform, Space, Tensor
from nibble_runtime.saved_archive import write_archive

WEIGHTS = np.arange(1000).astype(np.uint8)
KERNEL = Kernel("add", b"machine code", grid=2, block=64, shared=128)
BETWEEN = Buffer(Space.ARENA, ALIGNMENT, 24)
EXECUTABLE = Executable(
    Platform.AMD,
    "gfx950",
    ("a feature",),
    inputs=(Tensor("ids é\n", ElementType.I32, (2, 3), (1, 2), index_limit=7),),
    outputs=(Tensor("y", ElementType.FP4X2, (), ()),),
    constants=(WEIGHTS, WEIGHTS[:0], WEIGHTS[:3]),
    arena=2 * ALIGNMENT,
    launches=(
        Launch(KERNEL, (Buffer(Space.INPUT, 0, 24), Buffer(Space.CONSTANT, 0, 1000), BETWEEN), ("/a", "/b")),
        Launch(KERNEL, (BETWEEN, Buffer(Space.CONSTANT, 2, 3), Buffer(Space.OUTPUT, 0, 1))),
    ),
    batch=Batch(2, (0,), (None,), pads=(1,)),
)
PROGRAM = saved.SavedProgram((EXECUTABLE,))


def contents(executable):
    plain = {field.name: getattr(executable, field.name) for field in fields(executable)}
    return plain | {"constants": [constant.tobytes() for constant in executable.constants]}


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_manifest(change):
    parts = members(saved.dumps(PROGRAM))
    change(manifest := json.loads(parts["manifest.json"]))
    parts["manifest.json"] = json.dumps(manifest).encode()
    write_archive(file := io.BytesIO(), {name: np.frombuffer(part, np.uint8) for name, part in parts.items()})
    return file.getvalue()


def test_an_executable_comes_back_whole_with_its_constants_mapped(tmp_path):
    saved.save(PROGRAM, path := tmp_path / "p.nib")
    assert path.read_bytes() == saved.dumps(PROGRAM)
    [loaded] = saved.load(path).executables
    assert contents(loaded) == contents(EXECUTABLE)
    weights = loaded.constants[0]
    assert isinstance(weights.base.base.obj, mmap.mmap)
    assert (weights.ctypes.data % ALIGNMENT, weights.flags.writeable) == (0, False)


def test_a_loaded_program_outlives_its_file_being_replaced(tmp_path):
    saved.save(PROGRAM, path := tmp_path / "p.nib")
    loaded = saved.load(path)
    saved.save(saved.SavedProgram((replace(EXECUTABLE, constants=(), launches=()),)), path)
    assert saved.dumps(loaded) == saved.dumps(PROGRAM)


def test_executables_share_equal_members():
    other = replace(EXECUTABLE, chip="gfx942", constants=tuple(map(np.copy, EXECUTABLE.constants)))
    both = saved.dumps(saved.SavedProgram((EXECUTABLE, other)))
    assert members(both).keys() == members(saved.dumps(PROGRAM)).keys()
    assert [executable.chip for executable in saved.loads(both).executables] == ["gfx950", "gfx942"]


def test_every_truncation_is_refused():
    data = saved.dumps(PROGRAM)
    for length in range(0, len(data), 7):
        with pytest.raises(Error, match=r"^p\.nib: (not a saved program|the file is truncated)"):
            saved.loads(data[:length], "p.nib")


def test_no_altered_byte_loads_wrongly():
    data, chance, refused = saved.dumps(PROGRAM), random.Random(0), 0
    for place in range(len(data)):
        altered = bytearray(data)
        altered[place] ^= chance.randrange(1, 256)
        try:
            [loaded] = saved.loads(bytes(altered), "p.nib").executables
        except Error as error:
            assert str(error).startswith("p.nib: ")
            refused += 1
        else:
            assert contents(loaded) == contents(EXECUTABLE)
    assert refused > sum(map(len, members(data).values()))


def first_buffer(manifest):
    return manifest["executables"][0]["launches"][1]["arguments"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3, producer="nibble 9"), r"format version 3 \(from nibble 9\) is not known"),
        (lambda m: m.update(format="other"), "manifest.format must be 'nibble-program', not 'other'"),
        (lambda m: m.update(offload_copy=0), "manifest.offload_copy must be true or false, not 0"),
        (lambda m: m.update(executables=[]), "neither an executable nor a graph"),
        (lambda m: m["executables"][0].update(platform="tpu"), "platform must be one of host, amd, nvidia"),
        (lambda m: m["executables"][0].update(constants=["gone"]), "member 'gone' is missing"),
        (lambda m: first_buffer(m).update(size=ALIGNMENT + 1), r"arguments\[0\].size must be .* from 0 to 256"),
        (lambda m: first_buffer(m).update(place=8), "place must be a multiple of 256"),
        (lambda m: first_buffer(m).update(space="input", place=1), "place must be a whole number from 0 to 0"),
    ],
)
def test_a_manifest_that_cannot_be_right_is_refused(change, message):
    with pytest.raises(Error, match=message):
        saved.loads(with_manifest(change))


def slots(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from slots(tree[key])


def test_a_field_of_the_wrong_kind_is_refused_or_harmless():
    chance, refused = random.Random(0), 0

    def change(manifest):
        parent, key = chance.choice(list(slots(manifest)))
        parent[key] = chance.choice([None, True, -1, 1.5, 1 << 70, "text", [], [[]], {}])

    for _ in range(400):
        try:
            saved.loads(with_manifest(change))
        except Error:
            refused += 1
    assert refused > 300


def test_unknown_fields_are_ignored():
    [loaded] = saved.loads(with_manifest(lambda m: m["executables"][0].update(note="added later"))).executables
    assert contents(loaded) == contents(EXECUTABLE)


def test_a_file_that_another_tool_packed_again_is_refused():
    for compression, message in [(zipfile.ZIP_DEFLATED, "is compressed"), (zipfile.ZIP_STORED, "multiple of 256")]:
        with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
            for name, part in members(saved.dumps(PROGRAM)).items():
                archive.writestr(name, part)
        with pytest.raises(Error, match=message):
            saved.loads(file.getvalue())
