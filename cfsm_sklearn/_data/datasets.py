"""Read a torch ``Dataset`` into arrays, since the estimators hold their rows."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cfsm_sklearn._data.inputs import local
from cfsm_sklearn._feedback import warn

#: The keys under which an item that is a dict has its target.
_TARGET_KEYS = ("labels", "label")


def unpack_dataset(X: Any, y: Any = None) -> tuple[Any, Any]:
    """Return the rows of a ``Dataset`` and its targets, unless ``y`` is given.

    Any other ``X`` comes back as it is.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or type(X) is np.ndarray:
        return X, y
    if isinstance(X, data.DataLoader):
        raise ValueError("X is a DataLoader. Pass its .dataset, and set batch_size if you need to.")
    if not isinstance(X, data.Dataset):
        return X, y
    is_stream = isinstance(X, data.IterableDataset)
    pairs = list(map(_split_item, X if is_stream else _read_items(X)))
    if not pairs:
        return [], []
    rows, targets = zip(*pairs, strict=True)
    if not is_stream and not _are_equal(rows[0], _split_item(X[0])[0]):
        warn(
            "The Dataset gives another value each time an item is read, and each is read only "
            "once. Keep its transform fixed, and pass the random part as the estimator's augment."
        )
    if y is None and targets[0] is not None:
        y = np.array(_name_folders(X, data) or targets)
    return _stack(rows), y


def _name_folders(dataset: Any, data: Any) -> list[str]:
    """Return the name of each item's folder, or nothing if those are not its targets.

    ``ImageFolder`` numbers the classes afresh for each root, so its numbers cannot be labels.
    """
    if isinstance(dataset, data.Subset):
        names = _name_folders(dataset.dataset, data)
        return names and [names[place] for place in dataset.indices]
    if isinstance(dataset, data.ConcatDataset):
        parts = [_name_folders(part, data) for part in dataset.datasets]
        return [name for part in parts for name in part] if all(parts) else []
    kind = getattr(sys.modules.get("torchvision.datasets"), "DatasetFolder", None)
    is_folder = kind is not None and type(dataset).__getitem__ is kind.__getitem__
    if not is_folder or dataset.target_transform:
        return []
    name_of = {number: name for name, number in dataset.class_to_idx.items()}
    return [name_of[number] for _, number in dataset.samples]


def _read_items(dataset: Any) -> Iterator[Any]:
    return (dataset[place] for place in range(len(dataset)))


def _split_item(item: Any) -> tuple[Any, Any]:
    """Separate the row from its target, which is None if the item has none."""
    target = None
    if isinstance(item, tuple | list):
        if len(item) not in (1, 2):
            raise ValueError(
                f"Each item of a Dataset must be x or (x, y), and these have {len(item)} parts. "
                "For several inputs, let x be a dict."
            )
        item, target = (*item, None)[:2]
    elif isinstance(item, Mapping):
        target = next((item[key] for key in _TARGET_KEYS if key in item), None)
        item = {key: value for key, value in item.items() if key not in _TARGET_KEYS}
    return _to_array(item), local(target)


def _to_array(row: Any) -> Any:
    """Copy the row, as a data set may fill one buffer again and again."""
    if isinstance(row, Mapping):
        return {key: _to_array(value) for key, value in row.items()}
    if hasattr(row, "getbands"):  # a PIL image
        return np.atleast_3d(row.convert() if row.mode == "P" else row).transpose(2, 0, 1)
    return row if isinstance(row, str) else np.array(local(row))


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_are_equal(value, second[key]) for key, value in first.items())
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()


def _stack(rows: Any) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stack([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], str):
        return list(rows)
    for place, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"Item {place} of the Dataset has the shape {row.shape}, and item 0 has "
                f"{rows[0].shape}. Give it a transform that resizes or pads all to one shape."
            )
        if (row.dtype == np.uint8) != (rows[0].dtype == np.uint8) and row.ndim > 1:
            raise ValueError(
                f"Item {place} of the Dataset is {row.dtype}, and item 0 is {rows[0].dtype}. Only "
                "uint8 images are divided by 255, so give all in one type."
            )
    return np.stack(rows)
