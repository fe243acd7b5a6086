"""Compiles a graph of symbolic lengths once, and compares it with the reference at many sizes."""

from itertools import accumulate

import numpy as np

from nibble.compilation.assembly import tensor_of
from nibble.compilation.compiler import DEFAULTS, compile_kernels
from nibble.graph import ops, reference
from nibble.passes.pipeline import fuse_for
from nibble.plan.kernels import KernelSource
from nibble.plan.launches import launches_of
from nibble.targets import get_target
from nibble_runtime.buffers import aligned_bytes
from nibble_runtime.executable import Buffer, Executable, Launch, Space
from nibble_runtime.session import Session
from nibble_runtime.sizes import Symbol, evaluate, substituted
from support.running import assert_close, module_of, random_array, require_device


def symbol(name, least=0, most=4096, *optimals):
    return Symbol(name, least, most, optimals).size


def compiled(module, target):
    """A function from the symbols' values and the inputs to the outputs."""
    target = get_target(target)
    launches = launches_of(fused := fuse_for(module, target))
    kernels = compile_kernels([KernelSource.of(x).anonymous() for x in launches], target, DEFAULTS)

    def run(values, inputs):
        def size(x):
            return evaluate(x.shape.span, values) * x.type.size

        def ports(listed, names):
            return tuple(tensor_of(name, substituted(x.shape, values)) for name, x in zip(names, listed, strict=True))

        results = [y for x in launches for y in x.results]
        offsets = list(accumulate((size(y) // 256 * 256 + 256 for y in results), initial=0))
        buffers = {y: Buffer(Space.ARENA, at, size(y)) for y, at in zip(results, offsets, strict=False)}
        buffers |= {x: Buffer(Space.INPUT, i, size(x)) for i, x in enumerate(fused.parameters)}
        buffers |= {y: Buffer(Space.OUTPUT, i, size(y)) for i, y in enumerate(fused.outputs)}
        constants, steps = [], []
        for launch, kernel in zip(launches, kernels, strict=True):
            for x, packing in zip(launch.inputs, kernel.packings, strict=True):
                if isinstance(x.op, ops.Literal):
                    constants.append(aligned_bytes(packing.apply(x.op.data) if packing else x.op.data))
                    buffers[x] = Buffer(Space.CONSTANT, len(constants) - 1, constants[-1].size)
            if any(map(size, launch.results)):
                reads = [buffers[x] if size(x) else Buffer(Space.INPUT, 0, 0) for x in launch.inputs]
                arguments = (*reads, *(buffers[y] for y in launch.results))
                steps.append(Launch(kernel.kernel.at(values), arguments, results=len(launch.results)))
        tensors = ports(fused.parameters, fused.named_parameters), ports(fused.outputs, fused.output_labels)
        executable = Executable(target.platform, target.chip, (), *tensors, tuple(constants), offsets[-1], tuple(steps))
        return Session(executable).run(inputs)

    return run


def assert_matches_at(target, outputs, *sizes, tolerance=None):
    """Each of `sizes` gives the symbols' values by name."""
    module, rng = module_of(*outputs), np.random.default_rng(0)
    run = compiled(module, target)
    require_device(target)
    for values in sizes:
        named = module.named_parameters.items()
        inputs = {name: random_array(rng, x.type, substituted(x.lens, values)) for name, x in named}
        for got, want in zip(run(values, inputs), reference.run(module, list(inputs.values())), strict=True):
            assert_close(got, want, tolerance)
