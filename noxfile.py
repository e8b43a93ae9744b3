"""One suite against every pinned release of transformers: `nox -s tests-4.48 tests-latest -- [pytest arguments]`.

All sessions share one environment, which has torch and the tools. Each release is installed into a folder of its own,
which PYTHONPATH selects.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nox

PINS = {
    "4.36": "==4.36.2",  # the first Cache class
    "4.40": "==4.40.2",  # Llama converts every cache
    "4.44": "==4.44.2",  # Cache is an nn.Module; EncoderDecoderCache
    "4.48": "==4.48.3",  # the attention interface
    "4.53": "==4.53.3",  # get_mask_sizes
    "4.54": "==4.54.1",  # layers
    "4.57": "==4.57.6",  # DynamicCache(config=); no key_cache
    "5.0": "==5.0.0",  # no tuples
    "5.6": "==5.6.2",  # no cache_kwargs; linear-attention layers
    "5.17": "==5.17.0",  # crop(tokens_to_remove)
    "5.24": "==5.24.1",  # cache=
    "latest": "",
}
MINORS = [*(f"4.{minor}" for minor in range(36, 58)), *(f"5.{minor}" for minor in range(28))]
CONFORMANCE = ["tests/test_conformance.py", "tests/test_dynamic.py", "tests/test_attach.py", "-k", "not float16"]
OLDEST_TORCH, OLDEST_PYTHON, NEWEST_PYTHON = "2.6.0", "3.10", "3.14"

TOOLS = ["hypothesis", "libcst", "matplotlib", "mypy", "packaging", "pytest", "pytest-xdist", "ruff", "tqdm", "uv"]
# transformers and the hub stay out of the shared environment: pytest would load the plugin of one hub from another.
ECOSYSTEM = ["accelerate", "peft", "psutil"]
ROOT = Path(__file__).parent
HOME = ROOT / ".nox"

nox.options.sessions = ["lint", "typecheck", "tests-latest"]
nox.options.default_venv_backend = "none"


def shared_python(session: nox.Session) -> str:
    home = HOME / "shared"
    python, stamp = home / ("Scripts" if os.name == "nt" else "bin") / "python", home / "installed.txt"
    wanted = " ".join(TOOLS)
    if not stamp.exists() or stamp.read_text() != wanted:
        session.run(sys.executable, "-m", "venv", home)
        session.run(python, "-m", "pip", "install", "--quiet", "torch", "uv")
        session.run(python, "-m", "uv", "pip", "install", "--quiet", "--python", python, *TOOLS)
        stamp.write_text(wanted)
    return str(python)


def installed(session: nox.Session, name: str, *requirements: str, refresh: bool = False) -> Path:
    """A folder with these packages. It is moved into place whole, so a broken install is never reused."""
    folder, python = HOME / "releases" / name, shared_python(session)
    if refresh or not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / name
            install = ["-m", "uv", "pip", "install", "--quiet", "--python", python, "--target", draft]
            session.run(python, *install, *requirements)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    return folder


def release_dir(session: nox.Session, release: str) -> Path:
    """The folder of a pin, of "latest", of "main", or of the last patch of any minor release."""
    if release == "main":
        return installed(session, release, "git+https://github.com/huggingface/transformers", refresh=True)
    pin = PINS.get(release, f"=={release}.*")
    return installed(session, release, f"transformers{pin}", refresh=release == "latest")


def run_on(session: nox.Session, folders: list[Path], *arguments: str, **options):
    path = os.pathsep.join(map(str, [*folders, ROOT]))
    return session.run(shared_python(session), *arguments, env={"PYTHONPATH": path}, **options)


def define_tests(release: str) -> None:
    @nox.session(name=f"tests-{release}")
    def tests(session: nox.Session) -> None:
        folders = [release_dir(session, release)]
        if release in ("latest", "main"):
            folders.append(installed(session, "ecosystem", "--no-deps", *ECOSYSTEM, refresh=True))
        run_on(session, folders, "-m", "pytest", *session.posargs)


for pin in [*PINS, "main"]:
    define_tests(pin)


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
    python, release, scratch = shared_python(session), release_dir(session, "latest"), HOME / "package"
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
                session.run(python, "-m", "kvcompat", *command, env={"PYTHONPATH": f"{folder}{os.pathsep}{release}"})


@nox.session
def sweep(session: nox.Session) -> None:
    """The conformance suite on the last patch of every minor release, or of those given: `nox -s sweep -- 5.3`."""
    failed = []
    for release in session.posargs or [*MINORS, "latest"]:
        try:
            run_on(session, [release_dir(session, release)], "-m", "pytest", "-q", *CONFORMANCE)
        except nox.command.CommandFailed:
            failed.append(release)
    if failed:
        session.error(f"failed on {', '.join(failed)}")


@nox.session
def families(session: nox.Session) -> None:
    """Verify a tiny model of every family in the latest release, and write docs/families.md; or only those given."""
    run_on(session, [release_dir(session, "latest")], "tests/families/survey.py", *(session.posargs or ["--write"]))


@nox.session
def downstream(session: nox.Session) -> None:
    """Old code on 4.57 and latest against its own release. `nox -s downstream -- --quick` runs a part of the table."""
    for release in ("4.36", *(() if "--quick" in session.posargs else ("4.40",)), "4.44", "4.48", "4.57", "latest"):
        release_dir(session, release)
    extras = installed(session, "downstream", "--no-deps", "einops", "setuptools", "wheel")  # for MInference
    releases = str(HOME / "releases" / "{release}")
    run_on(session, [extras], "tests/downstream/compare.py", "--releases", releases, *session.posargs)


@nox.session(venv_backend="uv|virtualenv", python=OLDEST_PYTHON)
def oldest(session: nox.Session) -> None:
    """The oldest Python and torch that the package declares."""
    session.install(".[test]", f"torch=={OLDEST_TORCH}", f"transformers{PINS['4.57']}", "setuptools")
    session.run("pytest", *session.posargs)


@nox.session(venv_backend="uv|virtualenv", python=NEWEST_PYTHON)
def newest(session: nox.Session) -> None:
    """The newest Python that torch supports, with the newest torch."""
    session.install(".[test]")
    session.run("pytest", *session.posargs)
