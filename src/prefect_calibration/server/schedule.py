"""A monitor's schedule as Prefect takes it."""

from prefect.schedules import Cron, Schedule

from prefect_calibration.errors import InputError


def prefect_schedule(cron: str, timezone: str) -> Schedule:
    try:
        return Cron(cron, timezone=timezone)
    except ValueError:
        raise InputError(
            f"schedule: Prefect cannot run {cron!r}. Give a cron schedule such as '0 6 * * *'."
        ) from None
