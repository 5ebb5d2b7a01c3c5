"""Parses and validates the types of value in a monitor file, such as durations and schedules."""

import os
import re
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StrictBool,
    StrictFloat,
    StrictInt,
    model_validator,
)

from prefect_calibration.core.windows import Months
from prefect_calibration.errors import InputError, suggest

BLOCK_NAME = r"^[a-z0-9-]+/[a-z0-9-]+$"
MAX_REMARK_LENGTH = 1_000
"""The maximum number of characters in a note, or in the reason for an exclusion."""

_CRON_EXAMPLE = "such as '0 6 * * *'"
# In a cron schedule, croniter accepts R (random) and W (nearest weekday), but Prefect refuses them.
_UNSUPPORTED_CRON = re.compile(r"\bR\b|\dW\b|\bW\d", re.IGNORECASE)


class Settings(BaseModel):
    """The base class of every section of a monitor's settings.

    A section is immutable. An unknown key raises an error that suggests the nearest valid key.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        populate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in keys and key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), keys)}")
        return data


class BlockName(Settings):
    """The name of a Prefect block that holds a secret, written as `type-slug/name`."""

    block: str = Field(pattern=BLOCK_NAME)


def _parse_duration(value: Any) -> timedelta:
    """Parse a duration such as "30 days".

    A duration in months or years is returned as `Months`, a `timedelta` that counts calendar
    months.
    """
    if isinstance(value, timedelta):
        return value
    if str(value) == "0":
        return timedelta()
    match = re.fullmatch(
        r"(\d{1,5}) *(second|minute|hour|day|week|month|year)s?", str(value).strip().lower()
    )
    if not match:
        raise ValueError(
            f"give a number and a unit, such as '30 days' or '12 months', not {value!r}"
        )
    count, unit = int(match[1]), match[2]
    if months := count * {"month": 1, "year": 12}.get(unit, 0):
        if months > 1188:
            raise ValueError(f"give at most 99 years, not {value!r}")
        return Months.of(months)
    return timedelta(**{f"{unit}s": count}) if count else timedelta()


def _parse_share(value: Any) -> float:
    """Parse a fraction from 0 to 1, written as a number or as a percentage such as "10%"."""
    text = str(value).strip()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise ValueError(f"give a share from 0 to 1, or from 0% to 100%, not {value!r}")
    return share


def _as_list(value: Any) -> Any:
    """Wrap a single value in a list, and turn None into an empty list."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def label_text(value: Any) -> Any:
    """Convert a boolean label to "true" or "false", and return any other label unchanged.

    YAML reads an unquoted `yes` or `true` as a boolean, even where the user meant text.
    """
    return str(value).lower() if isinstance(value, bool) else value


def _strip_segment_name(segment: str) -> str:
    """Remove the spaces around the column and the value in a `column=value` name."""
    return "=".join(part.strip() for part in segment.split("=", 1))


def as_remark(text: str) -> str:
    """Normalise a user's note to one printable line, or raise an error if it is empty or too long.

    >>> as_remark(" New\\n analyser ")
    'New analyser'
    """
    line = " ".join(text.split())
    if not 0 < len(line) <= MAX_REMARK_LENGTH:
        raise ValueError(f"give a text of 1 to {MAX_REMARK_LENGTH:,} characters, not {len(line):,}")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def expand_home(path: Path) -> Path:
    """Expand a leading `~` in a path. If that home folder is unknown, return the path unchanged."""
    try:
        return path.expanduser()
    except RuntimeError:
        return path


Duration = Annotated[timedelta, BeforeValidator(_parse_duration), Field(le=timedelta(days=36_500))]
Share = Annotated[float, BeforeValidator(_parse_share)]
OneOrMore = BeforeValidator(_as_list)
"""A validator that lets a list setting be written as a single value."""
PathText = Annotated[Path, AfterValidator(expand_home)]
Names = Annotated[tuple[str, ...], OneOrMore]
Label = Annotated[str, BeforeValidator(label_text)]
SegmentName = Annotated[str, AfterValidator(_strip_segment_name)]
Remark = Annotated[str, AfterValidator(as_remark)]
"""A user's free text, normalised to one printable line."""
Secret = SecretStr | BlockName
"""A URL that may contain a password, or the name of a Prefect block that holds such a URL.

Environment variables in the URL are expanded only when it is used.
"""
_Scalar = StrictBool | StrictInt | StrictFloat
ConnectArgument = Annotated[
    _Scalar | Secret | dict[str, _Scalar | Secret], Field(union_mode="left_to_right")
]


def expand_env_vars(text: str, key: str) -> str:
    """Replace each `${NAME}` in a text with the value of that environment variable.

    To get the characters `${` without a replacement, write `$${`.

    Raises:
        InputError: A variable is unset or empty. The message names the setting `key`.
    """

    def replacement(match: re.Match[str]) -> str:
        if match[1] is None:
            return "${"
        if not os.environ.get(match[1]):
            raise InputError(
                f"{key}: the environment variable {match[1]} is not set. Export it and try again."
            )
        return os.environ[match[1]]

    return re.sub(r"\$\$\{|\$\{(\w+)\}", replacement, text)


def next_run(schedule: str, after: datetime) -> datetime:
    """Return the first time after `after` that matches a cron schedule."""
    from croniter import croniter

    return croniter(schedule, after).get_next(datetime)


def validate_schedule(schedule: str) -> str:
    """Return a cron schedule unchanged, or raise an error if Prefect would refuse or misread it."""
    fields = schedule.split()
    if len(fields) > 5:
        raise ValueError(
            f"{schedule!r} has {len(fields)} fields, and Prefect would take the sixth for seconds. "
            f"Give five (minute, hour, day, month and weekday), {_CRON_EXAMPLE}"
        )
    if _UNSUPPORTED_CRON.search(schedule):
        raise ValueError(f"Prefect does not take the R or W of {schedule!r}. Give a plain number")
    if len(fields) == 5 and fields[2] not in "*?" and re.search("[#L]", fields[4].upper()):
        raise ValueError(
            f"{schedule!r} names both a day of the month and a certain weekday of it, which "
            "parsers read differently. Put * for one of them"
        )
    # The date must exist on its own. Prefect finds no match for day 31, month 2 and weekday 1,
    # although February has Mondays.
    on_any_weekday = " ".join([*fields[:4], "*"]) if len(fields) == 5 else schedule
    try:
        for variant in (schedule, on_any_weekday):
            next_run(variant, datetime(2000, 1, 1))
    except ValueError as error:
        raise ValueError(f"{schedule!r} is not a cron schedule {_CRON_EXAMPLE} ({error})") from None
    return schedule
