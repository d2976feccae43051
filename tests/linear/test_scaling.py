"""What a pipeline asks of the linear model: a change of variables, and rewritten rows."""

import numpy as np
import pytest
from scipy import sparse

from benchmarks.linear.hard import targets
from benchmarks.linear.oracle import Oracle
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn._data.inputs import check_table
from cfsm_sklearn._data.targets import Values
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._model import Problem
from cfsm_sklearn._paper.stage import Settings, Stage
from cfsm_sklearn._rows import Change, MemoryRows
from cfsm_sklearn._rows.statistics import TargetStatistics

TOL = 1e-8


class Driver:
    """Stands for a pipeline: it holds the rows, and runs the model's stages."""

    def __init__(self, loss, X, y, **params):
        self.classify, self.params = loss in ("binary", "multiclass"), params
        self.params |= {} if self.classify else {"loss": loss}
        kind = CSVRGClassifier if self.classify else CSVRGRegressor
        self.estimator, self.y, self.number = kind(tol=TOL, **params), y, 0
        self.targets = kind().fit(y[:, None], y)._state.targets
        self.model = LinearModel().check_rows(X[:1], "")[0]

    def problem(self, X, held):
        y = self.y[held, None] if isinstance(self.targets, Values) else self.y[held]
        fields = {"x": X[held], "y": y, "weight": np.ones(len(held)), "serial": held}
        rows = MemoryRows.around(fields, len(self.y))
        return Problem(rows, TargetStatistics.of(rows, self.targets.n_codes), self.targets, None)

    def batch(self, X, rows):
        return self.problem(X, rows).rows.at(slice(0, len(rows))) if len(rows) else None

    def advance(self, X, held, added=(), removed=()):
        change = Change(self.batch(X, added), self.batch(X, removed)) if self.number else None
        self.number += 1
        stage = Stage(self.number, change, 0, Settings._make([TOL, 400] + [None] * 5))
        self.model, report = self.model.advance(self.estimator, self.problem(X, held), stage, None)
        assert report.warning is None
        return report

    def check(self, Z, held):
        coef, intercept = self.model.coefficients(self.targets)
        if self.classify and len(coef) == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        self.coef_, self.intercept_, self.classes_ = coef, intercept, np.unique(self.y)
        oracle = Oracle(Z[held], self.y[held], classify=self.classify, **self.params)
        assert oracle.gap(self) - 1e-12 <= self.model.gap_bound <= TOL


def raw_table(n_rows, rng):
    """Years, prices, epoch seconds, tiny lengths, a constant and a one-hot category."""
    Z = rng.normal(size=(n_rows, 4)) + 0.5 * rng.normal(size=(n_rows, 1))
    X = Z * [10, 4e5, 3e3, 1e-7] + [2000, 1e6, 1.7e9, 0]
    one_hot = np.eye(3)[rng.integers(3, size=n_rows)]
    return np.column_stack([X, np.full(n_rows, 1999.0), one_hot]), Z @ [0.5, -0.4, 0.3, 0.2]


PENALTIES = [{}, {"l1_ratio": 1.0}, {"l1_ratio": 0.5, "bounds": (0, None)}, {"bounds": (-0.1, 0.2)}]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        *zip(["binary", "squared_error", "poisson", "binary"], PENALTIES, strict=True),
        *zip(["multiclass", "multiclass", "huber", "gamma"], PENALTIES, strict=True),
    ],
)
def test_a_scaling_that_moves_in_every_call_gives_the_scaled_features_model(
    loss, penalty, form, solver
):
    X, scores = raw_table(660, rng := np.random.default_rng(0))
    driver = Driver(loss, form(X), targets(loss, scores, rng), alpha=0.02, **penalty)
    for start in (0, 20, 40, 60):
        held, sign = np.arange(start, start + 600), np.array([1, -1, 1, 1, 1, 1, 1, 1])
        scale = sign / np.where(X[held].std(axis=0) > 0, X[held].std(axis=0), 1)
        shift = -X[held].mean(axis=0) * scale
        driver.model = driver.model.with_scaling(scale, shift)
        keeps_state = start and penalty != PENALTIES[3]  # those bounds move with the scale
        assert (driver.model.state is not None) == bool(keeps_state)
        driver.advance(form(X), held, held[-20:], held[:20] - 20 if start else ())
        driver.check(Z := X * scale + shift, held)
        driver.model = LinearModel.from_plain(driver.model.to_plain())
        if start:
            driver.advance(form(X), held)
    lower, upper = penalty.get("bounds", (-np.inf, None))
    assert (driver.coef_ >= lower).all()
    assert (driver.coef_ <= (upper or np.inf)).all()
    plain, problem = driver.model.apply_scaling(driver.problem(form(X), held))
    assert plain.optimality_gap(problem, TOL) <= 1.01 * TOL
    for other in (plain, driver.model.without_data(driver.targets)):
        assert other.scaling is None
        np.testing.assert_array_equal(*(m.scores(Z, driver.targets) for m in (other, driver.model)))


@pytest.mark.parametrize("loss", ["binary", "multiclass", "squared_error", "huber"])
def test_rewritten_rows_and_moved_columns_keep_the_solvers_state(loss, solver):
    rng, held = np.random.default_rng(0), np.arange(3000)
    X = rng.normal(size=(3000, 6)) * (rng.random((3000, 6)) < [1, 1, 1, 0.01, 0.01, 0.01])
    driver = Driver(loss, X, targets(loss, X.sum(axis=1) / 2, rng), alpha=1e-3)
    driver.advance(X, held)
    for source in (None, [0, 1, 2, 5, -1, 3], [-1, 0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5]):
        new, features = X.copy(), None
        if source is not None:
            new = np.where((source := np.array(source)) >= 0, X[:, source], 0)
            features = check_table(new, None, "")[1]
        gone = X[:, [] if source is None else np.setdiff1d(range(X.shape[1]), source)].any(axis=1)
        rows = held[(gone | (rng.random(3000) < 0.01))[held]]
        new[rows] += rng.normal(size=new[rows].shape)
        batches = driver.batch(X, rows), driver.batch(new, rows)
        model = driver.model.with_rewritten_rows(
            driver.problem(X, held), *batches, features, source
        )
        assert model.state[0].state is not None
        driver.model, X, held = model, new, np.setdiff1d(held, rows[:5])
        driver.advance(X, held, removed=rows[:5])
        driver.check(X, held)
    source = np.arange(4)  # other rows still have the column that goes
    features = check_table(X[:, :4], None, "")[1]
    model = driver.model.with_rewritten_rows(driver.problem(X, held), None, None, features, source)
    assert model.state is None


def test_an_intercept_can_come_together_with_a_shift():
    X, scores = raw_table(300, rng := np.random.default_rng(0))
    X, held = X[:, :2], np.arange(300)
    driver = Driver("binary", X, targets("binary", scores, rng), fit_intercept=False)
    driver.model = driver.model.with_scaling(scale := 1 / X.std(axis=0), None)
    driver.advance(X, held)
    driver.model = driver.model.with_scaling(scale, shift := -X.mean(axis=0) * scale)
    with pytest.raises(ValueError, match="need fit_intercept=True"):
        driver.advance(X, held)
    driver.params["fit_intercept"] = driver.estimator.fit_intercept = True
    driver.advance(X, held)
    driver.check(X * scale + shift, held)
