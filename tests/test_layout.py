"""The rules of docs/architecture.md."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CACHES, attached, filled, full, step, tokens

import kvcompat
from kvcompat.adapters import release

PACKAGE = Path(kvcompat.__file__).parent
ORDER = ["cli", "bench", "verification", "downstream", "attaching", "caches", "compression", "reuse", "adapters"]
ORDER += ["kernels", "storage"]
SOURCES = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in PACKAGE.glob("*/**/*.py")}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = [
        (str(path), name)
        for path, source in SOURCES.items()
        for name in imports(source)
        if name.startswith("kvcompat.") and name.split(".")[1] in ORDER[: ORDER.index(path.parts[0])]
    ]
    assert len(SOURCES) > 50 and upward == []


def module_name(path):
    return ".".join(["kvcompat", *path.with_suffix("").parts]).removesuffix(".__init__")


def test_no_imports_form_a_circle():
    """Those inside functions and under TYPE_CHECKING count."""
    sources = {module_name(path): source for path, source in SOURCES.items()}
    graph = {
        module: {name if name in sources else name.rpartition(".")[0] for name in imports(source)} & sources.keys()
        for module, source in sources.items()
    }
    assert sum(map(len, graph.values())) > 200
    graphlib.TopologicalSorter(graph).prepare()


def private_attributes(source):
    """(object, attribute) for each underscore name that is read or set."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and re.fullmatch("_[a-zA-Z].*", node.attr):
            yield ast.unparse(node.value), node.attr


def test_no_folder_uses_the_underscore_names_of_another():
    defined = {}
    for path, source in SOURCES.items():
        stores = (each for each in ast.walk(ast.parse(source)) if isinstance(getattr(each, "ctx", None), ast.Store))
        attributes = [each.attr for each in stores if ast.unparse(each).startswith("self._") and hasattr(each, "attr")]
        for name in attributes + re.findall(r"(?:def|class) (_[a-zA-Z]\w*)", source):
            defined.setdefault(name, set()).add(path.parts[0])
    del defined["_attn_implementation"]  # it is transformers' own
    for path, source in SOURCES.items():
        ours = [name for name in imports(source) if name.startswith("kvcompat.") and re.search(r"\._[a-zA-Z]", name)]
        assert [name for name in ours if name.split(".")[1] != path.parts[0]] == [], path
        used = {name for _, name in private_attributes(source)} & defined.keys()
        assert [name for name in used if path.parts[0] not in defined[name]] == [], path


def test_private_interfaces_of_torch_are_in_one_file():
    for path, source in SOURCES.items():
        assert [name for name in imports(source) if re.match(r"torch\b.*\._[a-zA-Z]", name)] == [], path
        assert [each for each in private_attributes(source) if re.match(r"torch(\.\w+)*$", each[0])] == [], path


def test_storages_are_not_told_apart_by_their_classes():
    tails = {name for source in SOURCES.values() for name in re.findall(r"^class (\w*Tail)\b", source, re.MULTILINE)}
    assert len(tails) > 2
    for path, source in SOURCES.items():
        assert not re.search(rf"(?<!assert )isinstance\([^()]*\b({'|'.join(tails)})\b", source), path


@full
@pytest.mark.parametrize("kind", CACHES)
def test_an_attached_step_does_not_read_the_call_stack(kind, monkeypatch):
    model, readers, get_frame = attached(), [], sys._getframe
    cache = filled(model, tokens(12), CACHES[kind](model))

    def spy(depth=0):
        readers.append(get_frame(1).f_globals["__name__"])
        return get_frame(depth + 1)

    monkeypatch.setattr(sys, "_getframe", spy)
    step(model, tokens(1), cache)
    assert [name for name in readers if name.startswith(("kvcompat", "inspect"))] == []


@pytest.mark.parametrize("name", kvcompat.__all__)
def test_help_shows_arguments_and_docstrings(name):
    subject = getattr(kvcompat, name)
    if not callable(subject):
        return
    assert subject.__doc__
    if inspect.isclass(subject) and issubclass(subject, kvcompat.Cache):
        kinds = {each.kind for each in inspect.signature(subject).parameters.values()}
        assert inspect.Parameter.POSITIONAL_OR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
        ours = [vars(base) for base in subject.__mro__ if base.__module__.startswith("kvcompat")]
        members = {
            key for each in ours for key, value in each.items() if isinstance(value, property) or callable(value)
        }
        assert [key for key in members if key[0] != "_" and not inspect.getdoc(getattr(subject, key))] == []


@pytest.mark.slow
def test_a_type_checker_finds_mistakes(tmp_path):
    pytest.importorskip("mypy")
    program = """
from kvcompat import DynamicCache, Nope
DynamicCache().trunkate(3)
DynamicCache().truncate("3")
reveal_type(DynamicCache().layers[0].keys)
"""
    command = [sys.executable, "-m", "mypy", "-c", program, "--config-file", tmp_path / "mypy.ini"]
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = silent\n[mypy-transformers.*]\nfollow_imports = skip\n"
    )
    report = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent).stdout
    assert all(words in report for words in ('attribute "Nope"', 'attribute "trunkate"', 'type "str"', "Tensor")), (
        report
    )


def test_only_the_adapters_look_at_the_release():
    """The shims of `install` patch transformers by nature; they state their releases, and the installer asks."""
    for path, source in SOURCES.items():
        if path.parts[0] not in ("adapters", "downstream"):
            assert not [name for name in imports(source) if name.split(".")[0] in ("transformers", "packaging")], path
            assert "within(" not in source, path
        if path.parts[0] != "adapters" and "source" not in path.parts:  # `scan` looks for this text in others' code
            assert "transformers.__version__" not in source, path


@pytest.mark.slow
def test_importing_is_lazy_and_changes_nothing():
    program = """
import sys, kvcompat, kvcompat.cli.verify, kvcompat.cli.bench
assert not {"torch", "transformers"} & set(sys.modules)
from transformers import cache_utils
look = lambda: (dict(vars(cache_utils)), dict(vars(cache_utils.DynamicCache)))
before = look()
for name in kvcompat.__all__:
    getattr(kvcompat, name)
assert look() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE.parent)


def test_dev_builds_and_newer_releases_take_the_newest_adapter():
    assert release.within("5.24", version="5.24.0.dev0") and release.within("5.24", version="6.1.0rc1")
    assert not release.within("4.54", version="4.9.2")
    with pytest.raises(kvcompat.CacheError, match=r"4\.36 or newer, but 4\.35\.2"):
        release.require("kvcompat", release.FLOOR, version="4.35.2")
