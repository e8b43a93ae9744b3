"""`PrefixStore` with a folder: restarts, and all that can happen to the files."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import full, tokens
from safetensors.torch import load_file
from stored import TOKEN_BYTES, Served, after

import kvcompat
from kvcompat.adapters import release
from kvcompat.caches import files

pytestmark = full
SYSTEM = tokens(300)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")


def prompt(user):
    return torch.cat([SYSTEM, torch.tensor([[3 + user]]), tokens(19, seed=100 + user)], 1)


def stored_tokens(folder):
    return sum(each.nbytes for path in folder.iterdir() for each in load_file(path).values()) / TOKEN_BYTES


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.fixture
def served(tmp_path):
    """After a restart. The system prompt is in the largest of three files."""
    served = Served(store={"path": tmp_path})
    for user in (0, 1):
        served.ask(prompt(user))
    served.restart()
    return served


def largest(folder):
    return max(folder.iterdir(), key=lambda path: path.stat().st_size)


def test_each_prefix_is_on_disk_once_however_it_is_split_later(served, tmp_path):
    assert served.store.stats.disk_bytes == folder_bytes(tmp_path) and served.store.nbytes == 0
    short = torch.cat([SYSTEM[:, :100], torch.full((1, 10), 2)], 1)
    for ids, computes in ((prompt(0), 1), (prompt(2), 20), (short, 10)):
        served.ask(ids, computes=computes)
    served.restart()
    for ids in (short, prompt(1), prompt(2)):
        served.ask(ids, computes=1)
    assert stored_tokens(tmp_path) == 300 + 3 * 24 + 14


def test_what_leaves_memory_comes_back_from_the_disk(tmp_path):
    for max_bytes in (0, 100 * TOKEN_BYTES, 360 * TOKEN_BYTES):
        served = Served(store={"path": tmp_path / str(max_bytes), "max_bytes": max_bytes})
        chats = [served.ask(prompt(user)) for user in range(4)]
        for chat in chats:
            served.ask(after(chat, 5), computes=6)
            assert served.store.nbytes <= max_bytes


def test_the_cap_of_the_disk_drops_the_least_recently_used(tmp_path):
    texts = [torch.cat([torch.tensor([[3 + seed]]), tokens(299, seed=seed)], 1) for seed in range(4)]
    served = Served(store={"path": tmp_path, "max_bytes": 0, "max_disk_bytes": 1150 * TOKEN_BYTES})
    for index in (0, 1, 2):
        served.ask(texts[index], new=1)
    for path in tmp_path.iterdir():  # some file systems count whole seconds
        os.utime(path, (1, 1))
    served.ask(texts[0], computes=1, new=1)
    served.ask(texts[3], new=1)
    assert folder_bytes(tmp_path) <= 1150 * TOKEN_BYTES
    served.settings["max_disk_bytes"] = 760 * TOKEN_BYTES
    served.restart()
    assert folder_bytes(tmp_path) <= 760 * TOKEN_BYTES
    for index, computes in ((0, 1), (3, 1), (1, 300)):
        served.ask(texts[index], computes=computes, new=1)


def test_a_with_block_flushes(tmp_path):
    served = Served(store={"path": tmp_path})
    with served.store:
        served.ask(prompt(0))
        assert not list(tmp_path.iterdir())
    assert stored_tokens(tmp_path) == 324


@posix
def test_files_are_private_and_a_namespace_is_no_path(tmp_path):
    served = Served(store={"path": tmp_path / "new"})
    served.ask(prompt(0), namespace="../tenant")
    served.restart()
    folder, file = sorted(tmp_path.rglob("*"))
    assert (folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    assert b"tenant" not in file.read_bytes() + file.name.encode()
    served.ask(prompt(0), computes=320)
    served.ask(prompt(0), computes=1, namespace="../tenant")


def test_other_weights_find_nothing_and_destroy_nothing(served):
    for computes in (320, 1):
        for model in (served.model, served.reference):
            model.model.embed_tokens.weight[SYSTEM[0, 50]] *= -1
        served.ask(prompt(0), computes=computes)
        served.restart()


def test_another_release_reads_and_extends_the_folder(served, tmp_path, monkeypatch):
    """Only the release's number changes."""
    with monkeypatch.context() as patch:
        patch.setattr(release, "INSTALLED", "9.1.0")
        served.ask(prompt(2), computes=20)
        served.restart()
    served.ask(prompt(2), computes=1)
    assert stored_tokens(tmp_path) == 300 + 3 * 24


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a number": lambda path: flip(path, -9),
    "the tokens": lambda path: flip(path, path.read_bytes().index(b"codes") + 40),
    "the header's size": lambda path: flip(path, 6),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "deleted": Path.unlink,
    "another prefix": lambda path: path.write_bytes(min(path.parent.iterdir(), key=os.path.getsize).read_bytes()),
    "a saved cache": lambda path: kvcompat.DynamicCache([(torch.ones(1, 2, 300, 8),) * 2] * 2).save(path),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("while_open", [False, True])
