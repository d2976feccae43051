"""What a folder holds, and what comes back from it."""

import itertools
import pickle
import shutil
import subprocess
import sys
import uuid
from pathlib import PurePath

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from cfsm_sklearn._saving import pieces, tables
from cfsm_sklearn._saving.folder import folder_at
from cfsm_sklearn._saving.manifest import Piece, SavedRows
from tests.helpers import KINDS, make_data, make_model, true_gap
from tests.saved import make
from tests.saving.helpers import contents, every_byte, listed, manifest, sizes

pytestmark = pytest.mark.usefixtures("small_files")
X, Y = make_data("binary", 1000)


def fitted(**params):
    return make_model("binary", **params).fit(X[:900], Y[:900], sample_ids=range(900))


def written_by(work, folder):
    before = sizes(folder)
    work()
    return {name: size for name, size in sizes(folder).items() if name not in before}


@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_back_whole_and_goes_on(kind, form, tmp_path):
    X, y = make_data(kind, 600)
    X, ids = X.astype(np.float32).astype(float), [f"row {i}" for i in range(500)]
    model = make_model(kind).fit(form(X[:500]), y[:500], sample_ids=ids)
    model.partial_fit(form(X[500:550]), y[500:550], sample_ids=["later"] * 50)
    model.partial_unfit(sample_ids=ids[:7])
    save(model, tmp_path)
    loaded = load(tmp_path)
    assert contents(loaded) == contents(model)
    assert loaded.history_ == model.history_
    loaded.partial_unfit(form(X[7:9]), y[7:9])
    loaded.partial_fit(form(X[550:]), y[550:], sample_ids=["last"] * 50)
    assert true_gap(loaded, X[9:], y[9:]) <= 1e-4


@pytest.mark.parametrize("name", make.models())
def test_every_kind_of_estimator_goes_on_as_its_pickle_does(name, tmp_path):
    model = make.trained(name, make.models()[name])
    save(model, tmp_path)
    loaded, unpickled = load(tmp_path), pickle.loads(pickle.dumps(model))
    assert make.predictions(name, loaded) == make.predictions(name, model)
    assert b"cfsm_sklearn._" not in every_byte(tmp_path)
    for one in (loaded, unpickled):
        make.go_on(name, one)
    exact = name not in ("linear-classifier", "sparse-regressor", "pipeline")
    expected = np.array(make.predictions(name, unpickled))
    assert make.predictions(name, loaded) == pytest.approx(expected, abs=0 if exact else 0.03)


@pytest.mark.parametrize("piped", [False, True], ids=["estimator", "pipeline"])
def test_a_model_with_no_rows_erases_those_in_the_folder_only_on_request(piped, tmp_path):
    model = make_model("binary")
    model = (make_incremental_pipeline(StandardScaler(), model) if piped else model).fit(X, Y)
    for become in (clone, type(model).without_data, lambda _: Ridge().fit(X, Y)):
        save(model, tmp_path, overwrite=True)
        other, before = become(model), sizes(tmp_path)
        with pytest.raises(RuntimeError, match=r"would erase.*overwrite=True"):
            save(other, tmp_path)
        assert sizes(tmp_path) == before
        save(other, tmp_path, overwrite=True)
        assert repr(load(tmp_path)) == repr(other)
        assert not list(tmp_path.glob("*.arrow"))


@pytest.mark.parametrize(
    "values",
    [
        np.array([None, 2**63 - 1, -5], object),
        np.array([2**70, None, 1], object),
        np.array([True, 1, 1.0], object),
        np.array(["", None, "a\0b"], object),
        np.array(["\ud800", "é", "x"], object),
        np.array([uuid.UUID(int=1), None, None], object),
        np.full(3, None),
        np.array([1, 2, 3], "datetime64[m]"),
        np.empty((3, 0)),
        np.arange(6.0).reshape(2, 3).T,
    ],
    ids=repr,
)
def test_an_unusual_field_comes_back_the_same(values):
    back = tables.from_arrow(
        tables.from_file(bytes(tables.to_file(tables.to_arrow({"f": values}))))
    )
    assert (back["f"].dtype, back["f"].shape) == (values.dtype, values.shape)
    assert repr(back["f"].tolist()) == repr(values.tolist())


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(max_dims=4, max_side=3)))
def test_any_array_comes_back_bit_for_bit(values):
    batch = tables.to_arrow({"f": values})
    back = tables.from_arrow(tables.from_file(bytes(tables.to_file(batch))))["f"]
    assert (back.dtype, back.shape, back.tobytes()) == (
        values.dtype,
        values.shape,
        values.tobytes(),
    )
    assert tables.digest(tables.to_arrow({"f": back})) == tables.digest(batch)


