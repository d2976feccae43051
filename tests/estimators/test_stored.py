import copy
import gc
import pickle
import pickletools
import types

import joblib
import numpy as np
import pytest
from scipy import sparse

from cfsm_sklearn._rows.equality import hash_pairs
from tests.helpers import (
    KINDS,
    flat_weights,
    make_data,
    make_model,
    reloaded,
    true_gap,
    untimed_history,
)

SECRET = 1.2345678912345
SECRET_ID = "the-secret-customer"


def memory_of(root):
    """The bytes of every array and string that can be reached from ``root``."""
    seen, queue, parts = set(), [root], []
    while queue:
        item = queue.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            queue += [item.base, *(item.ravel() if item.dtype == object else [])]
            parts.append(item.tobytes())
        elif isinstance(item, str):
            parts.append(item.encode())
        elif isinstance(item, float):
            parts.append(np.float64(item).tobytes())
        else:
            queue += gc.get_referents(item)
    return b"".join(parts)


@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("way", ["value", "id", "window"])
def test_a_removed_row_leaves_no_copy_in_memory_or_in_a_pickle(way, form, solver):
    X, y = make_data("binary", 100)
    X[0, 2], labels, ids = SECRET, y.astype(str).astype(object), [str(i) for i in range(100)]
    labels[0], ids[0] = "the-secret-label", SECRET_ID
    model = make_model("binary", solver=solver).fit(form(X[:90]), labels[:90], sample_ids=ids[:90])
    model.partial_unfit(form(X[1:2]), labels[1:2]).partial_unfit(sample_ids=["2"])
    model.partial_fit(form(X[90:99]), labels[90:99], sample_ids=ids[90:99])
    traces = [np.float64(SECRET).tobytes(), SECRET_ID.encode(), b"the-secret-label"]
    key = hash_pairs(X[:1], model._state.targets.encode(labels[:1])).tobytes()
    assert all(trace in pickle.dumps(model) and trace in memory_of(model) for trace in traces)
    assert key in memory_of(model)

    if way == "window":
        model.set_params(max_samples=97).partial_fit(form(X[99:]), labels[99:], sample_ids=ids[99:])
    elif way == "id":
        model.partial_unfit(sample_ids=[SECRET_ID])
    else:
        model.partial_unfit(form(X[:1]), labels[:1])
    assert not any(trace in pickle.dumps(model) + memory_of(model) for trace in [*traces, key])


@pytest.mark.parametrize("way", ["replace", "id", "before", "max_age"])
def test_a_rows_time_weight_and_every_id_are_erased_with_it(way):
    (X, y), weight, times = make_data("binary", 100), np.ones(100), np.linspace(20, 30, 100)
    ids = {"order": np.arange(100), "customer": np.array(["plain"] * 100, object)}
    X[0, 2], weight[0], ids["order"][0], ids["customer"][0] = SECRET, SECRET / 3, 7**20, SECRET_ID
    times[0] = SECRET * (15 if way in ("before", "max_age") else 25)  # the oldest, or the latest
    model = make_model("binary", half_life=9, max_age=14)
    model.fit(X, y, weight, sample_ids=ids, timestamps=times).held_rows({"customer": ["plain"]})
    model.partial_unfit(sample_ids={"order": [50]})
    secrets = X[0, 2], weight[0], times[0], ids["order"][0]
    traces = [*(one.tobytes() for one in secrets), SECRET_ID.encode()]
    assert all(trace in pickle.dumps(model) and trace in memory_of(model) for trace in traces)

    if way == "id":
        model.partial_unfit(sample_ids={"customer": [SECRET_ID]})
    elif way == "before":
        model.partial_unfit(before=19)
    else:
        new = {"order": [100], "customer": ["plain"]}
        if way == "replace":  # a replacement has the same ids, so they stay
            new, traces = {"order": [7**20], "customer": [SECRET_ID]}, traces[:3]
        time = 25 if way == "replace" else 33
        model.partial_fit(X[1:2], y[1:2], sample_ids=new, timestamps=time, if_held="replace")
    traces += [trace[::-1] for trace in traces]  # as pickle writes a Python float
    assert not {trace for trace in traces if trace in pickle.dumps(model) + memory_of(model)}


