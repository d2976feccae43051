"""Numba's cache only saves time."""

import errno
import subprocess
import sys

import numba
import pytest

from cfsm_sklearn._jit import _compile


def double(x):
    return 2 * x


def run(x=21):
    """The result, and whether it came from the cache, as in a new process."""
    compiled = _compile(double)
    return compiled(x), bool(compiled.stats.cache_hits)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [run(), run()] == [(42, False), (42, True)]
    return tmp_path


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit"])
def test_a_damaged_file_is_compiled_again_and_replaced(damage, pattern, cache):
    (path,) = cache.rglob(pattern)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if pattern == "*.nbc" else -1] ^= 1
    path.write_bytes({"empty": b"", "cut short": content[:40], "one bit": content}[damage])
    assert [run(), run()] == [(42, False), (42, True)]


def test_a_full_disk_neither_fails_a_call_nor_leaves_another_types_code(cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    next(cache.rglob("*.nbi")).unlink()  # so that the next entry takes the old one's file name
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._save_data", refuse)
    assert [run(0.25), run(0.25)] == [(0.5, False)] * 2


def test_no_writable_folder_is_needed(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("os.makedirs", refuse)
    assert run() == (42, False)


def test_a_new_process_runs_cached_code_without_loading_the_compiler(tmp_path):
    (tmp_path / "loops.py").write_text(
        "import gc, sys, numpy\n"
        "from cfsm_sklearn._jit import kernel\n"
        "@kernel\n"
        "def fill(n): return numpy.full(n, 7)\n"
        "print(fill(2), gc.isenabled(), 'numba.np.linalg' in sys.modules)\n"
    )
    command = [sys.executable, str(tmp_path / "loops.py")]
    printed = [subprocess.check_output(command, text=True).strip() for _ in range(2)]
    assert printed == ["[7 7] True True", "[7 7] True False"]
