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

N_FIRST, N_CALLS, ROWS_A_CALL, N_TEST = 100_000, 15, 100, 10_000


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
    return table, rent + rng.normal(0, 80, n_rows)


def measure(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main() -> None:
    n_rows = N_FIRST + N_CALLS * ROWS_A_CALL
    table, rent = make_flats(n_rows + N_TEST)
    coded = table.astype({"kind": "category", "district": "category"})  # the trees take no text
    mistyped = np.arange(N_CALLS * ROWS_A_CALL).reshape(N_CALLS, -1)
    y, test_rent = rent[:n_rows].copy(), rent[n_rows:]
    y[mistyped] *= 3
    print(f"Rents of {N_FIRST:,} flats, from numbers, text and gaps as they come:\n")
    print(table[:4].round(1).assign(rent=rent[:4].round()).to_string(index=False))

    model = make_incremental_pipeline(AdditiveFeatures(), CSVRGRegressor(C=1))
    model.fit(table[:N_FIRST], y[:N_FIRST], sample_ids=range(N_FIRST))
    model.set_params(additivefeatures__pairs=rank_pairs(model).pairs[:2]).refit()
    print("\nPairs that act together:", ", ".join(map(" × ".join, model[0].pairs)))

    def add(rows: np.ndarray) -> None:
        model.partial_fit(table.iloc[rows], y[rows], sample_ids=rows)

    def delete(rows: np.ndarray) -> None:
        model.partial_unfit(sample_ids=rows)

    arriving = np.arange(N_FIRST, n_rows).reshape(N_CALLS, -1)
    held = np.arange(n_rows) < N_FIRST
    for title, call, batches in (
        ("New listings arrive", add, arriving),
        ("Listings with mistyped rents are deleted", delete, mistyped),
    ):
        seconds = np.median([measure(call, rows) for rows in batches])
        held[batches] = call is add
        rows = np.flatnonzero(held)
        fresh, trees = clone(model), HistGradientBoostingRegressor(random_state=0)
        print(f"\n{title}: {N_CALLS} calls of {ROWS_A_CALL}, to {len(rows):,} rows")
        print(f"{'':28}{'test error':>11}{'ms':>7}")
        for name, one, X in (
            ("The median call", model, table),
            ("Retraining the same model", fresh, table),
            ("Retraining boosted trees", trees, coded),
        ):
            spent = seconds if one is model else measure(one.fit, X.iloc[rows], y[rows])
            error = root_mean_squared_error(test_rent, one.predict(X[n_rows:]))
            print(f"  {name:26}{error:11.1f}{1000 * spent:7.0f}")
        print(f"  Proven: the objective is within {model.gap_bound_:.0e} of retraining's minimum.")


if __name__ == "__main__":
    main()
