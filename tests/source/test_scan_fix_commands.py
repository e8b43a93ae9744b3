"""The two commands, on folders."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvcompat import CacheError
from kvcompat.cli import main
from kvcompat.downstream.source.files import find_files
from kvcompat.downstream.source.rules import RULES
from kvcompat.downstream.source.text import MAX_BYTES
from kvcompat.downstream.source.writing import replace

pytest.importorskip("libcst")

ROOT = Path(__file__).parents[2]
OLD, NEW = b"from transformers import HybridCache\n", b"from kvcompat import HybridCache\n"
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, data=OLD):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def found(*paths, exclude=()):
    return [path.as_posix() for path in find_files([Path(path) for path in paths], exclude)]


def test_scan_prints_place_code_releases_and_remedy(capsys):
    write("a.py")
    assert main(["scan", "."]) == 1
    assert capsys.readouterr().out.startswith(
        "a.py:1:26: KV101 transformers.HybridCache is gone (breaks from 5.0); import it from kvcompat"
    )


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["--target", "4.57.6"], 0),
        (["--target", "5.0.0rc1"], 1),
        (["--skip", "removed-import"], 0),
        (["--only", "KV201,kv202"], 0),
        (["--only", "KV101"], 1),
        (["--exclude", "a.*"], 0),
        (["--installed"], 0),
    ],
)
@pytest.mark.parametrize("command", ["scan", "fix"])
def test_selection(command, options, status):
    write("a.py")
    assert main([command, ".", *options]) == status


def test_json(capsys):
    write("requirements.txt", b"\xef\xbb\xbftransformers==4.40.2\r\n")
    write("bad.py", b"print 'x'\n")
    assert main(["scan", "--json", "."]) == 2
    report = json.loads(capsys.readouterr().out)
    (finding,) = report["findings"]
    assert [finding[key] for key in ("file", "line", "column", "code")] == ["requirements.txt", 1, 1, "KV401"]
    assert finding["releases"] == [{"from": "4.41", "until": None}]
    assert (report["files"], [error["file"] for error in report["errors"]]) == (2, ["bad.py"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "does not exist"),
        (["book.ipynb"], "neither Python source nor"),
        (["--target", "new"], "not a transformers release"),
        (["--target", "4.20"], "start at transformers 4.36"),
        (["--only", "KV999"], "no rule 'KV999'"),
    ],
)
def test_bad_arguments_change_nothing(arguments, cause, capsys):
    path = write("a.py")
    write("book.ipynb")
    assert main(["fix", "a.py", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert path.read_bytes() == OLD


BAD_FILES = {
    "line 2": b"x = 1\ndef (:\n",
    "cannot decode": b"\n\n# caf\xe9\n",
    "unknown encoding": b"# coding: nonsense\n",
    "UTF-16": "x = 1\n".encode("utf-16"),
    "null bytes": b"x = 1\0\n",
    "cannot parse": b"x = " + b"-" * 100_000 + b"1\n",
    "limit of 100": OLD + b"".join(b"class C%d(C%d): pass\n" % (n + 1, n) for n in range(150)),
    "limit of 4 MiB": b"#" * (MAX_BYTES + 1),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_and_the_others_are_fixed(cause, capsys):
    bad, good = write("a.py", BAD_FILES[cause]), write("b.py")
    assert main(["fix", "."]) == 2
    assert re.match(f"a.py: .*{cause}", capsys.readouterr().err)
    assert (bad.read_bytes(), good.read_bytes()) == (BAD_FILES[cause], NEW)


def test_fix_keeps_the_mode_and_reports_what_it_left(capsys):
    path = write("a.py", OLD + b"from transformers import AdamW\n")
    path.chmod(0o751)
    assert [main(["fix", "."]), main(["fix", "."])] == [1, 0]
    assert path.read_bytes().startswith(NEW)
    assert (path.stat().st_mode & 0o777, os.listdir()) == (0o751, ["a.py"])
    assert capsys.readouterr().out.count("a.py:2:26: KV101") == 2


def test_check_and_diff_write_nothing(capsysbinary):
    path = write("a.py", OLD.strip())
    assert [main(["fix", "--check", "."]), main(["fix", "--diff", "."])] == [1, 1]
    assert path.read_bytes() == OLD.strip()
    end = b"\\ No newline at end of file\n"
    assert capsysbinary.readouterr().out == b"--- a.py\n+++ a.py\n@@ -1 +1 @@\n-" + OLD + end + b"+" + NEW + end


def test_a_failed_write_leaves_the_old_file(monkeypatch, capsys):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = write("a.py")
    monkeypatch.setattr(os, "fsync", full)
    assert main(["fix", "."]) == 2
    assert "No space left" in capsys.readouterr().err
    assert (path.read_bytes(), os.listdir()) == (OLD, ["a.py"])


def test_an_edit_made_meanwhile_is_not_overwritten():
    path = write("a.py", b"edited\n")
    with pytest.raises(CacheError, match="changed while"):
        replace(path, OLD, NEW)
    assert path.read_bytes() == b"edited\n"


def test_a_link_out_of_the_folder_is_written_only_when_named():
    blob, real = write("blobs/abc"), write("model/z.py")
    Path("model/link.py").symlink_to("../blobs/abc")
    Path("model/alias.py").symlink_to("z.py")
    assert main(["fix", "model"]) == 2
    assert (blob.read_bytes(), real.read_bytes()) == (OLD, NEW)
    assert main(["fix", "model/link.py"]) == 1
    assert (blob.read_bytes(), Path("model/link.py").is_symlink()) == (NEW, True)


def test_control_characters_in_a_name_are_escaped(capsys):
    write("a\x1b[2J\n.py")
    main(["scan", "."])
    assert capsys.readouterr().out.startswith("a\\x1b[2J\\n.py:1:26:")


def test_environments_are_skipped_unless_named():
    for name in (
        "e/pyvenv.cfg",
        "e/a.py",
        "c/conda-meta/x",
        "c/a.py",
        "venv/a.py",
        "notes.txt",
        "requirements/dev.txt",
    ):
        write(name)
    assert found(".", "venv/a.py") == ["requirements/dev.txt", "venv/a.py"]
    assert found(write("OLD.PY")) == ["OLD.PY"]
    os.remove("OLD.PY")
    assert found("e") == ["e/a.py"]
    assert found(".", exclude=["./venv/", "*.txt"]) == []


@needs_git
@pytest.mark.slow
def test_what_git_ignores_is_skipped_unless_named():
    for name in ("build/a.py", "src/a.py", "src/é_pb.py", "src/kept_pb.py", "inner/a.py", "inner/b.py", "new/x_pb.py"):
        write(name)
    write(".gitignore", b"build/\n*_pb.py\n")
    write("inner/.gitignore", b"b.py\n")
    for arguments in (["init", "-q"], ["init", "-q", "inner"], ["add", "-f", "src/kept_pb.py"]):
        subprocess.run(["git", *arguments], check=True)
    assert found(".") == ["inner/a.py", "src/a.py", "src/kept_pb.py"]
    assert found("src") == ["src/a.py", "src/kept_pb.py"]
    assert found("new") == []
    assert found("build", "src/é_pb.py") == ["build/a.py", "src/é_pb.py"]


@pytest.mark.slow
def test_many_files_are_fixed_without_torch_or_transformers():
    paths = [write(f"m{number:02}.py") for number in range(70)]
    write("poison/torch.py", b"raise SystemExit('imported torch')")
    write("poison/transformers.py", b"raise SystemExit('imported transformers')")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(["poison", str(ROOT)])}

    def run(command):
        arguments = [sys.executable, "-m", "kvcompat", command, *map(str, paths)]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)

    assert [line.partition(":")[0] for line in run("scan").stdout.splitlines()] == list(map(str, paths))
    assert run("fix").stderr.endswith("fixed 70 of 70 files, 0 findings left\n")
    assert {path.read_bytes() for path in paths} == {NEW}


def test_the_manual_lists_every_rule():
    rows = re.findall(r"^\| (KV\d+) \| `([\w-]+)`", (ROOT / "docs/scan-and-fix.md").read_text("utf-8"), re.MULTILINE)
    assert rows == [(rule.code, rule.name) for rule in RULES]


def test_a_clean_scan_says_what_it_cannot_see(capsys):
    assert main(["scan", str(write("a.py", b"x = 1"))]) == 0
    assert re.search(r"0 findings.*\n.*cannot see.*kvcompat compare", capsys.readouterr().err)


def test_hard_links_stay_one_file_and_are_fixed_once(capsys):
    os.link(write("a.py"), "b.py")
    assert main(["fix", "."]) == 1
    assert Path("a.py").samefile("b.py") and Path("b.py").read_bytes() == NEW
    assert sorted(os.listdir()) == ["a.py", "b.py"] and "fixed 1 of 1 file" in capsys.readouterr().err


def test_an_interrupted_write_to_a_linked_file_is_taken_back(monkeypatch):
    os.link(path := write("a.py"), "b.py")
    calls = iter([False, True, False])

    def fsync(descriptor):
        if next(calls):
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KeyboardInterrupt):
        replace(path, OLD, NEW)
    assert Path("b.py").read_bytes() == OLD


def test_extended_attributes_are_kept():
    path = write("a.py")
    try:
        os.setxattr(path, "user.label", b"kept")
    except (AttributeError, OSError):
        pytest.skip("this file system has none")
    main(["fix", "."])
    assert (path.read_bytes(), os.getxattr(path, "user.label")) == (NEW, b"kept")


PIN = 'import kvcompat\n\nkvcompat.pin("4.37.2", __name__)\n'
SETTINGS = '"""Doc."""\nfrom __future__ import annotations\nimport os\nos.environ["HF_HOME"] = "x"\n'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", PIN),
        ("VERSION = 1", f"VERSION = 1\n\n{PIN}"),
        (f"{SETTINGS}from .model import M\n", f"{SETTINGS}\n{PIN}\nfrom .model import M\n"),
        (
            "try:\r\n\timport x\r\nfinally: pass\r\n",
            f"{PIN}\n".replace("\n", "\r\n") + "try:\r\n\timport x\r\nfinally: pass\r\n",
        ),
    ],
)
def test_pin_goes_into_the_outermost_package_that_uses_transformers(before, after):
    write("requirements.txt", b"transformers==4.37.2")
    init, model = write("src/old/__init__.py", before.encode()), write("src/old/model/__init__.py")
    other = write("src/other/__init__.py", b"")
    assert [main(["fix", "--pin", "."]) for _ in range(2)] == [1, 0]
    assert (init.read_bytes().decode(), model.read_bytes(), other.read_bytes()) == (after, OLD, b"")
    assert main(["fix", "--pin", "--release", "4.40.2", "src/old"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pin", "old"], "name the release"),
        (["--pin", "--release", '4.37")', "old"], "not a transformers release"),
        (["--pin", "--release", "4.37", "scripts"], "holds no package"),
        (["--release", "4.37", "old"], "needs --pin"),
    ],
)
def test_pin_refuses(arguments, message, capsys):
    init = write("old/__init__.py")
    write("scripts/chat.py")
    assert main(["fix", *arguments]) == 2
    assert message in capsys.readouterr().err and init.read_bytes() == OLD
