"""`kvcompat run` is `python` with the shims."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
REPORT = "import sys; print(__name__, sys.argv, sys.path[0], 'torch' in sys.modules, input()); sys.exit(3)"


def python(folder, *arguments, path=()):
    entries = [*map(str, path), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(entries)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, input="typed\n", text=True, capture_output=True)


def run(folder, *arguments, **options):
    return python(folder, "-m", "kvcompat", "run", *arguments, **options)


@pytest.mark.parametrize("start", [["job.py"], ["-m", "job"], ["-u", "job.py"], ["-c", REPORT]])
def test_arguments_status_and_main_are_as_under_python(start, tmp_path):
    (tmp_path / "job.py").write_text(REPORT)
    arguments = [*start, "--help", "-m", "--", "two words", "-I", ""]
    got, right = run(tmp_path, *arguments), python(tmp_path, *arguments)
    assert (got.returncode, got.stdout, got.stderr) == (3, right.stdout, right.stderr)


def test_a_signal_ends_it_as_it_ends_python(tmp_path):
    assert run(tmp_path, "-c", "import os, signal; os.kill(os.getpid(), signal.SIGTERM)").returncode == -signal.SIGTERM


def test_a_spawned_worker_gets_the_shims(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing\n"
        "def work():\n"
        "    import transformers\n"
        "    call = transformers.PreTrainedModel.__call__\n"
        "    return transformers.DynamicCache().get_usable_length(1), call.__code__.co_filename\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(*pool.apply(work))\n"
    )
    result = run(tmp_path, "job.py")
    assert result.stdout.startswith(f"0 {ROOT / 'kvcompat'}"), result.stderr


def test_a_script_may_import_kvcompat_first(tmp_path):
    code = "import kvcompat.caches.base, transformers; assert '__call__' in vars(transformers.PreTrainedModel)"
    result = run(tmp_path, "-c", code)
    assert result.returncode == 0, result.stderr


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 'mine'")
    result = run(tmp_path, "-c", "import sitecustomize; print(sitecustomize.MINE)", path=[tmp_path / "site"])
    assert result.stdout == "mine\n"


@pytest.mark.parametrize("arguments, message", [([], "name a script"), (["-uI", "job.py"], "skip the shims")])
def test_bad_input(arguments, message, tmp_path):
    result = run(tmp_path, *arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    "first", ["import transformers", "from kvcompat import DynamicCache", "import transformers.utils"]
)
def test_install_waits_for_transformers_so_that_settings_may_follow_it(first, tmp_path):
    code = f"""
import os, sys, kvcompat
kvcompat.install()
assert not {{"torch", "transformers"}} & set(sys.modules)
os.environ["HF_HOME"] = "elsewhere"
{first}
assert "__call__" in vars(sys.modules["transformers.modeling_utils"].PreTrainedModel)
print(sys.modules["huggingface_hub.constants"].HF_HOME)
"""
    result = python(tmp_path, "-c", code)
    assert result.stdout == "elsewhere\n", result.stderr


def test_uninstall_before_the_import_leaves_nothing_waiting(tmp_path):
    code = "import kvcompat\nwith kvcompat.install(): pass\nimport transformers as t\n"
    assert python(tmp_path, "-c", code + "print('__call__' in vars(t.PreTrainedModel))").stdout == "False\n"
