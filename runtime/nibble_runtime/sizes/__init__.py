"""Lengths that are known only at run time.

A `Length` is an `int` or a `Size`, which is an expression of symbols. Arithmetic works on both alike. Code may ask
what is `proved`, take a `hint`, or `assume` what a run must then check. Anything that needs the number itself raises
`NeedsValue`, so nothing is specialised by accident.
"""

from nibble_runtime.sizes.algebra import (
    LONGEST,
    Condition,
    Length,
    NeedsValue,
    Size,
    Symbol,
    as_length,
    common_factor,
    lower_bound,
    maximum,
    minimum,
    proved,
    upper_bound,
)
from nibble_runtime.sizes.assumptions import assume, recording_assumptions
from nibble_runtime.sizes.binding import Values, evaluate, expecting, hint, is_fixed, solve, substituted, symbols_in
from nibble_runtime.sizes.syntax import identifier_for, parse_length

__all__ = [
    "LONGEST",
    "Condition",
    "Length",
    "NeedsValue",
    "Size",
    "Symbol",
    "Values",
    "as_length",
    "assume",
    "common_factor",
    "evaluate",
    "expecting",
    "hint",
    "identifier_for",
    "is_fixed",
    "lower_bound",
    "maximum",
    "minimum",
    "parse_length",
    "proved",
    "recording_assumptions",
    "solve",
    "substituted",
    "symbols_in",
    "upper_bound",
]
