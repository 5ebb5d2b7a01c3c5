"""Kill runs at random points, and check that the next run ends as an undisturbed one does.

From the repository's root: python -m scripts.kill_runs [--kills 50] [--seed 0]

The kills are shared among stores in SQLite and in the servers that `.ci/databases` has started.
"""

import argparse
import os
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    import conftest  # noqa: F401  (keeps Prefect away from the developer's own profile)
    from tests.alerts.receivers import http_receiver
    from tests.faults.kills import kill_runs
    from tests.site import Site

    servers = [n for n in ("postgresql", "mariadb") if os.getenv(f"CALIBRATION_TEST_{n.upper()}")]
    databases = ["sqlite", *servers]
    for i, database in enumerate(databases):
        kills = len(range(i, options.kills, len(databases)))
        with tempfile.TemporaryDirectory() as folder, http_receiver() as receiver:
            site = Site(Path(folder), f"sqlite:///{folder}/source.db", None)
            for chosen, statements in kill_runs(site, receiver, database, kills, options.seed):
                print(f"{database}: recovered from statement {chosen} of {statements}", flush=True)
    print(f"All {options.kills} killed runs recovered, and no alert was lost.")


if __name__ == "__main__":
    main()
