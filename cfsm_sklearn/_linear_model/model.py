"""The linear model: its weights, and what they were trained under."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
from scipy import sparse

from cfsm_sklearn import _records
from cfsm_sklearn._data.inputs import Features, check_table
from cfsm_sklearn._data.targets import Labels, Targets, Values
from cfsm_sklearn._family import INDICATOR_SQUARES, Family, choose_family
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._linear.columns import take_columns
from cfsm_sklearn._linear.design import compress
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._linear.scaling import Scaling
from cfsm_sklearn._linear.stage import LAYOUT, optimality_gap
from cfsm_sklearn._linear.tally import Tally
from cfsm_sklearn._linear_model import stages
from cfsm_sklearn._linear_model.lines import Lines
from cfsm_sklearn._linear_model.penalties import Regularisation
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.objective import total_weight
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._rows import MEMORY, Batch, Change, MemoryRows, Rows
from cfsm_sklearn._rows.base import drop_raw
from cfsm_sklearn._typing import Array, Plain, Table

MAX_WEIGHTS = 100_000_000
#: The solver may hold several arrays with one number for each row and output.
MAX_SCORES = 250_000_000
#: Dense rows are held sparse if the first call has this many rows and features, and few non-zeros.
MIN_SPARSE_ROWS, MIN_SPARSE_WIDTH, MAX_SPARSE_DENSITY = 20, 32, 0.3
SQUARES = Family()
_read_form = attrgetter("alpha", "C", "l1_ratio", "fit_intercept", "solver")


@dataclass(frozen=True)
class LinearModel:
    features: Features | None = None
    #: Whether the rows come dense and are held sparse, which makes a pass over them quicker.
    compresses: bool = False
    #: One line a target or active class, or one line for two active classes. Intercepts come last.
    weights: Array = field(default_factory=lambda: np.empty((0, 0)))
    #: As in ``Lines``.
    active: tuple[int, ...] = ()
    family: Family = SQUARES
    regularisation: Regularisation = Regularisation()  # noqa: RUF009
    solver: str = "auto"
    #: What the last stage proved, in the units of ``tol``.
    gap_bound: float = np.inf
    state: Any = None
    #: Whether the proving solver's state may show earlier weights, and so a removed row.
    remembers_removed: bool = False
    #: None until the rows are counted.
    tally: Tally | None = None
    #: Made from ``regularisation`` at the first need.
    _penalty: Penalty | None = None
    #: As in ``Lines``.
    universal: tuple[int, ...] = ()
    #: From the columns held to the features. ``weights`` are those of the columns held.
    scaling: Scaling | None = None
    #: What the last stage was for. While these stay, ``reshape_for`` has nothing to do.
    _targets: Targets | None = None
    _form: tuple[Any, ...] | None = None
    net = None

    @property
    def alpha(self) -> float:
        return self.regularisation.alpha

    @property
    def lines(self) -> Lines:
        return Lines(self.active, self.universal)

    @property
    def has_intercept(self) -> bool:
        return bool(self.weights.shape[1] > self._width)

    def restart(self) -> Self:
        return type(self)(self.features, self.compresses, scaling=self.scaling)

    def without_solver_state(self) -> Self:
        return replace(self, state=None, tally=None, remembers_removed=True)

    def with_columns(
        self,
        features: Features,
        source: Array,
        scale: Array | float = 1.0,
        shift: Array | float = 0.0,
    ) -> Self:
        """For rows whose column ``j`` is now ``scale[j]`` times old column ``source[j]``, plus
        ``shift[j]``. A new column has the source -1. The scores stay as they were, where they can.
        """
        weights = self._feature_weights
        coef = np.where(source >= 0, weights[:, source], 0.0) / scale
        intercept = weights[:, self._width :] - (coef * shift).sum(axis=1, keepdims=True)
        return replace(
            self.without_solver_state(),
            features=features,
            weights=np.hstack([coef, intercept]),
            regularisation=self.regularisation._replace(bounds=None),  # the next stage reads them
            scaling=None,
            _penalty=None,
        )

    def with_scaling(self, scale: Array | None, shift: Array | None) -> Self:
        """Return a model whose features are ``x * scale + shift``, for the rows ``x`` held.

        From one scaling to another, the rows keep their scores and the solver its state. To or
        from none, the rows held are taken to have changed, and the features keep their weights.
        """
        old, scaling = self.scaling, None
        if scale is not None or shift is not None:
            scaling = Scaling.of(scale, shift, self._width)
        if not len(self.weights) or scaling is old:
            return evolve(self, scaling=scaling)
        if scaling is not None and scaling.shift.any() and not self.has_intercept:
            # The estimator has been given an intercept since the last stage.
            model = evolve(self.without_solver_state(), weights=self._with_intercept(True))
            return evolve(model, _penalty=None, _form=None).with_scaling(scale, shift)
        if old is None or scaling is None:
            model, weights = self.without_solver_state(), self._feature_weights
            weights = weights if scaling is None else scaling.restore_weights(weights)
        elif np.array_equal(old, scaling):
            return self
        else:
            model, weights = self, self.weights
        model = evolve(model, scaling=scaling, _penalty=None)
        penalty = model.penalty()
        if penalty.bounds is not None and not np.array_equal(penalty.box, self.penalty().box):
            model, weights = model.without_solver_state(), penalty.clip_to_bounds(weights)
        return evolve(model, weights=weights, _penalty=penalty)

    def apply_scaling(self, problem: Problem) -> tuple[Self, Problem]:
        """Return the same model and problem with no scaling, on a copy of the rows in memory."""
        if (scaling := self.scaling) is None:
            return self, problem
        held = drop_raw(problem.rows)
        blocks = (block | {"x": scaling.transform(block["x"])} for block in held.fields())
        rows = MEMORY._hold(blocks, held.next_serial)
        return self.with_scaling(None, None), problem._replace(rows=rows)

    def with_rewritten_rows(
        self,
        problem: Problem,
        before: Batch | None,
        after: Batch | None,
        features: Features | None = None,
        source: Array | None = None,
    ) -> Self:
        """Follow a change of some held rows' ``x``, and keep the solver's state.

        ``problem`` is that of the last stage. With ``source``, the columns change too: column ``j``
        of ``features`` is old column ``source[j]``, or new for -1. Then ``before`` is in the old
        columns, and every row that has an entry in one that comes or goes is among these.
        """
        model = self
        if source is not None:
            model = evolve(
                self,
                features=features,
                weights=take_columns(self.weights, source, self._width),
                regularisation=self.regularisation._replace(bounds=None),  # as in with_columns
                scaling=self.scaling and self.scaling.take(source),
                _penalty=None,
            )
        tally = self.tally and self.tally.rewrite(before, after, source)
        loss = stages.loss_of(self.family, problem, self.active)
        has_lost_bounds = source is not None and self.regularisation.bounds is not None
        if not (tally and loss and self.state) or self.solver != "auto" or has_lost_bounds:
            return evolve(model.without_solver_state(), tally=tally)
        with np.errstate(all="ignore"):
            each = stages.objectives(
                problem, loss, model.penalty(), tally.usage, self.state, Change()
            )
            weights = self.weights, model.weights
            state = stages.rewrite_rows(each, weights, self.state, Change(after, before), source)
        return evolve(model, state=state, tally=tally, remembers_removed=True)

    def check_rows(self, X: Any, owner: str, predicting: bool = False) -> tuple[Self, Table]:
        x, features = check_table(X, self.features, owner)
        if predicting:
            return self, x
        compresses = isinstance(x, np.ndarray) and (
            self.compresses or (self.features is None and _is_mostly_zero(x))
        )
        x = compress(x) if compresses else x
        if features is not self.features or compresses != self.compresses:
            return replace(self, features=features, compresses=compresses), x
        return self, x

    def as_given(self, x: Table) -> Any:
        return x.toarray() if self.compresses and sparse.issparse(x) else x

    def advance(
        self, estimator: Any, problem: Problem, stage: Stage, progress: Callable[[int], Any] | None
    ) -> tuple[Self, Report]:
        model, change, form = self, stage.change, _describe_form(estimator, problem)
        if form is None or problem.targets is not self._targets or form != self._form:
            model = self.reshape_for(estimator, problem)
        elif estimator.C is not None:
            assert self.features is not None
            regularisation = Regularisation.of(estimator, problem, self.features)
            model = evolve(self, regularisation=regularisation, _penalty=None)
        n_lines = len(model.weights)
        if problem.rows.size * n_lines > MAX_SCORES < problem.rows.max_take * n_lines:
            raise ValueError(
                f"{problem.rows.size:,} rows times {len(model.weights):,} outputs is more than the "
                f"limit of {MAX_SCORES:,}. Set max_samples, or merge classes."
            )
        if change is not None and change.added is not None:
            model.family.check_targets(change.added.y)
        tally, is_proving = model._tally(problem, change), model.solver == "auto"
        loss, penalty = stages.loss_of(model.family, problem, model.active), model.penalty()
        if loss is None:
            weights = penalty.clip_to_bounds(np.zeros_like(model.weights))
            trained = stages.Trained(weights, None, Report(gap_bound=0.0 if is_proving else None))
        else:
            parts = model.state if is_proving else None
            with np.errstate(all="ignore"):
                each = stages.objectives(problem, loss, penalty, tally.usage, parts, change)
                each = each if is_proving else [stages.whole(problem, loss, each)]
                for objective in each:
                    objective.on_progress = progress
                if is_proving:
                    limits = _tolerance(estimator, problem, tally), estimator.total_tol is not None
                    trained = stages.run_proving_stage(each, model.weights, parts, stage, *limits)
                else:
                    trained = stages.run_paper_stage(
                        each[0], model.weights, model.state, stage, model.solver
                    )
        weights, state, report = trained
        return evolve(
            model,
            weights=weights,
            state=state,
            tally=tally,
            gap_bound=np.inf if report.gap_bound is None else report.gap_bound,
            remembers_removed=model.remembers_removed or stage.removes,
            _penalty=penalty,
            _targets=problem.targets,
            _form=form,
        ), report

    def tolerance(self, estimator: Any, problem: Problem) -> float:
        """Return the gap that ``tol`` and ``total_tol`` allow on these rows."""
        return _tolerance(estimator, problem, self._tally(problem))

    def scores(self, x: Table, targets: Targets) -> Array:
        weights = self._feature_weights
        coef, intercept = weights[:, : self._width], weights[:, self._width :]
        if not isinstance(x, np.ndarray) and x.nnz < self._width:  # SciPy would copy all of coef
            coef = coef[:, x.indices]
            x = sparse.csr_array((x.data, np.arange(x.nnz), x.indptr), (x.shape[0], x.nnz))
        products = np.hstack([(x @ coef.T).T, intercept])
        by_output, intercept = self.lines.spread(products, x.shape[0], targets, self.family)
        return self.family.mean(by_output.T + intercept)

    def coefficients(self, targets: Targets) -> tuple[Array, Array]:
        return self.lines.spread(self._feature_weights, self._width, targets, self.family)

    def penalty(self) -> Penalty:
        return self._penalty or self._make_penalty(self.regularisation, self.has_intercept)

    def objectives(
        self, problem: Problem, separately: bool = False
    ) -> list[tuple[LinearObjective, Array]]:
        """Each independent part of the objective, with its lines of the weights. There is none
        where there is nothing to learn. Targets share one if they can, unless ``separately``."""
        if (loss := stages.loss_of(self.family, problem, self.active)) is None:
            return []
        losses = loss.separately() if separately else [loss]
        penalty, usage = self.penalty(), self._tally(problem).usage
        each = [part for one in losses for part in stages.objectives(problem, one, penalty, usage)]
        return list(zip(each, stages.lines_of(self.weights, each), strict=True))

    def gradient_norm(self, problem: Problem) -> float:
        model, problem = self.apply_scaling(problem)
        slopes = [
            objective.norm(objective.penalty.least_subgradient(w, objective.mean_gradient(w)))
            for objective, w in model.objectives(problem)
        ]
        return float(np.linalg.norm(slopes))

    def optimality_gap(self, problem: Problem, tol: float) -> float:
        with np.errstate(all="ignore"):
            parts = self.objectives(problem)
            gap = sum(optimality_gap(objective, w, tol) for objective, w in parts)
        return gap / sum(objective.null.unit for objective, _ in parts) if parts else 0.0

    def without_data(self, targets: Targets) -> Self:
        model = self.with_scaling(None, None)
        return replace(model, state=None, tally=None, remembers_removed=False)

    def reshape_for(self, estimator: Any, problem: Problem) -> Self:
        """This model under today's parameters and classes. Solver state that they outdate goes."""
        assert self.features is not None
        targets, lines, solver = problem.targets, Lines.of(problem), estimator.solver
        intercept, family = bool(estimator.fit_intercept), choose_family(estimator)
        shape = lines.count_lines(targets), self._width + intercept
        if isinstance(targets, Labels) and estimator.bounds is not None and targets.n_outputs > 2:
            raise ValueError(
                f"bounds is for two classes or a regressor, and there are {targets.n_outputs} "
                "classes. With more, only the differences between their coefficients mean anything."
            )
        if targets.n_outputs * shape[1] > MAX_WEIGHTS:
            raise ValueError(
                f"{targets.n_outputs:,} outputs times {self._width:,} features is "
                f"more than the limit of {MAX_WEIGHTS:,} weights."
            )
        new, old = Regularisation.of(estimator, problem, self.features), self.regularisation
        form = shape[1], family, solver
        is_same = form == (self.weights.shape[1], self.family, self.solver) and new.has_form_of(old)
        if is_same and lines == self.lines:
            if new.alpha == old.alpha:
                return self
            if solver == "auto" or estimator.C is not None:  # the sums do not have the penalty
                return evolve(self, regularisation=new, _penalty=None, _form=None)
        if family.power is not None and family != self.family:
            _check_held_targets(family, problem.rows)
        w, penalty = np.zeros(shape), self._make_penalty(new, intercept)
        if len(self.weights) and (family.power is None) == (self.family.power is None):
            w = self._with_intercept(intercept)
        if lines != self.lines and not isinstance(targets, Values):
            w = lines.carry_weights(w, self.lines, targets, family, intercept)
        state, has_gram = None, family == INDICATOR_SQUARES and solver == "auto" and self.state
        if is_same and has_gram and intercept and penalty.is_smooth and lines.active:
            state = stages.carry_state(self.state, lines.carry_from(self.lines, targets))
        return replace(
            self,
            weights=penalty.clip_to_bounds(w),
            active=lines.active,
            universal=lines.universal,
            family=family,
            regularisation=new,
            solver=solver,
            state=state,
            _penalty=penalty,
            _form=None,
        )

    def to_plain(self) -> Plain:
        is_proving, state = self.solver == "auto", self.state
        if state is None or (self if is_proving else state).remembers_removed:
            state = None
        else:
            state = [*map(_records.to_plain, state)] if is_proving else _records.to_plain(state)
        plain = _records.to_plain(evolve(self, tally=None, remembers_removed=False))
        return plain | {"kind": "linear", "state": state, "layout": LAYOUT}

    @classmethod
    def from_plain(cls, plain: Plain) -> Self:
        state: Any = plain["state"]
        if state and plain["solver"] != "auto":
            state = _records.from_plain(paper.Anchor, state)
        elif state and plain.get("layout") == LAYOUT:
            state = tuple(_records.from_plain(stages.Part, part) for part in state)
        else:
            state = None
        # Formats 1 and 2 have the regularisation's fields among the model's.
        plain = {"regularisation": plain} | plain | {"weights": np.array(plain["weights"])}
        return _records.from_plain(cls, plain | {"state": state})

    @property
    def _width(self) -> int:
        assert self.features is not None
        return self.features.width

    @property
    def _feature_weights(self) -> Array:
        if self.scaling is None or not len(self.weights):
            return self.weights
        return self.scaling.convert_weights(self.weights, self.regularisation.bounds)

    def _make_penalty(self, regularisation: Regularisation, intercept: bool) -> Penalty:
        penalty = regularisation.penalty(self._width, intercept)
        if self.scaling is None:
            return penalty
        if not intercept and self.scaling.shift.any():
            raise ValueError("Shifted features need fit_intercept=True.")
        return self.scaling.convert_penalty(penalty)

    def _with_intercept(self, intercept: bool) -> Array:
        w = self.weights[:, : self._width + intercept]
        return np.pad(w, [(0, 0), (0, 1)]) if w.shape[1] < self._width + intercept else w

    def _tally(self, problem: Problem, change: Change | None = None) -> Tally:
        n_codes = len(problem.statistics.weight)
        if self.tally is None:
            return Tally.of(problem.rows, n_codes)
        return self.tally.follow(change or Change(), problem.rows, n_codes)


