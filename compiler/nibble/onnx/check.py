"""Can this model run, and if not, why not."""

from nibble.frontends.onnx.model import ImportOptions, Model
from nibble.frontends.onnx.report import ImportReport, Problem, Refusal
from nibble.frontends.onnx.source import Origin, read

__all__ = ["ImportReport", "Problem", "Report", "check"]

Report = ImportReport
"""An earlier name, which programs may still use."""


def check(origin: Origin, options: ImportOptions | None = None) -> ImportReport:
    """The report with which `load` would refuse the model, or an empty one. A file that is no model is an `Error`."""
    options = options or ImportOptions()
    source = read(origin, options)
    try:
        model = Model(source, options)
    except Refusal as refusal:
        return refusal.report
    return model.refusal.report if model.refusal else ImportReport(source.name, deciding=tuple(sorted(model.deciding)))