def test_arrow_alone_reads_the_rows(tmp_path):
    save(fitted(), tmp_path)
    paths = [tmp_path / file["name"] for file in manifest(tmp_path)["rows"][0]["files"]]
    frame = pd.concat(map(pd.read_feather, paths))
    assert (np.stack(frame["x"]) == X[:900]).all()
    assert frame["id"].tolist() == list(range(900))


def test_a_save_writes_only_the_files_whose_rows_changed(tmp_path):
    save(fitted(), tmp_path)
    assert len(list(tmp_path.glob("*.arrow"))) >= 8

    def n_written(change):
        new = written_by(lambda: save(change(load(tmp_path)), tmp_path), tmp_path)
        assert set(sizes(tmp_path)) == listed(tmp_path)
        return sum(name.endswith(".arrow") for name in new)

    assert n_written(lambda model: model) == 0
    assert n_written(lambda model: model.partial_unfit(sample_ids=[300, 301])) == 1
    assert n_written(lambda model: model.partial_fit(X[:9], Y[:9], sample_ids=range(9))) == 1
    assert n_written(lambda model: model.partial_unfit(sample_ids=[100, 500])) == 2


def test_other_rows_under_the_same_serial_numbers_are_not_taken_for_saved(tmp_path):
    save(fitted(), tmp_path)
    changed = X[:900].copy()
    changed[450, 2] = np.nextafter(changed[450, 2], 9)
    other = make_model("binary").fit(changed, Y[:900], sample_ids=range(900))
    new = written_by(lambda: save(other, tmp_path, overwrite=True), tmp_path)
    assert sum(name.endswith(".arrow") for name in new) == 1
    assert contents(load(tmp_path)) == contents(other)


def test_a_large_array_that_has_not_changed_is_not_written_again(tmp_path):
    model, rng = fitted(), np.random.default_rng(0)
    model.kept_, model.changed_ = rng.random((2, 1 << 17))
    save(model, tmp_path)
    loaded = load(tmp_path)
    loaded.changed_[0] = 2
    new = written_by(lambda: save(loaded, tmp_path), tmp_path)
    assert sorted(name.rpartition(".")[2] for name in new) == ["array", "json", "pickle"]
    again = load(tmp_path)
    assert (again.kept_ == model.kept_).all()
    assert again.changed_.tolist() == [2, *model.changed_[1:]]


@pytest.mark.parametrize("per_day", [1, 7, 30])
@pytest.mark.parametrize("window", [None, 3000])
def test_over_a_thousand_days_the_number_of_files_follows_the_rows(window, per_day):
    rng, length = np.random.default_rng(0), 512
    serials, saved, rewritten = np.arange(2000), None, 0
    for day in range(1000):
        stop = 2000 + per_day * (day + 1)
        serials = np.append(serials, np.arange(stop - per_day, stop))[-(window or stop) :]
        serials = np.delete(serials, rng.integers(len(serials)))
        cuts = pieces._cuts(serials, saved, length)
        new = [Piece(None, b - a, serials[a]) for a, b in itertools.pairwise(cuts)]
        rewritten += sum(one.n_rows for one in set(new) - set(saved.pieces if saved else new))
        saved = SavedRows(new, stop)
        assert sum(one.n_rows for one in new) == len(serials)
        assert all(0 < one.n_rows <= length for one in new)
        assert len(new) <= 2 * len(serials) / length + 10
    assert rewritten / 1000 <= 3 * length


