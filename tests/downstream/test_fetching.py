"""Fetching, with the real installers and a folder of small wheels that the test makes."""

import importlib.machinery
import json
import os
import subprocess
import sys
import time
import zipfile

import pytest
from test_run_command import ROOT

from kvcompat import CacheError
from kvcompat.cli import main
from kvcompat.downstream.releases import store
from kvcompat.downstream.releases.requirement import required_release
from kvcompat.downstream.releases.versions import parse_companion, parse_release

INSTALLERS = [name for name in ("uv", "pip") if importlib.machinery.PathFinder.find_spec(name)]
fetches = pytest.mark.skipif(not INSTALLERS, reason="needs pip or uv")


def wheel(folder, name, version, *requires):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}/__init__.py": f"__version__ = {version!r}",
        f"{name}/dependency_versions_table.py": "deps = {}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    folder = tmp_path / "some wheels"
    folder.mkdir()
    for version in ("4.58.0", "4.58.2", "4.59.0"):
        wheel(folder, "transformers", version, "tokenizers<2", "numpy", "helper", "unwanted; extra == 'all'")
    for name, version in (("tokenizers", "1.0"), ("tokenizers", "2.0"), ("helper", "1.0")):
        wheel(folder, name, version)
    monkeypatch.setenv("KVCOMPAT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KVCOMPAT_WHEELS", str(folder))
    monkeypatch.setenv("KVCOMPAT_INSTALLER", next(iter(INSTALLERS), ""))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return folder


def get(name):
    return store.get(parse_release(name))


def packages(release):
    return sorted(path.stem for path in release.folder.glob("*.dist-info"))


def start(code):
    return subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True)


GET = "from kvcompat.downstream.releases import store, versions; store.get(versions.parse_release('4.58.2'))"


@fetches
@pytest.mark.parametrize("installer", INSTALLERS)
def test_a_release_is_fetched_once_and_then_needs_no_index(installer, wheels, monkeypatch, capsys):
    (wheels / "constraints.txt").write_text("transformers==4.59.0")
    monkeypatch.setenv("PIP_CONSTRAINT", (wheels / "constraints.txt").as_uri())
    monkeypatch.setenv("KVCOMPAT_INSTALLER", installer)
    release = get("4.58")
    assert packages(release) == ["helper-1.0", "tokenizers-1.0", "transformers-4.58.2"]
    assert "fetching transformers==4.58.*" in capsys.readouterr().err
    monkeypatch.setenv("KVCOMPAT_WHEELS", str(wheels / "gone"))
    assert get("4.58") == get("4.58.2") == release
    assert capsys.readouterr().err == ""


@fetches
def test_a_minor_release_is_its_last_patch_or_offline_the_last_one_fetched(wheels, monkeypatch, capsys):
    get("4.58.0")
    with monkeypatch.context() as offline:
        offline.setenv("KVCOMPAT_WHEELS", str(wheels.parent))
        assert get("4.58").version == "4.58.0" and "using 4.58.0" in capsys.readouterr().err
    assert (get("4.58").version, get("latest").version) == ("4.58.2", "4.59.0")


@fetches
def test_latest_is_looked_up_again_after_a_day(wheels, monkeypatch):
    get("latest")
    wheel(wheels, "transformers", "4.60.0", "tokenizers>=3", "helper")
    assert get("latest").version == "4.59.0"
    monkeypatch.setattr(store, "LATEST_LASTS", -1)
    assert packages(get("latest")) == ["helper-1.0", "tokenizers-2.0", "transformers-4.60.0"]


@pytest.mark.skipif("uv" not in INSTALLERS, reason="needs uv")
def test_the_files_that_uv_shares_with_other_environments_stay_as_they_are(wheels, monkeypatch):
    monkeypatch.setenv("UV_LINK_MODE", "hardlink")
    monkeypatch.delenv("UV_NO_CACHE", raising=False)
    assert "numpy" in (get("4.58.2").folder / "transformers" / "dependency_versions_table.py").read_text()
    assert {path.read_text() for path in (wheels.parent / "uv").rglob("dependency_versions_table.py")} == {"deps = {}"}


@fetches
def test_a_failure_leaves_nothing(wheels):
    next(wheels.glob("helper*")).unlink()
    with pytest.raises(CacheError, match=r"(?s)cannot fetch transformers==4\.58\.2.*helper"):
        get("4.58.2")
    assert {path.name for path in store.home().iterdir()} <= {".lock"}


@fetches
def test_processes_that_start_together_fetch_once(wheels):
    messages = [process.communicate()[1] for process in [start(GET) for _ in range(3)]]
    assert "".join(messages).count("kvcompat: fetching") == 1 and "Error" not in "".join(messages)
    assert len(store.fetched()) == 1


