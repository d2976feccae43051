"""Plots. They need matplotlib, the ``plot`` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cfsm_sklearn._extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["plot_history"]


def plot_history(estimator: Any) -> Figure:
    """Plot the rows held, the work done and the loss on new rows, call by call.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline

    Returns
    -------
    matplotlib.figure.Figure
        Three panels over the calls in ``estimator.history_``. The last has ``new_loss``, the loss
        on each call's rows before training on them, which rises when the data drift.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.plotting import plot_history
    >>> model = CSVRGRegressor().partial_fit([[0], [1]], [0, 1]).partial_fit([[2]], [2])
    >>> plot_history(model).axes[0].get_ylabel()
    'rows held'
    """
    plt = require("matplotlib.pyplot")
    history = estimator.history_
    calls, moves = [one["call"] for one in history], [one for one in history if one["anchor_moved"]]
    figure, (rows, work, loss) = plt.subplots(3, sharex=True, figsize=(7, 6), layout="constrained")
    rows.plot(calls, [one["n_samples"] for one in history], ".-", markersize=3)
    rows.set(ylabel="rows held", ylim=(0, None))
    work.plot(calls, [one["n_grad_evals"] for one in history], ".-", markersize=3)
    moved = [[one[name] for one in moves] for name in ("call", "n_grad_evals")]
    work.plot(*moved, "o", fillstyle="none", label="anchor moved")
    work.set(ylabel="one-row gradients", ylim=(0, None))
    work.legend()
    scored = [one for one in history if one["new_loss"] is not None]
    loss.plot(*([one[name] for one in scored] for name in ("call", "new_loss")), ".-", markersize=3)
    loss.set(xlabel="call", ylabel="loss on new rows")
    loss.xaxis.get_major_locator().set_params(integer=True)
    return figure
