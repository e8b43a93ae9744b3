"""`pin` with real releases. A pin lasts as long as the process, so each test pins packages of its own."""

import importlib
import itertools
import multiprocessing
import pickle
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers
from relics import shipped, with_its_code
from scenarios import randomise, tokens
from test_manual import PINNING
from test_run_command import python, run

import kvcompat

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore::FutureWarning")]
OLD, NEWER = "4.36.2", "4.57.6"
_numbers = itertools.count()
LLAMA = """
import torch, transformers
def llama():
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4, vocab_size=96)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.3)).eval()
def answer():
    options = dict(max_new_tokens=4, output_scores=True, return_dict_in_generate=True)
    result = llama().generate(torch.arange(5, 12)[None], **options)
    return transformers.__version__, torch.stack(result.scores).tolist()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes a package, and returns its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(code=LLAMA):
        name = f"old_project_{next(_numbers)}"
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(code)
        importlib.invalidate_caches()
        return name

    return write


def pinned(release, name, *others):
    kvcompat.pin(release, name, *others)
    return importlib.import_module(name)


def test_each_package_has_the_answers_of_its_release_and_the_process_its_own(package, tmp_path):
    before, name = shipped("Qwen3")(tokens(5)).logits, package()
    for release in (OLD, NEWER):
        alone = run(tmp_path, "--release", release, "-c", f"import {name}; print({name}.answer())")
        assert alone.stdout.startswith(f"('{release}'"), alone.stderr
        assert f"{pinned(release, package()).answer()}\n" == alone.stdout
    assert torch.equal(shipped("Qwen3")(tokens(5)).logits, before)
    assert importlib.import_module(name).transformers.__version__ == transformers.__version__


def test_a_script_pins_itself_before_the_installed_release_is_imported(package, tmp_path):
    code = f"""
import sys, kvcompat
old = kvcompat.pin({NEWER!r}, __name__)
{LLAMA}
assert transformers is old and answer()[0] == {NEWER!r}
assert not {{"transformers", "huggingface_hub", "kvcompat.adapters"}} & set(sys.modules)
import {package()} as host
print(host.answer()[0])
"""
    result = python(tmp_path, "-c", code)
    assert result.stdout == f"{transformers.__version__}\n", result.stderr


def test_a_folder_covers_files_that_are_loaded_by_path_but_no_environment_in_it(tmp_path):
    kvcompat.pin(OLD, tmp_path)
    for folder, version in (("node", OLD), (".venv/site-packages", transformers.__version__)):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "code.py").write_text("from transformers import __version__ as version")
        spec = importlib.util.spec_from_file_location("some/path", tmp_path / folder / "code.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert module.version == version


def test_names_in_strings_mean_the_release_too(package):
    code = """
import importlib.metadata, importlib.util, sys
from unittest import mock
import transformers.models.llama.modeling_llama as llama
name = "transformers.models.llama.modeling_llama"
assert sys.modules[name] is importlib.import_module(name) is __import__(name, fromlist=["x"]) is llama
assert importlib.util.find_spec(name).origin == llama.__file__
with mock.patch(name + ".rotate_half", 5):
    assert llama.rotate_half == 5
version = importlib.metadata.version("transformers")
sys.set_by_old_code = True
"""
    assert pinned(OLD, package(code)).version == OLD
    assert vars(sys).pop("set_by_old_code")


def test_a_project_keeps_its_own_kernels_package(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("MINE = True")
    code = f"import kvcompat; kvcompat.pin({OLD!r}, __name__); from kernels import MINE"
    assert python(tmp_path, "-c", code).returncode == 0


def test_a_warning_at_import_still_points_at_the_importer(package):
    kvcompat.pin(OLD)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile("import " + package("import warnings; warnings.warn('old', stacklevel=2)"), "importer.py", "exec"))
    assert [each.filename for each in caught] == ["importer.py"]


def test_the_code_of_a_hub_model_gets_the_release_that_loads_it(tmp_path):
    import old_style_model

    old = kvcompat.pin(OLD)
    config = old_style_model.RelicConfig()
    config.save_pretrained(tmp_path)
    with_its_code(tmp_path, "TupleModel")
    model = old.AutoModelForCausalLM.from_config(
        old.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True), trust_remote_code=True
    )
    torch.save(randomise(model).state_dict(), tmp_path / "pytorch_model.bin")
    loaded = old.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert isinstance(loaded, old.PreTrainedModel)
    assert torch.equal(loaded.generate(tokens(5), max_new_tokens=3), model.generate(tokens(5), max_new_tokens=3))
    assert isinstance(
        transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True), transformers.PretrainedConfig
    )


@pytest.mark.parametrize("release", [OLD, pytest.param("4.30.2", marks=pytest.mark.slow)])
def test_trainer_peft_and_tokenizers(release, package, tmp_path):
    pytest.importorskip("peft")
    project = pinned(release, package(LLAMA + "import peft"))
    old, model = project.transformers, project.llama()
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb")
    tokenizer = pickle.loads(pickle.dumps(old.BertTokenizerFast.from_pretrained(tmp_path)))
    ids = torch.tensor(tokenizer.batch_encode_plus(["a b b a"])["input_ids"])
    assert ids.tolist() == [[2, 5, 6, 6, 5, 3]]
    model = project.peft.get_peft_model(model, project.peft.LoraConfig(task_type="CAUSAL_LM"))
    before = model(ids, labels=ids).loss
    settings = old.TrainingArguments(tmp_path, max_steps=3, learning_rate=0.01, evaluation_strategy="no", report_to=[])
    with torch.enable_grad():
        old.Trainer(model, settings, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}]).train()
    assert model.cpu()(ids, labels=ids).loss < before


@pytest.mark.slow
def test_a_release_can_have_its_own_tokenizers(package, tmp_path):
    project = pinned("4.44.2", package("import tokenizers, transformers"), "tokenizers==0.19.1")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na")
    tokenizer = pickle.loads(pickle.dumps(project.transformers.BertTokenizerFast.from_pretrained(tmp_path)))
    assert (project.tokenizers.__version__, tokenizer.encode("a")) == ("0.19.1", [2, 5, 3])
    assert importlib.import_module("tokenizers").__version__ != "0.19.1"


def test_pickles_of_this_process_and_of_the_release_alone(package, tmp_path):
    write = "import pickle, torch, transformers as t; c = t.DynamicCache(); c.update(*torch.ones(2, 1, 1, 3, 2), 0)"
    run(tmp_path, "--release", OLD, "-c", f"{write}; torch.save(c, 'c.pt'); pickle.dump(c, open('c.pkl', 'wb'))")
    code = """
