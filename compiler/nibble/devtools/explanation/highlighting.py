"""The text of a kernel's stages as highlighted lines of HTML, compressed for the page's script to open."""

import gzip
import json
import re
from base64 import b64encode
from collections.abc import Mapping
from typing import ClassVar

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer, RegexLexer, bygroups
from pygments.lexers.asm import LlvmLexer
from pygments.token import Comment, Keyword, Name, Number, String, Text

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_NUMBER = r"-?(?:0[xfd][0-9A-Fa-f]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"
_MATRIX = re.compile(r"(?!declare ).*([._](mfma|wmma)\b|\bv_(mfma|wmma)_|wgmma\.mma_async|mma\.sync)")


class _MlirLexer(RegexLexer):
    """Graph text is near enough to MLIR."""

    tokens: ClassVar = {
        "root": [
            (r"//.*", Comment),
            (r'"\w+\.[\w.]+"(?=\()', Keyword),
            (_STRING, String),
            (r"%[\w.#$-]+|(?:\w+:)?@\d+|\^\w+", Name.Variable),
            (r"@[\w.$]+", Name.Function),
            (r"(?:\d+x)*(?:[su]?i\d+|b?f\d+\w*)\b|\b(?:index|memref|vector(?=<)|\w+_type)\b|![\w.]+", Keyword.Type),
            (r"[a-z][\w.]*(?= = |=)", Name.Attribute),
            (r"[a-z]\w*\.[\w.]+|\b(?:module|return)\b|(?<== )[a-z]\w*(?=[(\[])", Keyword),
            (rf"(?:\d+x)+\d+\b|{_NUMBER}", Number),
            (r"\w+|\s+|.", Text),
        ]
    }


class _AssemblyLexer(RegexLexer):
    """Highlights the assembly of AMD, PTX and CPUs alike. Pygments' lexer for AMD does not know recent chips."""

    tokens: ClassVar = {
        "root": [
            (r"(?://|; |# ).*", Comment),
            (_STRING, String),
            (r"^[\w.$]+:", Name.Function),
            (r"^([ \t]*)(\.\w+)", bygroups(Text, Name.Attribute)),
            (r"^([ \t]+)([a-z][\w.:]*)", bygroups(Text, Keyword)),
            (r"%[\w.]+|\b[vsaxwqd](?:\d+\b|\[\d+:\d+\])", Name.Variable),
            (_NUMBER, Number),
            (r"[\w.]+|[ \t]+|.|\n", Text),
        ]
    }


def _lexer(stage: str) -> Lexer:
    return {"llvmir": LlvmLexer, "asm": _AssemblyLexer}.get(stage, _MlirLexer)(stripnl=False)


def packed(stages: Mapping[str, str]) -> str:
    """Base64 of gzip of JSON: for each stage its `lines`, and the places of those that name a `matrix` instruction."""
    listings = {
        stage: {
            "lines": highlight(text, _lexer(stage), HtmlFormatter(nowrap=True)).split("\n")[:-1],
            "matrix": [place for place, line in enumerate(text.split("\n")) if _MATRIX.match(line)],
        }
        for stage, text in stages.items()
    }
    return b64encode(gzip.compress(json.dumps(listings).encode(), mtime=0)).decode()
