"""Meta-learning on a table: one task for each shop, and then a new shop from six days of sales."""

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor

from cfsm_sklearn import OnlineMetaRegressor

rng = np.random.default_rng(0)
FEATURES = ["price", "warmth", "footfall"]


def shop(name: int, n_days: int = 30) -> pd.DataFrame:
    """Made-up sales. The shops share the curve's shape, and differ in level and in price effect."""
    days = pd.DataFrame(rng.normal(size=(n_days, 3)), columns=FEATURES)
    shared = np.tanh(2 * days["footfall"]) - 0.5 * days["warmth"].abs()
    own = rng.normal(0, 0.7) - rng.uniform(0, 1) * days["price"]
    return days.assign(shop=name, sales=shared + own + rng.normal(0, 0.1, n_days))


table = pd.concat([shop(name) for name in range(50)])
X, y = table[FEATURES], table["sales"]
meta = OnlineMetaRegressor(max_epochs=8, random_state=0).fit(X, y, tasks=table["shop"])
pooled = MLPRegressor(learning_rate_init=3e-3, random_state=0).fit(X, y)

errors: dict[str, list[float]] = {"adapted": [], "one network for all": [], "and a ridge": []}
for name in range(50, 80):
    days = shop(name)
    X, y = days[FEATURES], days["sales"]
    adapted, shared = meta.adapt(X[:6], y[:6]).predict(X), pooled.predict(X)
    corrected = shared + Ridge().fit(X[:6], (y - shared)[:6]).predict(X)
    for found, predicted in zip(errors.values(), (adapted, shared, corrected), strict=True):
        found.append(np.mean((predicted - y)[6:] ** 2))

for method, found in errors.items():
    print(f"{method}: mean squared error {np.mean(found):.3f}")
