"""Stream handwritten digits, add a class late, and take mislabelled rows out again."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from cfsm_sklearn import CSVRGClassifier

ALPHA = 1e-3
ROWS_A_CALL = 10


def main() -> None:
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, test_size=0.25, random_state=0)
    bad = np.flatnonzero(y == 3)[:80]
    y[bad] = 8
    phases = [
        ("Digits 0 to 8 arrive, with 80 threes labelled as eights", np.flatnonzero(y < 9), True),
        ("The digit 9 arrives", np.flatnonzero(y == 9), True),
        ("The mislabelled rows are removed", bad, False),
    ]
    model = CSVRGClassifier(alpha=ALPHA, random_state=0)
    retrained = LogisticRegression(max_iter=1000)
    online = SGDClassifier(loss="log_loss", alpha=ALPHA, random_state=0)
    models = {"CSVRGClassifier": model, "retraining": retrained, "SGDClassifier": online}
    held = np.zeros(len(y), bool)

    def objective(fitted: LogisticRegression) -> float:
        loss = log_loss(y[held], fitted.predict_proba(X[held]), labels=fitted.classes_)
        return loss + ALPHA / 2 * np.sum(fitted.coef_**2)

    for title, rows, adding in phases:
        seconds = np.zeros(3)
        calls = np.array_split(rows, len(rows) // ROWS_A_CALL)
        for call in calls:
            held[call] = adding
            retrained.set_params(C=1 / (ALPHA * held.sum()))
            seconds += [
                timed(model.partial_fit if adding else model.partial_unfit, X[call], y[call]),
                timed(retrained.fit, X[held], y[held]),
                timed(online.partial_fit, X[call], y[call], np.arange(10)) if adding else 0,
            ]
        exact = LogisticRegression(C=retrained.C, solver="newton-cholesky", tol=1e-10)
        minimum = objective(exact.fit(X[held], y[held]))
        print(f"\n{title} ({len(calls)} calls)\n{'':18}{'accuracy':>9}{'gap':>10}{'seconds':>9}")
        for (name, fitted), spent in zip(models.items(), seconds, strict=True):
            score, gap = fitted.score(X_test, y_test), objective(fitted) - minimum
            cost = f"{spent:9.2f}" if spent else "  cannot remove rows"
            print(f"  {name:16}{score:9.1%}{gap:10.1e}{cost}")
    print(
        "\nThe gap is how far a model's training objective is above its minimum on the rows held."
    )


def timed(method: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    method(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    with threadpool_limits(1):  # on data this small, threads only slow all three down
        main()
