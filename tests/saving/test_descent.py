"""A model replaces only the save that it came from, whoever else writes meanwhile."""

import copy
import itertools
import pickle
import shutil

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

from cfsm_sklearn import load, save
from tests.helpers import make_model
from tests.saving.faults import X, Y, changed, fitted, watch
from tests.saving.helpers import contents, listed, sizes


@pytest.mark.parametrize(
    "become",
    [
        lambda model: model,
        lambda model: model.fit(X, Y),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_a_stale_model_is_refused_under_any_name_of_the_folder(become, folder, monkeypatch):
    stale = become(load(folder))
    save(winner := changed(load(folder)), folder)
    folder.with_name("link").symlink_to(folder)
    monkeypatch.chdir(folder.parent)
    before = sizes(folder)
    for path in (folder, "model", "link/", folder.as_uri()):
        save(stale, "elsewhere")
        with pytest.raises(RuntimeError, match="Another writer"):
            save(stale, path)
    assert sizes(folder) == before
    assert contents(load(folder)) == contents(winner)


def test_the_best_estimator_of_a_search_is_as_stale_as_the_search(tmp_path):
    search = GridSearchCV(make_model("regression"), {"alpha": [0.1]}, cv=2)
    save(search.fit(X[:250], Y[:250], sample_ids=np.arange(250)), tmp_path)
    first, second = load(tmp_path), load(tmp_path)
    first.best_estimator_.partial_unfit(sample_ids=[0])
    for own in (first, first.best_estimator_, first):
        save(own, tmp_path)
    for stale in (second.best_estimator_, second):
        with pytest.raises(RuntimeError, match="Another writer"):
            save(stale, tmp_path)
    assert load(tmp_path).best_estimator_.n_samples_ == 249


def test_a_model_from_a_downloaded_copy_replaces_only_the_save_that_was_copied(folder):
    first, second = (shutil.copytree(folder, folder.with_name(name)) for name in "ab")
    for row in (0, 1):  # each a job of its own, on the copy
        save(load(first).partial_unfit(sample_ids=[row]), first)
    save(load(first), folder)
    with pytest.raises(RuntimeError, match="Another writer"):
        save(load(second), folder)
    assert load(folder).n_samples_ == 248
    save(load(second), folder, overwrite=True)  # as to restore a backup
    assert load(folder).n_samples_ == 250


def test_a_model_goes_back_to_where_it_came_from_after_any_number_of_other_saves(
    folder, monkeypatch
):
    monkeypatch.setattr("cfsm_sklearn._saving.origins.MAX_FOLDERS", 2)
    model = changed(load(folder))
    for number in range(3):
        save(model, folder.with_name(str(number)))
    save(model, folder)
    assert load(folder).n_samples_ == 299


def test_a_folder_that_was_made_again_is_another_folder(folder):
    stale = load(folder)
    shutil.rmtree(folder)
    save(fitted(), folder)  # this has the number of the save that stale came from
    with pytest.raises(RuntimeError, match="Another writer"):
        save(stale, folder)


@pytest.mark.parametrize("n_saves", [1, 2])
def test_of_two_writers_that_overlap_at_any_step_none_is_lost(n_saves, folder, monkeypatch):
    """The second loads, removes a row and saves, all between two steps of the first."""
    refused = []
    for step in itertools.count():
        path = shutil.copytree(folder, folder.with_name(str(step)))
        model, steps, ran = load(path).partial_unfit(sample_ids=[0]), itertools.count(), []

        def interrupt(*_, step=step, steps=steps, ran=ran, path=path):
            if next(steps) == step:
                for row in range(100, 100 + n_saves):
                    save(load(path).partial_unfit(sample_ids=[row]), path)
                    ran.append(row)

        with monkeypatch.context() as patch:
            watch(patch, interrupt)
            try:
                save(model, path)
                refused.append(False)
            except RuntimeError:
                refused.append(True)
        if not ran:
            break
        gone = set(range(250)) - set(load(path).sample_ids_.tolist())
        assert gone == {*ran, *([] if refused[-1] else [0])}
        assert set(sizes(path)) == listed(path)
    assert 8 < refused.count(True) < len(refused) - 4


def test_a_load_that_a_save_overtakes_gives_the_new_model(folder, monkeypatch):
    model, pending = changed(load(folder)), [True]

    def overtake(operation, name):
        if operation == "read" and name.endswith(".pickle") and pending and pending.pop():
            save(model, folder)

    watch(monkeypatch, overtake)
    assert contents(load(folder)) == contents(model)
