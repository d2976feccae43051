"""Which of a module's outputs stands for which label."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfsm_sklearn._data.classes import regroup
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._typing import Array

#: The label of each output, or None where it is free.
Outputs = tuple[Any, ...]


def assign_outputs(outputs: Outputs, labels: Labels, can_grow: bool) -> Outputs:
    """Give each new label one of a module's fixed outputs."""
    taken, fresh = list(outputs), all(label is None for label in outputs)
    known = set(outputs)
    new = [label for label in sorted(labels.code_of) if label not in known]
    first = list(labels.declared) if fresh else []
    taken[: len(first)] = first
    homeless = []
    for label in (label for label in new if label not in first):
        own = not isinstance(label, str) and 0 <= label < len(taken) and taken[int(label)] is None
        if own:
            taken[int(label)] = label
        else:
            homeless.append(label)
    arriving = iter(homeless)
    taken = [next(arriving, None) if label is None else label for label in taken]
    taken += arriving
    if len(taken) > len(outputs) and not can_grow:
        raise ValueError(
            f"The module has outputs for {len(outputs)} classes, and none is left for the label "
            f"{taken[len(outputs)]!r}. Give it more outputs, or use one of cfsm_sklearn.modules."
        )
    return tuple(taken)


def free_outputs(outputs: Outputs, targets: Targets) -> Outputs:
    """Drop the labels that are neither held nor declared, once the weights have forgotten them."""
    if not isinstance(targets, Labels):
        return outputs
    return tuple(label if label in targets.code_of else None for label in outputs)


def assign_columns(outputs: Outputs, labels: LabelSets, can_grow: bool) -> Outputs:
    """Give each label of a multi-label ``y`` the output of its column. Any others are spare."""
    if labels.n_outputs > len(outputs) and not can_grow:
        raise ValueError(
            f"The module has {len(outputs)} outputs, and there are {labels.n_outputs} labels. Give "
            "it more outputs, or use one of cfsm_sklearn.modules."
        )
    width = max(labels.n_outputs, 2)  # a head of one line would stand for two classes
    return (*range(width), *outputs[width:])


def make_mixing(old: Outputs, new: Outputs, n_lines: int, linear: bool) -> Array:
    """The matrix from a head of ``n_lines`` for the ``old`` labels to one for the ``new``."""
    if linear:
        return regroup(np.eye(n_lines), old, new)
    # One line stands for two classes, the first of which has a score of 0.
    lines = np.eye(n_lines) if len(old) <= n_lines else np.array([[0.0], [1.0]])
    place = {label: output for output, label in enumerate(old) if label is not None}
    zero = np.zeros(n_lines)
    rows = [lines[place[label]] if label in place else zero for label in new]
    return np.array(rows + [zero] * (2 - len(rows)))


def output_of(outputs: Outputs, labels: Labels) -> Array:
    """The output number of each class code. A class with none weighs nothing, and gets 0."""
    place = {label: output for output, label in enumerate(outputs) if label is not None}
    return np.array([place.get(label, 0) for label in labels.by_code], np.int64)
