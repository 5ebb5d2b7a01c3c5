"""Writes text and tables as Markdown for Prefect's UI, in which a user's text stays text."""

import re
from collections.abc import Iterable

from prefect_calibration.results.tables import Table
from prefect_calibration.text.formatting import neutralise_markup

MAX_TABLE_ROWS = 30


def markdown_table(table: Table) -> str:
    """Format a table as Markdown with its title and caption, cut to `MAX_TABLE_ROWS` rows."""

    def format_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    headings = format_row(each.removeprefix(">") for each in table.headings)
    separator = format_row("---:" if each.startswith(">") else "---" for each in table.headings)
    lines = [
        headings,
        separator,
        *(format_row(map(escape, row)) for row in table.rows[:MAX_TABLE_ROWS]),
    ]
    more = f"And {len(table.rows) - MAX_TABLE_ROWS:,} more." if table.rows[MAX_TABLE_ROWS:] else ""
    parts = f"## {table.title}", "\n".join(lines), more, escape(table.caption)
    return "\n\n".join(filter(None, parts))


def escape(text: str) -> str:
    """Return `text` on one line, altered so that none of it is rendered as Markdown or a link."""
    # Special characters are replaced by full-width Unicode ones that look the same. Backslash
    # escapes are not used, because they work differently in different versions of Prefect's UI.
    line = neutralise_markup(text).replace("|", "\uff5c").replace("\\", "\uff3c")
    # An invisible word joiner keeps a URL or an email address from becoming a link.
    return re.sub(r"(?<=www)(?=\.)|(?=://)|(?=@)", "\u2060", line, flags=re.I)
