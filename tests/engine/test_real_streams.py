"""Real streams through a whole run, whose quality checks must cope with seasons and gaps."""

from datetime import date

import pandas as pd
import pytest

from tests.real_data import real_data


def run_on(site, name, first, before, until):
    columns = {"predicted_at": "at", "prediction": "risk", "outcome": "died"}
    frame = pd.read_csv(real_data(f"{name}_stream.csv.gz"), usecols=list(columns))
    site.write("scores", frame.rename(columns=columns))
    site.set(predictions={"id": None}, outcomes={"table": None}, window="month", until=until)
    site.set(reference={"from": date(first, 1, 1), "before": date(before, 1, 1)})
    return site.run()


@pytest.mark.long
def test_nine_years_of_bird_strikes_open_nothing(site):
    status = run_on(site, "birdstrikes", 1994, 1996, date(2002, 8, 1))
    assert (site.store.incidents(), status.recalibrations.records) == ([], [])
    assert "seasonal swing" in site.command("status", "CONFIG").output


@pytest.mark.long
def test_a_new_species_of_rodent_is_drift_by_2000(site):
    status = run_on(site, "rodents", 1990, 1996, date(2000, 1, 1))
    (incident,) = [each for each in status.open_incidents if each.kind == "drift"]
    assert incident.opened.year >= 1997
    assert incident.evidence.observed < incident.evidence.predicted