@fetches
def test_a_killed_fetch_is_not_used_and_is_cleared_away(wheels):
    hang = "import time, kvcompat.downstream.releases.downloads as d; d.add_dependencies = lambda _: time.sleep(99)"
    with start(f"{hang}; {GET}") as process:
        while process.poll() is None and not any(store.home().glob(".*/draft/*.dist-info")):
            time.sleep(0.05)
        process.kill()
    assert store.fetched() == [] and any(store.home().glob(".partial-*"))
    assert "helper-1.0" in packages(get("4.58.2"))
    assert not any(store.home().glob(".partial-*"))


@fetches
def test_the_command_adds_lists_and_removes(wheels, monkeypatch, capsys):
    monkeypatch.setenv("KVCOMPAT_WHEELS", "")
    assert main(["releases", "add", "4.58.0", "4.59", "helper==1.0", "--wheels", str(wheels)]) == 0
    assert main(["releases", "remove", "4.58"]) == 0
    assert main(["releases", "remove", "4.59", "4.58"]) == 2
    assert "has not been fetched" in capsys.readouterr().err
    assert main(["releases", "--json"]) == 0
    listed = [(each["package"], each["version"]) for each in json.loads(capsys.readouterr().out)]
    assert listed == [("helper", "1.0"), ("transformers", "4.59.0")]


@fetches
def test_several_releases_give_a_table(wheels, capfd):
    code = "import sys, transformers as t; print(t.__version__, sys.argv[1:]); sys.exit(3 * (t.__version__ > '4.59'))"
    assert main(["run", "--release", "4.58,latest", "-c", code, "--release", "a b"]) == 1
    lines = capfd.readouterr().out.splitlines()
    assert lines[:2] == [f"{version} ['--release', 'a b']" for version in ("4.58.2", "4.59.0")]
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in lines[-2:]]
    assert rows == [["4.58.2", "passed"], ["4.59.0", "failed with status 3"]]


@pytest.mark.parametrize(
    "name",
    ["", "4", "4.29.2", "4.37.2 --index-url x", "4.37.2\n", "../4.37", "4.37; true", "٤.٣٧", "4." + "9" * 99, 4.4],
)
def test_a_version_is_parsed(name):
    with pytest.raises(CacheError, match="transformers"):
        parse_release(name)


@pytest.mark.parametrize("name", ["peft", "-e==1.0", "peft==1.0 --pre", "../x==1.0", "torch==2.6.0"])
def test_so_is_a_companion(name):
    with pytest.raises(CacheError):
        parse_companion(name)


@pytest.mark.parametrize(
    "name, content, release",
    [
        ("requirements.txt", "\ufeffsentence-transformers==2.2.0\r\ntransformers==4.37.2 # why\r\n", "4.37.2"),
        ("requirements.txt", "# transformers==4.31.0\nTransformers[torch] >= 4.34", "4.34"),
        ("requirements/base.txt", "transformers>=4.48.0,<4.54.0", "4.53"),
        ("requirements.txt", "transformers>=4.36,<5", "4.36"),
        ("requirements.txt", "transformers>=4.6,<5", "4.57"),
        ("requirements.txt", "transformers<4.40.2", "4.40.1"),
        ("requirements.txt", "transformers~=4.40.0", "4.40"),
        ("requirements.txt", "transformers==4.40.*", "4.40"),
        ("requirements.txt", "transformers==4.41.0.dev0", "4.41"),
        ("setup.py", "setup(install_requires=['transformers>=4.46.1,<=4.46.1'])", "4.46.1"),
        ("pyproject.toml", 'dependencies = ["torch==2.1.2", "transformers==4.37.2"]', "4.37.2"),
        ("pyproject.toml", 'transformers = "^4.38.1"', "4.38"),
        ("environment.yml", "dependencies:\n  - transformers=4.33.1=py_0\n", "4.33.1"),
        ("uv.lock", '[[package]]\r\nname = "transformers"\r\nversion = "4.44.2"\r\n', "4.44.2"),
    ],
)
def test_the_release_that_a_repository_asks_for(name, content, release, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content.encode())
    assert required_release([tmp_path / "scripts" / "chat.py"]).release == release


def test_an_exact_pin_wins_and_two_that_differ_are_refused(tmp_path):
    (tmp_path / "setup.py").write_text("setup(install_requires=['transformers>=4.31'])")
    (tmp_path / "requirements.txt").write_text("transformers==4.37.2")
    assert required_release([tmp_path]).release == "4.37.2"
    (tmp_path / "requirements-train.txt").write_text("transformers==4.40.0")
    with pytest.raises(CacheError, match=r"4\.40\.0, but .*4\.37\.2"):
        required_release([tmp_path])


def test_the_search_ends_at_the_top_of_the_checkout(tmp_path):
    (tmp_path / "requirements.txt").write_text("transformers==4.37.2")
    os.makedirs(tmp_path / "clone" / ".git")
    (tmp_path / "clone" / ".git" / "HEAD").touch()
    with pytest.raises(CacheError, match="name the release"):
        required_release([tmp_path / "clone"])
