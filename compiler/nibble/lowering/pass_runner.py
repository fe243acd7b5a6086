"""Runs passes on MLIR, Python's and MLIR's own alike, where a trace sees them."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir

from nibble.lowering.plan_layout import show
from nibble.passes import tracing
from nibble_dialects import Diagnostic, to_text, verify
from nibble_dialects.pipelines import Pass, parse_pipeline


class PassFailure(Diagnostic):
    """One of MLIR's own passes failed, or a pass left IR that is not valid. If the input was ours, so is the fault."""

    def __init__(self, cause: Diagnostic) -> None:
        first, *further = cause.messages
        super().__init__(first.place, first.text, *further)
        self.args = (cause,)


def run_pass(name: str, transform: Pass, module: ir.Module, *, verified: bool = True) -> None:
    """Runs one pass and verifies what it leaves. Raises `Diagnostic`."""

    def changed(module: ir.Module) -> ir.Module:
        transform(module)
        return module

    with replayable(name, module):
        try:
            tracing.run(name, changed, module, _show)
        except ir.MLIRError as error:
            raise PassFailure(Diagnostic.of(error)) from None
        try:
            if verified:
                verify(module)
        except Diagnostic as diagnostic:
            raise PassFailure(diagnostic) from None


def run_native(pipeline: str, module: ir.Module) -> None:
    """MLIR's own passes, as a part of one of ours. Their manager verifies what they leave."""
    for step in parse_pipeline(pipeline, {}):
        run_pass(step.name, step.run, module, verified=False)


@contextmanager
def replayable(pipeline: str, module: ir.Module) -> Iterator[None]:
    """Tells a trace that asks for it how `nibble-opt` would repeat the block, unless that is a part of a pass."""
    if not (trace := tracing.current()) or not trace.checkpoints or trace.path:
        yield
        return
    trace.send(tracing.Checkpoint(pipeline, to_text(module, debug=True)))
    yield
    trace.send(tracing.Checkpoint())


def _show(module: ir.Module) -> str:
    trace = tracing.current()
    assert trace
    return show(module, trace.watch.generic, trace.watch.debug)
