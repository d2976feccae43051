"""Files that earlier versions wrote. They are never made again."""

import json
import pickle
import re

import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from cfsm_sklearn import load
from tests.helpers import true_gap
from tests.saved import dated
from tests.saved.make import HERE, go_on, models, predictions, rows, trained

# The pipeline's encoder is scikit-learn's own.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.mark.parametrize("name", [*models(), "sharded"])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_it_loads_predicts_as_it_did_and_goes_on_training(number, name, request):
    folder, (X, y) = HERE / f"format-{number}", rows(name)
    if name == "sharded":
        model = load(folder / name, request.getfixturevalue("client"))
    else:
        model = pickle.loads((folder / f"{name}.pkl").read_bytes())
    expected = json.loads((folder / "predictions.json").read_text())[name]
    assert_allclose(predictions(name, model), expected, atol=1e-5)

    go_on(name, model)
    assert predictions(name, model) != expected
    if name == "meta-learner":
        assert model.history_[-1]["round"] == 102
        assert model.adapt(X, y).classes_.tolist() == ["high", "low", "mid"]
        return
    model.partial_unfit(X[:1], y[:1], sample_ids=[0]).partial_unfit(sample_ids=[1])
    assert model.sample_ids_.tolist() == list(range(2, 60))
    assert [call["call"] for call in model.history_] == [1, 2, 3, 4, 5]
    X, y = X[2:], y[2:]
    if name == "pipeline":
        model, X = model[-1], model[0].transform(X)
    if "network" not in name and name != "theory":
        balanced = name == "linear-classifier"
        weight = [1 / (y == label).sum() if balanced else 1 for label in y]
        assert true_gap(model, X, y, weight) <= 1e-4


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_shipped_model_predicts_as_it_did(number):
    folder = HERE / f"format-{number}"
    model = pickle.loads((folder / "shipped.pkl").read_bytes())
    expected = json.loads((folder / "predictions.json").read_text())["shipped"]
    assert_allclose(predictions("image-network", model), expected, atol=1e-5)


def check_stored_bounds_hold(model):
    model = pickle.loads(pickle.dumps(dated.added("claims", model, dated.SAVED, 50).refit()))
    dated.added("claims", model, 50, 60).partial_unfit(sample_ids={"customer": ["customer-11"]})
    held, (X, _) = model.held_rows(), dated.rows("claims")
    assert held.sample_ids["row"].tolist() == [*range(24, 33), *range(36, 60)]
    peer = make_pipeline(*(clone(step) for _, step in model.steps))
    peer.fit(held.X, held.y, csvrgregressor__timestamps=held.timestamps)
    assert abs(model[-1].coef_).max() == pytest.approx(0.5)
    assert_allclose(model.predict(X), peer.predict(X), atol=1e-3)
    with pytest.raises(ValueError, match="bound's unit is not clear"):
        model.set_params(csvrgregressor__bounds=(-0.4, 0.5)).refit()


@pytest.mark.parametrize(
    ("number", "name"), [(n, name) for n in (2, 3) for name in dated.models(n)]
)
@pytest.mark.parametrize("is_folder", [True, False])
def test_a_model_with_times_goes_on_as_one_that_was_never_saved(is_folder, number, name):
    path = HERE / f"format-{number}" / name
    model = load(path) if is_folder else pickle.loads(path.with_suffix(".pkl").read_bytes())
    expected = json.loads(path.with_name("predictions.json").read_text())[name]
    assert_allclose(dated.predictions(name, model), expected, atol=1e-5, rtol=1e-5)

    if name == "claims":  # its bounds are on a scaled column, which only a stored model may have
        return check_stored_bounds_hold(model)
    unsaved = dated.added(name, dated.models(number)[name], 0, dated.SAVED)
    for one in (model, unsaved):
        dated.added(name, one, dated.SAVED, 60)
        one.partial_unfit(sample_ids={"customer": ["customer-11"]})
    first = 0 if name in ("rollback", "prices") else 24  # 35 days before the last
    assert model.sample_ids_["row"].tolist() == [*range(first, 33), *range(36, 60)]
    if name == "rollback":  # its weights depend on torch's version, and its work does not
        assert model.history_[-1]["n_grad_evals"] == unsaved.history_[-1]["n_grad_evals"]
    elif name == "prices":
        assert model.score(*dated.rows(name)) > unsaved.score(*dated.rows(name)) - 0.1
    else:
        assert_allclose(dated.predictions(name, model), dated.predictions(name, unsaved), atol=1e-3)


def test_a_later_version_may_add_a_parameter_and_change_the_solvers_state(monkeypatch):
    name = "sparse-regressor"
    model, (X, y) = trained(name, models()[name]), rows(name)
    del model.verbose
    saved = pickle.dumps(model)
    monkeypatch.setattr("cfsm_sklearn._linear_model.model.LAYOUT", 0)
    loaded = pickle.loads(saved)
    assert loaded._state.model.state is None
    assert true_gap(go_on(name, loaded), X, y) <= 1e-4


@pytest.mark.parametrize("name", models())
def test_what_is_saved_today_names_no_private_module(name):
    assert not re.search(rb"cfsm_sklearn[\w.]*\._", pickle.dumps(trained(name, models()[name])))


def test_a_released_network_goes_on_with_its_optimizers_state():
    model = pickle.loads((HERE / "format-1/image-network.pkl").read_bytes())
    name, before = next(iter(model._state.model.momentum.state.items()))
    go_on("image-network", model.set_params(n_steps=1))
    assert model._state.model.momentum.state[name]["step"] == before["step"] + 1
