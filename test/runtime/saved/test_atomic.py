import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys

import pytest

from nibble_runtime import atomic
from nibble_runtime.atomic import atomic_file, write_atomically
from nibble_runtime.errors import Error


def unsupported(*arguments, **options):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


@pytest.fixture(autouse=True, params=["local", "no unnamed files", "no links"])
def file_system(request, monkeypatch):
    if request.param == "no unnamed files":
        monkeypatch.delattr(os, "O_TMPFILE")
    if request.param == "no links":
        monkeypatch.setattr(os, "link", unsupported)
    return request.param


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    return path


def test_the_file_changes_only_when_the_block_ends(old):
    with atomic_file(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"new", [old])


def test_a_full_disk_leaves_the_old_file_and_nothing_else(old):
    with pytest.raises(Error, match="file: cannot write: No space left"), atomic_file(old) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])


def killed_save(path, file_system, moment):
    script = f"""
import os, pathlib, signal, sys
from nibble_runtime.atomic import atomic_file
if {file_system == "no unnamed files"}:
    del os.O_TMPFILE
{moment} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
with atomic_file(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(1 << 20))
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


def test_a_kill_while_writing_leaves_nothing_where_files_can_be_unnamed(old, file_system):
    probe = atomic._open_unnamed(old.parent)
    killed_save(old, file_system, "os.fsync")
    assert len(list(old.parent.iterdir())) == (1 if probe else 2)
    if probe:
        probe.close()


@pytest.mark.parametrize("moment", ["os.fsync", "pathlib.Path.replace"])
def test_the_next_save_in_the_folder_removes_what_a_kill_left(old, file_system, moment):
    (unrelated := old.with_name("download.partial")).touch()
    killed_save(old, file_system, moment)
    write_atomically(other := old.with_name("other"), b"new")
    assert set(old.parent.iterdir()) == {old, other, unrelated}


def test_a_live_writer_is_left_alone_however_slow(old, monkeypatch):
    def sweep_then_rename(partial, path):
        os.utime(partial, (0, 0))
        atomic.remove_stale_partials(old.parent)
        partial.rename(path)

    with atomic_file(old) as file:
        file.write(b"new")
        write_atomically(old.with_name("other"), b"")
        monkeypatch.setattr(type(old), "replace", sweep_then_rename)
    assert old.read_bytes() == b"new"


def test_a_partial_file_that_is_swept_before_it_is_locked_is_made_again(old, monkeypatch):
    lock, sweeps = atomic._lock, [atomic.remove_stale_partials] * 2

    def sweep_then_lock(file):
        if sweeps:
            sweeps.pop()(old.parent)
        lock(file)

    monkeypatch.setattr(atomic, "_lock", sweep_then_lock)
    write_atomically(old, b"new")
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"new", [old])


def test_without_locks_only_an_old_partial_file_is_stale(old, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", unsupported)
    recent, stale = (old.with_name(f".{digit * 16}.partial") for digit in "01")
    recent.touch()
    stale.touch()
    os.utime(stale, (0, 0))
    write_atomically(old, b"new")
    assert set(old.parent.iterdir()) == {old, recent}


def test_a_new_file_has_the_usual_permissions(old):
    write_atomically(new := old.with_name("new"), b"")
    assert new.stat().st_mode == old.stat().st_mode


def test_a_link_is_followed(old):
    (link := old.with_name("link")).symlink_to(old)
    write_atomically(link, b"new")
    assert (link.is_symlink(), old.read_bytes()) == (True, b"new")


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(pipe, b"new")
    assert (os.read(reader, 10), stat.S_ISFIFO(pipe.stat().st_mode)) == (b"new", True)
    os.close(reader)


@pytest.mark.parametrize("name", ["missing/file", ".", "x" * 300])
def test_a_place_that_cannot_be_written_is_an_error(tmp_path, name):
    with pytest.raises(Error, match="cannot write"):
        write_atomically(tmp_path / name, b"")
