import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.inspection import rank_pairs
from cfsm_sklearn.preprocessing import AdditiveFeatures


def draw(n_rows=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-1, 1, (n_rows, 4)), columns=["a", "b", "c", "$d_$"])
    table["kind"] = rng.choice(["p", "q"], n_rows)
    both = 3 * table["a"] * table["c"] + table["b"] * np.where(table["kind"] == "p", 1, -1)
    return table, (both + table["a"] ** 2).to_numpy() + rng.normal(0, 0.2, n_rows)


@pytest.mark.parametrize(
    ("last", "make_target"),
    [
        (CSVRGRegressor(C=1), lambda y: np.c_[y, -y]),
        (CSVRGRegressor(C=1, loss="huber"), lambda y: y),
        (CSVRGRegressor(C=1, loss="poisson"), lambda y: np.exp(y / 3)),
        (CSVRGRegressor(C=1, loss="gamma"), lambda y: np.exp(y / 3)),
        (CSVRGRegressor(C=1, loss="tweedie"), lambda y: np.exp(y / 3)),
        (CSVRGClassifier(C=1), lambda y: y > 0.3),
        (CSVRGClassifier(C=1, loss="squared_error"), lambda y: y > 0.3),
        (CSVRGClassifier(C=1), lambda y: np.c_[y > 0, y < 0.5]),
        (CSVRGClassifier(C=1), lambda y: np.digitize(y, [-0.2, 0.8])),
    ],
)
def test_the_true_pairs_come_first_under_every_loss(last, make_target):
    table, y = draw()
    ranked = rank_pairs(
        make_incremental_pipeline(AdditiveFeatures(), last).fit(table, make_target(y))
    )
    assert ranked.pairs[:2] == [("a", "c"), ("b", "kind")]
    assert len(set(ranked.pairs)) == 10
    assert (np.diff(ranked.scores) <= 0).all()
    assert ranked.scores[1] > 3 * ranked.scores[2]


def test_a_score_is_about_the_fall_in_the_loss():
    table, y = draw(4000)
    model = make_incremental_pipeline(AdditiveFeatures(), CSVRGRegressor(C=1))
    ranked = rank_pairs(model.fit(table[:2000], y[:2000]))
    losses = []
    for pairs in (None, ranked.pairs[:1]):
        features = AdditiveFeatures(pairs=pairs).fit(table[:2000]).transform(table)
        errors = Ridge().fit(features[:2000], y[:2000]).predict(features[2000:]) - y[2000:]
        losses.append(np.mean(errors**2) / 2)
    assert ranked.scores[0] == pytest.approx(losses[0] - losses[1], rel=0.25)


def test_a_copy_of_a_column_gets_no_second_credit():
    table, y = draw()
    model = make_incremental_pipeline(AdditiveFeatures(), CSVRGRegressor(C=1))
    assert rank_pairs(model.fit(table.assign(twin=table["a"]), y)).pairs[1] == ("b", "kind")


def test_rows_without_weight_and_present_pairs_do_not_change_the_ranking():
    table, y = draw(900)
    weight = 1.0 * (np.arange(900) % 3 > 0)
    y = np.where(weight, y, 100 * table["a"] * table["b"])
    model = make_incremental_pipeline(AdditiveFeatures(), CSVRGRegressor(C=1))
    first = rank_pairs(model.fit(table, y, sample_weight=weight))
    assert first.pairs[0] == ("a", "c")
    coef = model.set_params(additivefeatures__pairs=first.pairs[:2]).refit()[-1].coef_.copy()
    np.testing.assert_allclose(rank_pairs(model).scores[:2], first.scores[:2], rtol=0.02)
    np.testing.assert_array_equal(model[-1].coef_, coef)


def test_it_prints_and_plots_names_as_text():
    table, y = draw(100)
    model = make_incremental_pipeline(AdditiveFeatures(), CSVRGRegressor(C=1))
    ranked = rank_pairs(model.fit(table, y))
    assert "$d_$" in repr(ranked)
    assert ranked.to_frame().index.tolist() == ranked.pairs
    ranked.plot().canvas.draw()
    assert rank_pairs(model.fit(table[["a"]], y)).to_frame().empty
    with pytest.raises(TypeError, match="AdditiveFeatures"):
        rank_pairs(model[-1])
