"""S3, as a moto server on this machine plays it."""

import uuid

import fsspec
import numpy as np
import pytest
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer
from s3fs.errors import translate_boto_error

from cfsm_sklearn import load, save
from cfsm_sklearn._saving.folder import ObjectFolder, folder_at
from cfsm_sklearn._saving.transaction import Transaction
from tests.helpers import make_data, make_model
from tests.saving.helpers import contents, every_byte, listed, sizes

pytestmark = pytest.mark.usefixtures("small_files")
X, Y = make_data("regression", 300)


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    # With all of these given, nothing looks for credentials, a region or an endpoint elsewhere.
    options = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"proxies": {}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", options)
        fs = fsspec.filesystem("s3")
        fs.mkdir("models")
        yield fs
    server.stop()


@pytest.fixture
def url(s3):
    return f"s3://models/{uuid.uuid4().hex}"


def fitted():
    return make_model("regression").fit(X, Y, sample_ids=range(300))


def downloaded(s3, url, folder):
    s3.invalidate_cache()
    for path in s3.ls(url):
        (folder / path.rpartition("/")[2]).write_bytes(s3.cat_file(path))
    return folder


@pytest.mark.parametrize("prefix", ["new/prefix/", "a b/é[1]*?x=1", "50%20+{a,b}#&"])
def test_the_nightly_job_works_from_a_new_prefix(prefix, s3, url, tmp_path):
    s3.pipe_file(neighbour := f"{url}/{prefix.rstrip('/')}-other/notes.txt", b"mine")
    with pytest.raises(FileNotFoundError, match="no saved model"):
        load(path := f"{url}/{prefix}")
    save(fitted(), path)
    save(model := load(path).partial_unfit(sample_ids=[0]), path)
    assert contents(load(path)) == contents(model)
    downloaded(s3, path, tmp_path)
    assert set(sizes(tmp_path)) == listed(tmp_path)
    assert np.float64(X[1, 0]).tobytes() in every_byte(tmp_path)
    assert np.float64(X[0, 0]).tobytes() not in every_byte(tmp_path)
    assert contents(load(tmp_path)) == contents(model)
    assert s3.cat_file(neighbour) == b"mine"


def test_a_mistyped_bucket_is_not_made(s3):
    with pytest.raises(FileNotFoundError):
        save(fitted(), "s3://modles/prices")
    assert s3.ls("", refresh=True) == ["models"]


def test_the_store_itself_settles_a_race_for_the_commit(url, monkeypatch):
    save(fitted(), url)
    first, second = (load(url).partial_unfit(sample_ids=[row]) for row in (0, 1))
    publish = ObjectFolder.publish

    def overtaken(*arguments):
        monkeypatch.setattr(ObjectFolder, "publish", publish)
        save(second, url)
        publish(*arguments)

    monkeypatch.setattr(ObjectFolder, "publish", overtaken)
    with pytest.raises(RuntimeError, match="Another writer"):
        save(first, url)
    assert contents(load(url)) == contents(second)


@pytest.mark.parametrize("repeated", [True, False])
def test_a_commit_whose_answer_is_lost_is_still_the_models_own(repeated, url, monkeypatch):
    save(model := fitted(), url)
    publish = ObjectFolder.publish

    def unanswered(*arguments):
        publish(*arguments)
        if not repeated:
            raise TimeoutError
        publish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ObjectFolder, "publish", unanswered)
        save(model.partial_unfit(sample_ids=[0]), url)
    assert contents(load(url)) == contents(model)
    save(model.partial_unfit(sample_ids=[1]), url)
    assert load(url).n_samples_ == 298


def reply_to_commits(patch, code, before=lambda: None, times=1):
    """The store answers so many conditional writes with this code, as s3fs passes it on."""
    fs = folder_at("s3://models").fs  # which fsspec shares
    real, left = fs.pipe_file, [times]

    def pipe_file(path, value, mode="overwrite"):
        if mode == "create" and left[0]:
            left[0] -= 1
            before()
            raise translate_boto_error(ClientError({"Error": {"Code": code}}, "PutObject"))
        return real(path, value, mode=mode)

    patch.setattr(fs, "pipe_file", pipe_file)
    patch.setattr("cfsm_sklearn._saving.folder.WAITS", (0, 0.001, 0.002))


@pytest.mark.parametrize("code", ["PreconditionFailed", "ConditionalRequestConflict"])
def test_the_loser_of_a_race_is_told_so_and_leaves_no_row(code, s3, url, tmp_path, monkeypatch):
    save(fitted(), url)
    loser, winner = (load(url).partial_unfit(sample_ids=[row]) for row in (0, 1))

    def win():
        # Or the winner would clear the loser's files away.
        with monkeypatch.context() as patch:
            patch.setattr(Transaction, "erase", lambda *_: None)
            save(winner, url)

    before = set(sizes(downloaded(s3, url, tmp_path)))
    reply_to_commits(monkeypatch, code, win)
    with pytest.raises(RuntimeError, match="Another writer"):
        save(loser, url)
    assert contents(load(url)) == contents(winner)
    (tmp_path / "after").mkdir()
    after = downloaded(s3, url, tmp_path / "after")
    (after / "cfsm-00000001.json").unlink()
    assert set(sizes(after)) <= before | listed(after)


@pytest.mark.parametrize(
    ("code", "times", "saves"),
    [
        ("NotImplemented", 9, True),
        ("ConditionalRequestConflict", 2, True),
        ("ConditionalRequestConflict", 9, False),
        ("AccessDenied", 9, False),
    ],
)
def test_a_refused_commit_is_made_another_way_or_leaves_nothing(
    code, times, saves, s3, url, tmp_path, monkeypatch
):
    reply_to_commits(monkeypatch, code, times=times)
    if saves:
        save(model := fitted(), url)
        assert contents(load(url)) == contents(model)
        assert set(sizes(downloaded(s3, url, tmp_path))) == listed(tmp_path)
    else:
        with pytest.raises(OSError, match=code):
            save(fitted(), url)
        assert not folder_at(url).sizes()


def test_a_missing_object_is_named(s3, url):
    save(fitted(), url)
    s3.rm_file(path := next(one for one in s3.ls(url, refresh=True) if one.endswith(".arrow")))
    with pytest.raises(ValueError, match=path):
        load(url)


def test_workers_write_and_read_the_shards_themselves(url, client, on_dask, monkeypatch):
    monkeypatch.setattr("cfsm_sklearn._saving.tables.to_file", None)  # in this process alone
    monkeypatch.setattr("cfsm_sklearn._saving.tables.from_file", None)
    save(model := fitted(), url)
    assert contents(load(url, client)) == contents(model)