import pickle, torch
from transformers import DynamicCache
def read(folder):
    with torch.serialization.safe_globals([DynamicCache]):
        yield torch.load(folder / "c.pt", weights_only=True)
    yield torch.load(folder / "c.pt", weights_only=False)
    yield pickle.loads((folder / "c.pkl").read_bytes())
"""
    project = pinned(OLD, package(code))
    caches = list(project.read(tmp_path))
    caches.append(pickle.loads(pickle.dumps(caches[0])))
    assert [(type(cache), cache.seen_tokens) for cache in caches] == [(project.DynamicCache, 3)] * 4


def test_a_spawned_worker_has_the_pins(package):
    project = pinned(OLD, package())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(project.answer).result() == project.answer()


def test_a_cache_of_another_release_is_refused(package):
    projects = [pinned(OLD, package()), pinned(NEWER, package()), importlib.import_module(package())]
    for owner, user in itertools.permutations(projects, 2):
        cache, model = owner.transformers.DynamicCache(), user.llama()
        for call in (model, model.generate):
            with pytest.raises(kvcompat.CacheError, match=r"this cache belongs to the .* and the model to the"):
                call(tokens(3), past_key_values=cache)
        assert cache.get_seq_length() == 0
    with pytest.raises(kvcompat.CacheError, match="belongs to the installed"):
        projects[0].llama()(tokens(3), past_key_values=kvcompat.DynamicCache())


def test_a_pinned_model_compiles_whole(package):
    project = pinned(NEWER, package())
    model = project.llama()
    cache = project.transformers.StaticCache(model.config, 8)
    model(tokens(5)[:, :4], past_key_values=cache)
    step = torch.compile(model, fullgraph=True, backend="eager")
    got = step(tokens(5)[:, 4:], past_key_values=cache, cache_position=torch.tensor([4])).logits
    torch.testing.assert_close(got, model(tokens(5)).logits[:, 4:], atol=1e-4, rtol=0)


def test_refusals_pin_nothing(package):
    imported, fresh, taken = package(), package(), package()
    importlib.import_module(imported)
    pinned(OLD, taken)
    kvcompat.pin(OLD, taken)
    for arguments, message in [
        ((OLD, fresh, imported), "already imported"),
        ((NEWER, fresh, taken), f"pinned to transformers {OLD} already"),
        ((OLD, fresh, "no_such_project"), "no such package"),
        ((OLD, fresh, "transformers"), "cannot be pinned"),
        ((OLD, [fresh]), "names of packages"),
        ((OLD, fresh, "peft==0.9.0"), "in its first pin"),
        ((OLD, __name__), "already imported"),
    ]:
        with pytest.raises(kvcompat.CacheError, match=message):
            kvcompat.pin(*arguments)
    assert importlib.import_module(fresh).transformers.__version__ == transformers.__version__


def test_fix_writes_a_pin_that_works(package, tmp_path):
    from kvcompat.cli import main

    name = package()
    (tmp_path / "requirements.txt").write_text(f"transformers=={OLD}")
    assert main(["fix", "--pin", str(tmp_path)]) == 1
    assert importlib.import_module(name).answer()[0] == OLD


def test_the_example_of_the_manual(tmp_path):
    (tmp_path / "llava.py").write_text("import transformers")
    result = python(tmp_path, "-c", PINNING)
    assert result.stdout == f"{transformers.__version__}\n", result.stderr
