"""A fault at every step of a save, damaged files, and writers that race."""

import errno
import itertools
import os
import pickle
import shutil
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import FunctionTransformer

from cfsm_sklearn import load, make_incremental_pipeline, save
from cfsm_sklearn._saving import folder as folders
from cfsm_sklearn._saving import manifest as manifests
from tests.helpers import make_data, make_model
from tests.saving.faults import TRACE, X, Y, changed, fitted, watch
from tests.saving.helpers import contents, every_byte, listed, sizes


class Killed(BaseException):
    pass


@pytest.mark.parametrize("first", [False, True], ids=["a later save", "the first save"])
@pytest.mark.parametrize("fault", ["kill", "full disk", "one error", "ctrl-c"])
def test_a_fault_at_any_step_leaves_the_old_model_or_the_new(fault, first, folder, monkeypatch):
    old, outcomes = contents(load(folder)), []
    for step in itertools.count():
        path = folder.with_name(str(step))
        model = changed(load(folder if first else shutil.copytree(folder, path)))
        steps, struck = itertools.count(), []

        def strike(operation, _, step=step, steps=steps, struck=struck):
            now = next(steps)
            # A process that is dead cannot tidy up, and a full disk still lets files go.
            lasts = fault == "kill" or (fault == "full disk" and operation in ("write", "link"))
            if now == step or (now > step and lasts):
                struck.append(operation)
                errors = {"kill": Killed(), "ctrl-c": KeyboardInterrupt()}
                raise errors.get(fault, OSError(errno.ENOSPC, "No space left on device"))

        with monkeypatch.context() as patch:
            watch(patch, strike)
            try:
                save(model, path)
            except (OSError, Killed, KeyboardInterrupt):
                assert struck
            else:
                assert not struck  # no error goes unreported
                break
        try:
            found = contents(load(path))
        except FileNotFoundError:
            assert first
            found = old
        assert found in (old, contents(model))
        outcomes.append(found != old)
        if fault != "kill" and found == old and path.exists():
            assert set(sizes(path)) == (set() if first else listed(path))  # no copy of a row stays

        save(model, path)
        assert contents(load(path)) == contents(model)
        assert set(sizes(path)) == listed(path)
        assert TRACE not in every_byte(path)
    assert outcomes == sorted(outcomes)
    assert outcomes.count(False) > 12
    assert outcomes.count(True) > 3


@pytest.mark.parametrize("lands", [False, True], ids=["the request is lost", "the answer is lost"])
def test_so_does_an_object_store_that_goes_away_at_any_request(lands, folder, monkeypatch):
    old, outcomes = contents(load(folder)), []
    for step in itertools.count():
        save(model := load(folder), url := f"memory://{folder.parent.name}/{step}")
        changed(model)
        steps = itertools.count()

        def failing(real, step=step, steps=steps):
            def request(*arguments, **options):
                now = next(steps)
                answer = real(*arguments, **options) if now < step + lands else None
                if now >= step:
                    raise ConnectionError
                return answer

            return request

        with monkeypatch.context() as patch, suppress(ConnectionError):
            for name in ("ls", "cat_file", "pipe_file", "rm_file"):
                patch.setattr(MemoryFileSystem, name, failing(getattr(MemoryFileSystem, name)))
            save(model, url)
            break
        found = contents(load(url))
        assert found in (old, contents(model))
        outcomes.append(found != old)
        save(model, url)
        assert contents(load(url)) == contents(model)
        assert len(folders.folder_at(url).sizes()) <= len(sizes(folder)) + 1
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(False), outcomes.count(True)) > 3


def test_everything_is_flushed_before_the_commit_and_that_before_any_removal(folder, monkeypatch):
    model, before, steps = changed(load(folder)), set(sizes(folder)), []
    with monkeypatch.context() as patch:
        watch(patch, lambda *step: steps.append(step))
        save(model, folder)
    commit = steps.index(("link", "cfsm-00000002.json"))
    written = [name for operation, name in steps if operation == "write"]
    assert set(written) - {written[-1]} == listed(folder) - before - {"cfsm-00000002.json"}
    assert all(("fsync", name) in steps[:commit] for name in written)
    assert ("fsync", "directory") in steps[steps.index(("fsync", written[-2])) : commit]
    removal = next(number for number, step in enumerate(steps) if step[0] == "remove")
    assert ("fsync", "directory") in steps[commit:removal]
    assert steps[-1] == ("fsync", "directory")