def test_a_damaged_file_is_a_miss_and_is_written_again(served, tmp_path, damage, while_open):
    damage(largest(tmp_path))
    if not while_open:
        served.open()
    served.ask(prompt(0), computes=320)
    served.restart()
    served.ask(prompt(0), computes=1)
    assert stored_tokens(tmp_path) == 324


@posix
def test_only_its_own_files_are_read_and_deleted(served, tmp_path):
    ours = largest(tmp_path)
    foreign = [tmp_path / name for name in ("notes.txt", "model.safetensors", f"prefix1-{'0' * 40}.safetensors")]
    for path in foreign:
        path.write_bytes(ours.read_bytes())
    ours.unlink()
    ours.symlink_to(foreign[0])
    contents = foreign[0].read_bytes()
    served.open()
    served.ask(SYSTEM, computes=300, new=1)
    served.store.flush()
    served.store.clear()
    assert set(tmp_path.iterdir()) == set(foreign) and all(path.read_bytes() == contents for path in foreign)
    assert served.store.stats.disk_bytes == 0


def test_a_full_disk_costs_no_answer(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    served = Served(store={"path": tmp_path, "max_bytes": 380 * TOKEN_BYTES})
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space") as caught:
        patch.setattr(files.os, "fsync", no_space)
        for user in range(5):
            served.ask(prompt(user), computes=20 if user else 320)
        served.store.flush()
    assert not list(tmp_path.iterdir()) and sum(each.category is RuntimeWarning for each in caught) == 1
    served.restart()
    served.ask(prompt(4), computes=1)


def test_two_stores_on_one_folder(tmp_path):
    first, second = (Served(store={"path": tmp_path}) for _ in range(2))
    first.ask(prompt(0))
    second.ask(prompt(1))
    for each in (first, second, first):
        each.store.flush()
    assert stored_tokens(tmp_path) == 300 + 2 * 24
    second.ask(prompt(0), computes=1)
    second.store.clear()
    first.ask(prompt(1), computes=20)
    first.restart()
    first.ask(prompt(0), computes=1)


WRITER = """
import os, signal, sys, torch
from test_store_disk import Served, prompt

def fsync(descriptor, calls=[]):
    calls.append(descriptor)
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
served = Served(store={"path": sys.argv[1], "max_bytes": 0})
with torch.no_grad():
    for user in range(3):
        served.ask(prompt(user))
"""


@posix
@pytest.mark.slow
def test_a_process_that_is_killed_while_it_writes(tmp_path):
    here = Path(__file__).parent
    paths = os.pathsep.join(filter(None, [str(here), str(here.parent), os.environ.get("PYTHONPATH")]))
    writer = subprocess.run([sys.executable, "-c", WRITER, tmp_path], env={**os.environ, "PYTHONPATH": paths})
    assert writer.returncode == -signal.SIGKILL
    served = Served(store={"path": tmp_path})
    served.ask(prompt(1), computes=1)
    served.ask(prompt(2), computes=20)
