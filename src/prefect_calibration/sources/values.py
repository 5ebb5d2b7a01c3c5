"""Builds the SQL that converts scores and outcomes to numbers, however a table stores them."""

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.row_states import (
    EVENT_STRINGS,
    MISSING_STRINGS,
    NON_EVENT_STRINGS,
    normalise_label,
)
from prefect_calibration.dialects.standard import (
    NUMERIC_TYPES,
    Dialect,
    Expression,
    TypedColumn,
    as_double,
    double_literal,
)
from prefect_calibration.families.scales import MAX_AMOUNT
from prefect_calibration.sources.classes import FIRST_CLASS_CODE
from prefect_calibration.sources.weights import MAX_COUNT, MAX_SIZE, MIN_SIZE

SMALLEST_MAGNITUDE = 1e-100
"""The smallest magnitude that is safe to square in SQL. Smaller values are treated as 0."""
INVALID_OUTCOME = 1e101
"""The placeholder for an outcome that is present but cannot be read."""
# Oracle treats empty text as NULL, which would make every NOT IN comparison unknown.
_MISSING_LABELS = sorted(MISSING_STRINGS - {""})


def safe_to_square(number: Expression) -> Expression:
    """Return SQL that makes a number safe to square: 0 if it is tiny, and NULL if it is huge.

    PostgreSQL raises an error on underflow and on overflow.
    """
    return as_double(sa.case(*_finite_cases(number)))


def _finite_cases(number: Expression) -> list[tuple[Expression, Expression]]:
    """Return CASE branches that give 0 for a tiny number, NULL for a huge one, else the number."""
    magnitude = sa.func.abs(number)
    return [
        (magnitude.between(SMALLEST_MAGNITUDE, MAX_AMOUNT), number),
        (magnitude < SMALLEST_MAGNITUDE, sa.literal(0.0)),
    ]


def score(dialect: Dialect, monitor: Monitor, column: TypedColumn) -> Expression:
    """Return SQL that converts a stored score to the units of the outcome.

    The setting `predictions.scale` says how scores are stored. For example, a percentage or a logit
    becomes a probability. The result is NULL if the score is not valid on that scale.
    """
    number, scale = dialect.as_number(column), monitor.scale
    prediction = scale.prediction(as_double(number), dialect.maths)
    if monitor.family.scatter_columns:
        # This kind of model squares its predictions, and a tiny one would underflow.
        prediction = sa.case((sa.func.abs(number) < SMALLEST_MAGNITUDE, 0.0), else_=prediction)
    lowest = scale.prediction(scale.low)
    nearest_limit = sa.case(
        # Oracle cannot write a constant smaller than 1e-130.
        (
            number < scale.low,
            double_literal(max(lowest, SMALLEST_MAGNITUDE) if scale.is_link_scale else lowest),
        ),
        else_=double_literal(scale.prediction(scale.high)),
    )
    is_inside = number.between(scale.low, scale.high)
    return as_double(sa.case((is_inside, prediction), (scale.allows(number), nearest_limit)))


def label(dialect: Dialect, column: TypedColumn) -> Expression:
    """Return SQL for a value as trimmed lower-case text, or NULL if that text is empty."""
    text = dialect.as_text(column)
    is_text = column.column_type == "text"
    text = dialect.normalise_text(text) if is_text else sa.func.lower(sa.func.trim(text))
    return sa.func.nullif(text, "", type_=sa.String)


def outcome(dialect: Dialect, monitor: Monitor, column: TypedColumn) -> Expression:
    """Return SQL that converts an outcome to a number.

    The result is NULL if the outcome is missing, and `INVALID_OUTCOME` if it is present but cannot
    be read. For a multiclass model, the number is `FIRST_CLASS_CODE` plus the index of the class.
    """
    number = dialect.as_number(column)
    cases: list[tuple[Expression, Expression]]
    if not monitor.family.has_events:
        low, high, _ = monitor.family.outcome_range
        cases = [
            (number < low, sa.literal(INVALID_OUTCOME)),
            (number > high, sa.literal(INVALID_OUTCOME)),
        ]
        cases += _finite_cases(number)
    elif classes := monitor.predictions.classes:
        codes = {name: FIRST_CLASS_CODE + index for index, (name, _) in enumerate(classes)}
        # Normalising a label is slow, so labels that need none of it are recognised first.
        text = dialect.as_text(column)
        cases = [(text == name, sa.literal(code)) for name, code in codes.items()]
        cases += [
            (is_label(dialect, column, name), sa.literal(code)) for name, code in codes.items()
        ]
    elif monitor.predictions.count:
        cases = [(_whole_or_invalid(dialect, _size_in_range(number)) >= 0, number)]
    elif monitor.outcomes.event is None:
        cases = [
            (condition, sa.literal(value))
            for value, condition in _yes_no_conditions(dialect, column)
        ]
    else:
        # Most rows are non-events, and this order normalises their label only once.
        text, spellings = label(dialect, column), _spellings(monitor.outcomes.event)
        cases = [
            (_is_same_number(number, monitor.outcomes.event), sa.literal(1.0)),
            (text.not_in([*spellings, *_MISSING_LABELS]), sa.literal(0.0)),
            (text.in_(spellings), sa.literal(1.0)),
        ]
    return as_double(sa.case(*cases, (_is_present(dialect, column), INVALID_OUTCOME)))


