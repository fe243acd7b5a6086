"""The README and the manual, taken apart into fenced blocks, spans of code, links and headings."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    marks: dict[str, str]
    """The words after the language, as in `file=kernel.mlir`."""
    text: str


class Page:
    def __init__(self, path):
        self.path = Path(path)
        self.name = self.path.name
        self.text = self.path.read_text()
        self._tokens = MarkdownIt("commonmark").enable("table").parse(self.text)

    @property
    def blocks(self):
        """An indented block has no language."""
        return [_block(token) for token in self._tokens if token.type in ("fence", "code_block")]

    @property
    def spans(self):
        return [token.content for token in self._inline("code_inline")]

    @property
    def links(self):
        return [token.attrs.get("href") or token.attrs["src"] for token in self._inline("link_open", "image")]

    @property
    def anchors(self):
        """Of the headings, as GitHub makes them."""
        titles = [self._tokens[i + 1].content for i, token in enumerate(self._tokens) if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def _inline(self, *types):
        return [child for token in self._tokens for child in token.children or () if child.type in types]


def _block(token):
    language, *words = token.info.split() or [""]
    return Block(token.map[0] + 1, language, dict(word.partition("=")[::2] for word in words), token.content)


def reader_environment():
    """For a child process that imports these helpers, and the same Nibble as its parent."""
    folders = filter(None, [str(ROOT / "test"), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def all_pages():
    return [Page(path) for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]]
