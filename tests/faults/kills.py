"""Killing first runs at random points, for the tests and for scripts/kill_runs.py."""

import random
import signal
from functools import partial

from tests.conftest import new_database
from tests.faults.processes import Run, completed, kill_at, results, set_up


def kill_runs(site, receiver, database, kills, seed):
    """Yields where each run was killed, once the next has ended as an undisturbed one does."""
    set_up(site, receiver)
    with new_database(database, site.folder) as store:
        site.set(store=store)
        statements, expected = completed(site), results(site, receiver)
    assert ("drift all", "opened") in expected["findings"]
    chance = random.Random(seed)
    for i in range(kills):
        # One kill in each equal part of the run.
        chosen = int((i + chance.random()) / kills * (statements - 1))
        with new_database(database, site.folder) as store:
            site.set(store=store)
            code, _ = Run(site, partial(kill_at, chosen, chance.uniform(0, 0.005))).end()
            assert code == -signal.SIGKILL
            completed(site)
            assert results(site, receiver) == expected, f"killed at statement {chosen}"
        yield chosen, statements
