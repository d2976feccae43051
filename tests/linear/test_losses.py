import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

from cfsm_sklearn._linear.curvature import Hessian, hessian_sum
from cfsm_sklearn._linear.design import Design
from tests.helpers import KINDS, make_data, make_model


def data_term(kind, X, y, weight):
    X, y, weight = map(torch.tensor, (X, y, weight))

    def total(w):
        scores = X @ w[:, :-1].T + w[:, -1]
        if kind == "binary":
            scores = torch.hstack([0 * scores, scores])
        if kind in ("binary", "multiclass"):
            return weight @ torch.nn.functional.cross_entropy(scores, y, reduction="none")
        return weight @ ((scores - y.reshape(len(y), -1)) ** 2).sum(dim=1) / 2

    return total


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_gradient_and_hessian_match_autograd(kind, form):
    X, y = make_data(kind, 60, 4)
    rng = np.random.default_rng(0)
    weight = rng.uniform(0, 2, 60)
    model = make_model(kind, alpha=0.3).fit(form(X), y, weight)
    objective = model._state.model.objective(model._problem(model._state))
    w, v = rng.normal(size=(2, *model._state.model.weights.shape))
    total = data_term(kind, X, y, weight)
    assert_allclose(objective.full_gradient(w), torch.func.grad(total)(torch.tensor(w)), atol=1e-11)

    design, loss, centre = objective.everything().design, objective.loss, rng.normal(size=4)
    _, local = loss.derivatives(design.scores(w), loss.targets(objective.everything().y))
    sums = hessian_sum(design, loss, local, weight, centre)
    hessian = Hessian(sums, centre, objective.ridge, weight.sum())
    v -= v.mean(axis=0) * (kind == "multiclass")
    _, expected = torch.autograd.functional.hvp(total, torch.tensor(w), torch.tensor(v))
    assert_allclose(hessian.product(v), expected, atol=1e-10)
    assert_allclose(hessian.solve(expected.numpy() / weight.sum() + objective.ridge * v), v)


def test_sparse_blocks_give_the_products_of_dense_ones():
    rng = np.random.default_rng(0)
    X = sparse.random_array((40, 300), density=0.1, rng=rng, format="csr")
    dense, w, r = X.toarray(), rng.normal(size=(3, 301)), rng.normal(size=(3, 40))
    design, centre = Design([X[:25], X[25:]], 300, True), rng.normal(size=300)
    ones = np.column_stack([dense, np.ones(40)])
    assert_allclose(design.scores(w), w @ ones.T)
    assert_allclose(design.pull(r), r @ ones, atol=1e-14)
    assert_allclose(design.moments(r, centre)[:, :-1], r @ (dense - centre) ** 2)
    assert_allclose(design.squared_norms(), (dense**2).sum(axis=1))
