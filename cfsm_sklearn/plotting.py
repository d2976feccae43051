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
        on each call's rows before training on them, which rises when the data drift. ``axes`` has
        the first two, and the last is ``axes[1].child_axes[0]``.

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
    figure = plt.figure(figsize=(7, 6), layout="none")
    grid = figure.add_gridspec(3, left=0.14, right=0.98, bottom=0.08, top=0.96, hspace=0.15)
    rows = figure.add_subplot(grid[0])
    work = figure.add_subplot(grid[1], sharex=rows)
    # Programs unpack figure.axes as a pair, so the third panel is an inset.
    bounds = grid[2].get_position(figure).bounds
    loss = work.inset_axes(bounds, transform=figure.transFigure, sharex=rows)
    for panel in (rows, work):
        panel.tick_params(labelbottom=False)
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