@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_keeps_no_sums_from_before_a_removal(kind, solver):
    X, y = make_data(kind, 3000)
    model = make_model(kind, solver=solver).fit(X[:2990], y[:2990])
    assert model.__getstate__()["_state"]["model"]["state"] is not None
    model.partial_unfit(X[:1], y[:1]).partial_fit(X[2990:2995], y[2990:2995])
    saved = model.__getstate__()["_state"]
    assert (
        saved["model"]["state"]
        is saved["model"]["tally"]
        is saved["training"]["statistics"]
        is None
    )
    loaded = reloaded(model).partial_fit(X[2995:], y[2995:])
    assert true_gap(loaded, X[1:], y[1:]) <= (1e-4 if solver == "auto" else 1e-2)


@pytest.mark.parametrize("solver", ["csvrg-pl", "sgd"])
@pytest.mark.parametrize("duplicate", [reloaded, copy.copy, copy.deepcopy])
def test_a_copy_is_independent_and_goes_on_exactly(solver, duplicate):
    X, y = make_data("multiclass")
    model = make_model("multiclass", solver=solver, refresh_fraction=0.2, random_state=None)
    twin = duplicate(model.fit(X[:200], y[:200]).partial_fit(X[200:210], y[200:210]))
    for one in (model, twin):
        one.partial_unfit(X[:5], y[:5]).partial_fit(X[210:], y[210:])
    assert (flat_weights(model) == flat_weights(twin)).all()
    assert untimed_history(model) == untimed_history(twin)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_memory_mapped_model_goes_on_and_leaves_its_file_alone(tmp_path, form):
    X, y = make_data("binary")
    path = tmp_path / "model.joblib"
    joblib.dump(make_model("binary").fit(form(X[:250]), y[:250]), path)
    before = path.read_bytes()
    for mode in ("r", "r+"):
        removed = joblib.load(path, mmap_mode=mode).partial_unfit(X[:5], y[:5])
        assert true_gap(removed, X[5:250], y[5:250]) <= 1e-4
        assert (
            true_gap(joblib.load(path, mmap_mode=mode).partial_fit(X[250:], y[250:]), X, y) <= 1e-4
        )
    assert path.read_bytes() == before


def test_a_pickle_names_no_class_of_ours_but_the_estimator():
    model = make_model("binary").fit(*make_data("binary"))
    strings = [arg for _, arg, _ in pickletools.genops(pickle.dumps(model)) if isinstance(arg, str)]
    assert [name for name in strings if "cfsm_sklearn" in name] == ["cfsm_sklearn"]


def test_a_newer_format_is_refused():
    model = make_model("binary")
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        model.__setstate__({**model.__getstate__(), "_format": 99})


@pytest.mark.parametrize("kind", KINDS)
def test_without_data_predicts_and_holds_nothing(kind):
    X, y = make_data(kind)
    X[0, 0] = SECRET
    model = make_model(kind).fit(X, y, sample_ids=[SECRET_ID] * 300)
    shipped = reloaded(model.without_data())
    assert (shipped.predict(X) == model.predict(X)).all()
    assert len(pickle.dumps(shipped)) < 1500
    assert np.float64(SECRET).tobytes() not in memory_of(model.without_data())
    assert not any(hasattr(shipped, name) for name in ("history_", "sample_ids_", "n_samples_"))
    for call in (shipped.partial_fit, shipped.partial_unfit, lambda *_: shipped.optimality_gap()):
        with pytest.raises(ValueError, match="without_data"):
            call(X, y)
    assert model.n_samples_ == shipped.fit(X, y).n_samples_ == 300


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_near_the_size_of_its_rows(kind):
    X, y = make_data(kind, 20_000, 40)
    model = make_model(kind).fit(X[:19_000], y[:19_000]).partial_fit(X[19_000:], y[19_000:])
    assert len(pickle.dumps(model)) < 1.3 * X.nbytes
