"""One suite against every pinned release of transformers: `nox -s tests-4.48 tests-latest -- [pytest arguments]`.

All sessions share one environment, which has the tools and borrows the machine's torch if there is one. Each release is
fetched and selected by `kvcompat run --release`. With KVCOMPAT_WHEELS set to a folder that `nox -s wheels` has filled,
the tests need no network.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

PINS = {
    "4.36": "4.36.2",  # the first Cache class
    "4.40": "4.40.2",  # Llama converts every cache
    "4.44": "4.44.2",  # Cache is an nn.Module; EncoderDecoderCache
    "4.48": "4.48.3",  # the attention interface
    "4.53": "4.53.3",  # get_mask_sizes
    "4.54": "4.54.1",  # layers
    "4.57": "4.57.6",  # DynamicCache(config=); no key_cache
    "5.0": "5.0.0",  # no tuples
    "5.6": "5.6.2",  # no cache_kwargs; linear-attention layers
    "5.17": "5.17.0",  # crop(tokens_to_remove)
    "5.24": "5.24.1",  # cache=
    "latest": "latest",
}
MINORS = [*(f"4.{minor}" for minor in range(36, 58)), *(f"5.{minor}" for minor in range(28))]
CONFORMANCE = ["tests/test_conformance.py", "tests/test_dynamic.py", "tests/test_attach.py", "-k", "not float16"]
OLDEST_TORCH, OLDEST_PYTHON, NEWEST_PYTHON = "2.6.0", "3.10", "3.14"

ROOT = Path(__file__).parent
HOME = ROOT / ".nox"
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
TOOLS = [
    *(each for each in PROJECT["dependencies"] if not each.startswith(("torch", "transformers"))),
    *PROJECT["optional-dependencies"]["test"],
    *("matplotlib", "mypy", "numba", "pytest-xdist", "ruff", "uv"),
]
ECOSYSTEM = ["accelerate", "peft", "psutil"]
WHEELS = os.environ.get("KVCOMPAT_WHEELS") and str(Path(os.environ["KVCOMPAT_WHEELS"]).resolve())
SOURCE = ["--no-index", "--find-links", WHEELS] if WHEELS else []
# These tests fetch releases and published packages.
FETCHING = [f"tests/downstream/test_{name}.py" for name in ("pin", "release_commands", "published")]

nox.options.sessions = ["lint", "typecheck", "tests-latest"]
nox.options.default_venv_backend = "none"


def python_with_torch() -> tuple[str, list[str]] | None:
    """The first Python that has torch, with the folders of its packages: the one of nox, or one on PATH."""
    probe = "import importlib.util, json, sys; assert importlib.util.find_spec('torch'); print(json.dumps(sys.path))"
    on_path = (shutil.which(name, path=folder) for folder in os.get_exec_path() for name in ("python", "python3"))
    for python in dict.fromkeys(filter(None, (sys.executable, *on_path))):
        result = subprocess.run([python, "-E", "-c", probe], capture_output=True, text=True)
        if result.returncode == 0:
            return python, [folder for folder in json.loads(result.stdout) if folder.endswith("-packages")]
    return None


def shared_python(session: nox.Session) -> str:
    home = HOME / "shared"
    python, stamp = home / ("Scripts" if os.name == "nt" else "bin") / "python", home / "installed.txt"
    wanted = " ".join(TOOLS)
    if not stamp.exists() or stamp.read_text() != wanted:
        pip = [python, "-m", "pip", "install", "--quiet", *SOURCE]
        base, borrowed = python_with_torch() or (sys.executable, [])
        session.run(base, "-m", "venv", home)
        if borrowed:
            (packages,) = home.glob("[Ll]ib/**/pip/__main__.py")
            lines = (f"import site; site.addsitedir({folder!r})\n" for folder in borrowed)
            (packages.parents[1] / "borrowed.pth").write_text("".join(lines), encoding="utf-8")
            session.run(*pip, *TOOLS)  # uv would not see the borrowed packages, and would add a second numpy
        else:
            session.run(*pip, "torch", "uv")
            session.run(python, "-m", "uv", "pip", "install", "--quiet", *SOURCE, "--python", python, *TOOLS)
        stamp.write_text(wanted)
    return str(python)


def installed(session: nox.Session, name: str, *requirements: str, refresh: bool = False) -> Path:
    """A folder with these packages. It is moved into place whole, so a broken install is never reused."""
    folder, python = HOME / "packages" / name, shared_python(session)
    if refresh or not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / name
            install = ["-m", "uv", "pip", "install", "--quiet", *SOURCE, "--python", python, "--target", draft]
            session.run(python, *install, *requirements)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    return folder


def run_on(session: nox.Session, release: str, *arguments: str, folders: tuple[Path, ...] = (ROOT,)) -> None:
    """Run Python on a pin, on "latest", on "main", or on the last patch of any minor release."""
    launcher = ["-m", "kvcompat", "run", "--release", PINS.get(release, release)]
    if release == "main":
        main = installed(session, release, "git+https://github.com/huggingface/transformers", refresh=True)
        launcher, folders = [], (main, *folders)
    variables = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "KVCOMPAT_INSTALLER": "uv"}
    variables |= {"KVCOMPAT_HOME": str(HOME / "kvcompat"), "KVCOMPAT_WHEELS": WHEELS}
    session.run(shared_python(session), *launcher, *arguments, env=variables)


def with_ecosystem(session: nox.Session) -> tuple[Path, ...]:
    return installed(session, "ecosystem", "--no-deps", *ECOSYSTEM, refresh=True), ROOT


def run_tests(session: nox.Session, release: str, *arguments: str) -> None:
    folders = with_ecosystem(session) if release in ("latest", "main") else (ROOT,)
    run_on(session, release, "-m", "pytest", *arguments, folders=folders)


def define_tests(release: str) -> None:
    @nox.session(name=f"tests-{release}")
    def tests(session: nox.Session) -> None:
        run_tests(session, release, *session.posargs)


def run_each(session: nox.Session, releases: list[str], *arguments: str) -> None:
    failed = []
    for release in releases:
        try:
            run_tests(session, release, *arguments)
        except nox.command.CommandFailed:
            failed.append(release)
    if failed:
        session.error(f"failed on {', '.join(failed)}")


for pin in [*PINS, "main"]:
    define_tests(pin)


@nox.session
def gpu(session: nox.Session) -> None:
    """The suite on every pin, with CUDA required. Arguments go to pytest."""
    probe = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else f'torch {torch.__version__} sees no GPU')"
    session.run(shared_python(session), "-c", probe)
    run_each(session, list(PINS), "--require-gpu", *session.posargs)


@nox.session
def wheels(session: nox.Session) -> None:
    """Download what the tests need, apart from torch, for a machine with this Python: `nox -s wheels -- FOLDER`."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", *(session.posargs or [HOME / "wheels"])]
    session.run(*download, "nox", *TOOLS)
    session.run(*download, "--no-deps", *ECOSYSTEM)
    for version in PINS.values():
        session.run(*download, "transformers" if version == "latest" else f"transformers=={version}")


