"""The logarithmic axes of the roofline chart, which all of a page's kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

from nibble.plan.roofline import Roof, RooflinePoint


@dataclass(frozen=True)
class Axis:
    """Runs from `10 ** low` at the coordinate `start` to `10 ** high` at `end`."""

    low: int
    high: int
    start: float
    end: float

    @staticmethod
    def around(numbers: Sequence[float], start: float, end: float) -> "Axis":
        return Axis(floor(log10(min(numbers) / 1.5)), ceil(log10(max(numbers) * 1.5)), start, end)

    def __call__(self, number: float) -> float:
        return round(self.start + (log10(number) - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1, ceil((self.high - self.low) / 6))]


@dataclass(frozen=True)
class Chart:
    x: Axis
    """Operations a byte."""
    y: Axis
    """Operations a second."""
    roofs: list[Roof]

    def point(self, place: RooflinePoint) -> tuple[float, float]:
        return self.x(place.intensity), self.y(_rate(place))

    def outline(self, roof: Roof) -> str:
        first = max(10.0**self.x.low, 10.0**self.y.low / roof.bandwidth)
        slope = f"M{self.x(first)} {self.y(first * roof.bandwidth)}L{self.x(roof.ridge)} {self.y(roof.rate)}"
        return f"{slope}H{self.x.end}"


def _rate(place: RooflinePoint) -> float:
    return place.operations / place.bound.seconds


def chart_of(places: Sequence[RooflinePoint]) -> Chart | None:
    """The chart of the kernels that compute anything, if any do."""
    if not (places := [place for place in places if place.operations]):
        return None
    roofs = list(dict.fromkeys(place.roof for place in places))
    intensities = [place.intensity for place in places] + [roof.ridge * factor for roof in roofs for factor in (0.2, 3)]
    rates = [*map(_rate, places), *(roof.rate * factor for roof in roofs for factor in (0.2, 1.2))]
    return Chart(Axis.around(intensities, 52, 350), Axis.around(rates, 176, 18), roofs)
