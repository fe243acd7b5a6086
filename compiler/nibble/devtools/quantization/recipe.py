"""What the user decides about a quantisation."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from nibble_runtime.errors import Error

Choice = TypeVar("Choice", bound=StrEnum)


class Method(StrEnum):
    FLOOR = "floor"
    LEAST_ERROR = "least-error"
    GPTQ = "gptq"


class Activations(StrEnum):
    FP4 = "fp4"
    FP8 = "fp8"


@dataclass(frozen=True)
class Recipe:
    method: Method
    activations: Activations | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]

    @staticmethod
    def of(
        method: str | None,
        activations: str | None,
        include: Iterable[str] | str,
        exclude: Iterable[str] | str,
        calibrated: bool,
    ) -> "Recipe":
        default = Method.GPTQ if calibrated else Method.FLOOR
        chosen = default if method is None else _choice("method", method, Method)
        if chosen is Method.GPTQ and not calibrated:
            raise Error("the method gptq needs calibration inputs, and none were given")
        element = None if activations is None else _choice("activations", activations, Activations)
        return Recipe(chosen, element, _patterns(include), _patterns(exclude))


def _choice(role: str, word: str, choices: type[Choice]) -> Choice:
    try:
        return choices(word)
    except ValueError:
        raise Error(f"{role} must be one of {', '.join(choices)}, not {word!r}") from None


def _patterns(given: Iterable[str] | str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
