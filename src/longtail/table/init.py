"""Initial values. A row's depends on the table's seed and the row's key alone."""

from dataclasses import dataclass

from longtail.errors import InvalidValueError
from longtail.table import checks


class Init:
    """The base of the initialisers."""

    def _terms(self) -> tuple[bool, float, float]:
        """(normal, offset, scale): offset + scale * x, for x standard normal or uniform."""
        raise NotImplementedError


@dataclass(frozen=True)
class Normal(Init):
    """Normal with mean zero."""

    std: float = 0.01

    def __post_init__(self) -> None:
        checks.number("Normal's std", self.std, at_least=0, below=1e37)

    def _terms(self) -> tuple[bool, float, float]:
        return True, 0.0, float(self.std)


@dataclass(frozen=True)
class Uniform(Init):
    """Uniform between `low` and `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        low = checks.number("Uniform's low", self.low, above=-1e38)
        if low > checks.number("Uniform's high", self.high, below=1e38):
            raise InvalidValueError(f"Uniform's low, {self.low}, is above its high, {self.high}")

    def _terms(self) -> tuple[bool, float, float]:
        return False, float(self.low), float(self.high) - float(self.low)


@dataclass(frozen=True)
class Constant(Init):
    """The same value everywhere."""

    value: float

    def __post_init__(self) -> None:
        checks.number("Constant's value", self.value)

    def _terms(self) -> tuple[bool, float, float]:
        return False, float(self.value), 0.0
