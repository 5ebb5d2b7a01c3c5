import pytest

from benchmarks import kinds


@pytest.mark.parametrize(
    "truth", [kinds.Claims("Costs", "log-normal"), kinds.Labels("Classes", 3, case_mix=True)]
)
def test_a_calm_year_seldom_raises_an_alarm(truth):
    assert kinds.false_alarms(truth, 2000, runs=20, seed=0) <= 0.1


@pytest.mark.parametrize(
    "truth", [kinds.Claims("A rise", "gamma", 1.15), kinds.Labels("One class", shift=0.5)]
)
def test_a_uniform_change_is_one_incident_about_the_intercept(truth):
    for rng in kinds.runs_of(truth.name, 20_000, runs=4, seed=0):
        (incident,) = kinds.incidents(truth.cases(20_000, rng))
        assert (incident.kind, incident.indicator) == ("drift", "level")
