"""Price flats from a raw table as accurately as boosted trees, while rows come and go."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error

from cfsm_sklearn import CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.inspection import rank_pairs
from cfsm_sklearn.preprocessing import AdditiveFeatures

N_FIRST, N_CALLS, ROWS_A_CALL, N_TEST = 30_000, 5, 100, 10_000


def make_flats(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Generate listings with a heavy tail, gaps and categories, and their rents."""
    rng = np.random.default_rng(0)
    district, kind = rng.integers(30, size=n_rows), rng.choice(["old", "new", "loft"], n_rows)
    area, km = rng.lognormal(4, 0.4, n_rows), rng.gamma(2, 3, n_rows)
    floor, built = rng.integers(0, 12, n_rows), rng.integers(1880, 2024, n_rows)
    rent = 60 * area**0.6 * (0.8 + np.exp(-km / 4)) + 90 * np.sin(district)
    rent += 120 * np.cos((built - 1900) / 20) + floor * np.where(kind == "old", -15, 20)
    columns = {"area": area, "km": km, "floor": floor, "built": built, "kind": kind}
    table = pd.DataFrame(columns | {"district": [f"district {one}" for one in district]})
    table["built"] = table["built"].mask(rng.random(n_rows) < 0.1)
    table = table.astype({"kind": "category", "district": "category"})
    return table, rent + rng.normal(0, 80, n_rows)


def measure(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def main() -> None:
    n_rows = N_FIRST + N_CALLS * ROWS_A_CALL
    table, rent = make_flats(n_rows + N_TEST)
    test, test_rent, y = table[n_rows:], rent[n_rows:], rent[:n_rows].copy()
    mistyped = np.arange(N_CALLS * ROWS_A_CALL).reshape(N_CALLS, -1)
    y[mistyped] *= 3

    model = make_incremental_pipeline(AdditiveFeatures(), CSVRGRegressor(C=1))
    model.fit(table[:N_FIRST], y[:N_FIRST], sample_ids=range(N_FIRST))
    model.set_params(additivefeatures__pairs=rank_pairs(model).pairs[:5]).refit()
    # A first removal and addition compile the solver's loops, and count the rows held.
    last = [N_FIRST - 1]
    model.partial_unfit(sample_ids=last).partial_fit(table.iloc[last], y[last], sample_ids=last)

    arriving = np.arange(N_FIRST, n_rows).reshape(N_CALLS, -1)
    trees, held = HistGradientBoostingRegressor(random_state=0), np.arange(n_rows) < N_FIRST
    phases = {"New listings arrive": arriving, "Listings with mistyped rents are deleted": mistyped}
    for title, calls in phases.items():
        seconds = 0.0
        for rows in calls:
            held[rows] = calls is arriving
            if calls is arriving:
                seconds += measure(model.partial_fit, table.iloc[rows], y[rows], sample_ids=rows)
            else:
                seconds += measure(model.partial_unfit, sample_ids=rows)
        fresh, rows = clone(model), (table[:n_rows][held], y[held])
        lines = [
            ("One call", model, seconds / N_CALLS),
            ("Retraining the same model", fresh, measure(fresh.fit, *rows)),
            ("Retraining boosted trees", trees, measure(trees.fit, *rows)),
        ]
        print(f"\n{title}: {N_CALLS} calls of {ROWS_A_CALL}, to {held.sum():,} rows")
        print(f"{'':28}{'test error':>11}{'ms':>7}")
        for name, fitted, spent in lines:
            error = root_mean_squared_error(test_rent, fitted.predict(test))
            print(f"  {name:26}{error:11.1f}{1000 * spent:7.0f}")
        print(f"  Proven: the objective is within {model.gap_bound_:.0e} of retraining's minimum.")


if __name__ == "__main__":
    main()