@nox.session
def lint(session: nox.Session) -> None:
    session.run(shared_python(session), "-m", "ruff", "check", ".")
    session.run(shared_python(session), "-m", "ruff", "format", "--check", ".")


@nox.session
def typecheck(session: nox.Session) -> None:
    session.run(shared_python(session), "-m", "mypy")


@nox.session
def package(session: nox.Session) -> None:
    """Install from a built wheel and from a git URL, and run each outside the checkout."""
    python, scratch = shared_python(session), HOME / "package"
    shutil.rmtree(scratch, ignore_errors=True)
    session.run(python, "-m", "uv", "build", "--quiet", "--python", python, "--out-dir", scratch, ROOT)
    shutil.unpack_archive(*scratch.glob("*.tar.gz"), scratch / "unpacked")
    [clone] = (scratch / "unpacked").iterdir()  # a repository of the working tree, which may not be one itself
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=package"]):
        session.run("git", "-C", clone, "-c", "user.name=nox", "-c", "user.email=", *step)
    for name, source in {"wheel": str(*scratch.glob("*.whl")), "git": f"kvcompat @ git+{clone.as_uri()}"}.items():
        folder = installed(session, name, "--no-deps", source, refresh=True)
        with session.chdir(scratch):
            for command in (["verify"], ["scan", folder / "kvcompat" / "storage"], ["run", "-m", "platform"]):
                run_on(session, "latest", "-m", "kvcompat", *command, folders=(folder,))


@nox.session
def sweep(session: nox.Session) -> None:
    """The conformance suite on the last patch of every minor release, or of those given: `nox -s sweep -- 5.3`."""
    run_each(session, session.posargs or [*MINORS, "latest"], "-q", *CONFORMANCE)


@nox.session
def differential(session: nox.Session) -> None:
    """The differential state machine: 20,000 calls on each of three releases. Arguments go to the script."""
    for release in ("4.48", "4.57", "latest"):
        run_on(session, release, "tests/differential/machine.py", *session.posargs)


@nox.session
def triton(session: nox.Session) -> None:
    """The Triton kernels with no GPU: run by Triton's interpreter, and compiled for two architectures."""
    folders = installed(session, "triton", "--no-deps", "triton>=3.9"), ROOT
    run_on(session, "latest", "-m", "pytest", "tests/test_kernels_triton.py", *session.posargs, folders=folders)


@nox.session
def families(session: nox.Session) -> None:
    """Verify a tiny model of every family in the latest release, and write docs/families.md; or only those given."""
    run_on(session, "latest", "tests/families/survey.py", *(session.posargs or ["--write"]))


@nox.session
def downstream(session: nox.Session) -> None:
    """Old code on 4.57 and latest against its own release. `nox -s downstream -- --quick` runs a part of the table."""
    extras = installed(session, "downstream", "--no-deps", "einops", "setuptools", "wheel")  # for MInference and XTTS
    folders, quick = (extras, *with_ecosystem(session)), ["-m", "not slow"] if "--quick" in session.posargs else []
    run_on(session, "latest", "-m", "pytest", "--download", *FETCHING, *quick, folders=folders)
    run_on(session, "latest", "tests/downstream/compare.py", *session.posargs, folders=(extras, ROOT))


@nox.session(venv_backend="uv|virtualenv", python=OLDEST_PYTHON)
def oldest(session: nox.Session) -> None:
    """The oldest Python and torch that the package declares."""
    session.install(".[test]", f"torch=={OLDEST_TORCH}", f"transformers=={PINS['4.57']}", "setuptools")
    session.run("pytest", *session.posargs)


@nox.session(venv_backend="uv|virtualenv", python=NEWEST_PYTHON)
def newest(session: nox.Session) -> None:
    """The newest Python that torch supports, with the newest torch."""
    session.install(".[test]")
    session.run("pytest", *session.posargs)
