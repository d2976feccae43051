"""Followers for ``Pipeline``, ``ColumnTransformer`` and ``FeatureUnion``, and for their parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion
from sklearn.utils import _safe_indexing, check_array

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._pipeline.following.data import (
    Data,
    get_sparse_class,
    gives_frames,
    to_dense,
    to_matrix,
    to_native,
)
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Follower, Reader, Selection, Stored
from cfsm_sklearn._pipeline.following.imputer import NumberImputer
from cfsm_sklearn._pipeline.following.one_hot import OneHot
from cfsm_sklearn._pipeline.following.others import Identity, Passthrough, Refitted, transform_flow
from cfsm_sklearn._pipeline.following.scaler import Scaler
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._training.rewriting import ColumnMap, Scaling, patch_rows
from cfsm_sklearn._typing import Array, Table


@dataclass(frozen=True)
class Chain:
    step: Any
    parts: tuple[Follower, ...]

    def follow(self, flow: Flow, call: Call, stored: Stored = None) -> tuple[Chain, Flow]:
        parts, last = [], len(self.parts) - 1
        while last > 0 and _leaves_values(self.parts[last]):
            last -= 1
        steps = list(self.step.steps)
        for number, part in enumerate(self.parts):
            part, flow = follow_part(part, flow, call, stored if number == last else None)
            parts.append(part)
            steps[number] = steps[number][0], part.step
        return Chain(evolve(self.step, steps=steps), tuple(parts)), flow


class Branch(NamedTuple):
    follower: Follower
    #: The positions of its columns in the input, and the key that names them. None in a union.
    positions: list[int] | None
    key: Any
    weight: float | None
    #: The number of columns in its output. A union's are not known before the first call.
    width: int | None
    #: Whether that is sparse, once a call has seen it.
    is_sparse: bool | None = None

    def select(self, data: Data) -> Data:
        if isinstance(data, Raw) and data.form.kind in ("frame", "table"):
            assert self.positions is not None
            return data.select(self.positions, np.isscalar(self.key))
        X = to_native(data) if isinstance(data, Raw) else data
        return _safe_indexing(np.array(X, object) if isinstance(X, list) else X, self.key, axis=1)


@dataclass(frozen=True)
class Branches:
    """A ``ColumnTransformer``, or a ``FeatureUnion``, which gives every branch all the columns."""

    step: Any
    #: By name, those that have any output.
    parts: dict[str, Branch]
    #: Whether a later step reads the output, which must then be a frame under ``set_output``.
    is_read: bool
    #: The entries stored in the output for the rows held, which decide whether it is sparse.
    n_entries: int | None = None

    def follow(self, flow: Flow, call: Call, stored: Stored = None) -> tuple[Follower, Flow]:
        is_union = isinstance(self.step, FeatureUnion)
        if flow.columns and not (is_union or flow.columns.is_identity(self.step.n_features_in_)):
            return Refitted(self.step).follow(flow, call)  # its selections may have changed
        parts, outputs, start = {}, {}, 0
        edited: Array | None = NO_SLOTS
        for name, branch in self.parts.items():
            own, inputs, width = None, flow, branch.width
            if stored and width is not None and branch.weight is None:
                own = partial(_read_columns, stored, slice(start, start + width))
            start += width or 0
            if not is_union:
                inputs = flow.apply(branch.select)
                if flow.columns:
                    inputs = inputs._replace(columns=flow.columns.take(branch.positions))
            follower, output = follow_part(branch.follower, inputs, call, own)
            is_sparse = branch.is_sparse
            if output.is_new or is_sparse is None:
                X = to_matrix(output.after[call.sample])
                width, is_sparse = X.shape[1], sparse.issparse(X)
            parts[name], outputs[name] = Branch(follower, *branch[1:4], width, is_sparse), output
            edited = call.unite(edited, output.edited)

        field = "transformer_list" if is_union else "transformers_"
        fitted = [
            (name, parts[name].follower.step if name in parts else old, *rest)
            for name, old, *rest in getattr(self.step, field)
        ]
        new = evolve(self, step=evolve(self.step, **{field: fitted}), parts=parts)
        befores, afters, *_ = zip(*outputs.values(), strict=True)
        output = Flow(
            before=Reader(partial(self._stack, befores)),
            after=Reader(partial(new._stack, afters)),
            edited=edited,
            columns=self._map_columns(parts, outputs),
            scaling=_join_scalings(parts, outputs),
        )
        if not (is_union or call.is_still):
            new = new._record_outputs(list(outputs.values()), output, call)
            if new.step.sparse_output_ != self.step.sparse_output_:
                output = output._replace(edited=None)  # a later step may treat it otherwise
        if self.is_read and gives_frames(new.step):
            frames = transform_flow(self.step, new.step, flow, call)
            output = output._replace(before=frames.before, after=frames.after)
        return new, output

    def _stack(self, readers: tuple[Reader, ...], rows: Selection) -> Table:
        blocks = []
        for reader, branch in zip(readers, self.parts.values(), strict=True):
            X = to_matrix(reader[rows])
            blocks.append(X if branch.weight is None else X * branch.weight)
        is_sparse = getattr(self.step, "sparse_output_", None)
        if is_sparse is None:
            is_sparse = any(map(sparse.issparse, blocks))
        if not is_sparse:
            return np.hstack([*map(to_dense, blocks)])
        return sparse.hstack([*map(_to_sparse, blocks)], "csr")

    def _map_columns(self, parts: dict[str, Branch], outputs: dict[str, Flow]) -> ColumnMap | None:
        if not any(map(attrgetter("columns"), outputs.values())):
            return None
        maps, start = [], 0
        for name, output in outputs.items():
            old_width, branch = self.parts[name].width, parts[name]
            source, scale, shift = output.columns or ColumnMap.keep(branch.width or 0)
            if old_width is None:
                return ColumnMap.of(np.full(sum(one.width or 0 for one in parts.values()), -1))
            is_known = (source >= 0) & (source < old_width)
            maps.append(
                (np.where(is_known, source + start, -1), scale, shift * (branch.weight or 1))
            )
            start += old_width
        return ColumnMap(*map(np.concatenate, zip(*maps, strict=True)))

    def _record_outputs(self, outputs: list[Flow], joint: Flow, call: Call) -> Branches:
        """Note in the step what a ``ColumnTransformer``'s fit does of its branches' output."""
        step, widths = self.step, [branch.width or 0 for branch in self.parts.values()]
        if joint.columns:
            ends = np.cumsum([0, *widths]).tolist()
            spans = dict(zip(self.parts, map(slice, ends, ends[1:]), strict=False))
            step.output_indices_ = step.output_indices_ | spans
        size, n_dense, counted = call.held.size, sum(widths), []
        for output, branch, width in zip(outputs, self.parts.values(), widths, strict=True):
            if branch.is_sparse:
                n_dense -= width
                counted.append(output)
        room = (step.sparse_threshold * sum(widths) - n_dense) * size
        if not counted or room <= 0:
            step.sparse_output_ = False
            return evolve(self, n_entries=None)
        most = sum(_bound_entries(one.follower) for one in self.parts.values() if one.is_sparse)
        if not joint.columns and most * size < room:  # which spares reading all the rows
            step.sparse_output_ = True
            return evolve(self, n_entries=None)
        is_known = self.n_entries is not None and not joint.is_new
        n_entries = self.n_entries if self.n_entries and is_known else 0
        for output in counted:
            for X, sign in (
                output.list_changes(call) if is_known else [(output.after[call.held], 1)]
            ):
                n_entries += sign * X.nnz
        step.sparse_output_ = n_entries < room
        return evolve(self, n_entries=n_entries)


def follow_part(part: Follower, flow: Flow, call: Call, stored: Stored) -> tuple[Follower, Flow]:
    """Follow it. Where the store has its output, only the rows that changed go through it."""
    if isinstance(part, Chain | Branches | NumberImputer):
        part, output = part.follow(flow, call, stored)
    else:
        part, output = part.follow(flow, call)
    if stored is None or output.edited is None or isinstance(part, Chain):
        return part, output

    def read(rows: Selection) -> Data:
        if rows.is_stored and not output.is_edited:
            return stored(rows)
        if rows is not call.held or isinstance(part, Identity | Passthrough):
            return output.after[rows]
        assert output.edited is not None
        X, sample = stored(rows), to_matrix(output.after[call.sample])
        if output.columns:
            X = output.columns.move(X)
        X = _to_sparse(X) if sparse.issparse(sample) else to_dense(X)
        if len(output.edited):
            edited = call.select(output.edited)
            X = patch_rows(X, call.locate(edited), _to_floats(to_matrix(output.after[edited])))
        if call.added:
            X = stack_batches([X, _to_floats(sample)])
        if not hasattr(sample, "columns"):
            return X
        frame = nw.from_native(sample)  # a scaler that comes next notes the names
        return nw.from_numpy(X, frame.columns, backend=frame.implementation).to_native()

    return part, output._replace(after=Reader(read))


def _bound_entries(follower: Follower) -> float:
    """Return the most entries that a row of its sparse output can have."""
    if isinstance(follower, Chain) and follower.parts:
        return _bound_entries(follower.parts[-1])
    return len(follower.layout.numbers) if isinstance(follower, OneHot) else np.inf


def list_leaves(follower: Follower) -> Iterator[Follower]:
    if isinstance(follower, Chain):
        for part in follower.parts:
            yield from list_leaves(part)
    elif isinstance(follower, Branches):
        for branch in follower.parts.values():
            yield from list_leaves(branch.follower)
    else:
        yield follower


def list_branches(step: ColumnTransformer | FeatureUnion) -> Iterator[tuple[str, Any, Branch]]:
    """List the name, the fitted transformer and the place of each branch that has an output."""
    weights = step.transformer_weights or {}
    for name, part, *key in getattr(step, "transformers_", None) or step.transformer_list:
        branch = Branch(Passthrough(None), None, None, weights.get(name), None)
        if key:
            span, positions = step.output_indices_[name], step._transformer_to_input_indices[name]
            branch = branch._replace(positions=positions, key=key[0], width=span.stop - span.start)
        if part != "drop" and branch.positions != []:
            yield name, part, branch


def _leaves_values(part: Follower) -> bool:
    if isinstance(part, Chain):
        return all(map(_leaves_values, part.parts))
    return isinstance(part, Passthrough) or (isinstance(part, Scaler) and part.defers)


def _join_scalings(parts: dict[str, Branch], outputs: dict[str, Flow]) -> Scaling | None:
    if not any(map(attrgetter("scaling"), outputs.values())):
        return None
    widths = [branch.width or 0 for branch in parts.values()]
    joint, start = Scaling(np.ones(sum(widths)), np.zeros(sum(widths))), 0
    for branch, output, width in zip(parts.values(), outputs.values(), widths, strict=True):
        if output.scaling:
            joint.scale[start : start + width] = output.scaling.scale
            weight = 1 if branch.weight is None else branch.weight
            joint.shift[start : start + width] = output.scaling.shift * weight
        start += width
    return joint


def _read_columns(stored: Callable[[Selection], Table], span: slice, rows: Selection) -> Table:
    return stored(rows)[:, span]


def _to_floats(X: Any) -> Any:
    if sparse.issparse(X) or (isinstance(X, np.ndarray) and X.dtype.kind == "f"):
        return X
    return check_array(X, ensure_all_finite=False, ensure_min_features=0, dtype=np.float64)


def _to_sparse(X: Any) -> Any:
    kind = get_sparse_class()
    return X if type(X) is kind else kind(_to_floats(X))
