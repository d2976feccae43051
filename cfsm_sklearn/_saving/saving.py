"""``save``."""

from __future__ import annotations

import io
import logging
import os
import pickle
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from xxhash import xxh3_128_hexdigest

from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline
from cfsm_sklearn._rows import MemoryRows, Rows, Storage
from cfsm_sklearn._saving import origins, pieces
from cfsm_sklearn._saving.folder import folder_at
from cfsm_sklearn._saving.manifest import Manifest, SavedRows, Stored
from cfsm_sklearn._saving.transaction import Transaction
from cfsm_sklearn._training import stored
from cfsm_sklearn._training.turns import lock_of

#: An array of this many bytes has a file of its own, which is kept for as long as it is unchanged.
LARGE_ARRAY = 1 << 20
_BUILT_IN = frozenset({bool, float, int, list, str, tuple, type(None)})


def save(estimator: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write an estimator and the rows that it holds to a folder, all or nothing.

    Only the files whose contents have changed are written. Those that they supersede are then
    erased, so no removed row stays behind. A folder holds one model, and other files in it are left
    alone.

    Parameters
    ----------
    estimator : estimator
        Any estimator or pipeline of this package, or a scikit-learn one that holds some, such as a
        fitted search.
    path : str or path
        A folder, which need not exist, or an fsspec URL such as ``"s3://bucket/model"``.
    overwrite : bool, default=False
        Replace the folder's model, and erase its rows, even if this one does not descend from it.

    Raises
    ------
    RuntimeError
        If the folder has a save that this estimator does not descend from: it is another model, or
        another writer has saved there since this one was loaded. The folder stays as it is.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor, load, save
    >>> save(CSVRGRegressor().fit([[0], [1]], [0, 2]), "memory://prices")
    >>> load("memory://prices").partial_fit([[2]], [4]).n_samples_
    3
    """
    if not isinstance(estimator, BaseEstimator):
        raise ValueError(f"estimator must be a scikit-learn estimator, got {estimator!r}.")
    if not isinstance(overwrite, bool | np.bool_):
        raise ValueError(f"overwrite must be True or False, got {overwrite!r}.")
    folder, started = folder_at(path), time.perf_counter()
    with ExitStack() as locks:
        locks.enter_context(lock_of(estimator))
        transaction = Transaction(folder, None if overwrite else origins.list_ancestors(estimator))
        pickler = _Pickler(estimator, transaction, locks)
        pickler.dump_estimator()
        if not overwrite and pickler.is_without_data and transaction.may_have_rows:
            raise RuntimeError(
                f"This model came from without_data(), so saving it would erase the rows in "
                f"{folder}. Save it to another folder, or pass overwrite=True."
            )
        try:
            manifest = pickler.write_files()
            # Before the commit, since it may never learn that the commit took effect.
            parent = transaction.base.model.name if transaction.base else None
            origins.add_ancestor(estimator, folder, manifest.model.name, parent=parent)
            superseded = transaction.commit(manifest)
        except BaseException:
            transaction.abandon()
            raise
        transaction.erase(superseded)
    kept = {one.file for one in transaction.reusable.values()}
    new = [file for file in manifest.files() if file not in kept]
    logging.getLogger("cfsm_sklearn").info(
        "save: number=%d n_samples=%d files_written=%d bytes_written=%d files_erased=%d "
        "seconds=%.3f",
        transaction.number,
        manifest.n_rows,
        len(new),
        sum(file.size for file in new),
        sum(not name.endswith(".partial") for name in superseded),
        time.perf_counter() - started,
    )


class _Pickler(pickle.Pickler):
    """Leaves the rows and the large arrays out of the pickle, to be written beside it."""

    def __init__(self, estimator: Any, transaction: Transaction, locks: ExitStack) -> None:
        self._estimator, self._transaction, self._locks = estimator, transaction, locks
        self._content = io.BytesIO()
        self._arrays: list[pickle.PickleBuffer] = []
        self._has_pipeline = False
        self._rows: list[Rows] = []
        self._holders: list[CSVRGEstimator] = []
        super().__init__(self._content, 5, buffer_callback=_keep_large(self._arrays))

    def dump_estimator(self) -> None:
        """Into memory, so that a model that cannot be saved leaves the folder untouched."""
        try:
            with stored.for_a_folder():
                self.dump(self._estimator)
                self.dump(list(self._holders))  # so that a load can tell each where its rows are
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if (name := _find_unpicklable(self._estimator)) is None:
                raise
            raise pickle.PicklingError(
                f"{name!r} cannot be pickled, so nothing was saved: {error}. Define functions and "
                "classes by name, with def or class, at the top level of a module that the job "
                "which loads the model can import. A step cannot keep an open file or connection."
            ) from error

    @property
    def is_without_data(self) -> bool:
        return not self._rows and any(one.__sklearn_is_fitted__() for one in self._holders)

    def write_files(self) -> Manifest:
        transaction = self._transaction
        transaction.begin()
        rows = [self._save_rows(number) for number in range(len(self._rows))]
        arrays = list(pieces.ahead(self._save_array, self._arrays))
        model = transaction.folder.write(transaction.new_name("pickle"), self._content.getvalue())
        return Manifest(model, transaction.earlier, arrays, [], rows, self._has_pipeline)

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _BUILT_IN:
            return None
        if isinstance(value, Rows):
            self._rows.append(value)
            return "rows", len(self._rows) - 1, _replicas_of(value)
        if isinstance(value, Storage):
            return "storage", vars(value)["_replicas"]
        if isinstance(value, BaseEstimator):
            # A training call erases rows in place, so none may run until they have been written.
            self._locks.enter_context(lock_of(value))
            self._has_pipeline |= isinstance(value, IncrementalPipeline)
        if isinstance(value, CSVRGEstimator) and value not in self._holders:
            self._holders.append(value)
        return None

    def _save_rows(self, number: int) -> SavedRows:
        rows: Any = self._rows[number]
        if isinstance(rows, MemoryRows):
            before = self._transaction.base.rows if self._transaction.base else []
            same_place = before[number] if number < len(before) else None
            return pieces.save_rows(rows, same_place, self._transaction)
        from cfsm_sklearn._saving import shards

        return shards.save_rows(rows, self._transaction)

    def _save_array(self, array: pickle.PickleBuffer) -> Stored:
        return self._transaction.store("array", xxh3_128_hexdigest(array.raw()), array.raw)


def _find_unpicklable(estimator: Any) -> str | None:
    """The name of the innermost parameter or step that pickle refuses."""
    params = estimator.get_params(deep=True)
    for name in sorted(params, key=lambda name: -name.count("__")):
        holds_rows = isinstance(params[name], CSVRGEstimator | IncrementalPipeline | Storage)
        if holds_rows or name.rpartition("__")[2] == "steps":
            continue
        try:
            pickle.dumps(params[name])
        except (pickle.PicklingError, AttributeError, TypeError):
            return str(name)
    return None


def _keep_large(arrays: list[pickle.PickleBuffer]) -> Any:
    def goes_in_the_pickle(array: pickle.PickleBuffer) -> bool:
        if array.raw().nbytes < LARGE_ARRAY:
            return True
        arrays.append(array)
        return False

    return goes_in_the_pickle


def _replicas_of(rows: Any) -> int | None:
    return None if isinstance(rows, MemoryRows) else rows.cluster.n_replicas
