"""Every fenced block of the README and the manual is run, or else checked. `reading.py` says how."""

import subprocess
import sys
from pathlib import Path

import pytest

from docs.pages import Page, all_pages, reader_environment
from docs.reading import Reader
from nibble import Error, text

PAGES = [page for page in all_pages() if page.blocks]
DOWNLOADING = [page for page in PAGES if any(block.marks.get("needs") == "download" for block in page.blocks)]

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def follow(page, *available):
    """In a process of its own, as snippets register operators and passes."""
    command = [sys.executable, "-m", "docs.reading", page.path, *available]
    environment = reader_environment() | ({} if available else {"HF_HUB_OFFLINE": "1"})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr, pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_can_be_followed(page):
    if any("import torch" in block.text and "needs" not in block.marks for block in page.blocks):
        pytest.importorskip("torch", reason="`make pytorch` installs PyTorch")
    follow(page)


@pytest.mark.models
def test_pages_can_be_followed_with_their_downloads():
    for page in DOWNLOADING:
        follow(page, "download")


def test_graph_text_is_as_it_is_printed():
    listings = [block.text for page in PAGES for block in page.blocks if block.text.startswith("// nibble.stage")]
    assert listings
    for listing in listings:
        assert text.show(text.parse(listing)) == listing


@pytest.mark.parametrize(
    ("heading", "body"),
    [
        ("", "nibble onnx"),
        ("bash", "nibble onnx"),
        ("sh skip", "nibble onnx"),
        ("sh needs=time", "nibble onnx"),
        ("sh", "nibble onnx --all"),
        ("sh", "nibble onnx  # exits with 1"),
        ("sh", "false | cat"),
        ("sh", "make tests"),
        ("sh", "pip install '.[tests]'"),
        ("sh", "pytest test/nothing"),
        ("sh", "THREADS=1 python benchmarks/nothing.py"),
        ("sh needs=gpu", "nibble run model.onnx --chip sm_90"),
        ("sh needs=gpu", "nvidia-smi"),
        ("python", "print(undefined)"),
        ("python needs=gpu", "print(undefined)"),
        ("python needs=gpu", "import nibble\nnibble.nothing()"),
        ("python file=unused.py", "pass"),
        ("mlir", "%0 = migraphx.dot %a, %b : ..."),
        ("json", "{"),
        ("text", "$ nibble onnx"),
        ("text output", "what nothing printed"),
    ],
)
def test_a_false_or_unchecked_block_fails(heading, body):
    Path("page.md").write_text(f"```{heading}\n{body}\n```\n")
    [block] = (page := Page("page.md")).blocks
    with pytest.raises((AssertionError, AttributeError, Error, NameError, ValueError)):
        Reader(page).take(block)
