"""Cron schedules, read with croniter. Prefect runs them with a copy of it, but is slow to load."""

import re
from datetime import datetime

_EXAMPLE = "such as '0 6 * * *'"
# A random time and the nearest weekday, which croniter reads and Prefect refuses.
_NOT_IN_PREFECT = re.compile(r"\bR\b|\dW\b|\bW\d", re.IGNORECASE)


def next_run(schedule: str, after: datetime) -> datetime:
    from croniter import croniter

    return croniter(schedule, after).get_next(datetime)


def checked_schedule(schedule: str) -> str:
    fields = schedule.split()
    if len(fields) > 5:
        raise ValueError(
            f"{schedule!r} has {len(fields)} fields, and Prefect would take the sixth for seconds. "
            f"Give five (minute, hour, day, month and weekday), {_EXAMPLE}"
        )
    if _NOT_IN_PREFECT.search(schedule):
        raise ValueError(f"Prefect does not take the R or W of {schedule!r}. Give a plain number")
    if len(fields) == 5 and fields[2] not in "*?" and re.search("[#L]", fields[4].upper()):
        raise ValueError(
            f"{schedule!r} names both a day of the month and a certain weekday of it, which "
            "parsers read differently. Put * for one of them"
        )
    # Prefect finds no day in `31 2 1`, though February has Mondays.
    on_any_weekday = " ".join([*fields[:4], "*"]) if len(fields) == 5 else schedule
    try:
        for each in (schedule, on_any_weekday):
            next_run(each, datetime(2000, 1, 1))
    except ValueError as error:
        raise ValueError(f"{schedule!r} is not a cron schedule {_EXAMPLE} ({error})") from None
    return schedule
