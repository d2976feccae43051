"""What a call that changes 100 rows costs with 100,000 rows held, and with a million.

Each stream turns over a fifth of the rows held, so its mean includes building the indexes and
packing the buffers. Every stream ends with a check against an independent solver.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.linear.oracle import Oracle
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier

CHANGED, N_FEATURES, TURNOVER = 100, 20, 0.2
#: Each customer's orders, which are spread over all the rows.
ORDERS = 10
#: Half-lives, as a share of the time that the first rows span.
HALF_LIVES = (1, 0.1, 0.03, 0.01)


class Orders:
    """One a second, and some a few minutes late. The first ``size`` are held at the start."""

    def __init__(self, size: int) -> None:
        rng, count = np.random.default_rng(0), int(size * (1 + TURNOVER))
        self.size, self.n_calls = size, (count - size) // CHANGED
        self.X = rng.normal(size=(count, N_FEATURES))
        self.y = self.X @ rng.normal(size=N_FEATURES) / 3 + rng.logistic(size=count) > 0
        self.seconds = np.arange(count) - rng.exponential(60, count).astype(int)
        self.times = np.datetime64("2024-01-01T00:00:00") + self.seconds
        self.customers = np.array([f"customer-{i}" for i in range(size // ORDERS)], object)
        self.owner = self.customers[rng.permutation(count) % len(self.customers)]
        self.shuffled = rng.permutation(size)

    def columns(self, rows: np.ndarray) -> dict[str, Any]:
        ids = {"order": rows, "customer": self.owner[rows]}
        given = {"X": self.X[rows], "y": self.y[rows], "timestamps": self.times[rows]}
        return given | {"sample_ids": ids}

    def new(self, call: int) -> dict[str, Any]:
        return self.columns(self.size + call * CHANGED + np.arange(CHANGED))

    def scattered(self, call: int) -> np.ndarray:
        return self.shuffled[call * CHANGED : (call + 1) * CHANGED]

    def corrected(self, call: int) -> dict[str, Any]:
        columns = self.columns(self.scattered(call))
        return columns | {"y": columns["y"] ^ (np.arange(CHANGED) == 0), "if_held": "replace"}

    def by_order(self, call: int) -> dict[str, Any]:
        return {"sample_ids": {"order": self.scattered(call)}}

    def by_customer(self, call: int) -> dict[str, Any]:
        names = self.customers[call * CHANGED // ORDERS : (call + 1) * CHANGED // ORDERS]
        return {"sample_ids": {"customer": names}, "missing": "ignore"}

    def by_time(self, call: int) -> dict[str, Any]:
        return {"before": self.times.min() + (call + 1) * CHANGED}


class Stream:
    """A model, and the calls that it is to get."""

    def __init__(
        self, orders: Orders, call: Callable[[int], dict[str, Any]], **params: Any
    ) -> None:
        self.model = CSVRGClassifier(random_state=0, **params)
        self.model.fit(**orders.columns(np.arange(orders.size)))
        self.call = call

    def timed(self, number: int) -> float:
        given = self.call(number)
        start = time.perf_counter()
        (self.model.partial_fit if "X" in given else self.model.partial_unfit)(**given)
        return time.perf_counter() - start

    def check(self) -> None:
        model, held, weight = self.model, self.model.held_rows(), None
        if model.half_life is not None:
            weight = 0.5 ** ((held.timestamps.max() - held.timestamps) / model.half_life)
        gap = Oracle(held.X, held.y, classify=True, weight=weight).gap(model)
        if gap > model.tol:
            raise SystemExit(f"The true gap is {gap:.1e}, which is above tol.")


def milliseconds(orders: Orders, streams: dict[str, Stream]) -> dict[str, np.ndarray]:
    """Of each call. The streams take turns, so that a slow spell of the machine hits them alike."""
    taken: dict[str, list[float]] = {name: [] for name in streams}
    for turn in np.array_split(range(orders.n_calls), 20):
        for name, stream in streams.items():
            taken[name] += map(stream.timed, turn.tolist())
    for stream in streams.values():
        stream.check()
    return {name: 1000 * np.array(seconds) for name, seconds in taken.items()}


def changes(orders: Orders) -> dict[str, str]:
    window = np.timedelta64(orders.size, "s")
    streams = {
        "Add": Stream(orders, orders.new),
        "Add, and expire by `max_age`": Stream(orders, orders.new, max_age=window),
        "Replace": Stream(orders, orders.corrected),
        "Remove by order, an integer": Stream(orders, orders.by_order),
        "Remove by customer, a string": Stream(orders, orders.by_customer),
        "Remove with `before=`": Stream(orders, orders.by_time),
    }
    return {
        name: f"{np.median(taken):.2f} / {taken.mean():.2f} / {taken.max():.0f}"
        for name, taken in milliseconds(orders, streams).items()
    }


def decay(orders: Orders) -> dict[str, str]:
    streams = {"plain": Stream(orders, orders.new)}
    for share in HALF_LIVES:
        half_life = np.timedelta64(int(share * orders.size), "s")
        streams[f"{share:g}"] = Stream(orders, orders.new, half_life=half_life)
    taken = milliseconds(orders, streams)
    plain = taken.pop("plain").sum()
    return {name: f"{one.sum() / plain:.2f}" for name, one in taken.items()}


PARTS = {
    "changes": (changes, "Median / mean / slowest call, ms"),
    "decay": (decay, "Time over that with no decay, by `half_life` over the rows' span"),
}


def main(argv: list[str] | None = None) -> int:
    parser = arguments(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args(argv)
    changes(Orders(2000))  # so that no stream pays for loading compiled code
    for work, title in map(PARTS.get, options.parts):
        columns = [work(Orders(size)) for size in options.sizes]
        lines = ([name, *(column[name] for column in columns)] for name in columns[0])
        print(table([title, *(f"{size:,} held" for size in options.sizes)], lines), end="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
