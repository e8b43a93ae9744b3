"""docs/downstream.md tells the truth: its examples run."""

import json
import re
import shlex

import pytest
import relics
from relics import uninstalled  # noqa: F401
from test_run_command import ROOT, python

import kvcompat
from kvcompat.adapters.release import within
from kvcompat.cli import main
from kvcompat.downstream.shims.registry import SHIMS

MANUAL = (ROOT / "docs" / "downstream.md").read_text(encoding="utf-8")
PINNING, SCRIPT, *SNIPPETS = re.findall(r"^```python\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
COMMANDS = re.findall(r"^\$ (kvcompat .*)", MANUAL.partition("\n## The shims")[2], re.MULTILINE)


def test_the_command_lists_each_shim(capsys):
    assert main(["shims", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [each["shim"] for each in listed] == [shim.name for shim in SHIMS]
    assert all(each["what old code gets"].endswith(".") for each in listed)


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_snippet(snippet):
    exec(snippet, {"__name__": "manual"})


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An old model, and the manual's script without its call of `install()`."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    with kvcompat.install():
        relics.reloaded(relics.relic(num_hidden_layers=2), tmp_path / "old-model")
    relics.with_its_code(tmp_path / "old-model", "TupleModel")
    (tmp_path / "chat.py").write_text(SCRIPT.partition("kvcompat.install()")[2])
    return tmp_path


@pytest.mark.slow
def test_the_script_runs_with_install(project):
    result = python(project, "-c", SCRIPT)
    assert re.fullmatch(r"tensor\(\[\[ ?5,  ?6,  ?7(, +\d+){4}\]\]\)\n", result.stdout), result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not within("4.52"), reason="earlier releases run it as it is")
def test_the_script_fails_without(project):
    assert "Error" in python(project, "chat.py").stderr


@pytest.mark.slow
@pytest.mark.skipif(not within("4.48"), reason="`verify` needs 4.48 for a model that takes only tuples")
@pytest.mark.parametrize("command", COMMANDS)
def test_command(command, project):
    result = python(project, "-m", *shlex.split(command))
    assert result.returncode == 0, result.stdout + result.stderr
    if "chat.py" in command:
        assert result.stdout.count("tensor(") == (2 if "--nproc-per-node 2" in command else 1)
