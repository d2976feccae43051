"""Take a dated table through tuning, a year's backtest with its plot, and prediction intervals."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.metrics import mean_absolute_error
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.inspection import alpha_path, prediction_interval
from cfsm_sklearn.model_selection import cross_val_predict, cross_validate


def make_deliveries(n_rows: int = 9000) -> pd.DataFrame:
    """Make up two years of deliveries. Long trips get slower in the second spring."""
    rng = np.random.default_rng(0)
    days = np.sort(rng.integers(730, size=n_rows))
    zones, km = rng.integers(30, size=n_rows), rng.uniform(1, 15, n_rows)
    mean = np.exp(2.5 + rng.normal(0, 0.2, 30)[zones] + km * np.where(days < 450, 0.06, 0.09))
    return pd.DataFrame(
        {
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "zone": [f"zone {zone}" for zone in zones],
            "km": km,
            "minutes": rng.gamma(25, mean / 25),
        }
    )


def split_weekly(dates: pd.Series, start: str, end: str) -> list[tuple[pd.Series, pd.Series]]:
    """Test each week on a model of all the rows before it."""
    weeks = pd.date_range(start, end, freq="7D")
    return [(dates < day, dates.between(day, day + pd.Timedelta("6D"))) for day in weeks]


def main(plot_path: str = "backtest.png") -> None:
    table = make_deliveries()
    X, y, dates = table[["zone", "km"]], table["minutes"], table["date"]
    features = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["zone"]), (StandardScaler(), ["km"])
    )
    model = make_incremental_pipeline(features, CSVRGRegressor(loss="gamma", max_age="120D"))

    # Tune on the first year only, so that the backtest is a fair test.
    first = dates < "2025"
    model.fit(X[first], y[first], timestamps=dates[first])
    model.set_params(csvrgregressor__alpha=alpha_path(model).best_alpha).refit()
    print(f"alpha: {model[-1].alpha:.2g}")

    # Backtest the second year: one fit, and then one small update a week.
    weeks, params = split_weekly(dates, "2025-01-01", "2025-12-10"), {"timestamps": dates}
    scores = cross_validate(model, X, y, cv=weeks, params=params, scoring="neg_mean_absolute_error")
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    axes.plot([dates[test].min() for _, test in weeks], -scores["test_score"], ".-")
    axes.set(ylabel="mean absolute error, minutes", title="A weekly backtest, on a 120-day window")
    figure.savefig(plot_path)
    predicted = cross_val_predict(model, X, y, cv=weeks, params=params)
    tested = ~np.isnan(predicted)
    print(f"error over the year: {mean_absolute_error(y[tested], predicted[tested]):.1f} minutes")

    # Bring the model up to December, and give that month's deliveries a range each.
    past, new = ~first & (dates < "2025-12"), dates >= "2025-12"
    model.partial_fit(X[past], y[past], timestamps=dates[past])
    ranges = prediction_interval(model, X[new], level=0.9)
    print(ranges)
    print(f"covered: {y[new].between(ranges.lower, ranges.upper).mean():.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
