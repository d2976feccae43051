"""What the classifier and the regressor share."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags

from cfsm_sklearn._estimators import calls, stored
from cfsm_sklearn._estimators.contents import Contents, asks_for_nothing, find
from cfsm_sklearn._estimators.inputs import has_no_rows
from cfsm_sklearn._estimators.linear import LinearModel
from cfsm_sklearn._estimators.params import (
    RULES,
    TORCH_PREFIXES,
    Rule,
    check_params,
    check_torch_params,
)
from cfsm_sklearn._estimators.state import Fitted, Model, Problem, Training
from cfsm_sklearn._estimators.targets import Targets
from cfsm_sklearn._typing import Array


class CSVRGEstimator(BaseEstimator):
    """Holds its whole fitted state in ``_state``. Assigning that commits a call."""

    _rules: ClassVar[Mapping[str, Rule]] = RULES
    _no_targets: ClassVar[Targets]
    _state: Fitted | None = None

    def __init__(
        self,
        module: Any = None,
        *,
        criterion: Any = None,
        optimizer: Any = None,
        alpha: float = 1e-4,
        fit_intercept: bool = True,
        max_samples: int | None = None,
        solver: Literal["auto", "csvrg-pl", "sgd"] = "auto",
        tol: float = 1e-4,
        max_epochs: int | None = None,
        n_steps: int | Callable[[int], int] | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        lr_schedule: Literal["linear", "constant"] | Callable[[int], float] = "linear",
        refresh_fraction: float | None = None,
        forget: Literal["auto", "descend", "retrain"] = "auto",
        augment: Callable[[Any], Any] | None = None,
        device: Any = "auto",
        callbacks: list[Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **torch_params: Any,
    ) -> None:
        self.module = module
        self.criterion = criterion
        self.optimizer = optimizer
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.max_samples = max_samples
        self.solver = solver
        self.tol = tol
        self.max_epochs = max_epochs
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.lr = lr
        self.lr_schedule = lr_schedule
        self.refresh_fraction = refresh_fraction
        self.forget = forget
        self.augment = augment
        self.device = device
        self.callbacks = callbacks
        self.random_state = random_state
        self.verbose = verbose
        self._torch_params = torch_params

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # No parameter is an estimator, though torchvision's transforms have a get_params too.
        return {**super().get_params(deep=False), **self._torch_params}

    def __sklearn_clone__(self) -> Self:
        # These two are never changed, so clones share them. scikit-learn would copy a module
        # instance, however large, and mistake a transform for an estimator.
        shared = {"module": self.module, "augment": self.augment}
        stand_in = object.__new__(type(self))
        stand_in.__dict__ = {**vars(self), **dict.fromkeys(shared)}
        twin: Self = BaseEstimator.__sklearn_clone__(stand_in)
        return twin.set_params(**shared)

    def set_params(self, **params: Any) -> Self:
        special = {key: params.pop(key) for key in list(params) if key.startswith(TORCH_PREFIXES)}
        super().set_params(**params)
        self._torch_params = {**self._torch_params, **special}
        return self

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        sample_ids: Any = None,
    ) -> Self:
        """Drop all rows and state, and train on these rows. Later calls go on from here.

        The parameters are those of :meth:`partial_fit`.
        """
        self._check_params()
        return self._add("fit", self._blank(), X, y, classes, sample_weight, sample_ids)

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        sample_ids: Any = None,
    ) -> Self:
        """Add rows, and move to the optimum of all the rows now held.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The estimator keeps a copy.
        y : array-like of shape (n_samples,), or (n_samples, n_targets) for the regressor
        classes : array-like, optional
            Classifier only: labels to keep in ``classes_`` even while no row has them.
        sample_weight : array-like of shape (n_samples,), optional
        sample_ids : array-like of shape (n_samples,), optional
            Integers or strings to remove the rows by. They may repeat, also across calls.

        Returns
        -------
        self
        """
        self._check_params()
        state = self._settled() or self._blank()
        if has_no_rows(X) and has_no_rows(y):
            return self
        return self._add("partial_fit", state, X, y, classes, sample_weight, sample_ids)

    def partial_unfit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_ids: Any = None,
        missing: Literal["raise", "ignore"] = "raise",
    ) -> Self:
        """Remove rows, and move to the optimum of those that remain.

        With every row removed, the estimator is unfitted again.

        Parameters
        ----------
        X, y : optional
            Each ``(x, y)`` removes one equal held row, the newest first.
        sample_ids : array-like, optional
            Alone, removes every row with one of these ids. With ``X`` and ``y``, a row must match
            in both value and id: its own id if there is one for each row, otherwise any of them.
        missing : {"raise", "ignore"}, default="raise"
            What to do about a row or id that is not held.

        Returns
        -------
        self
        """
        self._check_params()
        state = self._settled()
        if asks_for_nothing(X, y, sample_ids, missing) or (state is None and missing == "ignore"):
            return self
        state = self._fitted()
        x = None if X is None else state.model.check_rows(X, type(self).__name__)[1]
        removal = find(self._training(), state.targets, x, y, sample_ids, missing, self.max_samples)
        return self._commit(calls.remove(self, state, removal))

    def optimality_gap(self) -> float:
        """A proven upper bound on how far the linear model's objective is above its minimum.

        It is in the units of ``tol``, and costs about as much as a ``fit``. Nothing is changed.

        Returns
        -------
        float
            The bound, or ``inf`` where none can be proven, which needs ``alpha=0``.
        """
        state = self._fitted()
        if not isinstance(state.model, LinearModel):
            raise ValueError("Only the linear model has a provable gap. Use gradient_norm().")
        return state.model.optimality_gap(self._problem(state), self.tol)

    def gradient_norm(self) -> float:
        """The norm of the objective's gradient over all the rows held. Nothing is changed."""
        state = self._fitted()
        return state.model.gradient_norm(self._problem(state))

    def without_data(self) -> Self:
        """A copy that predicts, and holds no rows, ids, history or solver state.

        This is the one to ship. It can be fitted afresh, but takes no more partial calls.
        """
        state = self._fitted()
        stripped: Self = clone(self)
        stripped._state = Fitted(state.model.without_data(), state.targets, None)
        return stripped

    @property
    def n_features_in_(self) -> int:
        features = self._fitted().model.features
        if features is None:
            raise AttributeError("n_features_in_ is defined only for rows of numbers.")
        return features.width

    @property
    def feature_names_in_(self) -> Array:
        features = self._fitted().model.features
        if features is None or features.names is None:
            raise AttributeError("feature_names_in_ is defined only if X had string column names.")
        return features.names.copy()

    @property
    def n_samples_(self) -> int:
        return self._training(AttributeError).rows.size

    @property
    def sample_ids_(self) -> Array:
        rows = self._training(AttributeError).rows
        ids = rows.optional("id")
        if ids is None:
            ids = np.full(rows.size, None, object)
        elif all(type(one) is int and -(2**63) <= one < 2**63 for one in ids):
            ids = ids.astype(np.int64)
        return read_only(ids)

    @property
    def n_grad_evals_(self) -> int:
        return self._training(AttributeError).n_grad_evals

    @property
    def history_(self) -> list[dict[str, Any]]:
        return [record._asdict() for record in self._training(AttributeError).history]

    @property
    def net_(self) -> Any:
        if (net := self._fitted().model.net) is not None:
            return net
        from cfsm_sklearn._estimators.network import linear_net

        coef, intercept = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        return linear_net(coef, intercept, is_classifier(self))

    @property
    def module_(self) -> Any:
        return self.net_.module_

    def __dir__(self) -> list[str]:
        # A notebook's display reads all that is listed, and a linear model's net imports torch.
        hidden = () if self._state and self._state.model.net else ("net_", "module_")
        return [name for name in object.__dir__(self) if name not in hidden and hasattr(self, name)]

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        state = attributes.pop("_state", None)
        attributes |= {"_format": stored.FORMAT, "_state": state and stored.to_plain(state)}
        if self._is_tuned_linear:
            return attributes
        from cfsm_sklearn._estimators.network.stored import on_cpu

        return on_cpu(attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        stored.check_format(attributes.pop("_format"))
        plain = attributes.pop("_state")
        super().__setstate__(attributes)
        if plain is not None:
            self._state = stored.from_plain(plain, self.device)

    @property
    def _is_tuned_linear(self) -> bool:
        return self.module is None and self.criterion is None

    def _check_params(self) -> None:
        check_params(self, self._rules)
        check_torch_params(self)

    def _new_model(self) -> Model:
        if self._is_tuned_linear:
            return LinearModel()
        from cfsm_sklearn._estimators.network import NetworkModel

        return NetworkModel.new(self)

    def _blank(self) -> Fitted:
        return Fitted(self._new_model(), self._no_targets, None)

    def _add(self, method: str, state: Fitted, X: Any, *rest: Any) -> Self:
        model, x = calls.checked(self, state.model, X)
        new, call = Contents.checked(state, x.shape[0], *rest), calls.Call(method, x.shape[0])
        return self._commit(calls.add(self, model, state.training, call, x, new))

    def _commit(self, result: calls.Result) -> Self:
        if result.warning:  # first, so that a warning turned into an error undoes the call
            warnings.warn(result.warning, ConvergenceWarning, stacklevel=_outside_this_package())
        self._state = result.state
        self._settled()
        return self

    def _settled(self, same_kind: bool = True) -> Fitted | None:
        """The state to train on, with nothing left in its buffers by earlier calls."""
        if self._state is not None:
            self._training().rows.settle()
            if same_kind and isinstance(self._state.model, LinearModel) != self._is_tuned_linear:
                raise ValueError(
                    "module or criterion has been set or unset since training began, and the "
                    "weights cannot carry over. Set it back, or call fit to start afresh."
                )
        return self._state

    def _fitted(self) -> Fitted:
        state = self._state
        if state is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet, or holds no rows any "
                "more. Call 'fit' or 'partial_fit' first."
            )
        return state

    def _training(self, error: type[Exception] = ValueError) -> Training:
        training = self._fitted().training
        if training is None:
            raise error(
                "This estimator came from without_data(), so it holds no rows and only predicts. "
                "Use the original, or call fit to start afresh."
            )
        return training

    def _problem(self, state: Fitted) -> Problem:
        training = state.training or self._training()
        return Problem(training.rows, training.tally, state.targets, training.class_weight)

    def _scores(self, X: Any) -> tuple[Array, Any]:
        """The scores and the targets of one state, even if another thread commits meanwhile."""
        state = self._fitted()
        _, x = state.model.check_rows(X, type(self).__name__, predicting=True)
        return state.model.scores(x, state.targets), state.targets

    def _coefficients(self) -> tuple[Array, Array, Any]:
        state = self._fitted()
        return *state.model.coefficients(state.targets), state.targets


def _outside_this_package() -> int:
    """The ``stacklevel`` of the user's own call."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals["__name__"].startswith("cfsm_sklearn."):
        frame, level = frame.f_back, level + 1
    return level


def read_only(array: Array) -> Array:
    """A view that says so when written to, since writing would not change the estimator."""
    view = array.view()
    view.flags.writeable = False
    return view
