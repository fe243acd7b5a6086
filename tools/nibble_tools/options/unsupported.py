"""What `migraphx-driver` takes that has no meaning here, and what to use in its place."""

from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from nibble import Error

_LOADING = ("read", "params", "compile", "run", "time", "perf", "verify")


@dataclass(frozen=True)
class Foreign:
    words: str
    """Commands, flags, or the names of passes."""
    reason: str
    instead: str
    commands: tuple[str, ...] = _LOADING
    """The commands that take the flags in MIGraphX."""

    @property
    def advice(self) -> str:
        return f", as {self.reason}: use {self.instead}"


FOREIGN = (
    Foreign(
        "tf --tf --nhwc --nchw --output-names",
        "TensorFlow's graphs are not read",
        "tf2onnx to convert one, with its outputs and layout, to ONNX",
    ),
    Foreign("roctx", "no rocTX markers are emitted", "`nibble perf -d` for the time of each launch"),
    Foreign("--ort-sha", "Nibble is not built against one commit of ONNX Runtime", "--version", commands=()),
    Foreign("--mlir", "every kernel goes through MLIR", "`nibble compile --emit migraphx` to see them"),
    Foreign(
        "--strip-context",
        "a saved program holds no device context",
        "the file as it is, or the model that it was compiled from",
    ),
    Foreign("--cpp", "there is no C++ API", "`nibble read --py`"),
    Foreign("--netron", "no file is written for Netron", "`nibble explain`, or `nibble read --graphviz`"),
    Foreign(
        "--text --json --binary --py --python -g --graphviz --brief -o --output",
        "`params` prints no program",
        "`nibble read` with this flag",
        ("params",),
    ),
    Foreign(
        "auto_contiguous eliminate_contiguous eliminate_concat insert_pad promote_literals",
        "copies, padding and constants are placed as kernels are formed",
        "`nibble compile --emit fused`",
    ),
    Foreign("eliminate_allocation", "memory is planned after the graph's passes", "`nibble compile --text`"),
    Foreign("eliminate_data_type", "every target computes in every type", "quantize_fp16 or quantize_bf16 to narrow"),
    Foreign("rewrite_dot", "convolutions become products as kernels are formed", "layout_convolution"),
    Foreign("rewrite_gelu", "GELU is computed as the model spells it", 'Gelu with approximate="tanh" in the model'),
    Foreign("rewrite_quantization", "kernels quantise and dequantise directly", "simplify_qdq"),
)


def refuse_if_foreign(word: str) -> None:
    """Refuses a command or a pass of MIGraphX's that has no meaning here."""
    for entry in FOREIGN:
        if word in entry.words.split():
            _refuse(word, entry.advice)


def add_foreign_flags(parser: ArgumentParser, commands: Mapping[str, ArgumentParser]) -> None:
    """Adds foreign flags as hidden options, to refuse them before argparse mistakes their values for something else."""
    for entry in FOREIGN:
        if flags := [word for word in entry.words.split() if word.startswith("-")]:
            for taker in [commands[name] for name in entry.commands] or [parser]:
                taker.add_argument(
                    *flags, action=RefuseOption, const=entry.advice, nargs="?", dest=SUPPRESS, help=SUPPRESS
                )


class RefuseOption(Action):
    """An argparse action that refuses its option. `const` is the rest of the message."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> NoReturn:
        _refuse(str(option_string), self.const)


def _refuse(word: str, advice: str) -> NoReturn:
    raise Error(f"{word} has no meaning here{advice}")
