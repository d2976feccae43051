import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.special import log_softmax
from scipy.stats import mannwhitneyu
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.preprocessing import Normalizer, OneHotEncoder

from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
from cfsm_sklearn.forgetting import audit_removal
from cfsm_sklearn.modules import MLP
from tests.helpers import KINDS, make_data, make_model


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_it_flags_a_model_that_forgot_nothing_and_passes_a_retrained_one(kind):
    X, y = make_data(kind, 900, 100)
    model, rows = (
        make_model(kind, module=MLP, max_epochs=15).fit(X[:400], y[:400]),
        (X[:100], y[:100]),
    )
    idle = copy.deepcopy(model).set_params(forget="descend", lr=1e-12).partial_unfit(*rows)
    audit = audit_removal(idle.set_params(lr=None), *rows, X[400:], y[400:])
    assert not audit.forgot
    assert "Did not forget" in str(audit)

    model.set_params(forget="retrain").partial_unfit(*rows)
    assert audit_removal(model, *rows, X[400:], y[400:]).mean_gap == 0
    for seed in (1, 2):  # retrained, but not with the audit's seeds
        audit = audit_removal(model.set_params(random_state=seed), *rows, X[400:], y[400:])
        assert audit.forgot
        assert audit.mean_gap > 0


@pytest.mark.parametrize(
    "form", [np.asarray, sparse.csr_array, lambda X: pd.DataFrame(X).add_prefix("c")]
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_figures_are_scikit_learns_and_nothing_is_changed(kind, form, recwarn):
    X, y = make_data(kind, 200, 30)
    sets = [(form(X[rows]), y[rows]) for rows in (slice(30), slice(30, 100), slice(100, None))]
    before = make_model(kind).fit(form(X[:100]), y[:100])
    model = copy.deepcopy(before).partial_unfit(*sets[0])
    saved = pickle.dumps(model)
    audit = audit_removal(model, *sets[0], *sets[2], before=before.without_data())
    assert pickle.dumps(model) == saved
    assert not recwarn

    frame, fresh = audit.to_frame(), clone(model).fit(*sets[1])
    for name, one in (("estimator", model), ("before", before), ("retrained", fresh)):
        assert frame.loc[name][:3].tolist() == pytest.approx([100 * one.score(*s) for s in sets])
    differences = (frame.loc["before"] - frame.loc["retrained"])[:4].abs()
    assert frame.mean_gap["before"] == pytest.approx(differences.mean())
    change = 100 * (model.score(*sets[2]) - fresh.score(*sets[2]))
    assert audit.test_change == pytest.approx(change, abs=1e-9)
    assert audit.forgot
    assert frame.agreement_test["before"] < frame.agreement_test["retrained"] == 100
    if kind == "regression":
        removed, test = ((before.predict(X) - y) ** 2 for X, y in sets[::2])
        auc = mannwhitneyu(test, removed).statistic / (30 * 100)
        assert frame.membership_auc["before"] == pytest.approx(100 * auc)


def test_a_class_is_no_sign_of_membership():
    X, y = make_data("multiclass", 4000)
    X[y == 0] += 3  # an easy class, whose losses are all low
    rows = np.flatnonzero(y[:2000] == 0)
    before = make_model("multiclass").fit(X[:2000], y[:2000])
    model = copy.deepcopy(before).partial_unfit(X[rows], y[rows])
    frame = audit_removal(model, X[rows], y[rows], X[2000:], y[2000:], before=before).to_frame()
    assert frame.membership_auc.tolist() == pytest.approx([50] * 4, abs=4)
    assert frame.removed["estimator"] == 0


def test_it_retrains_a_pipelines_transformers_too():
    X = pd.DataFrame({"name": [f"<{i}>" for i in range(90)], "side": list("ab") * 45})
    y = np.random.default_rng(0).choice(["$no$", "yes"], 90)
    steps = OneHotEncoder(handle_unknown="ignore"), CSVRGClassifier()
    model = make_incremental_pipeline(*steps, refit_fraction=None)
    before = model.fit(X[:60], y[:60]).without_data()
    audit = audit_removal(
        model.partial_unfit(X[:20], y[:20]), X[:20], y[:20], X[60:], y[60:], before=before
    )
    assert audit.forgot
    assert audit.to_frame().removed["before"] == 100 > audit.to_frame().removed["retrained"]
    assert len(model[0].categories_[0]) == 60
    assert [label.get_text() for label in audit.plot().axes[0].get_yticklabels()] == list(
        audit.to_frame().index
    )


def test_removed_targets_that_are_nearly_equal_do_not_swamp_the_other_figures():
    X, y = make_data("regression")
    y[:10] = 3 + 1e-6 * y[:10]
    model = make_model("regression").fit(X[10:200], y[10:200])
    removed = audit_removal(model, X[:10], y[:10], X[200:], y[200:]).to_frame().removed.iloc[0]
    error = np.mean((model.predict(X[:10]) - 3) ** 2)
    assert removed == pytest.approx(100 * (1 - error / y[10:200].var()), abs=0.01)


def test_bad_input_is_refused():
    X, y = make_data("binary", 50)
    model = make_model("binary").fit(X, y)
    for arguments, before, error, message in [
        ((Ridge(), X, y, X, y), None, ValueError, "estimator must be"),
        ((clone(model), X, y, X, y), None, NotFittedError, "not fitted"),
        ((model.without_data(), X, y, X, y), None, ValueError, "without_data"),
        ((model, X[:0], y[:0], X, y), None, ValueError, "y_removed has no rows"),
        ((model, X, y, X, y[1:]), None, ValueError, "y_test has 49"),
        ((model, X, y.astype(str), X, y), None, ValueError, "Mixed label types"),
        ((model, X, y, X, y), Ridge().fit(X, y), ValueError, "same kind"),
    ]:
        with pytest.raises(error, match=message):
            audit_removal(*arguments, before=before)


def test_rows_that_were_never_removed_bring_a_warning_and_do_not_pass():
    X, y = make_data("binary")
    for model in (make_model("binary"), make_incremental_pipeline(make_model("binary"))):
        with pytest.warns(UserWarning, match="40 of the removed rows are still held"):
            audit = audit_removal(model.fit(X[:200], y[:200]), X[:40], y[:40], X[200:], y[200:])
        assert not audit.forgot
        assert "still held" in str(audit)


@pytest.mark.parametrize("wrap", [lambda model: model, make_incremental_pipeline])
def test_with_ids_other_peoples_equal_rows_do_not_count_and_one_held_row_does(wrap):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(600, 3)).astype(float)
    y = X.sum(axis=1) + rng.logistic(size=600) > 1.5
    model = wrap(make_model("binary")).fit(X[:400], y[:400], sample_ids=range(400))
    model.partial_unfit(sample_ids=range(40))
    assert audit_removal(model, X[:40], y[:40], X[400:], y[400:], sample_ids=range(40)).forgot
    with pytest.warns(UserWarning, match="pass sample_ids"):
        audit_removal(model, X[:40], y[:40], X[400:], y[400:])
    with pytest.warns(UserWarning, match="^1 of the removed rows"):
        audit = audit_removal(model, X[:41], y[:41], X[400:], y[400:], sample_ids=range(41))
    assert not audit.forgot