def _describe_form(estimator: Any, problem: Problem) -> tuple[Any, ...] | None:
    """Return all that ``reshape_for`` reads but for the targets, if that is quick to compare."""
    if estimator.bounds is not None or problem.class_weight is not None:
        return None
    has_weight = (problem.statistics.weighted_count > 0).tobytes()
    return _read_form(estimator), choose_family(estimator), has_weight


def _tolerance(estimator: Any, problem: Problem, tally: Tally) -> float:
    if estimator.total_tol is None:
        return float(estimator.tol)
    total = total_weight(problem.statistics, problem.class_weight)
    count = tally.count_effective(total, problem.class_weight, problem.rows.size)
    return float(min(estimator.tol, estimator.total_tol / max(count, 1)))


def _is_mostly_zero(x: Array) -> bool:
    if len(x) < MIN_SPARSE_ROWS or x.shape[1] < MIN_SPARSE_WIDTH:
        return False
    sample = x[:: len(x) // 1000 + 1]
    return bool(np.count_nonzero(sample) <= MAX_SPARSE_DENSITY * sample.size)


def _check_held_targets(family: Family, rows: Rows) -> None:
    def lowest(part: MemoryRows) -> Array:
        return part.values("y").min(keepdims=True)

    family.check_targets(rows.reduce(lowest, np.minimum, "labels"))
