"""Reads a pipeline of MLIR's own passes and Python's. MLIR's parser cannot name a Python pass, so we split it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from mlir import ir
from mlir.passmanager import PassManager

from nibble_dialects.limits import MAX_NESTING
from nibble_dialects.source import split_list
from nibble_runtime.errors import Error

Pass = Callable[[ir.Module], None]

_NESTED = re.compile(r"([\w.]+)\s*\((.*)\)", re.DOTALL)
_PASS = re.compile(r"([\w.-]+)\s*(\{.*\})?", re.DOTALL)


@dataclass(frozen=True)
class PipelinePass:
    name: str
    run: Pass


def parse_pipeline(pipeline: str, python_passes: Mapping[str, Pass]) -> list[PipelinePass]:
    """Parses a pipeline such as `builtin.module(ours, func.func(cse))` into its passes, for the current context.

    A Python pass sees the whole module wherever it is nested. A native pass that is tied to one kind of operation is
    nested for it, as `mlir-opt` does with its flags.
    """
    if pipeline.count("(") > MAX_NESTING:
        raise Error(f"the pipeline is past the limit of {MAX_NESTING} nested parts")
    return list(_steps(pipeline, (), python_passes))


def is_pass(name: str, python_passes: Mapping[str, Pass]) -> bool:
    try:
        return [step.name for step in parse_pipeline(name, python_passes)] == [name]
    except Error:
        return False


def _steps(pipeline: str, anchors: tuple[str, ...], python_passes: Mapping[str, Pass]) -> Iterator[PipelinePass]:
    for item in split_list(pipeline):
        if nested := _NESTED.fullmatch(item):
            yield from _steps(nested[2], (*anchors, nested[1]), python_passes)
        elif not (named := _PASS.fullmatch(item)):
            raise Error(f"expected a pass or op(passes...) in the pipeline, not {item!r}")
        elif named[1] not in python_passes:
            yield _native(named[1], item, anchors[1:] if anchors[:1] == ("builtin.module",) else anchors)
        elif named[2]:
            raise Error(f"the pass {named[1]} takes no options, but was given {named[2]}")
        else:
            yield PipelinePass(named[1], python_passes[named[1]])


def _native(name: str, item: str, anchors: tuple[str, ...]) -> PipelinePass:
    try:
        nested = reduce(lambda inner, anchor: f"{anchor}({inner})", reversed(anchors), item)
        manager = PassManager.parse(f"builtin.module({nested})")
    except ValueError as error:
        if restricted := re.search(r"restricted to '([\w.]+)'", str(error)):
            return _native(name, item, (*anchors, restricted[1]))
        if "does not refer to a registered pass" in str(error):
            raise Error(f"unknown pass or option {name!r}") from None
        raise Error(f"cannot run {item}: {str(error).strip().splitlines()[0]}") from None
    return PipelinePass(name, lambda module: manager.run(module.operation))
