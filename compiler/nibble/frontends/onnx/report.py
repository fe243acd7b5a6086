"""The import report: every problem that stops a model, as data, as text and as JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

from nibble_runtime.errors import Error

ProblemKind = Literal["file", "domain", "operator", "attribute", "type", "tensor", "node"]

PROVIDERS = {
    "com.ryzenai": "AMD's Ryzen AI",
    "com.amd.ryzenai": "AMD's Ryzen AI",
    "com.xilinx": "AMD's Vitis AI",
    "com.microsoft.dml": "Microsoft's DirectML",
    "trt.plugins": "NVIDIA's TensorRT",
    "trt": "NVIDIA's TensorRT",
    "org.openvinotoolkit": "Intel's OpenVINO",
    "com.qualcomm": "Qualcomm's QNN",
    "qti_aisw": "Qualcomm's QNN",
    "ai.graphcore": "Graphcore's IPU",
}
"""Domains that a vendor's optimiser writes for that vendor's execution provider alone."""

HOW_TO_SAVE = (
    "use the model from before ONNX Runtime's optimiser, or save it again on the CPU provider "
    "with graph_optimization_level set to ORT_ENABLE_EXTENDED"
)


class NotPortable(Error):
    """A node was written for another machine than the one that the model states."""


@dataclass(frozen=True)
class ImportProblem:
    kind: ProblemKind
    subject: str
    """The operator (with its domain, if it has one), the input or the tensor."""
    reason: str
    node: str = ""
    """The name of the first node that has the problem."""
    opset: int | None = None
    count: int = 1

    def __str__(self) -> str:
        if not self.node:
            return f"{self.subject}: {self.reason}" if self.subject else self.reason
        others = f" and {self.count - 1} more" if self.count > 1 else ""
        opset = "" if self.opset is None else f", opset {self.opset}"
        return f"node {quoted(self.node)}{others} ({self.subject}{opset}): {self.reason}"


@dataclass(frozen=True)
class ImportReport:
    file: str
    problems: tuple[ImportProblem, ...] = ()
    deciding: tuple[str, ...] = ()
    """Inputs whose values decide a shape. Past that shape, only operators and attributes could be checked."""

    assumed: tuple[str, ...] = ()
    """Inputs with a length that neither the model nor the options fix, so that it was taken to be 1."""

    obstacle: str = ""
    """The node that keeps the model's lengths from being symbolic, and why. Each shape then has to be compiled."""

    @classmethod
    def of(cls, file: str, problems: Iterable[ImportProblem], assumed: Iterable[str]) -> Self:
        """Makes a report in which problems that differ only in their node are counted as one."""
        merged: dict[ImportProblem, ImportProblem] = {}
        for problem in problems:
            first = merged.get(key := replace(problem, node=""))
            merged[key] = replace(first, count=first.count + 1) if first else problem
        return cls(file, tuple(merged.values()), assumed=tuple(assumed))

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def depends_on_lengths(self) -> bool:
        """Whether the model might run with real lengths in place of the assumed ones."""
        return bool(self.assumed and self.problems) and all(problem.kind == "node" for problem in self.problems)

    def text(self) -> str:
        if self.depends_on_lengths:
            names = ", ".join(map(quoted, self.assumed))
            return f"{self._findings()}\n  (the open lengths of {names} were taken to be 1; give the real ones)"
        if self.obstacle:
            return f"{self._findings()}\n  each new shape will be compiled when it is run, because of {self.obstacle}"
        return self._findings()

    def _findings(self) -> str:
        match self.problems:
            case () if self.deciding:
                names = ", ".join(map(quoted, self.deciding))
                return f"{self.file}: every operator is supported; shapes depend on the values of {names}"
            case ():
                return f"{self.file}: every operator, attribute and type is supported"
            case (problem,):
                return f"{self.file}: {problem}"
        return "\n  ".join([f"{self.file}: {len(self.problems)} problems stop this model", *map(str, self.problems)])

    def json(self) -> str:
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)


class Refusal(Error):
    """The model cannot run, for the reasons in `report`. `parsed` may hold the text of the nodes that could be read."""

    def __init__(self, report: ImportReport, parsed: str = "") -> None:
        super().__init__(report)
        self.report, self.parsed = report, parsed

    def __str__(self) -> str:
        return self.report.text()


def quoted(name: str | bytes) -> str:
    return json.dumps(text_of(name), ensure_ascii=False)


def text_of(name: str | bytes) -> str:
    """`name` as a string. Protobuf hands back bytes for a name that is not UTF-8."""
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name


def unknown_operator(domain: str, op_type: str) -> tuple[ProblemKind, str]:
    """The kind of problem, and the message, for an operator of `domain` that has no parser."""
    for prefix, vendor in PROVIDERS.items():
        if domain == prefix or domain.startswith(f"{prefix}."):
            return "domain", (
                f"this graph was built for {vendor} execution provider and is not portable; "
                "run the export from before that vendor's optimiser instead"
            )
    if domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc"):
        return "domain", f"the operator was written for one provider's layout, and is not supported; {HOW_TO_SAVE}"
    if domain == "com.microsoft" and (op_type.startswith("QOrdered") or op_type.endswith("WithOrder")):
        return "operator", (
            "the operator works in cuBLASLt's layouts and is not portable; "
            "use the QDQ model from before ONNX Runtime's transformer optimiser"
        )
    if domain in ("", "com.microsoft") or domain.startswith("ai.onnx."):
        return "operator", "the operator is not supported"
    return "domain", (
        f"the operator belongs to the domain {quoted(domain)}; if a vendor's optimiser wrote it for that vendor's "
        "provider, the graph is not portable, so run the export from before that step; otherwise register a parser"
    )
