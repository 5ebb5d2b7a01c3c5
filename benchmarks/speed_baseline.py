"""What a competent user would write instead: pandas, then statsmodels and scikit-learn.

python benchmarks/speed_baseline.py URL|FILE.csv [QUERY]
"""

import sys

import numpy as np
import pandas as pd
import statsmodels.api as sm
from patsy import dmatrix
from scipy.special import logit
from scipy.stats import chi2
from sklearn.metrics import brier_score_loss, roc_auc_score

JOIN = "SELECT scored_at, site, risk, outcome FROM predictions JOIN outcomes USING (id)"


def panel(outcome, risk):
    """Intercept, slope, Hosmer-Lemeshow, smooth curve, AUC and Brier."""
    x = logit(risk)

    def fit(design, **offset):
        return sm.Logit(outcome, design, check_rank=False, **offset).fit(disp=False)

    intercept = fit(np.ones(len(x)), offset=x).params[0]
    slope = fit(sm.add_constant(x)).params[1]
    smooth = fit(dmatrix("cr(x, df=5) - 1", {"x": x})).predict()
    deciles = pd.DataFrame({"observed": outcome, "expected": risk, "rows": 1})
    deciles = deciles.groupby(pd.qcut(risk, 10, labels=False, duplicates="drop")).sum()
    variance = deciles.expected * (1 - deciles.expected / deciles.rows)
    statistic = ((deciles.observed - deciles.expected) ** 2 / variance).sum()
    return {
        "citl": intercept,
        "slope": slope,
        "hl_p": chi2.sf(statistic, len(deciles)),
        "ici": np.abs(smooth - risk).mean(),
        "auc": roc_auc_score(outcome, risk),
        "brier": brier_score_loss(outcome, risk),
    }


def main(url, query=JOIN):
    if url.endswith(".csv"):
        rows = pd.read_csv(url)
        print(panel(rows.outcome.to_numpy(), rows.risk.to_numpy()))
        return
    rows = pd.read_sql(query, url, parse_dates=["scored_at"])
    rows["week"] = rows.scored_at.dt.to_period("W")
    results = [
        {"group": key, **panel(group.outcome.to_numpy(), group.risk.to_numpy())}
        for keys in ("week", ["week", "site"])
        for key, group in rows.groupby(keys)
    ]
    print(pd.DataFrame(results).to_csv(index=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
