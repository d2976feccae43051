"""What ``forget="rollback"`` costs: undo each call in the last sixth of a stream, one at a time."""

from __future__ import annotations

import copy
from pathlib import Path

from benchmarks.networks.streams import CALL
from benchmarks.networks.tasks import TASKS
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier


def line(name: str, n_calls: int, data: Path | None) -> list[str]:
    train, test = TASKS[name].split(data, 0, n_calls * CALL)
    model = CSVRGClassifier(**TASKS[name].params, forget="rollback", random_state=0)
    for call in range(n_calls):
        rows = train.select(slice(call * CALL, (call + 1) * CALL))
        model.partial_fit(*rows, sample_ids=[call] * CALL)
    works, scores = [], []
    for call in range(n_calls - n_calls // 6, n_calls):
        undone = copy.deepcopy(model).partial_unfit(sample_ids=[call])
        works.append(undone.history_[-1]["n_grad_evals"] / model.n_grad_evals_)
        scores.append(undone.score(*test))
    counts = n_calls, len(model._state.model.checkpoints)
    accuracies = (f"{100 * score:.1f}" for score in (model.score(*test), min(scores)))
    return [*map(str, counts), f"{sum(works) / len(works):.2f}", f"{max(works):.2f}", *accuracies]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("task", nargs="?", default="adult-mlp")
    parser.add_argument("--calls", type=int, nargs="*", default=[12, 30, 60, 120])
    options = parser.parse_args(argv)
    header = ["Calls", "Checkpoints", "Mean work", "Most work", "Test, before", "After, at worst"]
    print(table(header, (line(options.task, count, options.data) for count in options.calls)))


if __name__ == "__main__":
    main()
