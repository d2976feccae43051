"""Rows on a Dask cluster. This needs the ``dask`` extra."""

from cfsm_sklearn import _extras

_extras.require("distributed")

from cfsm_sklearn._rows.sharded.storage import DaskStorage  # noqa: E402

__all__ = ["DaskStorage"]

# A pickle names its class's module. This one is public, so the private layout is free to change.
DaskStorage.__module__ = __name__
