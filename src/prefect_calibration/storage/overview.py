"""Every segment's status in every window, without the cost of unpacking its panels."""

from prefect_calibration.results import Standing
from prefect_calibration.storage.scope import Scope
from prefect_calibration.storage.tables import readings, tallies, verdicts
from prefect_calibration.windows import Window


class Overview(Scope):
    def standings(self) -> dict[str, list[Standing]]:
        """By segment, oldest first."""
        c = tallies.c
        counts = self._select(tallies, c.segment, c.window_start, c.row_count, c.missing_outcomes)
        same_revision = (c[key.name] == key for key in readings.primary_key)
        sizes = {
            (segment, start): (rows, missing)
            for segment, start, rows, missing in self.connection.execute(
                counts.where(readings.c.is_current, *same_revision)
            )
        }
        c = verdicts.c
        query = self._select(verdicts, c.segment, c.window_start, c.window_end, c.status)
        found: dict[str, list[Standing]] = {}
        for segment, start, end, status in self.connection.execute(query.order_by(c.window_start)):
            size = sizes.get((segment, start), (0, 0))
            found.setdefault(segment, []).append(Standing(Window(start, end), status, *size))
        return found
