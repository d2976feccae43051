"""The convex problem of one task: a linear correction to the scores of the learnt head.

The correction ``W`` minimises ``sum_i s_i loss(scores_i + features_i W, y_i) + |W|^2 / 2``. The
loss is the cross-entropy for class codes, and half the squared error for values.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from cfsm_sklearn._typing import Array

#: Newton's method stops when the gradient's norm has fallen by this factor.
EXACT, FOR_TRAINING = 1e-11, 1e-5
MAX_STEPS = 200
#: A step that moves no score by this share of the largest is lost in their rounding.
ROUNDING = 1e-14
DIVERGED = (
    "The adaptation diverged, so nothing was changed. Check that X and y are on the scale of the "
    "earlier tasks, and that the module's output is finite on them."
)


class HeadProblem(NamedTuple):
    features: Array
    scores: Array
    #: One line a row: the values, or the class as 0s and a 1.
    targets: Array
    weight: Array
    classifies: bool

    def predict(self, correction: Array) -> Array:
        scores = self.scores + self.features @ correction
        if not self.classifies:
            return np.asarray(scores)
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))

    def compute_gradient(self, correction: Array) -> Array:
        errors = self.weight[:, None] * (self.predict(correction) - self.targets)
        return np.asarray(self.features.T @ errors + correction)

    def divide_by_hessian(self, correction: Array, vector: Array, tol: float) -> Array:
        """Solve for the Hessian at ``correction`` by conjugate gradients, without forming it."""
        predicted = self.predict(correction)

        def multiply(flat: Array) -> Array:
            change = self.features @ flat.reshape(vector.shape)
            if self.classifies:
                change *= predicted
                change -= predicted * change.sum(axis=1, keepdims=True)
            return np.asarray((self.features.T @ (self.weight[:, None] * change)).ravel() + flat)

        hessian = LinearOperator((vector.size, vector.size), multiply, dtype=np.float64)
        return np.asarray(cg(hessian, vector.ravel(), rtol=tol)[0].reshape(vector.shape))

    def solve(self, tol: float) -> Array:
        """Run Newton's method from 0, so that the result depends on these rows alone."""
        correction = np.zeros((self.features.shape[1], self.scores.shape[1]))
        if not (np.isfinite(self.features).all() and np.isfinite(self.scores).all()):
            raise ValueError(DIVERGED)
        gradient = self.compute_gradient(correction)
        goal = tol * np.linalg.norm(gradient)
        for _ in range(MAX_STEPS):
            if np.linalg.norm(gradient) <= goal:
                return correction
            step = self.divide_by_hessian(correction, gradient, 1e-2 if self.classifies else tol)
            is_lost = np.abs(self.features @ step).max() <= ROUNDING * (1 + abs(self.scores).max())
            if is_lost or np.linalg.norm(step) <= tol * np.linalg.norm(correction):
                return correction  # rounding hides the rest
            correction, gradient = self._search_line(correction, gradient, step)
        raise ValueError(DIVERGED)

    def _search_line(self, correction: Array, gradient: Array, step: Array) -> tuple[Array, Array]:
        """Halve the step until it barely passes the lowest point of its line."""
        slope = float(np.vdot(gradient, step))
        while np.vdot(gradient := self.compute_gradient(correction - step), step) < -0.1 * slope:
            step, slope = step / 2, slope / 2
        return correction - step, gradient


class _Minimiser(torch.autograd.Function):
    """Gives the minimiser the derivative that follows from its gradient staying at 0."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, problem: HeadProblem, solution: Array) -> Tensor:
        context.problem, context.solution = problem, solution
        return torch.tensor(solution)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        vector, inner = outer[0].numpy(), outer[0] * torch.nan
        if np.isfinite(vector).all():
            found = context.problem.divide_by_hessian(context.solution, vector, FOR_TRAINING)
            inner = torch.from_numpy(found)
        return -inner, None, None


def solve_head(features: Tensor, scores: Tensor, y: Array, weight: Array, tol: float) -> Tensor:
    """Return the correction, which autograd can follow back to these float64 CPU tensors."""
    classifies = y.ndim == 1
    targets = y
    if classifies:
        targets = (y[:, None] == np.arange(scores.shape[1])).astype(np.float64)
    problem = HeadProblem(
        features=features.detach().numpy(),
        scores=scores.detach().numpy(),
        targets=targets,
        weight=weight,
        classifies=classifies,
    )
    solution = problem.solve(tol)
    predicted = scores + features @ torch.from_numpy(solution)
    if classifies:
        predicted = predicted.softmax(dim=1)
    gradient = features.T @ (torch.tensor(weight)[:, None] * (predicted - torch.tensor(targets)))
    correction: Tensor = _Minimiser.apply(gradient, problem, solution)
    return correction
