"""The losses against autograd, the lemma against exact conjugates, and the design's products."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, sparse

from cfsm_sklearn._linear import design as designs
from cfsm_sklearn._linear.losses import Huber, Logistic, Multinomial, Squared, Tweedie, gap_factor
from cfsm_sklearn._linear.penalty import Penalty

ENTROPY = torch.nn.functional.cross_entropy
LOSSES = {
    "logistic": (
        Logistic(np.arange(2)),
        lambda s, y: ENTROPY(torch.hstack([0 * s, s]), y, reduction="none"),
    ),
    "softmax": (Multinomial(np.arange(3), 3), lambda s, y: ENTROPY(s, y, reduction="none")),
    "squares": (Squared(), lambda s, y: (s - y)[:, 0] ** 2 / 2),
    "poisson": (Tweedie(power=1), lambda s, y: (s.exp() - y * s + y.xlogy(y) - y)[:, 0]),
    "gamma": (Tweedie(power=2), lambda s, y: (s + y / s.exp() - y.log() - 1)[:, 0]),
    "tweedie": (
        Tweedie(power=1.25),
        lambda s, y: ((0.75 * s).exp() / 0.75 + 4 * y / (s / 4).exp() - y**0.75 * 16 / 3)[:, 0],
    ),
    "huber": (
        Huber(delta=0.7, damping=0),
        lambda s, y: torch.nn.functional.huber_loss(s, y, reduction="none", delta=0.7)[:, 0],
    ),
}


def targets(name, rng, count):
    if name in ("logistic", "softmax"):
        return rng.integers(2 + (name == "softmax"), size=count)
    return rng.gamma(1, size=(count, 1)) * (name == "gamma" or rng.random((count, 1)) < 0.7)


@pytest.mark.parametrize("name", LOSSES)
def test_values_gradients_and_hessians_match_autograd(name):
    (loss, reference), rng = LOSSES[name], np.random.default_rng(0)
    X, y, weight = rng.normal(size=(60, 4)), targets(name, rng, 60), rng.uniform(0, 2, 60)
    w, rows = rng.normal(size=(loss.n_outputs, 5)) / 2, designs.design_of(X, intercept=True)

    def total(w):
        scores = torch.tensor(X) @ w[:, :-1].T + w[:, -1]
        return torch.tensor(weight) @ reference(scores, torch.tensor(y))

    scores, target = rows.matvec(w), loss.targets(y)
    residual, curvature = loss.derivatives(scores, target)
    assert_allclose(loss.value(scores, target) @ weight, total(torch.tensor(w)))
    assert_allclose(rows.rmatvec(residual * weight), torch.func.grad(total)(torch.tensor(w)))
    hessian = torch.autograd.functional.hessian(total, torch.tensor(w)).reshape(w.size, -1).numpy()
    assert_allclose(loss.hessian_sum(rows, curvature, weight), hessian)
    assert_allclose(loss.intercept_hessian(curvature, weight), hessian[4::5, 4::5])
    product = rows.rmatvec(loss.hessian_product(curvature, rows.matvec(w)) * weight)
    assert_allclose(product.ravel(), hessian @ w.ravel())


@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson", "gamma", "tweedie", "huber"])
def test_the_remainder_bounds_the_exact_fenchel_young_gap(name):
    loss, rng, ratios = LOSSES[name][0], np.random.default_rng(0), []
    for _ in range(60):
        target = loss.targets(targets(name, rng, 1))
        points = rng.normal(size=(loss.n_outputs, 1)) * 1.5
        scores = points + rng.uniform(-0.45, 0.45, points.shape) * (1 + (name != "softmax"))
        residual, curvature = loss.derivatives(points, target)
        dual = (residual + loss.hessian_product(curvature, scores - points)).ravel()
        remainder = loss.remainder(points, curvature, scores, target, np.ones(1))
        if remainder.overshoot:
            assert abs(dual[0]) / (1 + remainder.overshoot) == pytest.approx(loss.delta)
            continue

        def tilted(s, target=target, dual=dual):
            return loss.value(s[:, None], target)[0] - dual @ s

        exact = tilted(scores.ravel()) - optimize.minimize(tilted, scores.ravel(), tol=1e-12).fun
        assert exact <= remainder.gap * (1 + 1e-6) + 1e-13
        ratios.append(exact / max(remainder.gap, 1e-9))
    assert max(ratios) > 0.25  # and it is no loose bound


def test_hubers_dual_is_not_called_feasible_where_rounding_hides_it():
    scores = np.full((1, 1), 1e13)  # whose last digit is worth 0.002
    for delta, is_hidden in ((0.002, True), (1.0, False)):
        found = Huber(delta=delta).remainder(scores, np.ones((1, 1)), scores, scores, np.ones(1))
        assert (found.overshoot > 0) == is_hidden


def test_the_lemmas_factor_rises_from_an_eighth_and_ends_before_one():
    factors = [gap_factor(r) for r in np.linspace(0, 0.9, 50)]
    assert 1 / 8 < factors[0] < 0.13
    assert factors == sorted(factors)
    assert gap_factor(0.95) == gap_factor(np.nan) == np.inf


@pytest.mark.parametrize(("l1", "l2"), [(0, 0.5), (0.3, 0.5), (0.3, 0), (0, 0)])
@pytest.mark.parametrize("bounds", [None, (-1, 2), (0.5, 3)])
def test_the_penaltys_gap_is_the_most_that_a_linear_loss_could_gain(l1, l2, bounds):
    rng, grid = np.random.default_rng(0), np.linspace(*(bounds or (-10, 10)), 300_001)
    penalty = Penalty(l1, l2, bounds and tuple(np.full(20, side) for side in bounds), 20, False)
    w, slope = penalty.clip_to_bounds(rng.normal(size=(1, 20)).round()), rng.normal(size=(1, 20))

    def tilted(v):
        return l1 * abs(v) + l2 / 2 * v**2 + slope.T * v

    expected = tilted(w.T)[:, 0] - tilted(grid).min(axis=1) if l1 or l2 or bounds else np.inf
    assert_allclose(penalty.gaps(w, slope + l2 * w, ceiling=10 * l1)[0], expected, atol=1e-7)


@pytest.mark.parametrize("form", ["small", "dense", "sparse", "crowded"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("intercept", "n_outputs"), [(True, 1), (False, 3), (True, 26)])
def test_every_kind_of_design_gives_numpys_products(form, dtype, intercept, n_outputs, monkeypatch):
    for module in (designs.base, designs.dense):
        monkeypatch.setattr(module, "SCRATCH", 1 << (20 if form == "small" else 11))
    rng, density = np.random.default_rng(0), 0.8 if form == "crowded" else 0.1
    X = sparse.random_array((600, 40), density=density, rng=rng, format="csr", dtype=dtype)
    X.data -= dtype(0.5)
    whole = designs.design_of(X if form in ("sparse", "crowded") else X.toarray(), intercept)
    for block in (X, X.toarray()):
        assert (designs.column_counts(block) == np.count_nonzero(X.toarray(), axis=0)).all()
    for which in (slice(None), slice(7, 300), np.arange(5, 600, 17), np.r_[:100, 110:600]):
        design = whole.select(which)
        rows = np.column_stack([X.toarray(), np.ones((600, int(intercept)))])[which]
        w, factors = rng.normal(size=(n_outputs, rows.shape[1])), rng.random((n_outputs, len(rows)))
        assert_allclose(design.matvec(w), w @ rows.T, atol=1e-13)
        for power, raised in enumerate([rows, abs(rows), rows**2]):
            assert_allclose(design.rmatvec(factors, power), factors @ raised, atol=1e-13)
        assert_allclose(design.grams(factors), (rows.T * factors[:, None]) @ rows, atol=1e-13)
        product = (w @ rows.T * factors[0]) @ rows
        assert_allclose(design.gram_product(factors[0], w), product, atol=1e-12)
        assert_allclose(design.quadratic_forms(w.T @ w), ((rows @ w.T) ** 2).sum(1), atol=1e-12)
        assert_allclose(design.sum_squares(), (rows**2).sum(axis=1))
        sums = [np.ones(shape) for shape in (rows.shape[1:] * 2, w.shape, w.shape, rows.shape[1])]
        weight, residual = rng.random(len(rows)), factors - 0.5
        design.add_moments(weight, factors[:1], residual, -1.0, *sums)
        gram, slopes = (rows.T * weight * factors[0]) @ rows, residual * weight
        expected = -gram, -slopes @ rows, abs(slopes) @ abs(rows), gram.diagonal()
        for found, wanted in zip(sums, expected, strict=True):
            assert_allclose(found, 1 + wanted, atol=1e-12)
        assert_allclose(design.transformed(w.T).dense(), rows @ w.T, atol=1e-13)
        column = np.where(np.arange(40) % 2, -1, np.arange(40) // 2).astype(np.int32)
        assert_allclose(design.in_columns(column, 20).dense(), rows[:, ::2])
        assert_allclose(design.in_columns(np.arange(40, dtype=np.int32), 40).dense(), rows)
