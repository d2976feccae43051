"""``CSVRGClassifier``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from cfsm_sklearn._data.blocks import compute_together
from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import FirstLabels, Labels, Values
from cfsm_sklearn._estimators.base import CSVRGEstimator, read_only
from cfsm_sklearn._estimators.params import CLASS_RULES, RULES, Rule, one_of
from cfsm_sklearn._family import INDICATOR_SQUARES
from cfsm_sklearn._rows import Storage
from cfsm_sklearn._typing import Array


def _has_probabilities(classifier: CSVRGClassifier) -> bool:
    if classifier._state is None:
        return classifier.loss != "squared_error"
    return classifier._state.model.family != INDICATOR_SQUARES


class CSVRGClassifier(ClassifierMixin, CSVRGEstimator):
    """A classifier whose training rows can be added and removed.

    By default it is logistic regression, and after every call it is within ``tol`` of
    ``LogisticRegression(C=1 / (alpha * total_weight))`` trained on the rows that it then holds.
    It keeps a copy of those rows, so ship :meth:`without_data` rather than the estimator itself.

    A ``y`` of sets, or a 0/1 matrix, makes it multi-label. The linear model is then
    ``OneVsRestClassifier``'s. Sets and a frame's columns go by name, so they may bring a new label.

    Parameters
    ----------
    module : torch.nn.Module class, factory or instance, optional
        None is the linear model. An instance is copied with its weights, and never changed.
    criterion : torch loss class or instance, optional
        Cross-entropy by default. Given with ``module=None``, the linear model runs through skorch.
    optimizer : torch optimizer class, optional
        For modules. It is handed the solver's gradient. Adam for "auto", and otherwise plain SGD.
    loss : {"log_loss", "squared_error"}, default="log_loss"
        For the linear model. "squared_error" is ``RidgeClassifier(alpha=1 / C)``, which takes new
        rows and classes far faster, and has no ``predict_proba``.
    alpha : float, default=1e-4
        The objective is the weighted mean loss plus ``alpha`` times the penalty, which by default
        is half the squared weights. Intercepts are not penalised. (The paper's α is
        ``refresh_fraction``.)
    C : float, optional
        If set, ``alpha`` is ignored, and is ``1 / (C * total_weight)`` at every call. The model is
        then ``LogisticRegression(C=C)``, however many rows it holds.
    l1_ratio : float, default=0.0
        For the linear model: the share of the penalty that is the weights' L1 norm. Above 0, some
        coefficients become exactly 0.
    bounds : pair or dict, optional
        For the linear model with two classes: ``(lower, upper)`` for the coefficients, each a
        number, one number a feature, or None for no bound. Or a dict from feature name to a pair.
    fit_intercept : bool, default=True
        Whether the linear model has an intercept.
    class_weight : dict or "balanced", optional
        Multiplies each row's weight. "balanced" follows the rows now held.
    unknown_classes : {"auto", "add", "raise"}, default="auto"
        What to do with a label outside the declared ``classes``. "auto" refuses a new one, and
        "raise" also one that is held. "add" gives it a column, with a warning that names the
        columns that moved. With none declared, any label may come.
    max_samples : int, optional
        A sliding window: past this many rows, those that came first leave.
    max_age : str, timedelta or number, optional
        A window in time, such as "90D". A row leaves once its timestamp is more than this before
        the latest one held. It is a number if the timestamps are numbers.
    half_life : str, timedelta or number, optional
        A row's weight halves with each such span between its timestamp and the latest one held.
    solver : {"auto", "csvrg-pl", "sgd"}, default="auto"
        "auto" is the tuned method, and the only one that holds ``tol``. "csvrg-pl" is the paper's
        Algorithms 1 and 2, and "sgd" its baseline.
    tol : float, default=1e-4
        How far the linear model's objective may be above its minimum.
    total_tol : float or None, default=0.1
        The same for the objective summed over the rows, so that a rare category is retraining's
        too. A call proves ``min(tol, total_tol / n)``, where ``n`` is the effective number of rows
        held, ``sum(s)**2 / sum(s**2)`` for their weights ``s``. It aims lower still where the rows
        are fitted almost exactly. None leaves only ``tol``.
    max_epochs : int, optional
        Under the ``tol`` promise, the most passes' worth of work in one call (5,000). Otherwise,
        the passes that ``fit`` trains for (30, or 3 for a pretrained text model). A network's
        partial calls under "auto" spend in proportion.
    n_steps : int or callable, optional
        Inner steps a call (the paper's T; 10 for its solvers), or a function of the stage number,
        from 1.
    batch_size : int, optional
        Rows an inner step (100 for the paper's solvers, and 32 for a network under "auto").
    lr : float, optional
        The step size. By default it follows from the module, or the rows' norms.
    lr_schedule : {"linear", "constant"} or callable, default="linear"
        "linear" falls from ``lr`` to ``lr / 10`` within each call. A function maps the step's
        number in the call, from 0, to its step size.
    refresh_fraction : float, optional
        Move the anchor once the rows added or removed since it was set reach this share of the
        rows held: 0.01 for "csvrg-pl". For a network that scrubs, it puts off the deep scrub until
        this share of the rows has left. By default every ``partial_unfit`` brings one.
    forget : {"auto", "descend", "scrub", "rollback", "retrain"}, default="auto"
        After a removal, "descend" runs one stage on the remaining rows. "scrub", for networks,
        first undoes what the removed rows left in the weights. "rollback", for networks, trains on
        from a checkpoint that is older than those rows. "retrain" gives the very weights of a
        fresh ``fit``. "auto" scrubs a network under ``solver="auto"``, and otherwise descends.
        A network forgets rows that expire in the same way, though a scrub waits for a tenth.
    augment : callable, optional
        For modules: a random transform of each training batch, such as torchvision's.
    device : str or torch.device, default="auto"
        For modules. "auto" is CUDA where there is one.
    cuda_graphs : bool or "auto", default="auto"
        Whether to replay a module's training step as a CUDA graph. "auto" does so for this
        package's modules, and True for any. It has no effect on a CPU.
    callbacks : list of skorch callbacks, optional
        For modules. One that cannot work here is refused by name.
    early_stopping : bool, default=False
        For modules: never train on some of the rows, and end each call with the weights whose loss
        on those is least. A call stops after 10 passes with no new best.
    validation_fraction : float, default=0.1
        The share of the rows that ``early_stopping`` sets aside. They come and go like the others.
    storage : DaskStorage, optional
        Keeps the rows on a Dask cluster, rather than in this process.
    random_state : int or RandomState, optional
        Seeds the sampling of rows, and a module's weights, dropout and ``augment``.
        It is read at the first call.
    verbose : int, default=0
        1 shows a progress bar on calls that take over a second, and 2 on every call.
    **torch_params
        ``module__*``, ``criterion__*`` and ``optimizer__*``, as in skorch.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels declared or held, sorted. For a multi-label ``y``, in the order in which they
        came, with a placeholder where one has left with its last row.
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two classes
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if ``X`` had string column names.
    n_samples_ : int
        How many rows are held.
    sample_ids_ : ndarray of shape (n_samples,), or a dict of them for named ids
        Their ids, in the order in which they came. None for a row that was added without one.
    gap_bound_ : float
        For the linear model under ``solver="auto"``: the most that the objective can be above its
        minimum, as the last call proved. If it is above ``tol``, that call warned.
    n_grad_evals_ : int
        One-row gradients since ``fit``. A Hessian product with one row counts as one.
    net_ : skorch.NeuralNet
        With ``module_``, as of the last call. Only a network has them.
    module_ : torch.nn.Module
    history_ : list of dict
        The last 1,000 calls, in a form that ``pandas.DataFrame`` accepts. Each has ``call`` (its
        number), ``method``, ``seconds``, ``n_samples`` (held after it), ``n_added``,
        ``n_skipped``, ``n_removed`` (of which ``n_expired`` by a window and ``n_replaced`` by
        ``if_held``), ``n_missing``, ``new_loss`` (the mean loss on the added rows before training
        on them), ``gap_bound``, ``n_grad_evals`` and ``anchor_moved`` (whether the solver made a
        new anchor).

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGClassifier
    >>> model = CSVRGClassifier()
    >>> model = model.partial_fit([[0], [1]], ["low", "high"], sample_ids=["ann", "bo"])
    >>> model = model.partial_fit([[5]], ["huge"], sample_ids=["cy"])
    >>> model.predict([[6]]).tolist()
    ['huge']
    >>> model.partial_unfit(sample_ids=["cy"]).predict([[6]]).tolist()
    ['high']
    """

    _rules: ClassVar[Mapping[str, Rule]] = (
        RULES | CLASS_RULES | {"loss": one_of("log_loss", "squared_error")}
    )
    _no_targets = FirstLabels()

    def __init__(
        self,
        module: Any = None,
        *,
        loss: Literal["log_loss", "squared_error"] = "log_loss",
        criterion: Any = None,
        optimizer: Any = None,
        alpha: float = 1e-4,
        C: float | None = None,
        l1_ratio: float = 0.0,
        bounds: Any = None,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        unknown_classes: Literal["auto", "add", "raise"] = "auto",
        max_samples: int | None = None,
        max_age: Any = None,
        half_life: Any = None,
        solver: Literal["auto", "csvrg-pl", "sgd"] = "auto",
        tol: float = 1e-4,
        total_tol: float | None = 0.1,
        max_epochs: int | None = None,
        n_steps: int | Callable[[int], int] | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        lr_schedule: Literal["linear", "constant"] | Callable[[int], float] = "linear",
        refresh_fraction: float | None = None,
        forget: Literal["auto", "descend", "scrub", "rollback", "retrain"] = "auto",
        augment: Callable[[Any], Any] | None = None,
        device: Any = "auto",
        cuda_graphs: bool | Literal["auto"] = "auto",
        callbacks: list[Any] | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        storage: Storage | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **torch_params: Any,
    ) -> None:
        self._store_params(locals())

    def predict(self, X: Any) -> Array:
        """The best of ``classes_`` for each row, or if it is multi-label, a 0 or 1 for each."""
        return self._predict_from(X, _choose_labels)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """The probability of each of ``classes_``, shape (n_samples, n_classes)."""
        return self._predict_from(X, _compute_proba)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """The log of :meth:`predict_proba`, which is finite even where that rounds to 0."""
        return self._predict_from(X, _compute_log_proba)

    def decision_function(self, X: Any) -> Array:
        """Scores of shape (n_samples, n_classes), or for two classes only the second's."""
        return self._predict_from(X, _compute_decision)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy of :meth:`predict`. A multi-label row counts if all its labels are right."""
        X, y = unpack_dataset(X, y)
        y, predicted, weight = compute_together(y, self.predict(X), sample_weight)
        if isinstance(labels := self._get_fitted().targets, LabelSets):
            y = labels.align(y)[1]
            predicted = np.pad(predicted, [(0, 0), (0, y.shape[1] - labels.n_outputs)])
        return accuracy_score(y, predicted, sample_weight=weight)

    @property
    def classes_(self) -> Array:
        labels = self._get_fitted().targets
        assert not isinstance(labels, Values)
        return labels.classes.copy()

    @property
    def coef_(self) -> Array:
        coef, _, labels = self._coefficients()
        return _merge_two_classes(coef, labels)

    @property
    def intercept_(self) -> Array:
        _, intercept, labels = self._coefficients()
        return _merge_two_classes(intercept, labels)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.class_weight is None
        return tags


def _is_binary(labels: Labels | LabelSets) -> bool:
    return isinstance(labels, Labels) and labels.n_outputs == 2


def _choose_labels(scores: Array, labels: Labels | LabelSets) -> Array:
    if isinstance(labels, LabelSets):
        return (scores > 0).astype(labels.dtype)
    return labels.classes[scores.argmax(axis=1)]


def _compute_proba(scores: Array, labels: Labels | LabelSets) -> Array:
    return expit(scores) if isinstance(labels, LabelSets) else softmax(scores, axis=1)


def _compute_log_proba(scores: Array, labels: Labels | LabelSets) -> Array:
    return log_expit(scores) if isinstance(labels, LabelSets) else log_softmax(scores, axis=1)


def _compute_decision(scores: Array, labels: Labels | LabelSets) -> Array:
    return scores[:, 1] - scores[:, 0] if _is_binary(labels) else scores


def _merge_two_classes(lines: Array, labels: Labels | LabelSets) -> Array:
    return read_only(lines[1:] - lines[:1] if _is_binary(labels) else lines)
