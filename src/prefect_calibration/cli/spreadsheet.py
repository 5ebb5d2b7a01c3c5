"""Results as CSV that is safe to open in a spreadsheet."""

import csv
import re
import sys
from collections.abc import Sequence
from typing import Any

from prefect_calibration.core.verdicts import Result


def print_csv(results: Sequence["Result"], metrics: Sequence[str]) -> None:
    shown = ["window_start", "window_end", "segment", "status", "reasons", "rows", "events"]
    shown += ["missing_outcomes", "recalibration"]
    parts = {"": "value", "_se": "se", "_lower": "lower", "_upper": "upper"}
    names = [name + suffix for name in metrics for suffix in parts]
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*shown, *names, *(f"corrected_{name}" for name in metrics)])
    for result in results:
        row = result.to_dict()
        row["reasons"] = " ".join(row["reasons"])
        figures = [row["metrics"][name][part] for name in metrics for part in parts.values()]
        corrected = [result.corrected and result.corrected.metrics[name].value for name in metrics]
        writer.writerow([*(_as_text(row[key]) for key in shown), *figures, *corrected])


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from taking text for a formula, also one that splits it elsewhere."""
    if not isinstance(cell, str):
        return cell
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)