def test_an_error_while_erasing_says_that_the_model_is_saved(folder, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    model = changed(load(folder))
    monkeypatch.setattr(os, "remove", refuse)
    with pytest.raises(PermissionError, match=r"has been saved.*Save again"):
        save(model, folder)
    assert contents(load(folder)) == contents(model)


def test_a_file_system_with_no_hard_links_will_do(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    save(model := changed(load(folder)), folder)
    assert contents(load(folder)) == contents(model)
    assert set(sizes(folder)) == listed(folder)


def test_a_file_system_whose_files_grow_in_place_never_shows_half_a_manifest(tmp_path):
    class Remote(MemoryFileSystem):
        protocol, full = "remote", False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("remote://"))

        def pipe_file(self, path, value, **options):
            torn = self.full and value.startswith(b'{"format"')
            super().pipe_file(path, value[:20] if torn else value, **options)
            if torn:
                raise OSError(errno.ENOSPC, "No space left on device")

    fsspec.register_implementation("remote", Remote, clobber=True)
    save(model := fitted(), path := f"remote://{tmp_path.name}")
    Remote.full = True
    with pytest.raises(OSError, match="No space"):
        save(changed(model), path)
    assert load(path).n_samples_ == 250
    Remote.full = False
    save(model, path)
    assert load(path).n_samples_ == 299


def test_what_cannot_be_pickled_is_named_and_changes_nothing(folder):
    model, before = changed(load(folder)), sizes(folder)
    with pytest.raises(pickle.PicklingError, match=r"'n_steps'.*lambda.*top level of a module"):
        save(model.set_params(n_steps=lambda stage: 1), folder)
    columns = make_column_transformer((FunctionTransformer(lambda X: X), [0]))
    model = make_incremental_pipeline(columns, make_model("regression")).fit(X, Y)
    with pytest.raises(
        pickle.PicklingError, match="'columntransformer__functiontransformer__func'"
    ):
        save(model, folder, overwrite=True)
    assert sizes(folder) == before


def test_requests_over_one_connection_never_overlap(tmp_path, small_files):
    busy, n_requests = threading.Lock(), itertools.count()

    def alone(real):
        def request(*arguments, **options):
            assert busy.acquire(blocking=False)
            time.sleep(0.002)
            busy.release()
            next(n_requests)
            return real(*arguments, **options)

        return request

    class OneConnection(MemoryFileSystem):
        protocol = "wire"
        pipe_file, cat_file = alone(MemoryFileSystem.pipe_file), alone(MemoryFileSystem.cat_file)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("wire://"))

    fsspec.register_implementation("wire", OneConnection, clobber=True)
    save(make_model("regression").fit(*make_data("regression", 2000)), url := f"wire://{tmp_path}")
    save(load(url), url)
    assert next(n_requests) > 30


@pytest.mark.parametrize("n_refusals", [2, 99])
def test_a_file_that_is_open_on_windows_is_waited_for_and_holds_up_no_other(
    n_refusals, folder, monkeypatch
):
    model, remove, tries = changed(load(folder)), os.remove, itertools.count()
    in_use = next(folder.glob("*.pickle"))

    def refuse(path):
        if Path(path) == in_use and next(tries) < n_refusals:
            error = PermissionError(errno.EACCES, "The file is in use", path)
            error.winerror = 32
            raise error
        remove(path)

    monkeypatch.setattr(os, "remove", refuse)
    monkeypatch.setattr(folders, "WAITS", (0, 0, 0, 0))
    with pytest.raises(PermissionError, match="Save again") if n_refusals > 3 else nullcontext():
        save(model, folder)
    assert set(sizes(folder)) - listed(folder) == ({in_use.name} if n_refusals > 3 else set())


@pytest.mark.parametrize("is_overtaken", [False, True])
@pytest.mark.parametrize("operation", ["read", "scandir"])
def test_a_stale_nfs_handle_fails_neither_a_load_nor_a_save(
    operation, is_overtaken, folder, monkeypatch
):
    model, steps = changed(load(folder)), itertools.count()

    def go_stale(now, _):
        if now == operation and (step := next(steps)) % 2 == 0:
            if is_overtaken and not step:
                save(model, folder)
            raise OSError(errno.ESTALE, "Stale file handle")

    watch(monkeypatch, go_stale)
    assert load(folder).n_samples_ == (299 if is_overtaken else 250)
    save(model, folder)
    assert contents(load(folder)) == contents(model)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(folder, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    monkeypatch.setattr(os, "scandir", refuse)
    with pytest.raises(PermissionError):
        load(folder)


def test_any_number_of_failed_commits_leave_a_model_its_folder(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(model := changed(load(folder)), folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", refuse)
        patch.setattr("cfsm_sklearn._saving.origins.MAX_SAVES", 2)
        for _ in range(3):
            with pytest.raises(OSError, match="No space"):
                save(model, folder)
    save(model, folder)
    assert contents(load(folder)) == contents(model)


@pytest.mark.parametrize("pattern", ["*.arrow", "*.pickle", "*.json"])
def test_a_damaged_or_missing_file_is_named_and_a_save_mends_it(pattern, folder):
    model, path = load(folder), next(folder.glob(pattern))
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(0, len(whole), 97)]
    for content in (b"", whole[:-1], *flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            load(folder)
    with pytest.raises(RuntimeError, match="does not come from"):
        save(fitted(), folder)
    save(model, folder)
    assert contents(load(folder)) == contents(model)

    (path := next(folder.glob(pattern))).unlink()
    with pytest.raises(ValueError, match=f"{path.name} is missing"):
        load(folder)
    with pytest.raises(RuntimeError, match="does not come from"):
        save(fitted(), folder)
    save(model, folder)
    assert contents(load(folder)) == contents(model)
    assert set(sizes(folder)) == listed(folder)


def test_a_newer_format_is_neither_loaded_nor_overwritten(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifests, "FORMAT", 99)
        patch.setattr(manifests, "check_format", lambda number: None)
        save(fitted(), folder, overwrite=True)
    before = sizes(folder)
    for call in (lambda: load(folder), lambda: save(fitted(), folder, overwrite=True)):
        with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
            call()
    assert sizes(folder) == before
