"""The example that retrains a model, from drift to a closed incident, on a real server."""

import shutil
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from scipy.special import expit

from tests.live.server import background, eventually
from tests.site import stream, week

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "deployments"
CHANGE, FOUND, PROMOTED, END = 9, 12, 20, 25


def patients():
    """From the week `CHANGE` on, a new assay makes lactate mean far more than the model thinks."""
    frame, random = stream(END, 700)[["id", "at"]], np.random.default_rng(5)
    age, lactate = random.normal(size=(2, len(frame)))
    line = -1.8 + 0.8 * age + 0.5 * lactate
    truth = line + (frame["at"] >= pd.Timestamp(week(CHANGE))) * (0.7 + 0.7 * lactate)
    died = (random.random(len(frame)) < expit(truth)).astype(int)
    columns = {"age": age, "lactate": lactate, "risk": expit(line), "died": died}
    return frame.rename(columns={"at": "scored_at"}).assign(
        **columns, model_version="v1", challenger=np.nan
    )


def test_drift_starts_retraining_and_the_new_version_closes_the_incident(
    prefect_server, receiver, tmp_path
):
    server, frame, saved = prefect_server, patients(), tmp_path / "challenger.joblib"
    url = f"sqlite:///{tmp_path}/hospital.db"
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    variables = {"MODEL_DATABASE": url, "MODEL_TEAM_WEBHOOK": receiver.url()}
    config = shutil.copy(EXAMPLES / "retrain.yml", tmp_path)

    def during(first, end):
        days = pd.Timestamp(week(first)), pd.Timestamp(week(end))
        return frame[frame["scored_at"].between(*days, inclusive="left")]

    def load(rows):
        rows.drop(columns="died").to_sql("predictions", engine, index=False, if_exists="append")
        rows[["id", "died"]].to_sql("outcomes", engine, index=False, if_exists="append")

    def run(number):
        """The findings of a run at the start of a week."""
        told = len(receiver.got())
        done = server.command("run", config, "--as-of", week(number), **variables)
        assert done.returncode == 0, done.stderr
        return {(f["kind"], f["event"]): f for a in receiver.got()[told:] for f in a["findings"]}

    def ended(name):
        states = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
        return server.post(
            "flow_runs/filter", deployments={"name": {"any_": [name]}}, flow_runs=states
        )

    words = sys.executable, EXAMPLES / "retrain.py"
    log = tmp_path / "retrain.log"
    with background(*words, env=server.env | variables, log=log, cwd=tmp_path) as process:
        eventually(lambda: "polling" in log.read_text(), process)
        load(during(0, FOUND))
        incident = run(FOUND)["drift", "opened"]
        (job,) = eventually(lambda: ended("challenger"), process)
        assert job["state_type"] == "COMPLETED", log.read_text()
        change = job["parameters"]["alert"]["change"]
        assert change == {
            "incident": incident["id"],
            "version": "v1",
            "segment": "all",
            "indicator": incident["indicator"],
            "from": str(week(CHANGE)),
            "before": str(week(FOUND - 1)),
            "cause": incident["details"]["cause"],
        }

        load(during(FOUND, PROMOTED))
        daily = server.get("deployments/name/score-challenger/daily")
        server.post(f"deployments/{daily['id']}/create_flow_run")
        assert eventually(lambda: ended("daily"), process)[0]["state_type"] == "COMPLETED"

    better = run(PROMOTED)["challenger", "noted"]
    # It is never compared on the rows that it was trained on.
    assert better["rows"] == len(during(FOUND - 1, PROMOTED - 1))

    served = during(PROMOTED, END)
    risks = joblib.load(saved)[0].predict_proba(served[["age", "lactate"]])[:, 1]
    load(served.assign(risk=risks, model_version="v2"))
    news = run(END)
    assert news["drift", "closed"]["id"] == incident["id"]
    assert "replaced by v2" in news["drift", "closed"]["text"]
    assert news["version", "noted"]["is_mended"]
    assert not {("challenger", "noted"), ("drift", "opened"), ("no_data", "opened")} & news.keys()
    assert len(ended("challenger")) == 1
    assert eventually(lambda: server.events("mortality").count("model.compared") == 2)
