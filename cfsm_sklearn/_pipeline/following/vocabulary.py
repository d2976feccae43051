"""``CountVectorizer``, ``TfidfVectorizer`` and ``DictVectorizer``: each row is tokenised once."""

from __future__ import annotations

import copy
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer

from cfsm_sklearn._pipeline.following.data import Data, get_sparse_class, gives_frames, to_native
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Reader, Selection
from cfsm_sklearn._pipeline.raw.columns import objects
from cfsm_sklearn._training.rewriting import ColumnMap
from cfsm_sklearn._typing import Array, Table


class Counts(NamedTuple):
    """Some rows by term, before any term is left out for being too rare or too common."""

    #: In sorted order. Each has an entry in some row, though that may be a stored zero.
    terms: Array
    matrix: Any

    @classmethod
    def of(cls, step: Any, data: Data) -> Counts:
        rows = to_native(data)
        if isinstance(step, DictVectorizer):
            counter = DictVectorizer(dtype=step.dtype, separator=step.separator)
            counter = counter.set_output(transform="default").fit(rows)
            return cls(objects(counter.feature_names_), sparse.csr_array(counter.transform(rows)))
        number, codes, lengths = defaultdict[Any, int](count().__next__), list[int](), [0]
        for tokens in map(step.build_analyzer(), rows):
            codes += map(number.__getitem__, tokens)
            lengths.append(len(codes))
        terms = sorted(number)
        places = np.argsort([number[term] for term in terms]).astype(np.int32)
        ends = np.array(lengths, sparse.get_index_dtype(maxval=len(codes)))
        parts = np.ones(len(codes), np.uint32), places[np.array(codes, np.int32)], ends
        matrix = sparse.csr_array(parts, (len(ends) - 1, len(terms)))
        matrix.sum_duplicates()
        counts = np.minimum(matrix.data, 1) if step.binary else matrix.data
        matrix.data = counts.astype(np.min_scalar_type(counts.max(initial=0)))
        return cls(objects(terms), matrix)

    def update(self, stays: Array, added: Counts | None) -> tuple[Counts, Array]:
        """Give these counts after a call, and the old place of each term, or -1."""
        terms, source = self.terms, np.arange(len(self.terms))
        parts = [self.matrix if stays.all() else self.matrix[stays]]
        if added is not None:
            places = np.searchsorted(terms, added.terms)
            is_new = places == len(terms)
            is_new[~is_new] = terms[places[~is_new]] != added.terms[~is_new]
            terms = np.insert(terms, places[is_new], added.terms[is_new])
            source = np.insert(source, places[is_new], -1)
            parts = [
                _renumber(parts[0], np.flatnonzero(source >= 0), len(terms)),
                _renumber(added.matrix, places + np.cumsum(is_new) - is_new, len(terms)),
            ]
        matrix = sparse.vstack(parts, "csr") if added is not None else parts[0]
        if not stays.all():
            is_used = np.zeros(len(terms), bool)
            is_used[matrix.indices] = True
            matrix = _renumber(matrix, np.cumsum(is_used) - 1, int(is_used.sum()))
            terms, source = terms[is_used], source[is_used]
        return Counts(terms, matrix), source


def _renumber(matrix: Any, places: Array, width: int) -> Any:
    if width == matrix.shape[1]:
        return matrix
    indices = places.astype(matrix.indices.dtype).take(matrix.indices)
    return sparse.csr_array((matrix.data, indices, matrix.indptr), (matrix.shape[0], width))


