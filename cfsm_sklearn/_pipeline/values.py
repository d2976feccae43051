"""Find a bad value among a call's rows, by looking at those rows alone.

A step that learns nothing must take every row. One that learns may refuse a row only because it has
not been fitted on it, or refuse a fit only because the rows are few, so it is tried both ways.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, get_tags

from cfsm_sklearn._pipeline.following.data import take_rows, to_native
from cfsm_sklearn._pipeline.following.others import learns_nothing
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._pipeline.steps import Steps, clone_steps
from cfsm_sklearn._pipeline.walk import walk
from cfsm_sklearn._typing import Array

#: A fitted step that refuses some rows is fitted on this many copies, to see if it still does.
_N_COPIES = 200


class BadValueError(ValueError):
    """Its message names the row."""


def check_values(
    front: Steps, is_fitted: bool, rows: Raw, y: Any, positions: Array | None, needs_numbers: bool
) -> None:
    """Raise for the first bad row. ``positions`` are the rows' places in the call, if not all."""

    def find_error(places: Array) -> Exception | None:
        visit = partial(_transform if is_fitted else _fit, _safe_indexing(y, places))
        steps = Pipeline(front if is_fitted else clone_steps(front))
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = walk(steps, rows.take(places).to_input(), visit)
            for X in outputs if needs_numbers else ():
                check_array(X, accept_sparse=True, ensure_min_features=0, input_name="X")
        except Exception as error:
            return error
        return None

    if (error := find_error(np.arange(rows.size))) is None:
        return
    if isinstance(error, ValueError) and isinstance(error, TypeError):  # an invalid parameter
        raise error
    places, error = _bisect(rows.size, error, find_error)
    if len(places) == rows.size > 1:  # it is about the rows together
        raise error
    first, last = (places if positions is None else positions[places])[[0, -1]].tolist()
    which = f"Row {first:,}" if first == last else f"One of the rows {first:,} to {last:,}"
    message = f"{which} of X cannot be used, so nothing was changed"
    if type(error) not in (ValueError, TypeError):
        error.add_note(f"{message}.")
        raise error
    raise BadValueError(f"{message}: {error}") from error


def _bisect(
    size: int, error: Exception, find_error: Callable[[Array], Exception | None]
) -> tuple[Array, Exception]:
    """Narrow the error down to as few rows as bring it about."""
    places = np.arange(size)
    while len(places) > 1:
        for half in np.array_split(places, 2):
            if (found := find_error(half)) is not None:
                places, error = half, found
                break
        else:
            break
    return places, error


def _transform(y: Any, step: Any, X: Any) -> Any:
    try:
        output = step.transform(to_native(X))
    except Exception:
        if _may_learn(step, X, y):
            return None
        raise
    return None if _has_nan(output) and _may_learn(step, X, y, without_nan=True) else output


def _may_learn(step: Any, X: Any, y: Any, without_nan: bool = False) -> bool:
    """Whether the step takes these rows once it has been fitted on them."""
    if not learns_nothing(step):
        copies = np.arange(max(_N_COPIES, len(y))) % len(y)
        with suppress(Exception):
            fresh = clone(step).fit(take_rows(X, copies), _safe_indexing(y, copies))
            return not (without_nan and _has_nan(fresh.transform(to_native(X))))
    return False


def _has_nan(X: Any) -> bool:
    values = (
        X.tocsr().data if sparse.issparse(X) else np.asarray(X) if hasattr(X, "shape") else None
    )
    return values is not None and values.dtype.kind == "f" and bool(np.isnan(values).any())


def _fit(y: Any, step: Any, X: Any) -> Any:
    try:
        return Pipeline([("step", step), ("end", None)]).fit_transform(to_native(X), y)
    except ValueError as error:
        if learns_nothing(step) or isinstance(error, TypeError):  # an invalid parameter is both
            raise
        if _takes_values(step, X) and not _fits_fewer(step, X, y):
            return None
        raise


def _takes_values(step: Any, X: Any) -> bool:
    """Whether ``X`` is what the step declares that it takes."""
    try:
        if hasattr(step, "build_analyzer"):
            list(map(step.build_analyzer(), X))
            return True
        tags = get_tags(step).input_tags
        if tags.two_d_array:
            X = check_array(
                X,
                accept_sparse=True,
                dtype=None if tags.string or tags.categorical else np.float64,
                ensure_all_finite="allow-nan" if tags.allow_nan else True,
                ensure_min_features=0,
            )
            return not (tags.positive_only and (X.data if sparse.issparse(X) else X).min() < 0)
    except (ValueError, TypeError, AttributeError):
        return False
    return True


def _fits_fewer(step: Any, X: Any, y: Any) -> bool:
    """Whether it can be fitted on half of these rows, so that they cannot be too few."""
    for half in np.array_split(np.arange(len(y)), 2) if len(y) > 1 else ():
        with suppress(ValueError):
            clone(step).fit(take_rows(X, half), _safe_indexing(y, half))
            return True
    return False
