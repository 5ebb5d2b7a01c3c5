"""Defines the base class for dialects that are written as a set of SQL templates.

Such a dialect is easy to check against the database's own documentation.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import exc
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from prefect_calibration.core.windows import midnight
from prefect_calibration.dialects.standard import (
    NUMBER_PATTERN,
    NUMERIC_TYPES,
    TIME_PATTERN,
    WHOLE_NUMBER_PATTERN,
    ZONED_TIME_PATTERN,
    ColumnType,
    Diagnosis,
    Dialect,
    ErrorCategory,
    Expression,
    TypedColumn,
    as_double,
    double_literal,
    driver_message,
    redacted_message,
)
from prefect_calibration.errors import InputError

# Each key is an SQLSTATE or its first two characters. The messages of these errors are safe to
# show, because they quote only names.
_ERROR_CATEGORIES: dict[str, ErrorCategory] = {
    **dict.fromkeys(("08", "40"), "transient"),
    **dict.fromkeys(("28", "42501"), "refused"),
    **dict.fromkeys(("57014", "57KD0", "HYT00"), "timeout"),
    **dict.fromkeys(("42", "25006"), "input"),
}


class _SqlTemplate(FunctionElement[Any]):
    """An SQLAlchemy expression that is compiled by filling in a template of SQL.

    The first argument is the template. The remaining arguments replace `{0}`, `{1}` and so on.
    """

    inherit_cache = True


@compiles(_SqlTemplate)
def _compile_template(element: _SqlTemplate, compiler: Any, **options: Any) -> str:
    template, *arguments = (compiler.process(clause, **options) for clause in element.clauses)
    return f"({template.format(*arguments)})"


class TemplateDialect(Dialect):
    """A dialect whose subclasses give their SQL as templates in class attributes.

    In a template, `{0}` stands for the value to convert, and `'ZONE'` for the name of the monitor's
    time zone.
    """

    is_supported = can_filter_time_text = True
    type_patterns: ClassVar[Mapping[str, ColumnType]] = {}
    """Maps regular expressions for the driver's type names to column types, tried in order."""
    session_statements: ClassVar[Sequence[str]] = ()
    """The statements that set up a connection. `SECONDS` stands for the time limit of a query."""

    to_text = "CAST({0} AS VARCHAR)"
    float_to_text: str | None = None
    """The template that converts a float to text, or None if `to_text` is suitable."""
    to_double = "CAST({0} AS DOUBLE)"
    to_integer = "CAST({0} AS BIGINT)"
    text_to_double = "TRY_CAST(TRIM({0}) AS DOUBLE)"
    text_to_exact_integer = "TRY_CAST(TRIM({0}) AS DECIMAL(38, 0))"
    """The template that parses text as an exact integer."""
    regex_match: str
    """The template that tests whether the text `{0}` matches the regular expression `{1}`."""
    text_to_naive: str
    """The template that parses text such as 2025-03-31 14:05:00.5 as a timestamp without a zone."""
    text_to_aware: str
    """The template that parses text as a timestamp with a time zone.

    `{0}` is a time such as 2025-03-31 14:05:00.5, and `{1}` is a UTC offset such as +02:00.
    """
    substring_function = "SUBSTR"
    """The name of the database's substring function, which replaces SUBSTR in every template."""
    aware_to_local: str
    """The template that converts a timestamp with a zone to local time in the monitor's zone."""
    naive_to_milliseconds: str
    aware_to_milliseconds: str
    to_days: str
    """The template that counts the days from 1970-01-01 to a date or a timestamp without a zone."""
    day_start_literals: ClassVar[Mapping[str, str]] = {
        "date": "DATE '{0}'",
        "naive": "TIMESTAMP '{0}'",
        "aware": "TIMESTAMP '{0}+00:00'",
    }
    """The templates that write the start of a day as an SQL literal, by type of time column.

    A literal, unlike a bound parameter, lets the query planner skip partitions.
    """

    def fill_template(self, template: str, *values: Any) -> Expression:
        """Build an SQL expression from a template, with `values` as `{0}`, `{1}` and so on."""
        template = template.replace("'ZONE'", f"'{self.zone.key}'").replace(
            "SUBSTR", self.substring_function
        )
        return _SqlTemplate(sa.literal_column(template), *values)

    def takes_in_url(self, option: str) -> bool:
        """Return whether the driver accepts an option in the URL, and does not ignore it."""
        return True

    def resolve_url(self, url: sa.URL, key: str, folder: Path) -> sa.URL:
        if option := next((name for name in url.query if not self.takes_in_url(name)), None):
            raise InputError(
                f"{key}: this driver does not take {option!r} from a URL. Move it to the setting "
                "connect_args."
            )
        return url

    def sqlstate(self, error: Any) -> str | None:
        """Return the SQLSTATE code of a driver's exception, or None if it has no code."""
        return getattr(error, "sqlstate", None)

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        if not (code := self.sqlstate(error.orig)):
            return super().diagnose(error)
        if category := _ERROR_CATEGORIES.get(code) or _ERROR_CATEGORIES.get(code[:2]):
            return Diagnosis(category, driver_message(error))
        return Diagnosis("input", redacted_message(f"SQLSTATE {code}"))

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        for statement in self.session_statements:
            seconds = str(round(timeout.total_seconds()))
            statement = statement.replace("'ZONE'", f"'{self.zone.key}'")
            connection.exec_driver_sql(re.sub(r"(?<!_)SECONDS", seconds, statement)).close()

    def detect_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        name = str(getattr(type_code, "name", type_code))
        matches = (
            holds
            for pattern, holds in self.type_patterns.items()
            if re.fullmatch(pattern, name, re.I)
        )
        return next(matches, "other")

    def detect_id_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        return self.detect_type(connection, column, type_code)

    def as_text(self, column: TypedColumn) -> Expression:
        value = column.sql
        text = self.fill_template(self.to_text, value)
        if column.column_type == "boolean":
            text = _if_else(value, sa.literal_column("'true'"), sa.literal_column("'false'"))
        elif column.column_type in ("float4", "float8"):
            # A data frame with missing values turns integers into floats, so write 3.0 as '3'.
            is_whole = (sa.func.abs(value) < double_literal(1e15)) & (
                value == sa.func.round(value, 0)
            )
            whole = self.fill_template(self.to_text, self.fill_template(self.to_integer, value))
            text = sa.case((is_whole, whole), else_=self._float_text(value))
        return sa.type_coerce(text, sa.String)

    def as_number(self, column: TypedColumn) -> Expression:
        value = column.sql
        if column.column_type == "boolean":
            return as_double(
                self.fill_template(
                    self.to_double, _if_else(value, double_literal(1), double_literal(0))
                )
            )
        if column.column_type == "float4":
            # Converting through text keeps 0.1 as 0.1, whereas a direct cast gives 0.10000000149.
            return as_double(self.fill_template(self.text_to_double, self._float_text(value)))
        if column.column_type in NUMERIC_TYPES:
            return as_double(self.fill_template(self.to_double, value))
        return as_double(self._convert_if_matches(column, NUMBER_PATTERN, self.text_to_double))

    def as_exact_integer(self, column: TypedColumn) -> Expression:
        return self._convert_if_matches(column, WHOLE_NUMBER_PATTERN, self.text_to_exact_integer)

    def comparable_time(self, column: TypedColumn) -> Expression:
        if column.column_type != "text":
            return column.sql
        text = sa.func.trim(self.as_text(column), type_=sa.String)
        # Databases differ in the formats that they parse, so the text is first put in one format.
        time_part = self.fill_template("SUBSTR({0}, 12)", text)
        naive_text = self.fill_template(
            "SUBSTR({0}, 1, 10) || ' ' || SUBSTR({1}, 1, 15) || "
            "SUBSTR('00:00:00', COALESCE(LENGTH({1}), 0) + 1)",
            text,
            self._remove_matches(time_part, "[^0-9:.].*"),
        )
        offset_digits = self.fill_template(
            "REPLACE({0}, ':', '')", self._remove_matches(time_part, "^[^-+]+")
        )
        offset = self.fill_template(
            "CASE WHEN LENGTH({0}) > 0 THEN SUBSTR({0}, 1, 3) || ':' || SUBSTR({0} || '00', 4, 2) "
            "ELSE '+00:00' END",
            offset_digits,
        )
        instant = self.fill_template(self.text_to_aware, naive_text, offset)
        return sa.case(
            (
                self._matches(text, TIME_PATTERN + ")?$"),
                self.fill_template(self.text_to_naive, naive_text),
            ),
            (
                self._matches(text, ZONED_TIME_PATTERN),
                self.fill_template(self.aware_to_local, instant),
            ),
        )

    def day_start(self, day: date, column_type: ColumnType) -> Any:
        moment = midnight(day, self.zone) if column_type == "aware" else day
        text = f"{moment:%Y-%m-%d}" if column_type == "date" else f"{moment:%Y-%m-%d %H:%M:%S}"
        return sa.literal_column(
            self.day_start_literals.get(column_type, self.day_start_literals["naive"]).format(text)
        )

    def day_of(self, value: Any, column_type: ColumnType) -> date:
        if column_type != "aware" and isinstance(value, datetime):
            # Some drivers attach a time zone even to a timestamp that has none.
            return value.date()
        return super().day_of(value, column_type)

    def to_local_time(self, column: TypedColumn) -> TypedColumn:
        return TypedColumn(self.fill_template(self.aware_to_local, column.sql), "naive")

    def epoch_milliseconds(self, column: TypedColumn) -> Expression:
        is_aware = column.column_type == "aware"
        template = self.aware_to_milliseconds if is_aware else self.naive_to_milliseconds
        return as_double(
            self.fill_template(
                self.to_double, self.fill_template(template, self.comparable_time(column))
            )
        )

    def day_ordinal(self, column: TypedColumn, range_starts: Sequence[date]) -> Expression:
        local_time = (
            self.to_local_time(column).sql
            if column.column_type == "aware"
            else self.comparable_time(column)
        )
        return (
            sa.type_coerce(self.fill_template(self.to_days, local_time), sa.Integer)
            + _ORDINAL_OF_1970
        )

    def _float_text(self, value: Expression) -> Expression:
        return self.fill_template(self.float_to_text or self.to_text, value)

    def _convert_if_matches(self, column: TypedColumn, pattern: str, template: str) -> Expression:
        """Return SQL that converts a column's text with `template` if the text matches `pattern`.

        The SQL gives NULL for any other text.
        """
        text = self.as_text(column)
        return sa.case((self._matches(text, pattern), self.fill_template(template, text)))

    def _matches(self, text: Expression, pattern: str) -> Expression:
        """Return an SQL condition that is true where `text` matches a regular expression."""
        return self.fill_template(self.regex_match, text, _pattern_literal(pattern))

    def _remove_matches(self, text: Expression, pattern: str) -> Expression:
        return self.fill_template("REGEXP_REPLACE({0}, {1}, '')", text, _pattern_literal(pattern))


_ORDINAL_OF_1970 = sa.literal_column(str(date(1970, 1, 1).toordinal()), sa.Integer)


def _pattern_literal(pattern: str) -> Expression:
    """Return a regular expression as an SQL literal, rewritten to contain no backslashes.

    Some databases accept only a literal as a pattern, and they differ in how they read backslashes.
    """
    portable = pattern.replace(r"\s", " ").replace(r"\.", "[.]")
    return sa.literal_column(f"'{portable}'")


def _if_else(flag: Expression, if_true: Expression, if_false: Expression) -> Expression:
    """Return SQL that picks one of two values by a boolean, and is NULL if the boolean is NULL."""
    return sa.case((flag == sa.true(), if_true), (flag == sa.false(), if_false))
