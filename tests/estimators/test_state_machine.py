"""Random sequences of calls, against a list of rows and a fresh scikit-learn solve."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from tests.helpers import reloaded, true_gap

ROW = st.tuples(
    st.tuples(st.integers(-3, 3), st.sampled_from([0, 0.5, 40])),
    st.integers(0, 3),
    st.sampled_from([1, 1, 0, 0.25, 30]),
    st.integers(0, 6),
)
holds_rows = precondition(lambda self: self.rows)


class Classifier(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.model, self.rows, self.declared, self.current = self.make(), [], set(), True

    def make(self):
        return CSVRGClassifier(random_state=0)

    @property
    def last(self):
        return self.model

    def features(self, X):
        return X

    def called(self, rows):
        self.rows, self.current = rows[-(self.last.max_samples or len(rows)) :], True
        self.declared = self.declared if rows else set()

    @rule(rows=st.lists(ROW, min_size=1, max_size=8), declare=st.sampled_from([None, None, [4]]))
    def add(self, rows, declare):
        X, y, weight, ids = zip(*rows, strict=True)
        declare = declare if hasattr(self.last, "class_weight") else None
        self.model.partial_fit(np.array(X), np.array(y), declare, weight, sample_ids=ids)
        self.declared |= set(declare or ())
        self.called(self.rows + rows)

    @holds_rows
    @rule(data=st.data())
    def remove_by_value(self, data):
        x, y, *_ = data.draw(st.sampled_from(self.rows))
        self.model.partial_unfit([x], [y])
        newest = max(i for i, row in enumerate(self.rows) if row[:2] == (x, y))
        self.called(self.rows[:newest] + self.rows[newest + 1 :])

    @rule(one=st.integers(0, 6))
    def remove_by_id(self, one):
        self.model.partial_unfit(sample_ids=[one], missing="ignore")
        if any(row[3] == one for row in self.rows):
            self.called([row for row in self.rows if row[3] != one])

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
        with pytest.raises(ValueError, match=r"infinity|features|shape|inconsistent"):
            self.model.partial_fit(*bad)
        with pytest.raises(ValueError, match="not held"):
            self.model.partial_unfit([self.rows[0][0], (9, 9)], [self.rows[0][1], 0])

    @invariant()
    def agrees_with_the_list(self):
        assert hasattr(self.model, "n_samples_") == bool(self.rows)
        if not self.rows:
            return
        X, y, weight, ids = (np.array(part) for part in zip(*self.rows, strict=True))
        assert self.model.sample_ids_.tolist() == ids.tolist()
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
        return self.model[0].transform(X)

    @precondition(lambda self: self.rows and self.current)
    @rule()
    def refit(self):
        assert np.allclose(
            self.model.refit()[0].mean_, np.mean([row[0] for row in self.rows], axis=0)
        )


TestClassifier, TestRegressor, TestPipeline = (
    m.TestCase for m in (Classifier, Regressor, Pipeline)
)
TestClassifier.settings = TestRegressor.settings = TestPipeline.settings = settings(
    max_examples=30, stateful_step_count=30
)
