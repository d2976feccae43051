"""A folder has no features for a pipeline whose transformers are followed: a load makes them."""

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from cfsm_sklearn._pipeline.following.vocabulary import Vocabulary
from cfsm_sklearn._rows import chunks
from cfsm_sklearn._saving import pieces
from tests.helpers import make_data
from tests.saving.helpers import contents, every_byte


def customers(count):
    """Row 7 alone has the secrets, and the last town comes only in the last rows."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"town": rng.choice(["Ely", "Rye", None], count)})
    table["age"] = np.where(rng.random(count) < 0.1, np.nan, rng.normal(40, 9, count))
    table["note"] = rng.choice(["very slow", "quick enough", "slow but sure"], count)
    table.loc[count - 9 :, "town"] = "Wem"
    table.loc[7] = "secrettown", 41.2345678912345, "secretword"
    return table, table["age"].fillna(40) + (table["town"] == "Wem") + rng.normal(size=count)


def features(text):
    return make_column_transformer(
        (OneHotEncoder(sparse_output=text), ["town"]),
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ["age"]),
        (TfidfVectorizer() if text else "drop", "note"),
    )


@pytest.mark.parametrize("way", ["table", "text", "frames"])
def test_a_pipeline_gets_its_features_back_and_leaves_no_byte_of_a_removed_row(
    way, tmp_path, monkeypatch
):
    monkeypatch.setattr("cfsm_sklearn._rows.chunks.CHUNK_ROWS", 1024)
    (table, y), ids = customers(5000), [f"secretid{i}" if i == 7 else str(i) for i in range(5000)]
    steps = [features(way == "text")]
    if way == "frames":  # only a frame has columns by name
        steps.append(make_column_transformer(("drop", ["pipeline__age"]), remainder="passthrough"))
    traces = [b"secrettown", b"secretword", b"secretid", table["age"][7].tobytes()]
    with config_context(transform_output="pandas" if way == "frames" else "default"):
        model = make_incremental_pipeline(*steps, CSVRGRegressor()).fit(table, y, sample_ids=ids)
        for is_held in (True, False):
            save(model, tmp_path)
            assert [trace in every_byte(tmp_path) for trace in traces] == [is_held] * 4
            loaded = load(tmp_path)
            assert contents(loaded[-1]) == contents(model[-1])
            assert loaded.held_rows().X.equals(model.held_rows().X)
            model = loaded.partial_unfit(sample_ids=[ids[7]], missing="ignore")


def test_nights_that_both_add_and_remove_leave_few_files(tmp_path):
    X, y = make_data("regression", 1000)
    model = make_incremental_pipeline(StandardScaler(), CSVRGRegressor())
    for start in range(0, 1000, 4):
        model.partial_fit(X[start:][:4], y[start:][:4], sample_ids=range(start, start + 4))
        model.partial_unfit(sample_ids=[start // 4])
        if start % 40 == 0:
            save(model, tmp_path)
    assert len([*tmp_path.glob("*.arrow")]) <= 7


def test_a_loaded_pipeline_packs_and_writes_only_the_rows_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "MIN_BYTES", 1 << 16)
    X = pd.DataFrame({"town": ["east", "west", "north"] * 30_000})
    X.loc[9000, "town"] = "a secret town"
    model = make_incremental_pipeline(OneHotEncoder(), CSVRGRegressor())
    save(model.fit(X, np.arange(len(X)) % 3, sample_ids=X.index), tmp_path)
    before, packed, pack = set(tmp_path.glob("*.arrow")), [], chunks._pack
    monkeypatch.setattr(chunks, "_pack", lambda tables: packed.extend(tables) or pack(tables))
    save(load(tmp_path).partial_unfit(sample_ids=[9000]), tmp_path)
    assert len(before - set(tmp_path.glob("*.arrow"))) == 1
    assert sum(table.num_rows for table in packed) < len(X) / 4
    assert b"a secret town" not in every_byte(tmp_path)
    assert load(tmp_path).held_rows().X["town"].tolist() == X["town"].drop(9000).tolist()


def words(text):
    return text.split()


def test_a_load_keeps_the_terms_that_the_weights_are_for(tmp_path, monkeypatch):
    """NumPy's sort settles a tie for the last of max_features by what the processor can do."""
    texts, y = ["aa bb", "cc dd"] * 10, [0.0, 1.0] * 10
    model = make_incremental_pipeline(CountVectorizer(max_features=1), CSVRGRegressor())
    (term,) = model.fit(texts, y)[0].vocabulary_
    save(model, tmp_path)
    other = np.array([term in ("cc", "dd"), False, term in ("aa", "bb"), False])
    monkeypatch.setattr(Vocabulary, "_find_kept", lambda *_: other)
    assert load(tmp_path).predict(texts).tolist() == model.predict(texts).tolist()


def test_a_tokeniser_that_has_changed_since_the_save_is_noticed(tmp_path, monkeypatch):
    texts, y = ["a B", "a c"] * 10, [0.0, 1.0] * 10
    model = make_incremental_pipeline(CountVectorizer(analyzer=words), CSVRGRegressor())
    save(model.fit(texts, y), tmp_path)
    monkeypatch.setitem(globals(), "words", lambda text: text.lower().split())
    model = load(tmp_path).partial_fit(texts, y)
    assert sorted(model[0].vocabulary_) == ["a", "b", "c"]
    assert model.predict(texts) == pytest.approx(y, abs=0.01)
