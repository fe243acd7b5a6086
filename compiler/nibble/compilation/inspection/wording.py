"""Types, shapes and numbers, in few characters."""

from collections.abc import Iterable

from nibble.graph import ElementType, Shape


def type_name(type: ElementType) -> str:
    return "fp4" if type is ElementType.FP4X2 else type.name.lower()


def shape_name(shape: Shape) -> str:
    return f"{shape.type.name.lower()}[{', '.join(map(str, shape.lens))}]"


def listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quantity(number: float, unit: str) -> str:
    """To three digits, with an SI prefix."""
    mantissa, _, exponent = f"{number:.2e}".partition("e")
    step = min(max(int(exponent) // 3, -4), 6)
    return f"{float(mantissa) * 10 ** (int(exponent) - 3 * step):.3g} {'pnµm kMGTPE'[step + 4].strip()}{unit}"


def shortened(name: str, length: int) -> str:
    """The end of a node's name tells it from its neighbours, so that is what stays."""
    return name if len(name) <= length else f"…{name[1 - length :]}"