def size(dialect: Dialect, column: TypedColumn, *, is_count: bool) -> Expression:
    """Return SQL that reads a weight, count or exposure, and gives -1 if the value is invalid."""
    number = _size_in_range(dialect.as_number(column))
    return as_double(_whole_or_invalid(dialect, number) if is_count else number)


def _size_in_range(number: Expression) -> Expression:
    """Return SQL that checks the range of a weight, count or exposure.

    A tiny value becomes 0. A missing, negative or huge value becomes -1.
    """
    cases = (number.between(MIN_SIZE, MAX_SIZE), number), (number.between(0.0, MIN_SIZE), 0.0)
    return as_double(sa.case(*cases, else_=-1.0))


def _whole_or_invalid(dialect: Dialect, number: Expression) -> Expression:
    """Return SQL that keeps a whole number from 0 to `MAX_COUNT`, and otherwise gives -1."""
    is_whole = sa.cast(dialect.clip(number, -1.0, MAX_COUNT), sa.BigInteger) == number
    return sa.case((is_whole, number), else_=-1.0)


def is_flag_set(dialect: Dialect, column: TypedColumn) -> Expression:
    """Return SQL that is true if a yes/no column holds anything but a "no" or a missing value.

    For example, a column that marks treated patients may hold "yes", the date of the treatment or
    its name. Each of these counts as true.
    """
    cases = [(condition, int(value)) for value, condition in _yes_no_conditions(dialect, column)]
    return sa.case(*cases, (_is_present(dialect, column), 1), else_=0) == 1


def _is_present(dialect: Dialect, column: TypedColumn) -> Expression:
    """Return SQL that is true unless a value is NULL, blank, or a missing marker such as NA."""
    return label(dialect, column).not_in(_MISSING_LABELS)


def _yes_no_conditions(dialect: Dialect, column: TypedColumn) -> list[tuple[float, Expression]]:
    """Return the SQL conditions that recognise a yes or a no, written as a number or as text.

    Each item holds the value (1.0 for yes, 0.0 for no) and a condition that implies that value.
    """
    number, text = dialect.as_number(column), label(dialect, column)
    by_number = [(0.0, number == 0.0), (1.0, number == 1.0)]
    by_text: list[tuple[float, Expression]] = [
        (0.0, text.in_(NON_EVENT_STRINGS)),
        (1.0, text.in_(EVENT_STRINGS)),
    ]
    # The test that suits the column's type goes first. Both tests are needed, because SQLite can
    # mix types in one column.
    is_numeric = column.column_type in NUMERIC_TYPES or column.column_type == "boolean"
    return [*by_number, *by_text] if is_numeric else [*by_text, *by_number]


def is_label(dialect: Dialect, column: TypedColumn, expected: str) -> Expression:
    """Return SQL that is true if a column's value is the label `expected`.

    Letter case and surrounding spaces are ignored. Equivalent spellings also match, such as 2 and
    2.0, or "yes" and "true".
    """
    is_same_text = label(dialect, column).in_(_spellings(expected))
    return is_same_text | _is_same_number(dialect.as_number(column), expected)


def _spellings(expected: str) -> list[Expression | str]:
    """Return the values of `label` that stand for the label `expected`."""
    normalised = normalise_label(expected.strip().lower())
    equivalents = {"1": EVENT_STRINGS, "0": NON_EVENT_STRINGS}.get(normalised, ())
    # A database's lower case can differ from Python's, as under PostgreSQL's C locale.
    return [sa.func.lower(expected.strip()), expected.strip().lower(), *equivalents]


def _is_same_number(number: Expression, expected: str) -> Expression:
    """Return SQL that is true if the label `expected` stands for a number, and equals `number`."""
    try:
        return number == float(normalise_label(expected.strip().lower()))
    except ValueError:
        return sa.false()
