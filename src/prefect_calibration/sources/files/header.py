"""Finds the columns that are wanted among a file's first rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from unicodedata import normalize

from prefect_calibration.errors import InputError, suggest

HEADER_ROWS = 50

Wanted = Sequence[tuple[str, str]]
"""Each option or setting, with the column that it names."""


@dataclass(frozen=True)
class Header:
    """`row` counts from 1, and `positions` has the place of each wanted column among `cells`."""

    row: int
    cells: tuple[str, ...]
    positions: tuple[int, ...]


def find_header(rows: Iterable[Sequence[str]], wanted: Wanted) -> Header | None:
    """The first row that has every wanted name, in any letter case and spacing."""
    for row, cells in enumerate(rows, 1):
        matches = [positions_of(name, cells) for _, name in wanted]
        if not all(matches):
            continue
        for (_, name), positions in zip(wanted, matches, strict=True):
            if len(positions) > 1:
                raise InputError(
                    f"{len(positions)} columns are named {name!r}. Rename all but one."
                )
        return Header(row, tuple(cells), tuple(positions[0] for positions in matches))
    return None


def likeliest_header(rows: Iterable[Sequence[str]], wanted: Wanted = ()) -> Sequence[str]:
    def likeness(cells: Sequence[str]) -> tuple[int, int]:
        named = sum(bool(positions_of(name, cells)) for _, name in wanted)
        return named, sum(cell.strip()[:1].isalpha() for cell in cells)

    cells = max(rows, key=likeness, default=[])
    if likeness(cells) == (0, 0):
        raise InputError(
            f"there is no header in the first {HEADER_ROWS} lines. Add one that names the columns."
        )
    return cells


def no_header(rows: Iterable[Sequence[str]], wanted: Wanted) -> InputError:
    """Names the absent columns, going by the row that is most like a header."""
    cells = likeliest_header(rows, wanted)
    absent = [(key, name) for key, name in wanted if not positions_of(name, cells)]
    known = ["".join(filter(str.isprintable, cell.strip()[:60])) for cell in cells if cell.strip()]

    def advice(name: str) -> str:
        # A row with none of the names may be somebody's data.
        is_listed = len(absent) < len(wanted) or not re.search(r"(^| )[\d.]+( |$)", " ".join(known))
        return suggest(name, known) if is_listed else "Does the file have a header?"

    return InputError(
        " ".join(f"{key}: there is no column {name!r}. {advice(name)}" for key, name in absent)
    )


def positions_of(name: str, cells: Sequence[str]) -> list[int]:
    exact = [position for position, cell in enumerate(cells) if cell == name]
    plain = _plain(name)
    return exact or [position for position, cell in enumerate(cells) if _plain(cell) == plain]


def refuse_a_twin(key: str, name: str, names: Sequence[str]) -> None:
    """DuckDB reads the columns `Risk` and `risk` as `Risk` and `risk_1`, which hides the second."""
    alike = [each for each in names if each.lower() == name.lower()]
    renamed = [each for each in names if re.fullmatch(rf"{re.escape(name)}_\d+", each)]
    if alike and renamed and name not in alike:
        raise InputError(
            f"{key}: {name!r} could be {alike[0]!r} or {renamed[0]!r}. Of two names that differ "
            "only in letter case, the second may get a number. Give one of these, or rename it."
        )


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\u200b\ufeff]", "", normalize("NFKC", name)).casefold()
