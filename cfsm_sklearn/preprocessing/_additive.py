"""``AdditiveFeatures``."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.preprocessing._basis import Basis, restore_basis
from cfsm_sklearn.preprocessing._counts import count_values
from cfsm_sklearn.preprocessing._reading import (
    Column,
    Values,
    convert_column,
    describe_column,
    list_variables,
    read_variables,
    split_columns,
    warn_of_unparsed_values,
)
from cfsm_sklearn.preprocessing._recipe import make_axes, make_basis


class AdditiveFeatures(TransformerMixin, BaseEstimator):
    """Turn a raw table into features for a sum of one-column curves and two-column surfaces.

    A number gets a curve, and a category or a missing value gets an effect. A date gets curves on
    the time itself and, once the rows span that cycle, on its ``yearday``, ``weekday`` and
    ``hour``. A constant column gets no feature, and nor does a level with fewer than three rows,
    so ids and free text are left out.

    The output is sparse, and scaled for a linear model with ``C=1``, so put no scaler after it.
    It depends on the rows alone: not on their order or their weights, and never on ``y``.

    Parameters
    ----------
    pairs : list of (column, column), optional
        The pairs that get a surface, by name or position, as from
        :func:`~cfsm_sklearn.inspection.rank_pairs`. Put the best first, since the first few get
        finer surfaces. Part of a date is named as in ``"ordered.hour"``.
    categorical_features : list of str, of int or of bool, optional
        The columns whose numbers are codes: their names, their positions or a mask. A column of
        text or of a categorical dtype needs no mention. Text in ISO 8601 is otherwise a date.

    Attributes
    ----------
    knots_ : dict of str to ndarray
        Where each curve may bend. A date is in days since 1970, and a duration in seconds.
    categories_ : dict of str to list
        The levels that have an effect of their own. None stands for a missing value.
    n_features_in_, feature_names_in_
        As everywhere in scikit-learn.

    Examples
    --------
    >>> from cfsm_sklearn.preprocessing import AdditiveFeatures
    >>> rows = [[0, "flat"]] * 3 + [[1, "house"]] * 3 + [[0, "igloo"]]
    >>> AdditiveFeatures().fit(rows).get_feature_names_out(["pool", "kind"]).tolist()
    ['pool≈0 [4]', 'pool≈1 [4]', 'kind=flat', 'kind=house']
    """

    _basis: Basis
    _columns: list[Column]

    def __init__(
        self,
        *,
        pairs: Sequence[tuple[str | int, str | int]] | None = None,
        categorical_features: Sequence[str] | Sequence[int] | Sequence[bool] | None = None,
    ) -> None:
        self.pairs = pairs
        self.categorical_features = categorical_features

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the knots and the levels. ``y`` is ignored."""
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Table:
        """Fit, and return the features of the same rows."""
        return self._encode(self._fit(X))

    def transform(self, X: Any) -> Table:
        """Return the rows' features, as a CSR matrix."""
        check_is_fitted(self)
        return self._encode(self._read(self._convert(X, reset=False)))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the features, as in ``age≈40 [16]``: the hat at 40, among some 16 on ``age``."""
        check_is_fitted(self)
        names = self._check_names(input_features)
        labels: dict[str, str] = {}
        dates = set()
        for column, name in zip(self._columns, names, strict=True):
            renamed = column._replace(name=name)
            labels.update(zip(list_variables(column), list_variables(renamed), strict=True))
            if column.kind == "dates":
                dates.add(column.name)
        return np.array(self._basis.name_features(labels, dates), object)

    @property
    def knots_(self) -> dict[str, Array]:
        """Where each curve may bend."""
        knots: dict[str, Array] = {}
        for (variable, _), axis in self._basis.axes.items():
            if len(places := getattr(axis, "knots", ())):
                knots[variable] = np.union1d(knots.get(variable, ()), places)
        return knots

    @property
    def categories_(self) -> dict[str, list[Any]]:
        """The levels that have an effect of their own."""
        axes: dict[Any, Any] = self._basis.axes
        return {name: list(axis.levels) for (name, size), axis in axes.items() if size == 0}

    def _fit(self, X: Any) -> dict[str, Values]:
        self.__dict__.pop("_basis", None)
        arrays = self._convert(X, reset=True)
        codes, named = self._resolve_codes(), zip(arrays, self._list_names(), strict=True)
        self._columns = [describe_column(array, name, name in codes) for array, name in named]
        pairs, variables = self._resolve_pairs(), self._read(arrays)
        counts: dict[str, Any] = {name: count_values(values) for name, values in variables.items()}
        for name in self._list_texts():
            warn_of_unparsed_values(name, counts[name].counts)
        self._basis = make_basis(make_axes(counts, self._columns), pairs)
        return variables

    def _copy_with(self, basis: Basis) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _basis=basis)
        return twin

    def _convert(self, X: Any, reset: bool) -> list[Any]:
        columns = split_columns(X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return list(map(convert_column, columns, self._list_names()))

    def _resolve_codes(self) -> set[str]:
        names, given = self._list_names(), self.categorical_features
        if isinstance(given, str) or not isinstance(given, Collection | None):
            raise ValueError(f"categorical_features must be a list of columns. Got {given!r}.")
        chosen: list[Any] = [] if given is None else list(given)
        if chosen and all(isinstance(one, bool | np.bool_) for one in chosen):
            if len(chosen) != len(names):
                raise ValueError(f"A mask of categorical_features needs {len(names)} values.")
            chosen = np.flatnonzero(chosen).tolist()
        return {self._resolve(one, names, "categorical_features") for one in chosen}

    def _list_texts(self) -> list[str]:
        """The columns that are read as levels only because they are text."""
        codes = self._resolve_codes()
        return [one.name for one in self._columns if one.kind == "text" and one.name not in codes]

    def _read(self, arrays: Sequence[Any]) -> dict[str, Values]:
        variables: dict[str, Values] = {}
        for array, column in zip(arrays, self._columns, strict=True):
            for name, values in zip(
                list_variables(column), read_variables(array, column), strict=True
            ):
                if variables.setdefault(name, values) is not values:
                    raise ValueError(f"{name!r} names two columns or parts of dates. Rename one.")
        return variables

    def _encode(self, variables: dict[str, Values]) -> Table:
        features = self._basis.evaluate(variables)
        is_array = get_config().get("sparse_interface") == "sparray"
        return features if is_array else sparse.csr_matrix(features)

    def _resolve_pairs(self) -> list[tuple[str, str]]:
        if not isinstance(self.pairs, list | tuple | np.ndarray | None):
            raise ValueError(f"pairs must be a list of pairs of columns. Got {self.pairs!r}.")
        known = [name for column in self._columns for name in list_variables(column)]
        pairs: dict[frozenset[str], tuple[str, str]] = {}
        for pair in () if self.pairs is None else self.pairs:
            if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
                raise ValueError(f"pairs must be a list of pairs of columns, and has {pair!r}.")
            first, second = (self._resolve(one, known, "pairs") for one in pair)
            if first == second or frozenset((first, second)) in pairs:
                raise ValueError(f"pairs has {pair!r}, which repeats a column or a pair.")
            pairs[frozenset((first, second))] = first, second
        return list(pairs.values())

    def _resolve(self, column: Any, known: list[str], parameter: str) -> str:
        if isinstance(column, str) and column in known:
            return str(column)
        if isinstance(column, Integral) and 0 <= int(column) < self.n_features_in_:
            return self._list_names()[int(column)]
        raise ValueError(
            f"{parameter} has {column!r}, which is not a column's name or position. The names "
            f"are {known[:30]}{' and others' * (len(known) > 30)}."
        )

    def _list_names(self) -> list[str]:
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        return [f"x{position}" for position in range(self.n_features_in_)]

    def _check_names(self, given: Any) -> list[str]:
        if given is None:
            return self._list_names()
        if hasattr(self, "feature_names_in_") and list(given) != self._list_names():
            raise ValueError("input_features is not equal to feature_names_in_")
        if len(given) != self.n_features_in_:
            raise ValueError(
                "input_features should have length equal to number of features "
                f"({self.n_features_in_}), got {len(given)}"
            )
        return list(map(str, given))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_basis")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The stored form has no private class."""
        state = dict(super().__getstate__())
        state.pop("_columns", None)
        if "_basis" in state:
            state["_basis"] = self._basis.to_plain()
            state["_columns"] = [column._asdict() for column in self._columns]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_basis" in state:
            self._basis = restore_basis(state["_basis"])
            self._columns = [Column(**column) for column in state["_columns"]]
