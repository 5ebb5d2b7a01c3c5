"""One metric's value, or the reason it has none."""

from dataclasses import dataclass
from math import hypot, isfinite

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

    def finite(self) -> "Estimate":
        """Without the NaN or infinity that a degenerate sample gives."""
        value, se, lower, upper = (
            float(part) if part is not None and isfinite(part) else None
            for part in (self.value, self.se, self.lower, self.upper)
        )
        if value is None:
            return Estimate(reason=self.reason or "the values are too extreme to compute it")
        if lower is None or upper is None or lower == upper:
            # A sample without variation does not show that the estimate is certain.
            return Estimate(value)
        return Estimate(value, se or None, lower, upper)

    def change_from(self, reference: "Estimate") -> "Estimate":
        """This estimate minus an independent one."""
        if self.value is None:
            return Estimate(reason=self.reason)
        if reference.value is None:
            return Estimate(reason=f"undefined in the reference: {reference.reason}")
        if self.se is None or reference.se is None:
            return Estimate(self.value - reference.value)
        return Estimate.wald(self.value - reference.value, hypot(self.se, reference.se))