def test_many_daily_saves_leave_few_files(tmp_path):
    path, (X, y) = f"memory://{tmp_path.name}", make_data("regression", 500, 1)
    model, most = CSVRGRegressor(solver="sgd", n_steps=1).fit(X[:100], y[:100]), 0
    folder = folder_at(path)
    for day in range(200):
        new = slice(100 + 2 * day, 102 + 2 * day)
        model.partial_fit(X[new], y[new], sample_ids=[day, -day - 1])
        save(model.partial_unfit(sample_ids=[day // 2], missing="ignore"), path)
        most = max(most, len(folder.sizes()))
    assert most <= 14
    assert contents(load(path)) == contents(model)


@pytest.mark.parametrize("way", ["id", "value", "window"])
@pytest.mark.parametrize("kind", ["dense", "sparse", "paper", "pipeline"])
def test_no_byte_of_a_removed_row_is_left(kind, way, tmp_path):
    secret, rows, labels = 1.2345678912345, X.copy(), Y.astype(str).astype(object)
    row = 0 if way == "window" else 127  # the last of a file, so a neighbour of another's first
    rows[row, 2], labels[row] = secret, "secret-label"
    ids = [f"secret-id-{i}" if i == row else f"id-{i}" for i in range(1000)]
    rows = sparse.csr_array(rows) if kind == "sparse" else rows
    model = last = make_model("binary", solver="csvrg-pl" if kind == "paper" else "auto")
    if kind == "pipeline":
        model = make_incremental_pipeline(StandardScaler(), last)
    save(model.fit(rows[:900], labels[:900], sample_ids=ids[:900]), tmp_path)
    save(model.partial_fit(rows[900:999], labels[900:999], sample_ids=ids[900:999]), tmp_path)
    value = np.float64(secret).tobytes()
    traces = [b"secret-id", b"secret-label"]
    assert all(trace in every_byte(tmp_path) for trace in traces)
    assert value in every_byte(tmp_path) or value[::-1] in every_byte(tmp_path)

    model = load(tmp_path)
    if way == "window":
        (model[-1] if kind == "pipeline" else model).set_params(max_samples=999)
        model.partial_fit(rows[999:], labels[999:], sample_ids=ids[999:])
    elif way == "id":
        model.partial_unfit(sample_ids=[ids[row]])
    else:
        model.partial_unfit(rows[row : row + 1], labels[row : row + 1])
    save(model, tmp_path)
    assert not any(trace in every_byte(tmp_path) for trace in [*traces, value, value[::-1]])


@pytest.mark.parametrize("piped", [False, True], ids=["estimator", "pipeline"])
def test_times_and_named_ids_come_back_and_leave_with_their_rows(piped, tmp_path):
    """Nightly, with a window and a half-life, beside a model that is never saved."""
    times = np.datetime64("2031-03-01T10:11:12.131415") + np.arange(1000) * np.timedelta64(1, "h")
    ids = pd.DataFrame({"order": 7 * 10**17 + np.arange(1000)})
    ids["customer"] = [uuid.uuid5(uuid.NAMESPACE_OID, str(i // 4)) for i in range(1000)]
    twin = make_model("binary", max_age="30D", half_life="7D", tol=1e-8)
    twin = make_incremental_pipeline(StandardScaler(), twin) if piped else twin
    save(twin.fit(X[:700], Y[:700], sample_ids=ids[:700], timestamps=times[:700]), tmp_path)
    for stop in (800, 900, 1000):
        new, model = slice(stop - 110, stop), load(tmp_path)
        for one in (model, twin):
            given = {"sample_ids": ids[new], "timestamps": times[new], "if_held": "replace"}
            one.partial_fit(X[new], Y[new], **given)
            one.partial_unfit(sample_ids={"customer": [ids["customer"][stop - 1]]})
        save(model, tmp_path)

    model, left = load(tmp_path), every_byte(tmp_path)
    held = np.arange(279, 996)  # the customers who left on earlier nights came again
    assert model.held_rows().sample_ids["customer"].tolist() == ids["customer"][held].tolist()
    assert (model.held_rows().timestamps == times[held]).all()
    assert model.predict_proba(X) == pytest.approx(twin.predict_proba(X), abs=2e-3)
    for row in (0, 275, 300, 995, 996, 999):
        traces = [times[row].tobytes(), ids["order"][row].tobytes()]
        traces.append(str(ids["customer"][row]).encode())
        assert [trace in left for trace in traces] == [row in held] * 3


@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
def test_no_sum_or_weights_from_before_a_removal_are_left(solver, tmp_path):
    """Two that differ by one row's term give that row away."""
    X, y = make_data("regression", 500)
    model = make_model("regression", solver=solver).fit(X, y, sample_ids=range(500))
    save(model, tmp_path)
    statistics = model._state.training.statistics
    traces = [model.coef_[:1].tobytes(), statistics.second.tobytes(), statistics.shift.tobytes()]
    if solver != "auto":
        traces.append(model._state.model.state.gradient[0, :1].tobytes())
    assert all(trace in every_byte(tmp_path) for trace in traces)
    save(model.partial_unfit(sample_ids=[3]), tmp_path)
    assert not any(trace in every_byte(tmp_path) for trace in traces)


def test_files_that_are_not_ours_stay(tmp_path):
    others = [
        "notes.txt",
        "model.cfsm",
        "rows.arrow",
        f"{'a' * 32}.shard",
        "cfsm-00000001.json.bak",
    ]
    for name in others:
        (tmp_path / name).write_text("mine")
    (tmp_path / "cfsm-00000009.json").mkdir()
    save(fitted(), tmp_path / "inner")
    save(model := fitted(), tmp_path)
    save(model.partial_unfit(sample_ids=range(500)), tmp_path)
    assert all((tmp_path / name).read_text() == "mine" for name in others)
    assert (load(tmp_path).n_samples_, load(tmp_path / "inner").n_samples_) == (400, 900)


@pytest.mark.parametrize("name", ["a b/é[1]*?", "x::y", "{a,b}#%20&", "model.gz"])
def test_a_path_may_have_any_character(name, tmp_path):
    save(model := fitted(), tmp_path / name)
    save(model.partial_unfit(sample_ids=[0]), str(tmp_path / name) + "/")
    assert set(sizes(tmp_path / name)) == listed(tmp_path / name)
    assert load(tmp_path / name).n_samples_ == 899


def test_mistakes_in_the_arguments_are_named(tmp_path):
    (file := tmp_path / "model.pkl").write_bytes(b"mine")
    with pytest.raises(ValueError, match="estimator must be"):
        save(tmp_path, fitted())
    with pytest.raises(ValueError, match="path must be"):
        save(fitted(), "")
    with pytest.raises(ValueError, match="overwrite must be"):
        save(fitted(), tmp_path, overwrite="no")
    for call in (lambda path: save(fitted(), path), load):
        with pytest.raises(NotADirectoryError, match="is a file"):
            call(file)
        with pytest.raises(ValueError, match="lost a slash"):
            call(PurePath("memory://bucket") / "model")
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="no saved model"):
            load(path)
    assert sizes(tmp_path) == {"model.pkl": 4}


def test_a_path_object_for_a_url_is_not_taken_for_its_local_copy(tmp_path):
    url = f"memory://{tmp_path.name}"
    path = type("CloudPath", (), {"__str__": lambda _: url, "__fspath__": lambda _: str(tmp_path)})
    save(fitted(), path())
    assert load(url).n_samples_ == 900
    assert not sizes(tmp_path)


def test_a_format_1_folder_loads_into_memory_and_is_erased_by_the_next_save(tmp_path):
    folder = shutil.copytree(make.HERE / "format-1" / "sharded", tmp_path / "old")
    model, stale, (X, y) = load(folder), load(folder), make.rows("sharded")
    save(
        model.partial_unfit(sample_ids=[0]).partial_fit(X[40:], y[40:], sample_ids=range(40, 60)),
        folder,
    )
    assert set(sizes(folder)) == listed(folder)
    assert true_gap(load(folder), X[1:], y[1:]) <= 1e-4
    with pytest.raises(RuntimeError, match="Another writer"):
        save(stale, folder)


@pytest.mark.parametrize("pattern", ["model.cfsm", "*.shard"])
def test_a_format_1_folder_that_lacks_a_file_is_not_taken_for_empty(pattern, tmp_path):
    folder = shutil.copytree(make.HERE / "format-1" / "sharded", tmp_path / "old")
    next(folder.glob(pattern)).unlink()
    with pytest.raises(ValueError, match="is missing"):
        load(folder)
    with pytest.raises(RuntimeError, match="does not come from"):
        save(fitted(), folder)


@pytest.mark.parametrize("name", ["sharded", "texts"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_format_2_folder_takes_back_its_model_even_from_a_pickle(name, tmp_path):
    folder = shutil.copytree(make.HERE / "format-2" / name, tmp_path / "old")
    model = pickle.loads(pickle.dumps(load(folder)))
    size = model.n_samples_
    ids = [0] if name == "sharded" else {"customer": ["customer-11"]}
    save(model.partial_unfit(sample_ids=ids), folder)
    assert set(sizes(folder)) == listed(folder)
    assert load(folder).n_samples_ == model.n_samples_ < size


def test_a_save_and_a_load_are_logged_with_counts_and_no_path(tmp_path, caplog):
    model = fitted()
    with caplog.at_level("INFO", "cfsm_sklearn"):
        save(model, tmp_path)
        load(tmp_path)
    saved, loaded = caplog.messages
    assert saved.startswith(
        f"save: number=1 n_samples=900 files_written={len(sizes(tmp_path)) - 1}"
    )
    assert loaded.startswith("load: number=1 n_samples=900 seconds=")
    assert tmp_path.name not in caplog.text


def test_the_nightly_job_imports_neither_dask_nor_torch(tmp_path):
    save(fitted(), tmp_path)
    job = (
        "import sys; from cfsm_sklearn import load, save;"
        "save(load(sys.argv[1]).partial_unfit(sample_ids=[0]), sys.argv[1]);"
        "assert not {'dask', 'distributed', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", job, tmp_path], check=True)
    assert load(tmp_path).n_samples_ == 899
