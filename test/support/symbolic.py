"""Compiles a graph of symbolic lengths once, and compares it with the reference at many sizes."""

import numpy as np

from nibble.compilation.compiler import compile_module
from nibble.graph import reference
from nibble.targets import get_target
from nibble_runtime.session import Session
from nibble_runtime.sizes import Symbol, substituted
from support.running import assert_close, module_of, random_array, require_device


def symbol(name, least=0, most=4096, *optimals):
    return Symbol(name, least, most, optimals).size


def session_of(module, target):
    executable = compile_module(module, get_target(target))
    require_device(target)
    return Session(executable)


def inputs_at(module, values, rng=None):
    rng = rng or np.random.default_rng(0)
    return {name: random_array(rng, x.type, substituted(x.lens, values)) for name, x in module.named_parameters.items()}


def assert_runs_as_reference(session, module, inputs, tolerance=None):
    wanted = reference.run(module, [inputs[name] for name in module.named_parameters])
    for got, want in zip(session.run(inputs), wanted, strict=True):
        assert_close(got, want, tolerance)


def assert_matches_at(target, outputs, *sizes, tolerance=None):
    """Each of `sizes` gives the symbols' values by name."""
    module, rng = module_of(*outputs), np.random.default_rng(0)
    session = session_of(module, target)
    for values in sizes:
        assert_runs_as_reference(session, module, inputs_at(module, values, rng), tolerance)
