import joblib
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.modules import MLP, Linear
from tests.helpers import make_data, make_model

REASON = "A weight of 2 and a repeated row give different batches, and so different steps."
EXPECTED = {f"check_sample_weight_equivalence_on_{f}_data": REASON for f in ("dense", "sparse")}


@parametrize_with_checks(
    [CSVRGClassifier(MLP), CSVRGRegressor(MLP)], expected_failed_checks=lambda _: EXPECTED
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_prefixed_parameters_reach_their_part_in_a_grid():
    grid = {
        "module__hidden": [(7,)],
        "criterion__label_smoothing": [0.1],
        "optimizer__momentum": [0.0, 0.9],
    }
    model = make_model("multiclass", module=MLP, optimizer=torch.optim.SGD, lr=0.01, max_epochs=5)
    search = GridSearchCV(model, grid, cv=2, error_score="raise").fit(*make_data("multiclass"))
    net = search.best_estimator_.net_
    assert net.module_.head.in_features == 7
    assert net.criterion_.label_smoothing == 0.1
    assert net.optimizer_.defaults["momentum"] == search.best_params_["optimizer__momentum"]
    assert len(set(search.cv_results_["mean_test_score"])) == 2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"module": MLP, "module__hiden": 3}, "module__.*hiden"),
        ({"module": MLP, "optimizer__bettas": 3}, "optimizer__.*bettas"),
        ({"module": MLP, "criterion__smooth": 3}, "criterion__.*smooth"),
        ({"module": MLP, "criterion__reduction": "mean"}, "must be 'none'"),
        ({"module": MLP, "epochs": 3}, "no parameter 'epochs'"),
        ({"module": MLP, "device": "gpu"}, "device must be"),
        ({"module": MLP, "optimizer": torch.optim.LBFGS}, "LBFGS"),
        ({"module": "mlp"}, "'module' parameter"),
        ({"module": dict}, "must give a torch.nn.Module"),
        ({"module": nn.ReLU}, "no parameter to train"),
        ({"module": nn.Linear(5, 2), "module__bias": False}, "instance"),
        ({"module": nn.BatchNorm1d(5, track_running_stats=False)}, "other rows"),
        ({"optimizer": torch.optim.Adam}, "only to a torch module"),
        ({"module__hidden": 3}, "only to a torch module"),
    ],
)
def test_a_bad_parameter_is_refused_at_fit(params, message):
    with pytest.raises(ValueError, match=message):
        make_model("binary", **params).fit(*make_data("binary"))


@pytest.mark.parametrize("params", [{"module__hidden": 9}, {"module": None}])
def test_the_module_cannot_change_mid_stream(params):
    X, y = make_data("binary", 20)
    model = make_model("binary", module=MLP).partial_fit(X, y).set_params(**params)
    with pytest.raises(ValueError, match="fit to start afresh"):
        model.partial_fit(X, y)
    assert model.fit(X, y).n_samples_ == 20


def test_the_optimizers_options_can_change_mid_stream():
    X, y = make_data("binary", 20)
    model = make_model("binary", module=MLP).partial_fit(X, y)
    assert (
        model.set_params(optimizer__amsgrad=True)
        .partial_fit(X, y)
        .net_.optimizer_.defaults["amsgrad"]
    )


class Centred(nn.Linear):
    def __init__(self, means):
        super().__init__(5, 2)
        self.means = torch.tensor(means[0], dtype=torch.float32)

    def forward(self, x):
        return super().forward(x - self.means)


def test_an_array_among_the_modules_arguments_survives_joblib(tmp_path):
    X, y = make_data("binary", 40)
    model = CSVRGClassifier(Centred, module__means=[X.mean(axis=0)], max_epochs=1).fit(X, y)
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model").partial_fit(X, y)
    with pytest.raises(ValueError, match="has changed"):
        loaded.set_params(module__means=[X[0]]).partial_fit(X, y)


def test_the_linear_module_follows_fit_intercept():
    assert CSVRGRegressor(Linear, fit_intercept=False).fit([[1], [2]], [5, 5]).intercept_ == 0
