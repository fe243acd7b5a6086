"""The tiler obeys what a form says, so a choice that is edited in `kernel` text still gives the right values."""

import pytest

from support.command_line import succeed

PRODUCT = """
a = @param:a -> TYPE_type, {40, 456}
b = @param:b -> TYPE_type, {72, 456}
t = transpose[permutation={1, 0}](b)
p = dot(a,t)
"""


@pytest.mark.parametrize(
    ("target", "type", "edits"),
    [
        ("gfx950", "half", {"stages = 4": "stages = 3"}),
        ("gfx950", "half", {"part_n = 16": "part_n = 32", "paired = false": "paired = true"}),
        ("gfx950", "half", {"amd.direct": "amd.staged", '"direct"': '"buffer"', "stages = 4": "stages = 2"}),
        ("gfx942", "half", {'"buffer"': '"staged"'}),
        ("cpu", "float", {'"in_place"': '"staged"'}),
    ],
)
def test_an_edited_choice_keeps_the_values(target, type, edits, tmp_path):
    file, program = tmp_path / "kernel.mlir", PRODUCT.replace("TYPE", type).encode()
    succeed("compile", "-", "--target", target, "--emit", "kernel", "-o", file, stdin=program)
    for old, new in edits.items():
        text = file.read_text()
        assert old in text
        file.write_text(text.replace(old, new))
    succeed("verify", file)
