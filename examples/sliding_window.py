"""Follow a relationship that drifts, by keeping only the newest rows."""

import numpy as np

from cfsm_sklearn import CSVRGRegressor

rng = np.random.default_rng(0)
models = {"window of 500": CSVRGRegressor(max_samples=500), "every row": CSVRGRegressor()}
errors: dict[str, list[float]] = {name: [] for name in models}
for day in range(60):
    X = rng.normal(size=(100, 2))
    y = X @ [np.cos(day / 20), np.sin(day / 20)] + 0.1 * rng.normal(size=100)
    for name, model in models.items():
        if day:  # score each day's rows before learning from them
            errors[name].append(np.mean((model.predict(X) - y) ** 2))
        model.partial_fit(X, y)

for name, model in models.items():
    print(f"{name}: {model.n_samples_} rows held, mean squared error {np.mean(errors[name]):.3f}")
