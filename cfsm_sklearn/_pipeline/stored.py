"""A pipeline's stored form: built-in types, arrays and Arrow data, with no private class."""

from __future__ import annotations

import copy
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn import config_context, get_config
from sklearn.pipeline import Pipeline

from cfsm_sklearn import _encodings, _records
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._pipeline.edits import Snapshot, are_same
from cfsm_sklearn._pipeline.following.choice import choose_chain
from cfsm_sklearn._pipeline.following.flow import Call, Selection, start_flow
from cfsm_sklearn._pipeline.following.others import Refitted, Stateless
from cfsm_sklearn._pipeline.following.tree import Chain, list_leaves
from cfsm_sklearn._pipeline.following.vocabulary import Vocabulary
from cfsm_sklearn._pipeline.front import Front
from cfsm_sklearn._pipeline.last_step import check_features
from cfsm_sklearn._pipeline.raw.columns import ColumnType
from cfsm_sklearn._pipeline.raw.form import Form
from cfsm_sklearn._pipeline.raw.held import RawRows, read_raw
from cfsm_sklearn._pipeline.steps import Steps
from cfsm_sklearn._rows.base import RAW
from cfsm_sklearn._rows.chunks import PICKLED, TableColumn
from cfsm_sklearn._rows.segments import Segments
from cfsm_sklearn._rows.threads import ahead
from cfsm_sklearn._training.rewriting import get_memory_rows, replace_rows
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._training.stored import is_for_a_folder
from cfsm_sklearn._typing import Array, Plain, Table

_COUNTS = ("n_fitted", "n_added", "n_removed", "why")
#: A load transforms this many rows at once, which stay in the cache, on this many threads.
_ROWS, _THREADS = 16384, 2


def to_plain(steps: Steps, holder: Any) -> Plain:
    """Return ``steps`` and ``_held``. The holder is kept apart, and None is in its place."""
    front: Front = holder._state.front
    state, now = replace(holder._state, front=None), Snapshot.take(steps[:-1])
    is_current = bool(front.snapshot and are_same(now.attributes, front.snapshot.attributes))
    # Features that change with every new word would have to be written again at every save.
    lacks_features = is_for_a_folder() and is_current and not now.code and _is_quick(front, holder)
    if lacks_features:
        rows = get_memory_rows(state)
        state = replace_rows(state, rows.with_column("x", np.empty((rows.n_slots, 0))))
    saved = holder._with_state(state)
    is_serving = len(steps) == len(front.steps) + 1 and are_same(
        [step for _, step in steps[:-1]], [step for _, step in front.steps]
    )
    plain = {
        **{name: getattr(front, name) for name in _COUNTS},
        "form": front.form and _write_form(front.form),
        # A save keeps other threads from training until it has ended. A pickle copies the rows now.
        "holder": saved if is_for_a_folder() else (type(saved), saved.__getstate__()),
        "stored_bounds": front.stored_bounds,
        "lacks_features": lacks_features,
        "is_current": is_current,
        "encodings": _encodings.to_plain(front.encodings),
        "serving": None if is_serving else [*front.steps, (steps[-1][0], None)],
    }
    return {"steps": _swap_last(steps, holder, None), "_held": plain}


def from_plain(steps: Steps, plain: Plain) -> Plain:
    holder = plain["holder"]
    if isinstance(holder, tuple):
        kind, state = holder
        holder = object.__new__(kind)
        holder.__setstate__(state)
    steps = _swap_last(steps, None, holder)
    form = plain["form"] and _read_form(plain["form"])
    if plain.get("rows"):
        holder._state = _hold_raw_rows(holder._state, form, plain["rows"])
    front = Front(
        steps=(plain["serving"] or steps)[:-1],
        form=form,
        is_verified=False,
        stored_bounds=plain.get("stored_bounds", copy.deepcopy(holder.bounds)),
        encodings=_encodings.from_plain(plain.get("encodings", [])),
        **{name: plain[name] for name in _COUNTS},
    )
    # Format 2 had followers for just the steps that nobody had changed, if they were followed.
    is_current = plain.get("is_current", plain["n_fitted"] and not plain["serving"])
    if plain["lacks_features"]:
        holder._state, front = _restore_features(holder, front)
    return attach(steps, holder, front, bool(is_current))


