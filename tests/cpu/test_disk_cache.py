"""Whatever happens to the cache folder, it costs a rebuild at worst."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorbackend.runtime import disk_cache
from tensorbackend.runtime.disk_cache import cache_directory, cached

posix_only = pytest.mark.skipif(os.name != "posix", reason="looks at the modes of files")


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@posix_only
def test_an_entry_is_built_once_in_a_private_folder(empty_cache):
    assert cache_directory() == empty_cache
    assert [cached("a", lambda: b"1"), cached("a", lambda: b"2"), cached("b", lambda: b"3")] == [b"1", b"1", b"3"]
    assert stat.S_IMODE(entries(empty_cache)[0].parent.stat().st_mode) == 0o700


DAMAGE = {"emptied": lambda x: b"", "truncated": lambda x: x[:-1], "altered": lambda x: x[:-1] + b"!"}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(empty_cache, damage):
    cached("a", lambda: b"old")
    (path,) = entries(empty_cache)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [cached("a", lambda: b"new"), cached("a", lambda: b"newer")] == [b"new", b"new"]


def test_an_entry_under_another_name_is_refused(empty_cache):
    cached("a", lambda: b"1"), cached("b", lambda: b"2")
    first, second = entries(empty_cache)
    first.write_bytes(second.read_bytes())
    assert [cached("a", lambda: b"1"), cached("b", lambda: b"2")] == [b"1", b"2"]


@posix_only
def test_a_folder_that_others_can_write_to_is_not_trusted(empty_cache):
    cached("a", lambda: b"old")
    entries(empty_cache)[0].parent.chmod(0o777)
    assert cached("a", lambda: b"new") == b"new"


def test_a_folder_that_cannot_be_made_or_written_does_no_harm(empty_cache, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    empty_cache.write_text("a file")
    assert cached("a", lambda: b"1") == b"1"
    empty_cache.unlink()
    monkeypatch.setattr(os, "replace", refuse)
    assert cached("a", lambda: b"2") == b"2"
    assert not entries(empty_cache)


def test_racing_writers_all_get_whole_entries(empty_cache):
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda i: cached(str(i // 6), lambda: b"x" * 50_000), range(120))) == {b"x" * 50_000}
    assert len(entries(empty_cache)) == 20


def test_the_folder_is_bounded(empty_cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 50_000)
    monkeypatch.setattr(disk_cache, "_TRIM_EVERY", 1)
    for key in range(20):
        cached(str(key), lambda: bytes(10_000))
    assert len(entries(empty_cache)) == 4
