"""Meta-learning on a table: one task for each shop, and then a new shop from six days of sales."""

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from cfsm_sklearn import OnlineMetaRegressor

rng = np.random.default_rng(0)
FEATURES = ["price", "warmth", "footfall"]


def shop(name: int, n_days: int = 30) -> pd.DataFrame:
    """Made-up sales. The shops share the curve's shape, and differ in level and in price effect."""
    days = pd.DataFrame(rng.normal(size=(n_days, 3)), columns=FEATURES)
    shared = np.tanh(2 * days["footfall"]) - 0.5 * days["warmth"].abs()
    own = rng.normal(0, 0.7) - rng.uniform(0, 1) * days["price"]
    return days.assign(shop=name, sales=shared + own + rng.normal(0, 0.1, n_days))


table = pd.concat([shop(name) for name in range(500)])
meta = OnlineMetaRegressor(random_state=0).fit(table[FEATURES], table["sales"], tasks=table["shop"])
pooled = Ridge().fit(table[FEATURES], table["sales"])

errors: dict[str, list[float]] = {"adapted": [], "its own ridge": [], "one ridge for all": []}
for name in range(500, 530):
    days = shop(name)
    first, later = (days[FEATURES][:6], days["sales"][:6]), days[6:]
    models = meta.adapt(*first), Ridge().fit(*first), pooled
    for found, model in zip(errors.values(), models, strict=True):
        found.append(np.mean((model.predict(later[FEATURES]) - later["sales"]) ** 2))

for method, found in errors.items():
    print(f"{method}: mean squared error {np.mean(found):.2f}")
