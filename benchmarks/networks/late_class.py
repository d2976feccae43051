"""Fine-tune MiniLM on 320 news titles, of which one class comes last, beside one ``fit``."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.networks.continual_data import load
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import BertClassifier

CLASSES = ("World", "Sports", "Business", "Science")
PARAMS = {"module__name": "sentence-transformers/all-MiniLM-L6-v2", "module__max_length": 16}
N_EACH, N_TEST = 80, 400


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("late", nargs="*", default=list(CLASSES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    texts, y = load("ag_news", options.data, "test")
    X = np.array([text.partition(". ")[0] for text in texts], object)
    test, rest = np.split(np.random.default_rng(options.seed).permutation(len(y)), [N_TEST])
    train = rest[np.sort(np.concatenate([np.flatnonzero(y[rest] == k)[:N_EACH] for k in range(4)]))]

    def make_model() -> Any:
        return CSVRGClassifier(BertClassifier, **PARAMS, random_state=options.seed)

    fitted, lines = make_model().fit(X[train], y[train]), []
    by_fit = fitted.predict(X[test]) == y[test]
    for name in options.late:
        late, model = CLASSES.index(name), make_model()
        for rows in (*np.split(train[y[train] != late], 3), train[y[train] == late]):
            model.partial_fit(X[rows], y[rows])
        by_stream, is_late = model.predict(X[test]) == y[test], y[test] == late
        shares = [by_fit[is_late], by_stream[is_late], by_fit, by_stream]
        work = f"{model.n_grad_evals_ / fitted.n_grad_evals_:.2f}"
        lines.append([name, *(f"{100 * right.mean():.0f}" for right in shares), work])
    header = ["Late class", "Its recall, `fit`", "Stream", "Accuracy, `fit`", "Stream", "Work"]
    print(table(header, lines))


if __name__ == "__main__":
    main()
