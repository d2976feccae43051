"""Count the package's Python calls, and the files that they enter, when one row is added."""

from __future__ import annotations

import sys
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

import cfsm_sklearn
from benchmarks.pipelines.streams import adult
from benchmarks.reporting import arguments, table

PACKAGE = str(Path(cfsm_sklearn.__file__).parent)
N_HELD, N_CALLS = 20_000, 100


def count_calls(model: Any, X: Any, y: np.ndarray) -> list[str]:
    """Give the medians over some calls, since a few of them make a pass over the rows."""
    files: list[str] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            files.append(frame.f_code.co_filename)

    counts = []
    model.fit(X[:N_HELD], y[:N_HELD])
    for row in range(N_HELD, N_HELD + N_CALLS):
        files.clear()
        new = X[row : row + 1], y[row : row + 1]
        sys.setprofile(note)
        model.partial_fit(*new)
        sys.setprofile(None)
        counts.append((len(files), len(set(files))))
    return [f"{count:.0f}" for count in np.median(counts, axis=0)]


def main(argv: list[str] | None = None) -> None:
    stream, rng = adult(arguments(__doc__).parse_args(argv).data), np.random.default_rng(0)
    order = rng.permutation(len(stream.y))
    X = rng.normal(size=(N_HELD + N_CALLS, 20))
    y = (X[:, 0] + rng.normal(size=len(X)) > 0).astype(int)
    lines = [
        ["An estimator, 20 features", *count_calls(cfsm_sklearn.CSVRGClassifier(), X, y)],
        ["Adult's pipeline", *count_calls(stream.model(), stream.X.iloc[order], stream.y[order])],
    ]
    print(table(["One row into", "Python calls", "Files"], lines))


if __name__ == "__main__":
    main()