@pytest.mark.parametrize("classes", [None, range(3)])
@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: make_incremental_pipeline(Normalizer(), model)]
)
def test_a_class_that_predict_hides_and_the_module_knows_is_not_forgotten(wrap, classes):
    X, y = make_data("multiclass", 300)
    X[y == 0] += 5
    torch.manual_seed(0)
    last = CSVRGClassifier(torch.nn.Linear(5, 3), lr=0.1, max_epochs=5, random_state=0)
    model = wrap(last).fit(X[:150], y[:150], classes=classes, sample_ids=range(150))
    gone = np.flatnonzero(y[:150] == 0)
    for forget, lr in (("descend", 1e-9), ("auto", 0.1)):
        twin = copy.deepcopy(model)
        own = twin[-1] if hasattr(twin, "steps") else twin
        own.set_params(forget=forget, lr=lr)
        assert twin.partial_unfit(sample_ids=gone).score(X[gone], y[gone]) == 0
        (twin[-1] if hasattr(twin, "steps") else twin).set_params(lr=0.1)
        audit = audit_removal(twin, X[gone], y[gone], X[150:], y[150:])
        assert audit.forgot == (forget == "auto")
        assert (audit.to_frame().removed["estimator"] > 90) == (forget == "descend")


@pytest.mark.parametrize("labels", [np.array([0, 2, 3]), np.array(["a", "b", "c"])])
def test_an_output_that_has_lost_its_name_is_still_read(labels):
    X, y = make_data("multiclass", 200)
    X[y == 1] += 5
    torch.manual_seed(0)
    model = CSVRGClassifier(torch.nn.Linear(5, 4), lr=0.1, max_epochs=5, random_state=0)
    before = model.fit(X[:100], labels[y[:100]], sample_ids=y[:100]).module_
    model.partial_unfit(sample_ids=[1]).module_.load_state_dict(before.state_dict())
    gone = np.flatnonzero(y[:100] == 1)
    audit = audit_removal(model, X[gone], labels[y[gone]], X[100:], labels[y[100:]])
    assert audit.to_frame().removed["estimator"] > 90


