"""A save goes where the path leads, and changes nothing about that place but its contents."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

import tensorbackend as tb
from tensorbackend.transfer.writing import whole_file

pytestmark = pytest.mark.skipif(os.name != "posix", reason="pipes, links and owners as POSIX has them")

NOBODY = 65534


@pytest.fixture
def pipe(tmp_path):
    """A named pipe and its reading end."""
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        yield path, reader


@pytest.mark.parametrize("through_link", [False, True])
def test_a_pipe_stays_one_and_gets_the_bytes_of_a_file(pipe, tmp_path, through_link):
    path, reader = pipe
    (tmp_path / "link").symlink_to(path)
    tb.save(tmp_path / "link" if through_link else path, [1, 2])
    tb.save(tmp_path / "file", [1, 2])
    assert path.is_fifo() and reader.read() == (tmp_path / "file").read_bytes()


def test_a_pipe_gets_nothing_from_a_write_that_fails(pipe):
    path, reader = pipe
    with pytest.raises(ZeroDivisionError), whole_file(path) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert reader.read() == b""


def test_the_holder_of_a_descriptor_sees_what_was_written(tmp_path):
    with (tmp_path / "log").open("w+b") as held:
        (tmp_path / "link").symlink_to(f"/dev/fd/{held.fileno()}")
        with whole_file(tmp_path / "link") as file:
            file.write(b"whole")
        held.seek(0)
        assert held.read() == b"whole"


def test_a_link_stays_and_its_target_keeps_its_mode_and_owner(tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    link.symlink_to("target")
    tb.save(link, 1)
    target.chmod(0o640)
    owner = NOBODY if os.geteuid() == 0 else os.geteuid()
    os.chown(target, owner, -1)
    tb.save(link, 2)
    assert link.is_symlink() and tb.load(target) == 2
    assert (stat.S_IMODE(target.stat().st_mode), target.stat().st_uid) == (0o640, owner)


def test_a_write_protected_file_is_not_replaced():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        tb.save(path := Path(folder, "kept"), 1)
        path.chmod(0o444)
        user = os.geteuid()
        os.seteuid(user or NOBODY)  # Nothing is protected from root.
        try:
            tb.save(Path(folder, "other"), 2)
            with pytest.raises(PermissionError, match="kept"):
                tb.save(path, 2)
        finally:
            os.seteuid(user)
        assert tb.load(path) == 1


@pytest.mark.parametrize(("name", "error"), [("missing/file", FileNotFoundError), (".", IsADirectoryError)])
def test_an_error_names_the_path_that_was_given(tmp_path, name, error):
    with pytest.raises(error) as raised:
        tb.save(tmp_path / name, 1)
    assert raised.value.filename == str(tmp_path / name) and not list(tmp_path.iterdir())
