"""``unknown_classes``: labels that are outside the declared classes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._typing import Array

#: A message names no more labels than this.
SHOWN = 10


def check_strays(
    estimator: Any, known: Targets | None, labels: Targets, y: Array
) -> tuple[str, ...]:
    """The warning about the classes that the codes ``y`` add to those ``known``, or an error."""
    if isinstance(labels, LabelSets):
        _check_new_labels(estimator, known, labels)
    if not isinstance(labels, Labels) or not 0 < len(labels.declared) < len(labels.code_of):
        return ()
    strays = sorted({labels.by_code[code] for code in np.unique(y)} - set(labels.declared))
    before = sorted({*(known.code_of if isinstance(known, Labels) else ()), *labels.declared})
    if estimator.unknown_classes != "raise":  # a class that is held already moves no column
        strays = sorted(set(strays).difference(before))
    if not strays:
        return ()
    if estimator.unknown_classes != "add":
        raise ValueError(
            f"y has {_join(map(repr, strays))}, outside the declared classes "
            f"({_join(map(repr, labels.declared))}), so nothing was changed. Declare more with "
            "classes=, or set unknown_classes='add'."
        )
    column = {label: place for place, label in enumerate(sorted(before + strays))}
    moves = _join(
        f"class {label!r} from column {place} to {column[label]}"
        for place, label in enumerate(before)
        if place != column[label]
    )
    return (
        f"y has {_join(map(repr, strays))}, outside the declared classes. predict_proba now has "
        f"{len(column)} columns, which moves {moves or 'no other class'}. To refuse such labels, "
        "set unknown_classes='auto'.",
    )


def _check_new_labels(estimator: Any, known: Targets | None, labels: LabelSets) -> None:
    """A new label of a multi-label ``y`` moves no column, so there is nothing to warn of."""
    if labels.declared and estimator.unknown_classes != "add":
        before = {*labels.declared, *(known.names if isinstance(known, LabelSets) else ())}
        if strays := [name for name in labels.names if name not in before]:
            raise ValueError(
                f"y has a column for {_join(map(repr, strays))}, outside the declared labels, so "
                "nothing was changed. Declare more with classes=, or set unknown_classes='add'."
            )


def _join(items: Iterable[str]) -> str:
    texts = list(items)
    rest = f" and {len(texts) - SHOWN:,} more" if len(texts) > SHOWN else ""
    return ", ".join(texts[:SHOWN]) + rest
