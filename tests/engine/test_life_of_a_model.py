"""A model's life gives the same record, whether it is backfilled or followed as it happens."""

import json
from datetime import timedelta

import numpy as np
import pytest
from scipy.special import expit, logit

from prefect_calibration.core.serialization import to_plain
from tests.dialects.cases import assert_alike
from tests.site import START, history, stream, week


def life(step, rows):
    """Thirteen stages of `step` weeks: drift, a challenger that becomes v2 hospital by hospital,
    a fault in the feed, more drift, a v3 that is worse, and a rollback to v2."""
    weeks = 13 * step

    def world(number):
        return 1.0 * (number >= 2 * step) - 1.0 * (number >= 8 * step)

    frame = stream(weeks, rows, truth=lambda line, number: line + world(number), seed=3)
    number = np.repeat(np.arange(weeks), rows)
    stage, line = number / step, logit(frame["risk"])
    frame["model"] = np.select(
        [stage >= 11, stage >= 9.5, (stage >= 6) | ((stage >= 5) & (frame["site"] == "north"))],
        ["v2", "v3", "v2"],
        "v1",
    )
    frame["risk"] = expit(line + frame["model"].map({"v1": 0, "v2": 1, "v3": -1.5})).round(5)
    frame["next"] = np.where((stage >= 3) & (stage < 5), expit(line + 1).round(5), np.nan)
    frame.loc[np.isin(number, [7 * step, 7 * step + 1]) & (frame["id"] % 3 == 0), "risk"] = None
    return frame


def without_its_finding(incident):
    """Regular runs find a faulty feed by the day, before its windows are mature."""
    if incident.kind == "bad_data":
        same = {key: getattr(incident, key) for key in ("kind", "segment", "since", "withdrawn")}
        return same | {"is_closed": bool(incident.closed)}
    return to_plain(incident, {"found_at"})


def record(site):
    recalibrations = [each.to_dict() for each in site.store.recalibrations().records]
    for each in recalibrations:
        each["approved_at"] = None
        each["changes"] = [{**change, "recorded_at": None} for change in each["changes"]]
    return {
        "history": history(site.config),
        # A shift is found only in the recent days, which a backfill does not replay.
        "incidents": [without_its_finding(x) for x in site.store.incidents() if x.kind != "shift"],
        "recalibrations": recalibrations,
        "compare": json.loads(site.command("compare", "CONFIG", "--json").stdout),
    }


@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "rows", "every", "recalibration"),
    [
        pytest.param(2, 500, 21, {"propose": "manual"}, id="half a year, every third week"),
        pytest.param(
            8,
            400,
            7,
            {"approval": "auto", "logged": "raw"},
            id="two years, every week",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_one_backfill_gives_the_record_of_regular_runs(site, step, rows, every, recalibration):
    site.load(life(step, rows))
    site.set(
        predictions={"version": "model", "challengers": ["next"]},
        outcomes={"delay": "7 days"},
        segments=["site"],
        reference={"from": START, "before": week(step + step // 2)},
        recalibration=recalibration,
    )
    end = week(13 * step + 1)
    for day in range((end - START).days % every + every, (end - START).days + 1, every):
        site.run(as_of=START + timedelta(days=day))
    regular = record(site)
    site.set(store=f"sqlite:///{site.folder}/backfill.db")
    site.run(as_of=end)

    assert_alike(record(site), regular)
    wholes = [each for each in regular["incidents"] if each["segment"].endswith("all")]
    assert {"v1 / all", "all", "v2 / all", "v3 / all"} == {each["segment"] for each in wholes}
    assert {each["kind"] for each in wholes} >= {"drift", "bad_data", "miscalibrated"}
    assert list(regular["compare"]["versions"]) == ["v1", "v2", "v3"]
