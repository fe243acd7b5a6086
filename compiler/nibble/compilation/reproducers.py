"""Files that make a fault happen again under `nibble-opt --run-reproducer`: two comments, and then MLIR or a graph."""

import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from nibble import text
from nibble_runtime.errors import Error

_PIPELINE = "// pipeline: "

COMPILE = {True: "compile", False: "compile{fast-math=false}"}
"""With and without fast math, the pipeline that stands for the whole compiler: from any stage's text to a binary."""


@dataclass(frozen=True)
class Reproducer:
    pipeline: str
    text: str
    target: str | None = None
    """The target, if the text names none or another."""

    @staticmethod
    def read(content: str, filename: str) -> "Reproducer":
        """Reads a reproducer. Its text keeps the comments, so that line numbers hold."""
        if not (found := re.search(f"^(?:// nibble-opt .* --target (.+)\n)?{_PIPELINE}(.*)", content, re.MULTILINE)):
            raise Error(f"{filename} is not a reproducer: no line starts with {_PIPELINE!r}")
        return Reproducer(found[2].strip(), content, found[1] and found[1].strip())

    def save(self) -> Path | None:
        """Writes it to a temporary file. None if that fails, which must not hide the fault."""
        command = f"// nibble-opt --run-reproducer{f' --target {self.target}' if self.target else ''}"
        content = f"{command}\n{_PIPELINE}{' '.join(self.pipeline.split())}\n{self.text}"
        suffix = ".mxt" if text.is_graph_text(self.text) else ".mlir"
        try:
            with NamedTemporaryFile(prefix="nibble-reproducer-", suffix=suffix, delete=False) as file:
                file.write(content.encode(errors="replace"))
        except OSError:
            return None
        return Path(file.name)
