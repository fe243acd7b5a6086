"""Checks whether an ONNX model can run, and reports why not."""

from nibble.frontends.onnx.model import ImportOptions, Model
from nibble.frontends.onnx.report import ImportProblem, ImportReport, Refusal
from nibble.frontends.onnx.source import Origin, read

__all__ = ["ImportOptions", "ImportProblem", "ImportReport", "Problem", "Report", "check"]

Problem, Report = ImportProblem, ImportReport
"""The earlier names of these classes, which programs may still use."""


def check(origin: Origin, options: ImportOptions | None = None) -> ImportReport:
    """The report with which `load` would refuse the model, or an empty one. A file that is no model is an `Error`."""
    options = options or ImportOptions()
    file = read(origin, options)
    try:
        model = Model(file, options)
    except Refusal as refusal:
        return refusal.report
    return model.refusal.report if model.refusal else ImportReport(file.name, deciding=tuple(sorted(model.deciding)))
