"""What the meta-learning classifier and regressor share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from cfsm_sklearn._data.inputs import has_no_rows
from cfsm_sklearn._data.targets import Labels, Targets, Values
from cfsm_sklearn._estimators import calls
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.params import BOOLEAN, COUNT, POSITIVE, RULES, Rule
from cfsm_sklearn._estimators.protocol import Estimator
from cfsm_sklearn._estimators.state import Fitted
from cfsm_sklearn._feedback import progress_bar
from cfsm_sklearn._meta import tasks as splitting
from cfsm_sklearn._meta.state import Adaptation, Latest, Learnt
from cfsm_sklearn._meta.tasks import Examples, Task, own_task
from cfsm_sklearn._typing import Array, Plain


class OnlineMetaEstimator(Estimator[Learnt]):
    _rules: ClassVar[Mapping[str, Rule]] = {
        **{name: RULES[name] for name in ("module", "random_state", "verbose")},
        **dict.fromkeys(("inner_lr", "eta", "b1"), POSITIVE),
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
        inner_lr: float = 0.1,
        inner_steps: int = 1,
        window: int = 1,
        eta: float = 1.0,
        b1: float = 1.0,
        first_order: bool = False,
        query_statistics: bool = False,
        n_tasks: int = 100,
        device: Any = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **torch_params: Any,
    ) -> None:
        self.module = module
        self.inner_lr = inner_lr
        self.inner_steps = inner_steps
        self.window = window
        self.eta = eta
        self.b1 = b1
        self.first_order = first_order
        self.query_statistics = query_statistics
        self.n_tasks = n_tasks
        self.device = device
        self.random_state = random_state
        self.verbose = verbose
        self._torch_params = torch_params

    def adapt(self, X: Any, y: Any) -> Any:
        """A new estimator for the task that these rows come from. The meta-learner is unchanged.

        Returns
        -------
        CSVRGClassifier or CSVRGRegressor
            Fitted by ``inner_steps`` steps from ``module_``. It holds these rows.
        """
        self._check_params()
        state, rows, targets = self._checked(self._fitted(), X, y)
        return self._adapted(state, own_task(rows, rows, targets, state.declared), self._adaptation)

    def predict(self, X: Any) -> Array:
        """The predictions of ``adapt`` on the latest task's rows."""
        return self._for_latest().predict(X)

    def without_data(self) -> Self:
        """A copy that holds no rows, to ship. It adapts, and can play more rounds.

        It has no latest task, so ``predict`` needs a round first. Use :meth:`adapt`.
        """
        state = self._fitted()
        stripped: Self = clone(self)
        model = state.model.without_data(Values())
        stripped._state = replace(state, model=model, window=(), latest=None)
        return stripped

    @property
    def history_(self) -> list[dict[str, Any]]:
        return [record._asdict() for record in self._fitted().history]

    @property
    def local_regret_(self) -> float:
        return self._fitted().regret

    @property
    def module_(self) -> Any:
        return self._fitted().model.serving.module_

    def _fit(self, X: Any, y: Any, tasks: Any, classes: Any) -> Self:
        self._check_params()
        state, rows, targets = self._checked(self._blank(), X, y, classes)
        if tasks is None:
            rng = np.random.default_rng([state.seed, 0, 2])
            drawn = splitting.drawn(rows, self.n_tasks, rng)
            pairs = ((rows.select(support), rows.select(query)) for support, query in drawn)
            return self._play("fit", state, pairs, targets, splitting.sample_of(rows, rng))
        groups = splitting.groups(tasks, len(rows.y))
        pairs = (_split(rows.select(one), state, n) for n, one in enumerate(groups))
        return self._play("fit", state, pairs, targets, rows.select(groups[-1]))

    def _partial_fit(self, X: Any, y: Any, query: Any, classes: Any) -> Self:
        self._check_params()
        if isinstance(classes, tuple) and classes and np.ndim(classes[0]) > 0:
            raise ValueError("The third argument is classes. Pass the query rows as query=(X, y).")
        if has_no_rows(X) and has_no_rows(y) and query is None:
            return self
        state, rows, targets = self._checked(self._state or self._blank(), X, y, classes)
        rows = Examples(rows.x.copy(), rows.y.copy())
        if query is None:
            pair = _split(rows, state, state.n_rounds)
        elif isinstance(query, tuple | list) and len(query) == 2:
            state, others, targets = self._checked(state, query[0], query[1], classes, targets)
            pair = rows, Examples(others.x.copy(), others.y.copy())
        else:
            raise ValueError("query must be a pair, (X_query, y_query), or None.")
        return self._play("partial_fit", state, [pair], targets, rows)

    def _play(
        self,
        method: str,
        state: Learnt,
        pairs: Iterable[tuple[Examples, Examples]],
        targets: Targets,
        latest: Examples,
    ) -> Self:
        from cfsm_sklearn._meta import rounds

        tasks = (own_task(*pair, targets, state.declared) for pair in pairs)
        with progress_bar(self.verbose, method, "tasks") as progress:
            after = rounds.play(self, state, tasks, progress)
        task = own_task(latest, latest, targets, state.declared)
        values = targets if isinstance(targets, Values) else None
        self._state = replace(after, latest=Latest(task, self._adaptation), values=values)
        return self

    def _blank(self) -> Learnt:
        from cfsm_sklearn._meta.rounds import recipe_of
        from cfsm_sklearn._network import NetworkModel

        return Learnt(NetworkModel(recipe_of(self)), calls.new_seed(self))

    def _checked(
        self, state: Learnt, X: Any, y: Any, classes: Any = None, known: Targets | None = None
    ) -> tuple[Learnt, Examples, Targets]:
        """The rows, what their ``y`` is coded in, and the state with what they fix."""
        model, x = calls.checked(self, state.model, X)
        if known is None:
            known = self._adapted_kind._no_targets
            if state.values is not None:  # every task has the same targets
                known = state.values
        new = Contents.checked(Fitted(model, known, None), x.shape[0], y, classes, None, None)
        declared = state.declared
        if classes is not None and isinstance(new.targets, Labels):
            if extra := set(new.targets.code_of).difference(new.targets.declared):
                raise ValueError(f"y has the label {min(extra)!r}, which is not in classes.")
            declared = new.targets.classes
        return replace(state, model=model, declared=declared), Examples(x, new.y), new.targets

    @property
    def _adaptation(self) -> Adaptation:
        return Adaptation(float(self.inner_lr), int(self.inner_steps))

    def _adapted(self, state: Learnt, task: Task, adaptation: Adaptation) -> Any:
        from cfsm_sklearn._meta import rounds

        model, (x, y) = rounds.adapted(state, task, adaptation), task.support
        module, arguments = model.recipe
        params = {f"module__{name}": value for name, value in arguments.items()}
        estimator = self._adapted_kind(
            module, device=self.device, random_state=state.seed, **params
        )
        held = Contents(y, np.ones(len(y)), None, task.targets, None)
        estimator._state = calls.adopt(model, x, held, state.seed, len(y) * adaptation.n_steps)
        return estimator

    def _for_latest(self) -> Any:
        state = self._fitted()
        if not state.cache:
            state.cache.append(self._adapted(state, *state.latest_task(ValueError)))
        return state.cache[0]

    def _to_plain(self, state: Learnt) -> Plain:
        return state.to_plain()

    def _from_plain(self, plain: Plain) -> Learnt:
        return Learnt.from_plain(plain, self.device)


def _split(rows: Examples, state: Learnt, n_rounds: int) -> tuple[Examples, Examples]:
    return splitting.split(rows, np.random.default_rng([state.seed, n_rounds]))
