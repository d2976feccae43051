"""Choose the follower of each fitted transformer."""

from __future__ import annotations

from typing import Any

from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from cfsm_sklearn._pipeline.following.additive import Additive
from cfsm_sklearn._pipeline.following.data import gives_frames
from cfsm_sklearn._pipeline.following.flow import Follower
from cfsm_sklearn._pipeline.following.imputer import NumberImputer, ValueImputer
from cfsm_sklearn._pipeline.following.one_hot import Layout, OneHot
from cfsm_sklearn._pipeline.following.others import (
    Identity,
    Passthrough,
    Refitted,
    Stateless,
    learns_nothing,
)
from cfsm_sklearn._pipeline.following.scaler import Scaler, is_scaler
from cfsm_sklearn._pipeline.following.tree import Branches, Chain, list_branches, list_leaves
from cfsm_sklearn._pipeline.following.vocabulary import Vocabulary
from cfsm_sklearn._pipeline.raw.columns import identify_missing
from cfsm_sklearn._pipeline.steps import is_step
from cfsm_sklearn.preprocessing import AdditiveFeatures


def choose_chain(pipeline: Pipeline, defers: bool, is_read: bool = False) -> Chain:
    """``defers`` says whether the model can apply a scaler that comes last.

    ``is_read`` says whether another step takes the pipeline's output.
    """
    parts = []
    for _, step in reversed(pipeline.steps):
        parts.append(choose_follower(step, defers, is_read))
        is_read = is_read or is_step(step)
    return Chain(pipeline, tuple(reversed(parts)))


def choose_follower(step: Any, defers: bool, is_read: bool) -> Follower:
    """Go by the exact class, since a subclass may fit in another way."""
    kind = type(step)
    if not is_step(step):
        return Passthrough(step)
    if kind is Pipeline:
        return choose_chain(step, defers, is_read)
    if kind is FeatureUnion or (kind is ColumnTransformer and not _selects_by_value(step)):
        return _choose_branches(step, defers, is_read)
    if kind is FunctionTransformer and step.func is None and not gives_frames(step):
        return Identity(step)
    if learns_nothing(step):
        return Stateless(step)
    if kind is OneHotEncoder and isinstance(step.categories, str):
        return OneHot(Layout(step))
    is_text = kind in (CountVectorizer, TfidfVectorizer) and step.vocabulary is None
    if (is_text and step.input == "content") or (kind is DictVectorizer and step.sort):
        return Vocabulary(step)
    if kind is SimpleImputer and step.strategy in ("most_frequent", "constant"):
        return ValueImputer(step)
    is_numeric = kind is SimpleImputer and step.strategy in ("mean", "median")
    if is_numeric and identify_missing(step.missing_values) in ("nan", "NA"):
        return NumberImputer(step)
    if kind is AdditiveFeatures:
        return Additive(step)
    if is_scaler(step):
        return Scaler(step, defers=defers and not is_read)
    return Refitted(step)


def _choose_branches(step: Any, defers: bool, is_read: bool) -> Follower:
    parts = {
        name: branch._replace(follower=choose_follower(part, defers, is_read))
        for name, part, branch in list_branches(step)
    }
    branches = Branches(step, parts, is_read)
    if is_read and gives_frames(step) and Refitted in map(type, list_leaves(branches)):
        return Refitted(step)  # only its own fit_transform can make the frame of training rows
    return branches


def _selects_by_value(step: ColumnTransformer) -> bool:
    keys = (key for *_, key in step.transformers)
    return any(callable(key) and not isinstance(key, make_column_selector) for key in keys)
