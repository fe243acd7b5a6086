"""Checks whether an ONNX model can run, and reports why not."""

from nibble.frontends.onnx.model import ImportOptions, Model
from nibble.frontends.onnx.report import ImportReport, Problem, Refusal
from nibble.frontends.onnx.source import Origin, read

__all__ = ["ImportReport", "Problem", "Report", "check"]

Report = ImportReport
"""An earlier name, which programs may still use."""


def check(origin: Origin, options: ImportOptions | None = None) -> ImportReport:
    """The report with which `load` would refuse the model, or an empty one. A file that is no model is an `Error`."""
    options = options or ImportOptions()
    file = read(origin, options)
    try:
        model = Model(file, options)
    except Refusal as refusal:
        return refusal.report
    return model.refusal.report if model.refusal else ImportReport(file.name, deciding=tuple(sorted(model.deciding)))
