"""A pipeline's stored form: built-in types, arrays and Arrow data, with no private class."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import config_context, get_config

from cfsm_sklearn._estimators.last_step import LastStep
from cfsm_sklearn._estimators.stored import is_for_a_folder
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Lazy, native
from cfsm_sklearn._pipeline.following.tree import Chain, is_quick, leaves
from cfsm_sklearn._pipeline.following.vocabulary import Vocabulary
from cfsm_sklearn._pipeline.held import Followers, Held, Steps
from cfsm_sklearn._pipeline.raw import stored as raw
from cfsm_sklearn._pipeline.raw.store import RawRows
from cfsm_sklearn._rows.threads import ahead
from cfsm_sklearn._typing import Plain

_COUNTS = ("n_fitted", "n_added", "n_removed", "why")
#: A load transforms this many chunks at once, which stay in the cache, on this many threads.
_CHUNKS, _THREADS = 2, 2


def to_plain(steps: Steps, held: Held) -> Plain:
    """``steps`` and ``_held``. The rows' estimator is kept apart, and None is in its place."""
    holder = steps[-1][1] if held.holder is None else held.holder
    last, followers = LastStep(steps[-1][1], holder), held.followers
    if followers is not None and not followers.follow(steps[:-1]):
        followers = None
    # Features that change with every new word would have to be written again at every save.
    lacks_features = bool(
        is_for_a_folder() and followers and last.is_linear and is_quick(followers.chain())
    )
    saved: Any
    if is_for_a_folder():  # a save keeps other threads from training until it has ended
        saved = last.without_features() if lacks_features else holder
    else:
        saved = type(holder), holder.__getstate__()
    plain = {
        **{name: getattr(held, name) for name in _COUNTS},
        "form": held.form and raw.form_to_plain(held.form),
        "rows": held.rows and raw.rows_to_plain(held.rows, is_for_a_folder()),
        "holder": saved,
        "is_holder_apart": held.holder is not None,
        "lacks_features": lacks_features,
        "serving": held.serving and _swapped(held.serving, holder, None),
        "followers": followers and {"summaries": followers.summaries(), "lag": followers.lag},
    }
    return {"steps": _swapped(steps, holder, None), "_held": plain}


def from_plain(steps: Steps, plain: Plain) -> Plain:
    holder, saved = plain["holder"], plain["followers"]
    if isinstance(holder, tuple):
        kind, state = holder
        holder = object.__new__(kind)
        holder.__setstate__(state)
    steps, form = (
        _swapped(steps, None, holder),
        plain["form"] and raw.form_from_plain(plain["form"]),
    )
    last, rows = (
        LastStep(steps[-1][1], holder),
        plain["rows"] and raw.rows_from_plain(plain["rows"], form),
    )
    held = Held(
        form,
        rows,
        last.mark() if rows else None,
        followers=saved and Followers(steps[:-1], None, saved["summaries"], saved["lag"]),
        holder=holder if plain["is_holder_apart"] else None,
        serving=plain["serving"] and _swapped(plain["serving"], None, holder),
        **{name: plain[name] for name in _COUNTS},
    )
    if plain["lacks_features"]:
        steps, held = _with_features(steps, held, last)
    return {"steps": steps, "_held": held}


def _with_features(steps: Steps, held: Held, last: LastStep) -> tuple[Steps, Held]:
    assert held.followers is not None
    rows, config = held.raw_rows(), get_config()

    def followed(part: RawRows) -> tuple[Chain, Flow]:
        call = Call(part.size, 0, Lazy(lambda: np.ones(part.size, bool)), Lazy(lambda: np.empty(0)))
        return chain.follow(Flow(None, None, Lazy(part.all)), call, None)

    def features(part: RawRows) -> Any:
        with config_context(**config):  # each thread has its own
            return native(followed(part)[1].held())

    try:
        chain = held.followers.chain()
        if any(isinstance(leaf, Vocabulary) for leaf in leaves(chain)):
            chain, flow = followed(rows)  # it keeps the counts of them all, for the next call
            last.restore_features([native(flow.held())])
        else:
            starts = range(0, len(rows.chunks), _CHUNKS)
            parts = (replace(rows, chunks=rows.chunks[at : at + _CHUNKS]) for at in starts)
            with closing(ahead(features, parts, _THREADS, _THREADS)) as blocks:
                last.restore_features(blocks)
    except (ValueError, TypeError, AttributeError) as error:
        # As when another version of scikit-learn cannot run them. The rows must not be lost.
        warn(f"The saved transformers do not work here, and refit() will replace them: {error!r}")
        return steps, replace(held, n_fitted=0, followers=None, holder=last.holder, why=str(error))
    followers = Followers.of(chain, held.followers.lag)
    return [*followers.steps, steps[-1]], replace(held, followers=followers)


def _swapped(steps: Steps, old: Any, new: Any) -> Steps:
    *front, (name, last) = steps
    return [*front, (name, new if last is old else last)]
