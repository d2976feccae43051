"""Transform a pipeline's test rows by the route that its training rows take.

scikit-learn's checks in ``ColumnTransformer.transform`` cost more than all the rest of a backtest's
step. They can be spared, since the test rows come from the table that the model was trained on.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from cfsm_sklearn._pipeline.following.data import gives_frames, to_matrix
from cfsm_sklearn._pipeline.following.flow import Call, Selection, start_flow
from cfsm_sklearn._pipeline.following.imputer import NumberImputer, ValueImputer
from cfsm_sklearn._pipeline.following.one_hot import OneHot
from cfsm_sklearn._pipeline.following.others import Identity, Passthrough
from cfsm_sklearn._pipeline.following.scaler import Scaler
from cfsm_sklearn._pipeline.following.tree import list_leaves
from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline
from cfsm_sklearn._pipeline.raw import reading

#: The followers that can transform rows that are not held.
_QUICK = (OneHot, Scaler, NumberImputer, ValueImputer, Identity, Passthrough)


def skip_transformers(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the last step and its features where that is quicker, or else both as given."""
    if type(model) is not IncrementalPipeline or not hasattr(X, "columns"):
        return model, X
    steps, front = model._serve()
    last, chain = steps[-1][1], front and front.chain
    if not (chain and front and front.form) or hasattr(last, "feature_names_in_"):
        return model, X
    if all(type(one) in _QUICK and not gives_frames(one.step) for one in list_leaves(chain)):
        with suppress(ValueError):  # scikit-learn's own route says what is wrong
            raw = reading.encode(X)
            if raw.form.dtypes == front.form.dtypes:
                rows = Selection(raw.size, lambda: np.arange(raw.size), lambda: raw)
                flow = chain.follow(start_flow(), Call(rows))[1]
                features = to_matrix(flow.after[rows])
                return last, flow.scaling.transform(features) if flow.scaling else features
    return model, X
