"""Holds the labels that users see for metrics, tests, statuses and recalibrations."""

from collections.abc import Mapping

from prefect_calibration.core.decisions import RecalibrationState, TrialResult
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.families import FAMILIES, FAMILY_BY_SCALE
from prefect_calibration.families.base import MetricDisplay
from prefect_calibration.text.formatting import format_number, format_p_value

BEFORE_AFTER_METRICS = (
    "mean_prediction",
    "mean_outcome",
    "oe_ratio",
    "citl",
    "bias",
    "slope",
    "ici",
    "brier",
    "mae",
)
"""The metrics that are shown before and after a recalibration, in addition to the loss."""

HYPOTHESIS_TESTS = (
    ("Intercept 0 and slope 1", "lrt_2df_statistic", "lrt_2df_p"),
    ("Spiegelhalter's z", "spiegelhalter_z", "spiegelhalter_p"),
    ("Hosmer-Lemeshow, by decile", "hl_statistic", "hl_p"),
    ("  for large samples", "hl_statistic", "hl_large_sample_p"),
    ("  equal expected events", "hl_equal_events_statistic", "hl_equal_events_p"),
    ("  after a cubic adjustment", "hl_adjusted_statistic", "hl_adjusted_p"),
    ("Risk understated: Jeffreys", "", "jeffreys_p"),
    ("Risk understated: binomial", "", "binomial_p"),
)
"""The rows of the table of hypothesis tests, as (label, statistic's metric, p-value's metric)."""

DEFAULT_STRATEGY_LABELS = {
    "worse_than_all": "treating everyone",
    "worse_than_none": "treating nobody",
}
"""The labels of the two default strategies with which a model's net benefit is compared."""

STATUS_LABELS = {
    "drift": "Drift",
    "miscalibrated": "Miscalibrated",
    "bad_data": "Bad data",
    "no_data": "No data",
    "early": "Early warning",
    "shift": "Shift",
    "watch": "Watch",
    "too_few_events": "Too little data",
    "inconclusive": "Inconclusive",
    "excluded": "Excluded",
    "ok": "No drift",
    "reference": "Reference",
}
"""The label of each status of a verdict or incident, with the worst first."""

STATE_LABELS = {
    "unreadable": "Cannot be read",
    "failed": "Run failed",
    "stopped": "Stopped",
    **{
        status: label
        for status, label in STATUS_LABELS.items()
        if status not in ("ok", "reference")
    },
    "new": "Not judged",
    **{status: STATUS_LABELS[status] for status in ("reference", "ok")},
}
"""The label of each state that a monitor's assessment can have, with the worst first."""

THRESHOLD_METRIC_LABELS = {
    "share_flagged": "Share flagged",
    "sensitivity": "Sensitivity",
    "ppv": "PPV",
}
"""The labels of the metrics that reports show at each decision threshold."""

RECALIBRATION_STATE_LABELS: dict[RecalibrationState, str] = {
    "shadow": "on trial",
    "ready": "ready for approval",
    "rejected": "rejected",
    "active": "live",
    "retired": "retired",
}
"""The label of each state of a recalibration."""

ROW_STATE_LABELS = {
    "no_outcome": "No outcome",
    "no_score": "No score",
    "bad_score": "An impossible score",
    "bad_outcome": "An unreadable outcome",
    "conflicting": "Outcomes that disagree",
    "untimed": "An event without a time",
    "bad_weight": "An impossible weight",
    "bad_count": "An impossible count",
    "bad_exposure": "An impossible exposure",
    "over_count": "More events than the count",
    "no_end": "No end of follow-up",
    "early_end": "Follow-up that ends before the prediction",
    "zero_weight": "A weight, count or exposure of 0",
    "repeated": "A repeated id",
    "no_id": "No id",
    "after_event": "A score made after the event",
    "treated": "A treatment",
}
"""The label of each reason for which a row can be left out."""

FINDING_TITLES = {
    "failed": "The monitor cannot run",
    "drift": "Calibration drift",
    "miscalibrated": "Miscalibration",
    "bad_data": "Bad data",
    "no_data": "No data",
    "early": "An early warning of drift",
    "shift": "A shift in the data",
    "ready": "A recalibration is ready",
    "challenger": "A challenger is better",
    "version": "The new version has been checked",
}
"""The title of each type of finding in an alert, with the most urgent first."""


def displayed_metrics(panel: Panel) -> dict[str, MetricDisplay]:
    """Return the display settings of a panel's metrics, for its table of metrics.

    P-values are left out, because hypothesis tests have a separate table.
    """
    p_values = {p for _, _, p in HYPOTHESIS_TESTS}
    shown = FAMILIES[panel.kind].metric_displays
    names = panel.metrics.keys() - p_values
    return {name: each for name, each in shown.items() if name in names and not each.is_logarithm}


def hypothesis_test_rows(metrics: Mapping[str, Estimate]) -> list[list[str]]:
    """Return a table row with the label, statistic and p-value of each test in `metrics`."""
    return [
        [
            name,
            format_number(metrics[statistic].value) if statistic else "",
            format_p_value(metrics[p].value),
        ]
        for name, statistic, p in HYPOTHESIS_TESTS
        if p in metrics
    ]


def before_after_labels(evidence: TrialResult) -> dict[str, str]:
    """Return the label of each metric that a trial's results show, keyed by the metric's name."""
    shown = displayed_metrics(evidence.after)
    if FAMILIES[evidence.after.kind].level_metric != "oe_ratio":
        shown.pop("oe_ratio", None)
    return {
        name: shown[name].label for name in (*BEFORE_AFTER_METRICS, evidence.loss) if name in shown
    }


def lower_first(label: str) -> str:
    """Put a label's first letter in lower case for use in a sentence, unless it is an acronym.

    >>> lower_first("Log loss"), lower_first("RMSE")
    ('log loss', 'RMSE')
    """
    return label if label.isupper() else label[0].lower() + label[1:]


def undefined_metric_notes(panel: Panel) -> list[str]:
    """Return one footnote for each distinct reason why a metric of the panel is undefined."""
    estimates = (
        panel.metrics[name] for name in FAMILIES[panel.kind].metrics if name in panel.metrics
    )
    reasons = dict.fromkeys(each.reason for each in estimates if each.reason)
    return [f"A value shown as - is undefined: {reason}." for reason in reasons]


def method_label(method: str, scale: str) -> str:
    """Return the everyday name of a recalibration method, for scores on the given scale.

    For example, if the scores are rates, the method `intercept` multiplies them all by the same
    number, so it is called "a factor".

    >>> method_label("intercept", "percent"), method_label("intercept", "rate")
    ('a new intercept', 'a factor')
    """
    words = FAMILY_BY_SCALE[scale].terminology
    labels = {
        "intercept": words.intercept_recalibration,
        "intercept_and_slope": words.linear_recalibration,
    }
    return labels.get(method, "an increasing cubic")


def indicator_label(indicator: str) -> str:
    """Return the words that a sentence uses for an indicator.

    >>> [indicator_label(each) for each in ("level", "slope", "ranking", "limit:auc")]
    ['the intercept', 'the slope', 'discrimination', 'the limit on auc']
    """
    special = {"level": "the intercept", "ranking": "discrimination"}
    return special.get(indicator, f"the {indicator.replace(':', ' on ')}")
