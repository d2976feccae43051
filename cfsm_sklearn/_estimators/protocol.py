"""scikit-learn's protocol, for an estimator with ``module__*`` parameters and one state."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from itertools import compress
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from cfsm_sklearn._estimators.params import Rule, check_params
from cfsm_sklearn._model import Model
from cfsm_sklearn._training import stored
from cfsm_sklearn._training.turns import lock_of
from cfsm_sklearn._typing import Array, Plain


class HasModel(Protocol):
    @property
    def model(self) -> Model: ...


State = TypeVar("State", bound=HasModel)


class Estimator(BaseEstimator, Generic[State]):
    """Holds its whole fitted state in ``_state``. Assigning that commits a call."""

    _rules: ClassVar[Mapping[str, Rule]]
    _prefixes: ClassVar[tuple[str, ...]] = ("module__", "criterion__", "optimizer__")
    _state: State | None = None
    _checked_params: tuple[Any, ...] = ()
    _torch_params: dict[str, Any]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # No parameter is an estimator, though torchvision's transforms have a get_params too.
        return {**super().get_params(deep=False), **self._torch_params}

    def set_params(self, **params: Any) -> Self:
        special = {key: params.pop(key) for key in list(params) if key.startswith(self._prefixes)}
        with lock_of(self):
            super().set_params(**params)
            self._torch_params = {**self._torch_params, **special}
        return self

    @property
    def n_features_in_(self) -> int:
        features = self._get_fitted().model.features
        if features is None:
            raise AttributeError("n_features_in_ is defined only for rows of numbers.")
        return features.width

    @property
    def feature_names_in_(self) -> Array:
        features = self._get_fitted().model.features
        if features is None or features.names is None:
            raise AttributeError("feature_names_in_ is defined only if X had string column names.")
        return features.names.copy()

    def __sklearn_clone__(self) -> Self:
        # These two are never changed, so clones share them. scikit-learn would copy a module
        # instance, however large, and mistake a transform for an estimator.
        shared = {name: vars(self)[name] for name in ("module", "augment") if name in vars(self)}
        stand_in = object.__new__(type(self))
        stand_in.__dict__ = {**vars(self), **dict.fromkeys(shared)}
        twin: Self = BaseEstimator.__sklearn_clone__(stand_in)
        return twin.set_params(**shared)

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        with lock_of(self):
            attributes = dict(super().__getstate__())
            attributes.pop("_checked_params", None)
            state = attributes.pop("_state", None)
            plain = None if state is None else self._to_plain(state)
        attributes |= {"_format": stored.FORMAT, "_state": plain}
        if self._is_tuned_linear:
            return attributes
        from cfsm_sklearn._network.stored import picklable

        return picklable(attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        stored.check_format(attributes.pop("_format"))
        plain = attributes.pop("_state")
        super().__setstate__(default_params(type(self)) | attributes)
        if not self._is_tuned_linear:
            from cfsm_sklearn._network.stored import restore_attributes

            restore_attributes({**attributes, "_state": plain})
        if plain is not None:
            self._state = self._from_plain(plain)

    @property
    def _is_tuned_linear(self) -> bool:
        return False

    def _store_params(self, given: dict[str, Any]) -> None:
        """Keep the arguments of ``__init__`` as they are. ``given`` is its ``locals()``."""
        self._torch_params = given["torch_params"]
        self.__dict__.update((k, v) for k, v in given.items() if k not in ("self", "torch_params"))

    def _to_plain(self, state: State) -> Plain:
        raise NotImplementedError

    def _from_plain(self, plain: Plain) -> State:
        raise NotImplementedError

    def _check_params(self) -> None:
        """Check the parameters, unless they are the very objects that were last checked."""
        attributes = vars(self)
        values = [*map(attributes.get, self._rules), attributes.get("device"), self._torch_params]
        if len(self._checked_params) and all(map(operator.is_, values, self._checked_params)):
            return
        self._check_new_params()
        is_mutable = any(isinstance(value, Mapping | list) for value in values[:-1])
        self._checked_params = () if is_mutable else tuple(values)

    def _check_new_params(self) -> None:
        values, defaults = _defaults(cast(Hashable, type(self)))
        given = compress(self._rules.items(), map(operator.is_not, values(self), defaults))
        check_params(self, dict(given))
        for name in self._torch_params:
            if not name.startswith(self._prefixes):
                raise ValueError(f"{type(self).__name__} has no parameter {name!r}.")

    def _get_fitted(self) -> State:
        state = self._state
        if state is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet, or holds no rows any "
                "more. Call 'fit' or 'partial_fit' first."
            )
        return state


def default_params(kind: Any) -> dict[str, Any]:
    """What a saved estimator gets for a parameter that is newer than its file."""
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


@cache
def _defaults(kind: Any) -> tuple[Callable[[Any], Any], list[Any]]:
    """What reads the parameters, and their defaults. Checking those would slow a small call."""
    defaults = default_params(kind)
    return operator.attrgetter(*kind._rules), [defaults.get(name, kind) for name in kind._rules]