@dataclass(frozen=True)
class Vocabulary:
    step: Any
    #: Of the rows held, with their serials.
    counts: Counts | None = None
    serials: Array | None = None
    #: Which of its terms are in the vocabulary.
    is_kept: Array | None = None

    def follow(self, flow: Flow, call: Call) -> tuple[Vocabulary, Flow]:
        old = self.step
        added = Counts.of(old, flow.after[call.added]) if call.added else None
        is_edited = flow.is_edited
        if self.counts is None or self.serials is None or self.is_kept is None or is_edited:
            counts = Counts.of(old, flow.after[call.held])
            is_kept = self._find_saved(counts) if call.is_still else self._find_kept(counts.matrix)
            moved = ColumnMap.match_names(sorted(old.vocabulary_), counts.terms[is_kept])
        else:
            stays = np.ones(len(self.serials), bool)
            if call.removed:
                stays[self.serials.searchsorted(call.removed.serials)] = False
            counts, source = self.counts.update(stays, added)
            is_kept = self._find_kept(counts.matrix)
            old_place = np.append(np.where(self.is_kept, np.cumsum(self.is_kept) - 1, -1), -1)
            moved = ColumnMap.of(old_place[source[is_kept]])

        step, is_same = copy.copy(old), moved.is_identity(len(old.vocabulary_))
        matrix = counts.matrix if is_kept.all() else counts.matrix[:, np.flatnonzero(is_kept)]
        if not is_same:
            terms = counts.terms[is_kept].tolist()
            step.vocabulary_ = dict(zip(terms, range(len(terms)), strict=True))
            if isinstance(step, DictVectorizer):
                step.feature_names_ = terms
        if isinstance(step, TfidfVectorizer) and not call.is_still:
            # Its public ``idf_`` cannot change in length, or be set without ``use_idf``.
            step._tfidf = copy.copy(old._tfidf).fit(_cast_counts(step, matrix))
            is_edited = is_edited or step.use_idf

        def read(rows: Selection) -> Data:
            if isinstance(step, DictVectorizer) and gives_frames(step):
                return step.transform(to_native(flow.after[rows]))
            return _make_features(step, matrix if rows is call.held else matrix[call.locate(rows)])

        output = flow.apply(lambda data: old.transform(to_native(data)))
        output = output._replace(after=Reader(read), columns=None if is_same else moved)
        if is_edited or not is_same:
            output = output._replace(edited=None)
        return Vocabulary(step, counts, call.held.serials, is_kept), output

    def _find_saved(self, counts: Counts) -> Array:
        """Find the terms that the weights are for. Another processor may settle ties otherwise."""
        vocabulary = self.step.vocabulary_
        is_kept = np.fromiter(map(vocabulary.__contains__, counts.terms), bool, len(counts.terms))
        if is_kept.sum() != len(vocabulary):
            raise ValueError("The rows held no longer give all the terms of the vocabulary.")
        return is_kept

    def _find_kept(self, matrix: Any) -> Array:
        """Find the terms that ``min_df``, ``max_df`` and ``max_features`` allow."""
        step, (n_rows, width) = self.step, matrix.shape
        is_kept = np.ones(width, bool)
        if not isinstance(step, DictVectorizer):
            low, high = (
                df * (1 if isinstance(df, Integral) else n_rows)
                for df in (step.min_df, step.max_df)
            )
            if low > 1 or high < n_rows:
                frequency = np.bincount(matrix.indices, minlength=width)
                is_kept = (low <= frequency) & (frequency <= high)
            if step.max_features is not None and is_kept.sum() > step.max_features:
                # The dtype and the sort are scikit-learn's, since they settle ties.
                totals = matrix.astype(step.dtype).sum(axis=0)[is_kept]
                is_kept[np.flatnonzero(is_kept)[(-totals).argsort()[step.max_features :]]] = False
        if not is_kept.any():
            raise ValueError("No term is left for the vocabulary.")
        return is_kept


def _cast_counts(step: Any, matrix: Any) -> Any:
    parts = matrix.data.astype(step.dtype), matrix.indices.copy(), matrix.indptr.copy()
    return get_sparse_class()(parts, matrix.shape)


def _make_features(step: Any, matrix: Any) -> Table:
    X = _cast_counts(step, matrix)
    if isinstance(step, TfidfVectorizer):
        return step._tfidf.transform(X, copy=False)
    return X if getattr(step, "sparse", True) else X.toarray()
