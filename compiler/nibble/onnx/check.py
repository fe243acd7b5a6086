"""Can this model run, and if not, why not."""

from nibble.frontends.onnx.model import ImportOptions, Model
from nibble.frontends.onnx.report import Problem, Refusal, Report
from nibble.frontends.onnx.source import Origin, read

__all__ = ["Problem", "Report", "check"]


def check(origin: Origin, options: ImportOptions | None = None) -> Report:
    """The report with which `load` would refuse the model, or an empty one. A file that is no model is an `Error`."""
    options = options or ImportOptions()
    source = read(origin, options)
    try:
        model = Model(source, options)
    except Refusal as refusal:
        return refusal.report
    return model.refusal.report if model.refusal else Report(source.name, deciding=tuple(sorted(model.deciding)))
