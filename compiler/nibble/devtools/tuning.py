"""Compiles every candidate for each product of a program, checks its values, and times it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path

from nibble.compilation import tuning_file
from nibble.compilation.compiler import DEFAULTS, Options, assemble, compile_kernels
from nibble.devtools.verification import rounding
from nibble.devtools.verification.inputs import complete_inputs
from nibble.graph import Module, Value, ops, reference
from nibble.graph.module import with_inputs
from nibble.graph.value import parameter
from nibble.passes.pipeline import fuse_for
from nibble.plan.kernels import Choices, CompiledKernel, KernelSource, launched
from nibble.programs.sources import Fixed
from nibble.targets import Gpu, Machine, Target
from nibble_runtime.devices.choice import NoGpu, choose_gpu
from nibble_runtime.errors import Error, InternalError
from nibble_runtime.session import Session

ROUNDS = 3
"""Candidates take turns, so that a passing disturbance does not decide."""

ITERATIONS = 10

LEAST_GAIN = 1.02
"""A smaller one is taken for noise, and the default stays."""


@dataclass(frozen=True)
class Candidates:
    """One kernel of a program, compiled with each `perf_config` that it offers."""

    call: Value
    launches: int
    problem: str
    compiled: dict[str, CompiledKernel]
    """The default comes first."""


@dataclass(frozen=True)
class TuningResult:
    problem: str
    seconds: dict[str, float]
    """For all the program's launches of this problem, the default first. Infinite where the values were wrong."""

    @property
    def default(self) -> str:
        return next(iter(self.seconds))

    @property
    def winner(self) -> str:
        fastest = min(self.seconds, key=self.seconds.__getitem__)
        return fastest if self.seconds[fastest] * LEAST_GAIN < self.seconds[self.default] else self.default


def compile_candidates(module: Module, target: Target, options: Options = DEFAULTS) -> list[Candidates]:
    """Afterwards the kernel cache holds all that tuning needs, and all that the tuned program will."""
    if not isinstance(target, Machine):
        raise Error(f"the target {target} has no kernels to tune")
    calls = launched(fuse_for(module, target, options.fast_math))
    sources = [KernelSource.of(call).anonymous() for call in calls]
    launches = Counter(source.structure for source in sources)
    tunable: dict[str, tuple[Value, KernelSource, Choices]] = {}
    for call, source, default in zip(calls, sources, compile_kernels(sources, target, options), strict=True):
        if default.choices:
            tunable.setdefault(source.structure, (call, source, default.choices))
    variants = [
        source.choosing(name, choices) for _, source, choices in tunable.values() for name in choices.perf_configs
    ]
    compiled = iter(compile_kernels(variants, target, options))
    return [
        Candidates(call, launches[key], choices.problem, {name: next(compiled) for name in choices.perf_configs})
        for key, (call, _, choices) in tunable.items()
    ]


def tune(module: Module, target: Target, path: Path, options: Options = DEFAULTS) -> Iterator[TuningResult]:
    """Each winner is in the file at `path` by the time it is given, so that an interruption loses little."""
    if isinstance(target, Gpu):
        _require_gpu(target)
    tuning_file.read(path, target)  # A damaged file is refused before the work, and not after.
    by_problem: dict[str, list[Candidates]] = defaultdict(list)
    for candidates in compile_candidates(module, target, options):
        by_problem[candidates.problem].append(candidates)
    assert isinstance(target, Machine)
    for problem, kernels in by_problem.items():
        outcome = TuningResult(problem, _total_seconds(kernels, target))
        if outcome.seconds[outcome.winner] == inf:
            raise InternalError(f"every kernel for {problem} gives wrong values on {target}")
        tuning_file.update(path, target, {problem: outcome.winner})
        yield outcome


def _require_gpu(target: Gpu) -> None:
    try:
        choose_gpu({target.chip: target.platform}, target.device)
    except NoGpu:
        advice = "an emulator's times mean nothing"
        raise Error(f"tuning for {target} needs that GPU, and there is none here; {advice}") from None


def _total_seconds(kernels: Sequence[Candidates], target: Machine) -> dict[str, float]:
    """Kernels that differ only in their epilogue share a problem, and so a winner."""
    timed = [(kernel.launches, _seconds(kernel, target)) for kernel in kernels]
    common = [name for name in kernels[0].compiled if all(name in seconds for _, seconds in timed)]
    return {name: sum(launches * seconds[name] for launches, seconds in timed) for name in common}


def _seconds(candidates: Candidates, target: Machine) -> dict[str, float]:
    """Each candidate alone, with its own weights and made-up inputs."""
    call = candidates.call
    operands = [x if isinstance(x.op, ops.Literal) else parameter(f"x{i}", x.shape) for i, x in enumerate(call.inputs)]
    alone = Module(tuple(x for x in operands if isinstance(x.op, ops.Parameter)), (with_inputs(call, operands),))
    inputs = complete_inputs(Fixed(alone), {})
    known = dict(zip(alone.parameters, inputs.values(), strict=True))
    *arrays, want = reference.evaluate([*operands, *alone.outputs], known)

    assert isinstance(call.op, ops.KernelCall)
    sessions = {
        name: Session(assemble(alone, alone, [kernel], target), target.device)
        for name, kernel in candidates.compiled.items()
    }
    # All are held at once, so that no candidate finds another's result in its memory.
    results = {name: session.run(inputs)[0] for name, session in sessions.items()}
    verdicts = {name: rounding.judge(call.op.module, arrays, got, want) for name, got in results.items()}
    right = {name: session for name, session in sessions.items() if not verdicts[name].problem}
    rounds = [{name: x.profile(inputs, ITERATIONS).total for name, x in right.items()} for _ in range(ROUNDS)]
    return {name: min(times.get(name, inf) for times in rounds) for name in candidates.compiled}
