"""The tests of calibration, and the groups on which they rest."""

from functools import partial

import numpy as np

from prefect_calibration.core.panel import Panel
from prefect_calibration.report import charts, privacy
from prefect_calibration.report.blocks import Block, Chart, Table
from prefect_calibration.report.figures import JOINED, column_table, tenths, value, whole
from prefect_calibration.text.figures import Show, chance, number, percent, ratio
from prefect_calibration.text.labels import TESTS


def hosmer_lemeshow(panel: Panel) -> list[Block]:
    found = privacy.metrics(panel)
    tests = Table(
        "Tests of calibration",
        ["Test", ">Statistic", ">p"],
        [
            [
                name.replace("  ", "Hosmer-Lemeshow, "),
                number(found[s].value),
                chance(found[p].value),
            ]
            for name, s, p in TESTS
        ],
        "A small p says that chance does not explain the misfit, not that the misfit matters. "
        "With many cases, trivial ones are significant too. The tests take the cases as "
        "independent.",
    )
    shared: dict[str, tuple[str, Show]] = {
        "highest": ("Risk up to", percent),
        "rows": ("Cases", whole),
        "events": ("Events", whole),
        "expected": ("Expected", tenths),
    }
    deciles = column_table(
        "Hosmer-Lemeshow, by decile of risk",
        privacy.table(panel, "deciles"),
        {**shared, "observed": ("Event rate", percent)},
        "Events should be close to those expected in every row." + JOINED,
    )
    groups = privacy.table(panel, "equal_events")
    for key in {"expected", "adjusted"} & groups.keys():
        groups[f"{key}_ratio"] = groups[key] / np.where(groups["events"], groups["events"], np.nan)
    equal_events = column_table(
        "Hosmer-Lemeshow, by equal expected events",
        groups,
        {**shared, "expected_ratio": ("Before", ratio), "adjusted_ratio": ("After", ratio)},
        "Before and After are predicted / observed, without and with the cubic adjustment."
        + JOINED,
    )
    adjustment = Chart(
        "Before and after a cubic adjustment",
        "Above 1 the model predicts too many events. The cubic is fitted on these same cases, "
        "so it flatters what recalibration would do.",
        f"The test's statistic is {value(panel, 'hl_equal_events_statistic', number)} before the "
        f"adjustment and {value(panel, 'hl_adjusted_statistic', number)} after it.",
        partial(charts.plot_adjustment, panel),
    )
    after = column_table(
        "Hosmer-Lemeshow, after the adjustment",
        privacy.table(panel, "adjusted"),
        shared,
        "The groups are cut afresh by the adjusted risks." + JOINED,
    )
    return [tests, *deciles, *equal_events, adjustment, *after]
