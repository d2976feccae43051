"""What the meta-learning classifier and regressor share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import clone

from cfsm_sklearn._data.inputs import has_no_rows
from cfsm_sklearn._data.targets import Labels, Targets, Values
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.params import BOOLEAN, COUNT, NONE, POSITIVE, RULES, Rule, one_of
from cfsm_sklearn._estimators.protocol import Estimator, default_params
from cfsm_sklearn._feedback import progress_bar
from cfsm_sklearn._meta import tasks as splitting
from cfsm_sklearn._meta.state import Adaptation, Latest, Learnt
from cfsm_sklearn._meta.tasks import Examples, make_task
from cfsm_sklearn._training import calls
from cfsm_sklearn._training.contents import Contents
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array, Plain

#: The parameters that only the paper's adaptation reads. Under "auto", setting one chooses it.
GRADIENT_PARAMS = ("inner_lr", "inner_steps", "first_order", "query_statistics")
#: By default ``fit`` passes over a table's tasks until it has played this many rounds or passes.
HEAD_ROUNDS, HEAD_EPOCHS = 1500, 30


class OnlineMetaEstimator(Estimator[Learnt]):
    _rules: ClassVar[Mapping[str, Rule]] = {
        **{name: RULES[name] for name in ("module", "max_epochs", "random_state", "verbose")},
        "adaptation": one_of("auto", "head", "gradient"),
        **dict.fromkeys(("inner_lr", "b1"), POSITIVE),
        "eta": NONE | POSITIVE,
        **dict.fromkeys(("inner_steps", "window", "n_tasks"), COUNT),
        **dict.fromkeys(("first_order", "query_statistics"), BOOLEAN),
    }
    _prefixes = ("module__",)
    #: What ``adapt`` returns.
    _adapted_kind: ClassVar[type[CSVRGEstimator]]

    def __init__(
        self,
        module: Any = None,
        *,
        adaptation: Literal["auto", "head", "gradient"] = "auto",
        inner_lr: float = 0.1,
        inner_steps: int = 1,
        window: int = 1,
        eta: float | None = None,
        b1: float = 1.0,
        first_order: bool = False,
        query_statistics: bool = False,
        n_tasks: int = 100,
        max_epochs: int | None = None,
        device: Any = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **torch_params: Any,
    ) -> None:
        self.module = module
        self.adaptation = adaptation
        self.inner_lr = inner_lr
        self.inner_steps = inner_steps
        self.window = window
        self.eta = eta
        self.b1 = b1
        self.first_order = first_order
        self.query_statistics = query_statistics
        self.n_tasks = n_tasks
        self.max_epochs = max_epochs
        self.device = device
        self.random_state = random_state
        self.verbose = verbose
        self._torch_params = torch_params

    def adapt(self, X: Any, y: Any) -> Any:
        """Return a new estimator for the task of these rows. The meta-learner is unchanged.

        Returns
        -------
        CSVRGClassifier or CSVRGRegressor
            It holds these rows, and its ``module`` is this learner's :meth:`without_data`. After
            any later call, it is what adapting to the rows that it then holds would give.
        """
        self._check_params()
        self._choose_adaptation(self._get_fitted())
        state, rows, targets = self._check_rows(self._get_fitted(), X, y)
        own = make_task(rows, rows, targets, state.declared).targets
        classes = own.classes if isinstance(own, Labels) and own.declared else None
        start = self.without_data()
        start._state = replace(start._get_fitted(), history=state.history[-1:])
        estimator = self._adapted_kind(start, device=self.device, random_state=state.seed)
        return estimator.fit(X, y, classes=classes)

    def predict(self, X: Any) -> Array:
        """Predict as ``adapt`` on the latest task's rows would."""
        return self._adapt_to_latest().predict(X)

    def without_data(self) -> Self:
        """Return a copy that holds no rows, to ship. It adapts, and can play more rounds.

        It has no latest task, so ``predict`` needs a round first. Use :meth:`adapt`.
        """
        state = self._get_fitted()
        stripped: Self = clone(self)
        stripped._state = replace(
            state,
            model=state.model.without_data(Values()),
            window=(),
            latest=None,
            head=state.head and state.head.drop_tasks(),
        )
        return stripped

    def __call__(self) -> Any:
        """Build an adapted estimator's module as it is before it has any rows."""
        from cfsm_sklearn._meta import rounds

        return rounds.build_start(self._get_fitted())

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__({"adaptation": "gradient", **attributes})  # as in formats 1 and 2

    @property
    def adaptation_(self) -> str:
        return "head" if self._get_fitted().head else "gradient"

    @property
    def history_(self) -> list[dict[str, Any]]:
        return [record._asdict() for record in self._get_fitted().history]

    @property
    def local_regret_(self) -> float:
        return self._get_fitted().regret

    @property
    def module_(self) -> Any:
        if self._get_fitted().head:
            return self().release_module(self._get_fitted().labels)
        return self._get_fitted().model.serving.module_

    def _fit(self, X: Any, y: Any, tasks: Any, classes: Any) -> Self:
        self._check_params()
        state, rows, targets = self._check_rows(self._make_blank(), X, y, classes)
        if tasks is None:
            state, rng = self._start(state, rows), np.random.default_rng([state.seed, 0, 2])
            drawn = splitting.draw_tasks(rows, self.n_tasks * (self.max_epochs or 1), rng)
            pairs = ((rows.select(support), rows.select(query)) for support, query in drawn)
            return self._play("fit", state, pairs, targets, splitting.draw_sample(rows, rng))
        groups = splitting.group_rows(tasks, len(rows.y))
        state, rng = self._start(state, rows), np.random.default_rng([state.seed, 0, 3])
        n_epochs = min(math.ceil(HEAD_ROUNDS / len(groups)), HEAD_EPOCHS) if state.head else 1
        later = (rng.permutation(len(groups)) for _ in range(1, self.max_epochs or n_epochs))
        order = enumerate(itertools.chain(range(len(groups)), itertools.chain.from_iterable(later)))
        pairs = (_split(rows.select(groups[group]), state, n_rounds) for n_rounds, group in order)
        return self._play("fit", state, pairs, targets, rows.select(groups[-1]))

    def _partial_fit(self, X: Any, y: Any, query: Any, classes: Any) -> Self:
        self._check_params()
        if isinstance(classes, tuple) and classes and np.ndim(classes[0]) > 0:
            raise ValueError("The third argument is classes. Pass the query rows as query=(X, y).")
        if has_no_rows(X) and has_no_rows(y) and query is None:
            return self
        state, rows, targets = self._check_rows(self._state or self._make_blank(), X, y, classes)
        rows = Examples(rows.x.copy(), rows.y.copy())
        state = self._start(state, rows)
        if query is None:
            pair = _split(rows, state, state.n_rounds)
        elif isinstance(query, tuple | list) and len(query) == 2:
            state, others, targets = self._check_rows(state, query[0], query[1], classes, targets)
            pair = rows, Examples(others.x.copy(), others.y.copy())
        else:
            raise ValueError("query must be a pair, (X_query, y_query), or None.")
        return self._play("partial_fit", state, [pair], targets, rows)

    def _start(self, state: Learnt, rows: Examples) -> Learnt:
        from cfsm_sklearn._meta import rounds

        adaptation = self._choose_adaptation(state)
        if state.n_rounds:
            return state
        return rounds.start_learning(self, state, rows, adaptation)

    def _choose_adaptation(self, state: Learnt) -> str:
        """Return "auto" if it is left to the module. Refuse a parameter that would be ignored."""
        defaults = default_params(type(self))
        chosen: str = self.adaptation
        given = [name for name in GRADIENT_PARAMS if getattr(self, name) != defaults[name]]
        if state.n_rounds:
            learnt = "head" if state.head else "gradient"
            if chosen not in ("auto", learnt):
                raise ValueError(
                    f"This learner has been trained under adaptation={learnt!r}, and the weights "
                    "cannot carry over. Set it back, or call fit to start afresh."
                )
            chosen = learnt
        if given and chosen == "head":
            raise ValueError(
                f"{given[0]} applies only to adaptation='gradient', and this learner adapts its "
                "head. Leave it at its default, or fit with adaptation='gradient'."
            )
        return "gradient" if given else chosen

    def _play(
        self,
        method: str,
        state: Learnt,
        pairs: Iterable[tuple[Examples, Examples]],
        targets: Targets,
        latest: Examples,
    ) -> Self:
        from cfsm_sklearn._meta import rounds

        tasks = (make_task(*pair, targets, state.declared) for pair in pairs)
        with progress_bar(self.verbose, method, "tasks") as progress:
            after = rounds.play(self, state, tasks, progress)
        task = make_task(latest, latest, targets, state.declared)
        values = targets if isinstance(targets, Values) else None
        self._state = replace(after, latest=Latest(task, self._adaptation), values=values)
        return self

    def _make_blank(self) -> Learnt:
        from cfsm_sklearn._meta.rounds import read_recipe
        from cfsm_sklearn._network import NetworkModel

        return Learnt(model=NetworkModel(read_recipe(self)), seed=calls.new_seed(self))

    def _check_rows(
        self, state: Learnt, X: Any, y: Any, classes: Any = None, known: Targets | None = None
    ) -> tuple[Learnt, Examples, Targets]:
        """Return the rows, what their ``y`` is coded in, and the state with what they fix."""
        model, x = calls.check_features(self, state.model, X)
        if known is None:
            known = self._adapted_kind._no_targets
            if state.values is not None:  # every task has the same targets
                known = state.values
        new = Contents.checked(Fitted(model, known, None), x.shape[0], y, classes, None, None)
        splitting.check_one_label(new.targets)
        declared = state.declared
        if classes is not None and isinstance(new.targets, Labels):
            if extra := set(new.targets.code_of).difference(new.targets.declared):
                raise ValueError(f"y has the label {min(extra)!r}, which is not in classes.")
            declared = new.targets.classes
        return replace(state, model=model, declared=declared), Examples(x, new.y), new.targets

    @property
    def _adaptation(self) -> Adaptation:
        return Adaptation(float(self.inner_lr), int(self.inner_steps))

    def _adapt_to_latest(self) -> Any:
        from cfsm_sklearn._meta import rounds

        state = self._get_fitted()
        if not state.cache:
            task, adaptation = state.latest_task(ValueError)
            model = rounds.adapt(state, task, np.ones(len(task.support.y)), adaptation)
            estimator = self._adapted_kind(model.recipe.maker, device=self.device)
            estimator._state = Fitted(model, task.targets, None)
            state.cache.append(estimator)
        return state.cache[0]

    def _create_model(self, recipe: Any) -> Any:
        """Return the untrained model of an estimator whose ``module`` is this learner."""
        from cfsm_sklearn._meta.adapted import AdaptedModel

        return AdaptedModel(recipe, self._get_fitted().model.layout)

    def _check_start(self) -> None:
        self._check_params()
        self._choose_adaptation(self._get_fitted())
        if self._get_fitted().latest is not None:
            raise ValueError(
                "This meta-learner holds rows of other tasks, and may go on learning, so it "
                "cannot be a module. Call its adapt, or pass its without_data()."
            )

    def _to_plain(self, state: Learnt) -> Plain:
        return state.to_plain()

    def _from_plain(self, plain: Plain) -> Learnt:
        return Learnt.from_plain(plain, self.device)


def _split(rows: Examples, state: Learnt, n_rounds: int) -> tuple[Examples, Examples]:
    rng = np.random.default_rng([state.seed, n_rounds])
    if state.head:
        return splitting.split_at_random(rows, rng, by_class=state.declared is None)
    return splitting.split(rows, rng)
