import joblib
import pytest
import skops.io

from cfsm_sklearn import load, save
from tests.saved import make


def through_joblib(model, path):
    joblib.dump(model, path)
    return joblib.load(path)


def through_skops(model, path):
    skops.io.dump(model, path)
    untrusted = skops.io.get_untrusted_types(file=path)
    assert not [name for name in untrusted if name.startswith("cfsm_sklearn._")]
    return skops.io.load(path, trusted=untrusted)


@pytest.mark.parametrize("through", [through_joblib, through_skops])
@pytest.mark.parametrize("name", ["linear-classifier", "sparse-regressor", "pipeline", "network"])
def test_a_model_from_a_folder_passes_through_other_formats_and_goes_on(name, through, tmp_path):
    save(model := make.trained(name, make.models()[name]), tmp_path / "folder")
    back = through(load(tmp_path / "folder"), tmp_path / "file")
    assert make.predictions(name, back) == make.predictions(name, model)
    make.go_on(name, back).partial_unfit(sample_ids=[0])
    save(back, tmp_path / "folder")
    assert load(tmp_path / "folder").n_samples_ == 59
