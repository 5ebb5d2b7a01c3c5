"""A busy day's scores are grouped on a coarse grid, which hardly moves what is made of them."""

import pytest

from prefect_calibration.sources import survey
from tests.site import stream, week


@pytest.mark.long
@pytest.mark.parametrize("digits", [1, 5])
def test_the_grid_gives_the_counts_and_the_psi_of_exact_values(any_site, monkeypatch, digits):
    frame = stream(6, 2100)
    frame.loc[frame["at"] >= str(week(5)), "risk"] **= 0.6
    frame.loc[frame.index % 500 == 0, "risk"] = None
    any_site.load(frame.assign(risk=frame.risk.round(digits)))
    any_site.set(segments=["site"], outcomes={"delay": "14 days"})
    exact = any_site.run(as_of=week(6)).recent
    monkeypatch.setattr(survey, "ROUGH_LIMIT", 100)
    any_site.set(name="rough")
    rough = any_site.run(as_of=week(6)).recent
    assert exact.segments[0].psi > 0.25
    for one, other in zip(exact.segments, rough.segments, strict=True):
        assert (other.segment, other.rows, other.bad_rows) == (one.segment, one.rows, one.bad_rows)
        assert other.psi == pytest.approx(one.psi, rel=1e-9 if digits == 1 else 0.05)
