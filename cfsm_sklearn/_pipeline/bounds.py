"""Check the last step's ``bounds`` against the columns that the transformers make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.feature_extraction import DictVectorizer
from sklearn.pipeline import Pipeline

from cfsm_sklearn._pipeline.following.choice import choose_chain
from cfsm_sklearn._pipeline.following.flow import Follower
from cfsm_sklearn._pipeline.following.one_hot import OneHot
from cfsm_sklearn._pipeline.following.others import Refitted
from cfsm_sklearn._pipeline.following.scaler import Scaler
from cfsm_sklearn._pipeline.following.tree import Branches, Chain, list_leaves
from cfsm_sklearn._pipeline.following.vocabulary import Vocabulary
from cfsm_sklearn._pipeline.steps import Steps, name_features
from cfsm_sklearn._typing import Array


def spell_like(bounds: Mapping[Any, Any], names: Array) -> Array:
    """Spell the names as ``bounds`` does. A missing code turns "band_3" into "band_3.0"."""
    known = set(names.tolist())
    keys = {str(key).removesuffix(".0"): key for key in bounds if key not in known}
    if not keys:
        return names
    return np.array([keys.get(str(name).removesuffix(".0"), name) for name in names], object)


def check_bounds(bounds: Any, front: Steps, names: Array | None, table: Array | None) -> None:
    """``table`` has each column's lower and upper bound, as the last step read them."""
    chain = choose_chain(Pipeline(front), defers=False)
    if isinstance(bounds, Mapping) and names is not None:
        known = set(names.tolist())
        for name in bounds:
            if name not in known and not _may_come(str(name), chain, list(map(str, names))):
                like = [one for one in names.tolist() if str(name) in str(one)] or names.tolist()
                raise ValueError(
                    f"bounds names {name!r}, and the transformers make no such column. Use the "
                    f"names that they give, such as {like[:5]}."
                )
    if table is None:
        return
    has_unit = (np.isfinite(table) & (table != 0)).any(axis=0)
    if (is_unclear := has_unit & _find_rescaled(chain, np.zeros(1, bool), len(has_unit))).any():
        column = int(is_unclear.argmax())
        raise ValueError(
            f"The bound on {column if names is None else names[column]!r} is not 0, and a step "
            "rescales that column, so the bound's unit is not clear. Pass the column through "
            "unscaled, as with 'passthrough' in a ColumnTransformer."
        )


def check_places_hold(bounds: Any, old: Steps, new: Steps) -> None:
    """Refuse bounds by position that would move to other columns."""
    if isinstance(bounds, Mapping) or not any(map(np.ndim, bounds)) or not old:
        return
    before, after = name_features(old, ()), name_features(new, ())
    if before is not None and after is not None and not np.array_equal(before, after):
        raise ValueError(
            "bounds goes by position, and this call changes the transformers' columns. Set it to "
            "a dict from their names to pairs, and call again."
        )


def _may_come(name: str, chain: Chain, names: list[str]) -> bool:
    """Whether it differs from one of ``names`` only in a category or a word."""
    for leaf in list_leaves(chain):
        if isinstance(leaf, OneHot):
            for feature, categories in enumerate(leaf.step.categories_):
                texts = list(map(str, categories))
                dropped = leaf.step.drop_idx_ is not None and leaf.step.drop_idx_[feature]
                value = _find_value(name, names, [f"_{text}" for text in texts], "_")
                if value is not None and (dropped is False or dropped is None):
                    return True
                if value is not None and value != texts[dropped]:
                    return True
        elif isinstance(leaf, Vocabulary):
            word = _find_value(name, names, list(leaf.step.vocabulary_), "")
            if word is not None and (
                isinstance(leaf.step, DictVectorizer) or word in leaf.step.build_analyzer()(word)
            ):
                return True
    return False


def _find_value(name: str, names: list[str], endings: list[str], joint: str) -> str | None:
    """Find the rest of ``name``, after a stem that ``names`` has in front of all but one ending."""
    known, some = set(names), endings[:50]
    stems = {one.removesuffix(end) for end in some[:2] for one in names if one.endswith(end)}
    for stem in sorted(stems, key=len, reverse=True):
        n_found = sum(stem + end in known for end in some)
        if name.startswith(stem + joint) and (joint or n_found == len(some)):
            return name.removeprefix(stem + joint)
    return None


def _find_rescaled(follower: Follower, inputs: Array, width: int | None) -> Array:
    """Find the output columns whose unit is not the user's. One value stands for all columns."""
    step = follower.step
    if isinstance(follower, Chain):
        for part in follower.parts:
            inputs = _find_rescaled(part, inputs, None)
        return inputs if len(inputs) == width or width is None else np.array([inputs.any()])
    if isinstance(follower, Branches):
        masks = []
        for branch in follower.parts.values():
            is_whole = branch.positions is None or len(inputs) != step.n_features_in_
            own = inputs if is_whole else inputs[branch.positions]
            mask = _find_rescaled(branch.follower, own, branch.width) | (branch.weight is not None)
            masks.append(
                np.broadcast_to(mask.any() if branch.width is None else mask, branch.width or 1)
            )
        return np.concatenate(masks)
    if isinstance(follower, OneHot | Vocabulary) or hasattr(step, "categories_"):
        return np.zeros(1, bool)
    is_scaler = isinstance(follower, Scaler) and getattr(step, "scale_", None) is not None
    keeps_names = isinstance(step, OneToOneFeatureMixin)
    is_own = not type(step).__module__.startswith(("sklearn.", "cfsm_sklearn."))
    is_learnt = isinstance(follower, Refitted) and (keeps_names or is_own)
    return np.array([inputs.any() or is_scaler or is_learnt])