def attach(steps: Steps, holder: Any, front: Front, is_current: bool) -> Plain:
    """Put a loaded ``front`` into the holder's state, and return the pipeline's attributes."""
    if is_current and not front.why:
        front = replace(front, snapshot=Snapshot.take(front.steps))
    holder._state = replace(holder._state, front=front)
    return {"steps": steps, "_trained": holder}


def _is_quick(front: Front, holder: Any) -> bool:
    """Whether a load can make the features again, as they are held, at a known and low cost."""
    if not (holder._is_tuned_linear and read_raw(holder._state)):
        return False
    chain = choose_chain(Pipeline(front.steps), defers=False)
    return not any(type(leaf) in (Stateless, Refitted) for leaf in list_leaves(chain))


def _restore_features(holder: Any, front: Front) -> tuple[Fitted, Front]:
    state, config = holder._state, get_config()
    assert front.form is not None
    rows, model, defers = RawRows(front.form, state), state.model, state.model.scaling is not None

    def follow(serials: Array) -> tuple[Chain, Table]:
        held = Selection(len(serials), lambda: serials, lambda: rows.at(serials))
        with config_context(**config):  # each thread has its own
            followed, flow = chain.follow(start_flow(), Call(held))
            return followed, check_features(holder, model, flow.after[held], held.size)[1]

    try:
        chain = choose_chain(Pipeline(front.steps), defers)
        parts = [rows.serials()]  # a vocabulary keeps the counts of them all, for the next call
        if not any(isinstance(leaf, Vocabulary) for leaf in list_leaves(chain)):
            parts = np.split(parts[0], range(_ROWS, rows.size, _ROWS))
        column, size = None, 0
        with closing(ahead(follow, parts, _THREADS, _THREADS)) as blocks:
            for followed, x in blocks:  # noqa: B007
                column = (column or Segments.like(x)).extend_by(size, x)
                size += x.shape[0]
    except (ValueError, TypeError, AttributeError) as error:
        # As when another version of scikit-learn cannot run them. The rows must not be lost.
        warn(f"The saved transformers do not work here, and refit() will replace them: {error!r}")
        return state, replace(front, why=str(error))
    assert column is not None
    store = get_memory_rows(state)
    store = replace(store, columns={**store.columns, "x": column})
    return replace_rows(state, store), replace(front, chain=followed, defers=defers)


def _write_form(form: Form) -> Plain:
    schema = pa.schema({field: kind.arrow for field, kind in form.types.items()})
    types = {field: _records.to_plain(kind) | {"arrow": None} for field, kind in form.types.items()}
    serialized = np.frombuffer(schema.serialize(), np.uint8)
    return _records.to_plain(form) | {"types": types, "schema": serialized}


def _read_form(plain: Plain) -> Form:
    types = {
        one.name: _records.from_plain(ColumnType, plain["types"][one.name] | {"arrow": one.type})
        for one in pa.ipc.read_schema(pa.py_buffer(plain["schema"].tobytes()))
    }
    old = {"has_labels": not plain.get("is_renumbered")}  # format 2
    return _records.from_plain(Form, old | plain | {"types": types})


def _hold_raw_rows(state: Fitted, form: Form, chunks: list[Any]) -> Fitted:
    """Format 2 has them apart from the store, with a column of serial numbers."""
    fields = list(form.types)
    if isinstance(chunks[0], pa.Table):
        column = TableColumn.of(table.select(fields) for table in chunks)
    else:
        names = [field for field, kind in form.types.items() if kind.arrow == PICKLED]
        column = TableColumn.from_plain(
            one | {"fields": fields, "cells": dict(zip(names, one["cells"], strict=True))}
            for one in chunks
        )
    return replace_rows(state, get_memory_rows(state).with_column(RAW, column))


def _swap_last(steps: Steps, old: Any, new: Any) -> Steps:
    *front, (name, last) = steps
    return [*front, (name, new if last is old else last)]
