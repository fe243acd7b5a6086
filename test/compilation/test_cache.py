import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import nibble
from nibble.compilation import cache
from support.command_line import refusal, succeed
from support.onnx_graphs import compiled, gaussian
from support.samples import dense, dense_model

pytestmark = pytest.mark.usefixtures("empty_cache", "in_empty_folder")

X = gaussian(1, 8)


def entry_name(number):
    return f"{number:064x}.kernel"


def assert_compiles_and_runs():
    np.testing.assert_allclose(compiled(dense_model(), "cpu").run({"x": X})[0], dense(X), atol=1e-5)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?", lambda _: b""])
def test_a_damaged_entry_is_built_again(empty_cache, compilations, damage):
    assert_compiles_and_runs()
    [entry] = empty_cache.iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    assert_compiles_and_runs()
    assert_compiles_and_runs()
    assert (len(compilations), entry.read_bytes()) == (2, whole)


def test_an_entry_under_another_name_is_not_believed(empty_cache):
    cache.write(entry_name(1), b"code")
    (empty_cache / entry_name(1)).rename(empty_cache / entry_name(2))
    assert cache.read(entry_name(2)) is None


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_leaves_no_entry(empty_cache, monkeypatch):
    monkeypatch.setattr(os, "fsync", fail_with(errno.ENOSPC))
    assert_compiles_and_runs()
    assert not any(empty_cache.iterdir())


def test_a_read_only_cache_is_still_read(monkeypatch, compilations):
    assert_compiles_and_runs()
    for owner, change in [(os, "utime"), (Path, "mkdir"), (Path, "unlink")]:  # Permissions would not stop root.
        monkeypatch.setattr(owner, change, fail_with(errno.EROFS))
    assert_compiles_and_runs()
    cache.write(entry_name(1), b"code")
    assert (len(compilations), len(cache.entries())) == (1, 1)
    assert "cannot clear the cache" in refusal("cache", "clear")


def test_a_cache_that_is_no_folder_is_done_without(empty_cache):
    empty_cache.write_text("a file")
    assert_compiles_and_runs()
    assert empty_cache.read_text() == "a file"


def test_a_killed_write_leaves_no_entry_and_is_swept_up_later(empty_cache):
    script = f"""
import os, pathlib, signal
from nibble.compilation import cache
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
cache.write({entry_name(1)!r}, b"code")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert cache.read(entry_name(1)) is None
    [partial] = empty_cache.iterdir()
    cache.trim(1 << 20)
    assert not partial.exists()


def test_eight_processes_share_a_cache():
    script = """
import random, sys
from nibble.compilation import cache
print(flush=True), sys.stdin.read()
chance, hits = random.Random(sys.argv[1]), 0
for _ in range(60):
    number = chance.randrange(6)
    name, body = f"{number:064x}.kernel", bytes([number]) * 50_000
    if (found := cache.read(name)) is None:
        cache.write(name, body)
        cache.trim(250_000)
    else:
        assert found == body
        hits += 1
assert hits
"""
    processes = [subprocess.Popen([sys.executable, "-c", script, str(seed)], stdin=-1, stdout=-1) for seed in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 8


def test_the_entries_used_longest_ago_go_first(empty_cache):
    for number in range(4):
        cache.write(entry_name(number), bytes(1000))
        os.utime(empty_cache / entry_name(number), (number, number))
    cache.read(entry_name(0))
    cache.trim(2500)
    assert [entry.path.name for entry in cache.entries()] == [entry_name(0), entry_name(3)]


def test_compiling_keeps_the_cache_within_its_bound(monkeypatch):
    cache.write(entry_name(1), bytes(1 << 20))
    monkeypatch.setenv("NIBBLE_CACHE_SIZE", "1M")
    assert_compiles_and_runs()
    [entry] = cache.entries()
    assert entry.path.name != entry_name(1)


@pytest.mark.parametrize(("word", "size"), [("", 1 << 30), ("0", 0), ("1000", 1000), ("3k", 3072), ("2 GiB", 2 << 30)])
def test_sizes(monkeypatch, word, size):
    monkeypatch.setenv("NIBBLE_CACHE_SIZE", word)
    assert cache.size_limit() == size


def test_a_bad_size_is_refused(monkeypatch):
    monkeypatch.setenv("NIBBLE_CACHE_SIZE", "-1")
    assert "NIBBLE_CACHE_SIZE must be a number of bytes" in refusal("cache")


def test_the_command_shows_and_clears_only_what_is_the_caches(empty_cache):
    cache.write(entry_name(1), bytes(1 << 19))
    (empty_cache / "notes.kernel").write_text("someone else's")
    assert succeed("cache").text.split() == f"folder {empty_cache} entries 1 size 0.50 MiB limit 1024.00 MiB".split()
    assert "entries  0" in succeed("cache", "clear").text
    assert [path.name for path in empty_cache.iterdir()] == ["notes.kernel"]


def test_one_changed_byte_of_external_weights_changes_the_result(compilations):
    def result():
        program = nibble.parse_onnx("m.onnx")
        program.compile(nibble.get_target("cpu"))
        return np.asarray(program.run({"x": X})[0])

    onnx.save(dense_model(), "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    before = result()
    weights = np.fromfile("weights", np.uint8)
    weights[4 * before.argmax() + 3] ^= 0x80  # The sign of a weight that reaches the largest output.
    weights.tofile("weights")
    np.testing.assert_allclose(result(), np.maximum(X @ weights.view(np.float32).reshape(8, 16), 0), atol=1e-5)
    assert len(compilations) == 1 and not np.allclose(result(), before)
