"""One metric's value, or the reason it has none."""

from dataclasses import dataclass
from math import hypot

Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error and 95% interval, where it has them.

    An undefined value is None with a `reason`, never 0 or NaN.
    """

    value: float | None = None
    se: float | None = None
    lower: float | None = None
    upper: float | None = None
    reason: str | None = None

    @classmethod
    def wald(cls, value: float, se: float) -> "Estimate":
        value, se = float(value), float(se)
        return cls(value, se, value - Z_95 * se, value + Z_95 * se)

    def change_from(self, reference: "Estimate") -> "Estimate":
        """This estimate minus an independent one."""
        if self.value is None:
            return Estimate(reason=self.reason)
        if reference.value is None:
            return Estimate(reason=f"undefined in the reference: {reference.reason}")
        if self.se is None or reference.se is None:
            return Estimate(self.value - reference.value)
        return Estimate.wald(self.value - reference.value, hypot(self.se, reference.se))
