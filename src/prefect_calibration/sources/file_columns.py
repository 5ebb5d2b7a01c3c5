"""Finds the header among a file's first rows, and takes two columns from the rows below it."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from unicodedata import normalize

from prefect_calibration.core.errors import InputError, suggest
from prefect_calibration.sources.columns import MISSING

HEADER_ROWS = 50
MAX_ROWS = 10_000_000
SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean)( ?:| \(.*\))?", re.I)


@dataclass(frozen=True)
class Header:
    line: int
    cells: Sequence[str]
    positions: tuple[int, ...]
    """Of the prediction and the outcome."""


@dataclass(frozen=True)
class TextColumns:
    """Cells as text, with their line numbers. `prefers_point`: 1.234 is not in the thousands."""

    predictions: list[str]
    outcomes: list[str]
    lines: Sequence[int]
    prefers_point: bool


def find_header(rows: Iterable[Sequence[str]], names: Sequence[str]) -> Header | None:
    """The first row that has all `names`, in any letter case and spacing."""
    for line, cells in enumerate(rows, 1):
        matches = [_positions(cells, name) for name in names]
        if not all(matches):
            continue
        for name, positions in zip(names, matches, strict=True):
            if len(positions) > 1:
                raise InputError(
                    f"{len(positions)} columns are named {name!r}. Rename all but one."
                )
        if matches[0] == matches[1]:
            raise InputError("--prediction and --outcome name the same column.")
        return Header(line, cells, tuple(positions[0] for positions in matches))
    return None


def no_header(rows: Iterable[Sequence[str]], names: Sequence[str]) -> InputError:
    """Names the absent column, going by the row that is most like a header."""

    def likeness(cells: Sequence[str]) -> tuple[int, int]:
        named = sum(bool(_positions(cells, name)) for name in names)
        return named, sum(cell.strip()[:1].isalpha() for cell in cells)

    cells = max(rows, key=likeness, default=[])
    if likeness(cells) == (0, 0):
        return InputError(
            f"there is no header in the first {HEADER_ROWS} lines. "
            f"Add one that names the columns {names[0]!r} and {names[1]!r}."
        )
    known = ["".join(filter(str.isprintable, cell.strip()[:60])) for cell in cells if cell.strip()]
    return InputError(
        " ".join(
            f"{option}: there is no column {name!r}. {suggest(name, known)}"
            for option, name in zip(("--prediction", "--outcome"), names, strict=True)
            if not _positions(cells, name)
        )
    )


def take_columns(
    rows: Iterable[tuple[int, list[str]]], header: Header, *, prefers_point: bool
) -> TextColumns:
    """Leaves out rows where both cells are empty, and the header where joined files repeat it."""
    first, second = header.positions
    width = len(header.cells)
    headings = header.cells[first].strip(), header.cells[second].strip()
    predictions, outcomes, lines = [], [], array("q")
    label = previous_label = ""
    for line, row in rows:
        if line > header.line + MAX_ROWS:
            raise InputError(f"has over {MAX_ROWS:,} rows. Save it as Parquet.")
        if len(row) < width:
            row += [""] * (width - len(row))
        prediction, outcome = row[first].strip(), row[second].strip()
        is_header = (prediction.lstrip("\ufeff"), outcome.lstrip("\ufeff")) == headings
        if is_header or not (prediction or outcome):
            continue
        if prediction.lower() in MISSING and outcome.lower() not in MISSING:
            raise InputError(
                f"line {line}: {headings[0]} is missing, but there is an outcome. "
                "Fill it in or remove the row."
            )
        predictions.append(prediction)
        outcomes.append(outcome)
        lines.append(line)
        previous_label, label = label, row[0]
    if not lines:
        raise InputError("there are no rows below the header.")
    # A label that the row above shares is a value, such as a ward named "Total".
    if label != previous_label and SUMMARY.fullmatch(label.strip()):
        raise InputError(f"line {lines[-1]} is a summary ({label!r}), not a case. Remove it.")
    return TextColumns(predictions, outcomes, lines, prefers_point)


def _positions(cells: Sequence[str], name: str) -> list[int]:
    exact = [position for position, cell in enumerate(cells) if cell == name]
    plain = _plain(name)
    return exact or [position for position, cell in enumerate(cells) if _plain(cell) == plain]


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\u200b\ufeff]", "", normalize("NFKC", name)).casefold()