def test_it_takes_a_ridge_classifier_and_refuses_many_labels_a_row():
    X, y = make_data("binary", 200)
    model = make_model("binary", loss="squared_error").fit(X[20:100], y[20:100])
    audit = audit_removal(model, X[:20], y[:20], X[100:], y[100:])
    assert audit.to_frame().test["estimator"] == pytest.approx(100 * model.score(X[100:], y[100:]))
    tags = (X[:, :2] > 0).astype(int)
    with pytest.raises(ValueError, match="multi-label"):
        audit_removal(make_model("binary").fit(X, tags), X, tags, X, tags)


class Disguised(ClassifierMixin, BaseEstimator):
    """A model that has forgotten nothing, but lowers some rows' scores to those of unseen rows."""

    def __init__(self, model, X, y, unseen):
        self.model, self.X, self.y, self.unseen, self.classes_ = model, X, y, unseen, model.classes_

    def predict_log_proba(self, X):
        scores = self.model.decision_function(X)
        if X is self.X:
            own, theirs = (self.margins(*rows) for rows in ((X, self.y), self.unseen))
            wanted = np.quantile(theirs, (own.argsort().argsort() + 0.5) / len(own))
            scores[np.arange(len(X)), self.y] += wanted - own
        return log_softmax(scores, axis=1)

    def margins(self, X, y):
        own = self.model.predict_log_proba(X)[np.arange(len(y)), y]
        return own - np.log(-np.expm1(own))

    predict = None


def test_the_attack_catches_a_scrub_that_only_lowers_the_removed_rows_scores():
    X, y = make_data("multiclass", 2200, 100)
    removed, test = (X[:300], y[:300]), (X[1000:], y[1000:])
    before = make_model("multiclass", module=MLP, max_epochs=15).fit(X[:1000], y[:1000])
    model = copy.deepcopy(before).set_params(forget="retrain", random_state=5)
    model.partial_unfit(*removed).set_params(random_state=0)
    audit = audit_removal(model, *removed, *test, before=Disguised(before, *removed, test))
    frame = audit.to_frame()
    gaps = (frame.iloc[:, :4] - frame.loc["retrained"][:4]).loc["before"]
    assert abs(gaps.removed) < 4  # the usual figures are fooled
    assert abs(gaps.membership_auc) < 2.5
    assert frame.attack_auc["before"] > 60 > 55 > frame.attack_auc["estimator"]
    assert frame.forgot.tolist() == [1, 0, 1, 1]
    assert audit.plot().get_suptitle() == f"forgot: True, test_change: {audit.test_change:+.1f}"


def test_what_chance_explains_stays_within_the_figures_range():
    X, y = make_data("binary", 60)
    model = make_model("binary").fit(X[1:50], y[1:50])
    assert "attack_auc from 50.0 to 100.0" in str(
        audit_removal(model, X[:1], y[:1], X[50:], y[50:])
    )
