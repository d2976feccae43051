"""``save_sharded`` and ``load_sharded``, the earlier names of ``save`` and ``load``."""

from __future__ import annotations

import os
from typing import Any

from cfsm_sklearn._saving.folder import folder_at
from cfsm_sklearn._saving.loading import load_folder
from cfsm_sklearn._saving.saving import save


def save_sharded(estimator: Any, path: str | os.PathLike[str]) -> None:
    """The same as :func:`cfsm_sklearn.save`.

    Parameters
    ----------
    estimator : estimator
    path : str or path
        A folder, or an fsspec URL.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.distributed import save_sharded
    >>> save_sharded(CSVRGRegressor().fit([[0]], [1]), "memory://model")
    """
    save(estimator, path)


def load_sharded(path: str | os.PathLike[str], client: Any = None) -> Any:
    """The same as :func:`cfsm_sklearn.load`, except that a pipeline ignores ``client``.

    Parameters
    ----------
    path : str or path
        A folder, or an fsspec URL.
    client : distributed.Client or str, optional
        As for :class:`DaskStorage`. It need not be the cluster that the model was saved from.

    Returns
    -------
    estimator

    Examples
    --------
    >>> from distributed import Client
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.distributed import DaskStorage, load_sharded, save_sharded
    >>> with Client(processes=False, dashboard_address=None):
    ...     model = CSVRGRegressor(storage=DaskStorage()).fit([[0], [1]], [0, 2])
    ...     save_sharded(model, "memory://saved")
    >>> with Client(processes=False, dashboard_address=None) as other:
    ...     load_sharded("memory://saved", other).partial_fit([[2]], [4]).n_samples_
    3
    """
    return load_folder(folder_at(path), client, pipeline_ignores_client=True)
