import numpy as np
import pandas as pd


def make_table(n_rows, seed=0):
    """Return a table with one column of each awkward kind, and a target with one interaction."""
    rng = np.random.default_rng(seed)
    start = np.datetime64("2024-01-01T00:00:00", "us")
    table = pd.DataFrame(
        {
            "tail": rng.lognormal(10, 3, n_rows),
            "signed": rng.normal(0, 1e-4, n_rows),
            "count": rng.poisson(2, n_rows) * (rng.random(n_rows) < 0.4),
            "flag": rng.random(n_rows) < 0.3,
            "gappy": np.where(rng.random(n_rows) < 0.1, np.nan, rng.uniform(-5, 50, n_rows)),
            "city": [f"city {code}" for code in rng.zipf(1.6, n_rows)],
            "when": start + rng.integers(0, 400 * 86_400, n_rows).astype("m8[s]"),
            "same": 7.0,
        }
    )
    y = np.sin(np.log(table["tail"]) / 2) + (table["count"] > 0) + table["gappy"].isna()
    y += 1e4 * table["signed"] * (2 * table["flag"] - 1) + (table["when"].dt.day_of_week >= 5)
    return table, y.to_numpy() + rng.normal(0, 0.1, n_rows)


def assert_same_features(first, second):
    assert first.shape == second.shape
    assert (first != second).nnz == 0
