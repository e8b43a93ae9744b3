"""`run --release` and `compare` with real releases."""

import json
import shlex

import pytest
from test_pin import LLAMA, OLD
from test_run_command import python, run

pytestmark = pytest.mark.download


def compare(folder, code, *options):
    (folder / "requirements.txt").write_text(f"transformers=={OLD}")
    (folder / "job.py").write_text(code)
    return python(folder, "-m", "kvcompat", "compare", "--release", "pinned", *options, "job.py", "--json")


def test_sampling_padding_and_embeddings_are_the_same(tmp_path):
    code = f"""{LLAMA}
model, ids = llama(), torch.randint(3, 96, (2, 6))
mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
options = dict(attention_mask=mask, max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
model.generate(ids, do_sample=True, **options)
model.generate(inputs_embeds=model.model.embed_tokens(ids), **options)
print(model(ids, labels=ids).loss)
"""
    result = compare(tmp_path, code, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["same"], report["model_calls"], report["generate_calls"]) == (0, True, 7, 2)


@pytest.mark.slow
def test_the_first_difference_has_its_file_and_line(tmp_path):
    code = f"""{LLAMA}
model, ids = llama(), torch.arange(3, 9)[None]
model(ids)
model.model.norm.variance_epsilon = 1e-6 if transformers.__version__ == {OLD!r} else 1
model(ids)
model(ids)
"""
    result = compare(tmp_path, code)
    place = f"{tmp_path / 'job.py'}:{code.count(chr(10)) - 1}: LlamaForCausalLM.forward: the output logits differs by"
    assert result.returncode == 1 and place in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("code, message", [("print(1)", "calls no model"), ("1 / 0", f"fails on transformers {OLD}")])
def test_nothing_to_compare_is_not_the_same(code, message, tmp_path):
    result = compare(tmp_path, code)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


def test_pytest_runs_on_a_release_with_an_older_hub(tmp_path):
    (tmp_path / "test_it.py").write_text(f"import transformers\ndef test(): assert transformers.__version__ == {OLD!r}")
    result = run(tmp_path, f"--release={OLD}", "-m", "pytest", "-o", "addopts=")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "code, requirement",
    [
        ("from transformers import top_k_top_p_filtering", f"transformers=={OLD}"),
        pytest.param("from transformers import AdamW", "", marks=pytest.mark.slow),
        pytest.param("import transformers as t; t.TrainingArguments('x', sharded_ddp='')", "", marks=pytest.mark.slow),
    ],
)
def test_an_error_ends_with_a_command_that_works(code, requirement, tmp_path):
    (tmp_path / "requirements.txt").write_text(requirement)
    failed = run(tmp_path, "-c", code, "a b; $c")
    command = next(shlex.split(line) for line in failed.stderr.splitlines() if line.startswith("    kvcompat run"))
    assert failed.returncode == 1 and command[-1] == "a b; $c"
    assert python(tmp_path, "-m", *command).returncode == 0
