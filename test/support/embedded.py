"""Compiles MLIR text as a host would, and launches the code object by hand in the emulator."""

import ml_dtypes
import numpy as np
from mlir import ir
from mlir.passmanager import PassManager

from nibble import embedding
from nibble.lowering.translate.element_types import HOLDERS
from nibble_dialects import parse
from nibble_runtime.emulator import Gpu

CANARY = 0xA5
NIBBLES = {"f4E2M1FN": ml_dtypes.float4_e2m1fn, "si4": ml_dtypes.int4, "ui4": ml_dtypes.uint4}


def read(text):
    with ir.Context():
        return parse(text)


def run_pipeline(add, module, **options):
    add(manager := PassManager(context=module.context), **options)
    manager.run(module.operation)
    return module


def high_level(text, **options):
    return run_pipeline(embedding.add_high_level_pipeline, read(text), **options)


def backend(module, **options):
    return embedding.get_binary(run_pipeline(embedding.add_backend_pipeline, module, **options))


def compiled(text, arch=None):
    return backend(high_level(text, arch=arch))


def dtype_of(argument):
    return np.dtype(NIBBLES.get(argument.element) or HOLDERS[argument.element].dtype)


def places(argument):
    """Of each element, counted in elements."""
    return np.tensordot(np.array(argument.strides, int), np.indices(argument.lens), 1)


def elements(argument, memory):
    """The array that lies in the bytes `memory`."""
    if argument.element in NIBBLES:
        memory = np.stack([memory & 15, memory >> 4], 1).ravel()
    return memory.view(dtype_of(argument))[places(argument)]


def random_memory(argument, rng):
    """Small whole numbers, whose sums are exact, or any nibbles."""
    if argument.element in NIBBLES:
        return rng.integers(0, 256, argument.size, np.uint8)
    dtype = dtype_of(argument)
    return rng.integers(-2 * (dtype.kind != "u"), 3, argument.size // dtype.itemsize).astype(dtype).view(np.uint8)


def launch(binary, memories):
    """The outputs, from the bytes of each input. Nothing may be written between an output's elements."""
    gpu = Gpu(binary.target)
    kernels = gpu.load(binary.code)
    inputs, outputs = ([gpu.allocate(x.size) for x in side] for side in (binary.inputs, binary.outputs))
    canaries = [np.full(x.size, CANARY, np.uint8) for x in binary.outputs]
    for address, memory in zip(inputs + outputs, [*memories, *canaries], strict=True):
        gpu.write(address, memory)
    workspace = gpu.allocate(binary.workspace)
    for step in binary.launches:
        pointers = step.pointers(inputs, outputs, workspace)
        gpu.launch(kernels[step.symbol], (step.grid, 1, 1), (step.block, 1, 1), pointers)
    return [_checked(x, gpu.read(address, x.size)) for x, address in zip(binary.outputs, outputs, strict=True)]


def _checked(output, memory):
    cells = places(output) // (2 if output.element in NIBBLES else 1)
    gaps = np.delete(memory.reshape(-1, dtype_of(output).itemsize), cells.ravel(), 0)
    assert (gaps == CANARY).all(), "the kernel wrote between the elements of its result"
    return elements(output, memory)


def inputs_and_outputs(binary, seed=0):
    """Of a launch on random inputs, in f64."""
    rng = np.random.default_rng(seed)
    memories = [random_memory(argument, rng) for argument in binary.inputs]
    arrays = map(elements, binary.inputs, memories), launch(binary, memories)
    return [[x.astype(np.float64) for x in side] for side in arrays]
