"""``OnlineMetaClassifier``."""

from __future__ import annotations

from typing import Any, Self

from sklearn.base import ClassifierMixin

from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._estimators.classifier import CSVRGClassifier
from cfsm_sklearn._meta.base import OnlineMetaEstimator
from cfsm_sklearn._training.turns import lock_to_train
from cfsm_sklearn._typing import Array


class OnlineMetaClassifier(ClassifierMixin, OnlineMetaEstimator):
    """Learns, from a stream of small tasks, a network that suits the next from a few rows.

    In each round it adapts to a task's *support* rows, and suffers the loss on its *query*
    rows. The gradient of that loss, through the adaptation, goes into AdaGrad-Norm.
    Tasks may differ in labels, number of classes and size. It keeps the rows of the latest tasks.

    Parameters
    ----------
    module : torch.nn.Module class, factory or instance, optional
        None is ``cfsm_sklearn.modules.MLP``. An instance is copied, and never changed.
    adaptation : {"auto", "head", "gradient"}, default="auto"
        "head" freezes the body, and solves the last layer with a penalty that is centred on the
        learnt one. "gradient" is the paper's algorithm, which takes gradient steps on all the
        weights. "auto" is "head", unless the module does not end in a linear layer, or one of
        ``inner_lr``, ``inner_steps``, ``first_order`` and ``query_statistics`` is set. Those four
        are for "gradient" alone.
    inner_lr : float, default=0.1
        The adaptation's step size (the paper's α).
    inner_steps : int, default=1
        The adaptation's steps, each on all the support rows.
    window : int, default=1
        How many of the latest tasks an update averages over (the paper's m).
    eta : float, optional
        An update is ``eta / sqrt(b1 ** 2 + local_regret_)`` times the gradient. By default it is 1,
        or 2.5 for "head" on a module with batch norm.
    b1 : float, default=1.0
    first_order : bool, default=False
        Leave out the second derivatives, which is quicker and no longer the exact gradient.
    query_statistics : bool, default=False
        In training rounds, let batch norm use the query rows' own statistics, as published
        benchmarks do. Predictions always use the support rows'.
    n_tasks : int, default=100
        How many tasks ``fit`` draws when it is given no task ids.
    max_epochs : int, optional
        The passes of ``fit`` over the tasks. By default it is 1, but for "head" with task ids it is
        enough for 1,500 rounds, up to 30.
    device : str or torch.device, default="auto"
        "auto" is CUDA where there is one.
    random_state : int or RandomState, optional
        Seeds the weights, dropout, and the splitting and drawing of tasks. It is read at the first
        call.
    verbose : int, default=0
        1 shows a progress bar on calls that take over a second, and 2 on every call.
    **torch_params
        ``module__*``, as in skorch.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The latest task's labels.
    adaptation_ : str
        "head" or "gradient".
    module_ : torch.nn.Module
        The shared starting point. It can be the ``module`` of a ``CSVRGClassifier``.
    history_ : list of dict
        The last 10,000 rounds, in a form that ``pandas.DataFrame`` accepts. ``query_loss`` and
        ``query_score`` are from before the round's update.
    local_regret_ : float
        The sum, over all rounds, of the squared norm of the window's mean gradient.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if ``X`` had string column names.

    Examples
    --------
    >>> from cfsm_sklearn import OnlineMetaClassifier
    >>> meta = OnlineMetaClassifier(random_state=0)
    >>> meta = meta.fit([[-2], [-1], [1], [2]] * 2, [0, 0, 1, 1] * 2, tasks=list("aaaabbbb"))
    >>> meta.adapt([[-1], [1]], ["cold", "warm"]).predict([[3]]).tolist()
    ['warm']
    """

    _adapted_kind = CSVRGClassifier

    def fit(self, X: Any, y: Any, tasks: Any = None, *, classes: Any = None) -> Self:
        """Drop all state, and play ``max_epochs`` rounds for each task in a table.

        Parameters
        ----------
        X, y
            Rows of any form that the module takes, and their labels.
        tasks : array-like of shape (n_samples,), optional
            Each row's task id. The first pass is in order of first appearance, and later ones are
            shuffled. Without ids, ``n_tasks`` few-shot tasks a pass are drawn from the rows,
            and ``predict`` is adapted to a sample of the whole table.
        classes : array-like, optional
            As in :meth:`partial_fit`.

        Returns
        -------
        self
        """
        with lock_to_train(self):
            return self._fit(X, y, tasks, classes)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, query: Any = None) -> Self:
        """Play one round, on one task.

        Parameters
        ----------
        X, y
            The task's rows. ``predict`` is adapted to them from now on.
        classes : array-like, optional
            Labels that the tasks share. From now on, a task whose labels are among them has them
            all, so it can predict a class that its own rows lack.
        query : (X_query, y_query), optional
            The rows to suffer the loss on. By default, part of ``X`` is set aside for that.

        Returns
        -------
        self
        """
        with lock_to_train(self):
            return self._partial_fit(X, y, query, classes)

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of ``classes_``, shape (n_samples, n_classes)."""
        return self._adapt_to_latest().predict_proba(X)

    def predict_log_proba(self, X: Any) -> Array:
        """The log of :meth:`predict_proba`."""
        return self._adapt_to_latest().predict_log_proba(X)

    def decision_function(self, X: Any) -> Array:
        """Scores of shape (n_samples, n_classes), or for two classes the second's log-odds."""
        return self._adapt_to_latest().decision_function(X)

    @property
    def classes_(self) -> Array:
        latest = self._get_fitted().latest_task(AttributeError)
        assert isinstance(latest.task.targets, Labels)
        return latest.task.targets.classes.copy()
