"""Random sequences of calls, against a list of rows and a fresh scikit-learn solve."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from tests.helpers import reloaded, true_gap

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "error::sklearn.exceptions.ConvergenceWarning"
)


class Row(NamedTuple):
    x: tuple
    y: int
    weight: float
    id: int
    customer: str
    time: int


ROW = st.builds(
    Row,
    st.tuples(st.integers(-3, 3), st.sampled_from([0, 0.5, 40])),
    st.integers(0, 3),
    st.sampled_from([1, 1, 0, 0.25, 30]),
    st.integers(0, 6),
    st.sampled_from("abc"),
    st.integers(0, 12),
)
holds_rows = precondition(lambda self: self.rows)


class Classifier(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.model, self.rows, self.declared, self.current = self.make(), [], set(), True

    def make(self):
        return CSVRGClassifier(unknown_classes="add", random_state=0)

    @property
    def last(self):
        return self.model

    def features(self, X):
        return X

    def weights(self):
        return np.array([row.weight for row in self.rows])

    def check_rows(self):
        assert self.model.sample_ids_.tolist() == [row.id for row in self.rows]

    def ids_of(self, row):
        return [row.id]

    def goes_ahead(self, method, *args, **options):
        """The slips that are refused have a machine of their own, in ``tests/saving``."""
        try:
            getattr(self.model, method)(*args, **options)
        except ValueError as error:
            if not re.search("like a mistake|share it differ|both would go|so erase", str(error)):
                raise
            return False
        return True

    def called(self, rows):
        self.rows, self.current = rows[-(self.last.max_samples or len(rows)) :], True
        self.declared = self.declared if rows else set()

    @rule(rows=st.lists(ROW, min_size=1, max_size=8), declare=st.sampled_from([None, None, [4]]))
    def add(self, rows, declare):
        X, y, weight, ids, *_ = zip(*rows, strict=True)
        declare = declare if hasattr(self.last, "class_weight") else None
        self.model.partial_fit(np.array(X), np.array(y), declare, weight, sample_ids=ids)
        self.declared |= set(declare or ())
        self.called(self.rows + rows)

    @holds_rows
    @rule(data=st.data())
    def remove_by_value(self, data):
        x, y, *_ = data.draw(st.sampled_from(self.rows))
        newest = max(i for i, row in enumerate(self.rows) if row[:2] == (x, y))
        if not self.goes_ahead(
            "partial_unfit", [x], [y], sample_ids=self.ids_of(self.rows[newest])
        ):
            return
        self.called(self.rows[:newest] + self.rows[newest + 1 :])

    @rule(one=st.integers(0, 6))
    def remove_by_id(self, one):
        self.model.partial_unfit(sample_ids=[one], missing="ignore")
        self.called([row for row in self.rows if row.id != one])

    @rule(
        params=st.sampled_from(
            [
                *({"max_samples": size} for size in (None, 5, 12)),
                *({"alpha": alpha} for alpha in (1e-3, 1)),
                *({"fit_intercept": flag} for flag in (True, False)),
                *({"forget": mode} for mode in ("descend", "retrain")),
                *({"class_weight": weights} for weights in (None, "balanced", {1: 0, 2: 3})),
            ]
        )
    )
    def set_params(self, params):
        if params.keys() <= self.last.get_params().keys():
            self.last.set_params(**params)
            self.current = False

    @rule()
    def pickle(self):
        self.model = reloaded(self.model)

    @holds_rows
    @rule(bad=st.sampled_from([([[np.inf, 0]], [0]), ([[0, 0, 0]], [0]), ([[0, 0]], [0, 1])]))
    def bad_calls(self, bad):
        held = self.model.held_rows()
        options = {} if held.timestamps is None else {"timestamps": held.timestamps.max()}
        options["sample_ids"] = self.ids_of(self.rows[0])
        with pytest.raises(ValueError, match=r"infinity|features|shape|inconsistent"):
            self.model.partial_fit(*bad, **options)
        with pytest.raises(ValueError, match="not held"):
            self.model.partial_unfit([self.rows[0][0], (9, 9)], [self.rows[0][1], 0])

    @invariant()
    def agrees_with_the_list(self):
        assert hasattr(self.model, "n_samples_") == bool(self.rows)
        if not self.rows:
            return
        self.check_rows()
        X, y, *_ = (np.array(part) for part in zip(*self.rows, strict=True))
        weight = self.weights()
        if hasattr(self.last, "class_weight"):
            assert self.model.classes_.tolist() == sorted({*y, *self.declared})
        by_class = getattr(self.last, "class_weight", None) or {}
        if by_class == "balanced":
            by_class = {c: 1 / (weight[y == c].sum() or 1) for c in y}
        weight = weight * [by_class.get(label, 1) for label in y]
        if self.current and len(set(y[weight > 0])) > 1:
            assert true_gap(self.last, self.features(X), y, weight) <= 1e-4


class Regressor(Classifier):
    def make(self):
        return CSVRGRegressor(random_state=0)


class Pipeline(Classifier):
    def make(self):
        return make_incremental_pipeline(StandardScaler(), super().make())

    @property
    def last(self):
        return self.model[-1]

    def features(self, X):
        assert np.allclose(self.model[0].mean_, X.mean(axis=0))
        return self.model[0].transform(X)

    @precondition(lambda self: self.rows and self.current)
    @rule()
    def refit(self):
        assert np.allclose(
            self.model.refit()[0].mean_, np.mean([row[0] for row in self.rows], axis=0)
        )


class Dated(Classifier):
    """Each row has a time and two ids."""

    def ids_of(self, row):
        return {"order": [row.id], "customer": [row.customer]}

    def young(self, rows, now=None):
        now = max([row.time for row in rows], default=0) if now is None else now
        return [row for row in rows if now - row.time <= (self.last.max_age or np.inf)]

    def called(self, rows):
        super().called(self.young(rows))

    def weights(self):
        ages = max(row.time for row in self.rows) - np.array([row.time for row in self.rows])
        return super().weights() * 0.5 ** (ages / (self.last.half_life or np.inf))

    def held(self):
        held = self.model.held_rows()
        columns = held.y, held.sample_weight, *held.sample_ids.values(), held.timestamps
        return list(map(Row, map(tuple, held.X.tolist()), *(one.tolist() for one in columns)))

    def check_rows(self):
        assert self.held() == self.rows

    def after_skipping(self, rows):
        """A held row stands in for the new ones with its id, unless this very call expires it."""
        held = self.rows
        for _ in range(len(held) + 1):
            ids = {row.id for row in held}
            now = max(row.time for row in self.rows + [one for one in rows if one.id not in ids])
            held = self.young(held, now)
        limit = self.last.max_samples or 10**6
        counted = [row for row in rows if row.id in ids or self.young([row], now)][-limit:]
        entering, spared = (
            [row for row in counted if row.id not in ids],
            {row.id for row in counted},
        )
        newest = {row.id: place for place, row in enumerate(held) if row.id in spared}
        others = [place for place in range(len(held)) if place not in newest.values()]
        evicted = others[: max(len(held) + len(entering) - limit, 0)]
        return [row for place, row in enumerate(held) if place not in evicted] + entering

    @rule(
        rows=st.lists(ROW, min_size=1, max_size=8),
        if_held=st.sampled_from(["add", "skip", "replace"]),
    )
    def add(self, rows, if_held):
        X, y, weight, ids, customers, times = zip(*rows, strict=True)
        options = {"sample_ids": {"order": ids, "customer": customers}, "timestamps": times}
        for is_repeat in (False, True)[: 1 + (if_held != "add")]:
            if not self.goes_ahead("partial_fit", X, y, None, weight, if_held=if_held, **options):
                return
            if is_repeat:
                assert sorted(self.held()) == sorted(self.rows)
                self.rows = self.held()
            elif if_held == "skip":
                self.called(self.after_skipping(rows))
            else:
                self.called([r for r in self.rows if if_held == "add" or r.id not in ids] + rows)
            self.check_rows()

    @rule(
        ids=st.fixed_dictionaries(
            {},
            optional={"order": st.sets(st.integers(0, 6), min_size=1), "customer": st.just({"a"})},
        ),
        before=st.none() | st.integers(0, 13),
    )
    def remove_by_id(self, ids, before):
        def matches(row):
            own = {"order": row.id, "customer": row.customer}
            return all(own[name] in ids[name] for name in ids) and row.time < limit

        if ids or before is not None:
            limit = np.inf if before is None else before
            options = {"sample_ids": ids or None, "before": before, "missing": "ignore"}
            if self.goes_ahead("partial_unfit", **options):
                self.called([row for row in self.rows if not matches(row)])

    @rule(max_age=st.sampled_from([None, 4, 9]), half_life=st.sampled_from([None, 0.5, 3]))
    def set_spans(self, max_age, half_life):
        self.last.set_params(max_age=max_age, half_life=half_life)
        self.current = False


class DatedRegressor(Dated, Regressor):
    pass


class DatedPipeline(Dated, Pipeline):
    pass


MACHINES = Classifier, Regressor, Pipeline, Dated, DatedRegressor, DatedPipeline
TestClassifier, TestRegressor, TestPipeline, TestDated, TestDatedRegressor, TestDatedPipeline = (
    machine.TestCase for machine in MACHINES
)
for machine in MACHINES:
    machine.TestCase.settings = settings(max_examples=30, stateful_step_count=30)
