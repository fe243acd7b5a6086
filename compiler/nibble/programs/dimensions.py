"""Which axes of a model's inputs stay open, and which of those is the batch."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nibble.frontends.onnx.options import Dims, ImportOptions, Range
from nibble_runtime.errors import Error
from nibble_runtime.sizes import symbols_in

Declared = Mapping[str, tuple[int | str, ...] | None]
"""Input shapes as a model declares them: a name, possibly empty, for each open axis, and None for an open rank."""

MAX_BATCH = 1024

MAX_PROGRAMS = 64
"""The most executables in the saved program of a model that cannot be symbolic."""

NO_BATCH = "batch sizes need an ONNX model with an input whose first axis is open; --dyn-input-dim opens one"


def powers_of_two(largest: int) -> tuple[int, ...]:
    """The powers of two below `largest`, and then `largest` itself."""
    return (*(1 << power for power in range((largest - 1).bit_length())), largest)


def batch_size(option: str, word: str) -> int:
    digits = word.strip()
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 10 and 1 <= int(digits) <= MAX_BATCH):
        raise Error(f"{option}: a batch size is a whole number from 1 to {MAX_BATCH}, not {word!r}")
    return int(digits)


def batch_sizes(option: str, words: str) -> tuple[int, ...]:
    """Parses a list of batch sizes such as `1,4,12`."""
    if len(sizes := {batch_size(option, word) for word in words.split(",")}) > MAX_PROGRAMS:
        raise Error(f"{option}: a program holds at most {MAX_PROGRAMS} batch sizes, not {len(sizes)}")
    return tuple(sorted(sizes))


def open_dims(declared: Declared, options: ImportOptions) -> Dims:
    """Each input's lengths under `options`, with a `Range` for those that each run decides."""
    if unknown := [name for name in options.input_ranges if name not in declared]:
        raise Error(f"there is no input {unknown[0]!r}; the inputs are {', '.join(map(repr, declared)) or 'none'}")
    dims = {name: _input_dims(name, lens, options) for name, lens in declared.items()}
    stated = symbols_in([n.length for lens in dims.values() for n in lens or () if isinstance(n, Range)])
    if twice := [name for name, count in Counter(symbol.name for symbol in stated).items() if count > 1]:
        raise Error(f"the symbol {min(twice)} is given several ranges")
    if not options.batch_sizes:
        return dims
    batch = _batch(options)
    axes = _batch_axes(declared, options)
    return {
        name: lens and tuple(batch if axis in axes[name] else n for axis, n in enumerate(lens))
        for name, lens in dims.items()
    }


def _batch(options: ImportOptions) -> Range:
    """The batch runs up to its largest size, or without end if every open axis does."""
    span = Range() if options.default_range == Range() else Range(1, max(options.batch_sizes))
    return replace(span, optimals=options.batch_sizes, name="batch")


def _input_dims(
    name: str, declared: tuple[int | str, ...] | None, options: ImportOptions
) -> tuple[int | Range, ...] | None:
    if name in options.input_ranges:
        given = options.input_ranges[name]
        names = declared if declared and len(declared) == len(given) else ("",) * len(given)
        return tuple(map(_named, given, names))
    if name in options.map_input_dims:
        return tuple(options.map_input_dims[name])
    if declared is None:
        return None if options.default_range else ()
    return tuple(_open_axis(n, options) if isinstance(n, str) else n for n in declared)


def _named(length: int | Range, declared: int | str) -> int | Range:
    takes_name = isinstance(length, Range) and isinstance(declared, str) and not length.name
    return replace(length, name=declared) if takes_name else length  # type: ignore[type-var]


def _open_axis(name: str, options: ImportOptions) -> int | Range:
    if name in options.dim_params:
        return options.dim_params[name]
    if lengths := options.named_ranges.get(name, options.default_range):
        return _named(lengths, name)
    if not options.named_ranges.keys().isdisjoint(re.findall(r"\w+", name)):
        # Exporters write "past + 1" where they mean `past + new`, so it is the graph that says what the length is.
        return Range(name=name)
    return options.default_dim_value or 1


def _batch_axes(declared: Declared, options: ImportOptions) -> dict[str, list[int]]:
    """Finds each input's batch axes: an open first axis, even if its length is given, and any axis named like one."""
    stated: dict[str, tuple[int | str | Range, ...]]
    stated = {name: options.input_ranges.get(name) or lens or () for name, lens in declared.items()}
    firsts = [lens[0] for lens in stated.values() if lens]
    leading = [n for n in firsts if isinstance(n, Range) or (isinstance(n, str) and n not in options.dim_params)]
    names = [n for n in leading if n and isinstance(n, str)]
    return {
        name: [axis for axis, n in enumerate(lens) if n in (names if axis else leading)]
        for name, lens in stated.items()
    }


def unstated_inputs(declared: Declared, options: ImportOptions) -> list[str]:
    """The names of the inputs with an open axis for which the options give neither a length nor a range."""
    if options.default_dim_value or options.default_range:
        return []
    dims = open_dims(declared, replace(options, default_dim_value=-1))
    return [name for name, lens in dims.items() if -1 in (lens or ()) or (not lens and declared[name] is None)]
