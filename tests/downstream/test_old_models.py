"""Old models and patched shipped ones, against their uncached forward."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import relics
import scenarios
import torch
import transformers
from relics import build, close, old_code, relic, same_as_uncached, shipped, uninstalled  # noqa: F401
from scenarios import PAD, VOCAB, generation, tokens

import kvcompat
from kvcompat.adapters.release import within
from kvcompat.downstream import old_static

KINDS = pytest.mark.parametrize("kind", ["TupleModel", "ObjectModel"])
FULL = pytest.mark.skipif(not within("4.48"), reason="shipped attention takes the old conventions by itself")
pytestmark = pytest.mark.skipif(not within("4.45"), reason="`generate` is translated from 4.45 on")
STEPS = [9, 1, 1, 1, 1]


@pytest.fixture(autouse=True)
def installed(uninstalled):  # noqa: F811
    kvcompat.install()


def padded_tokens():
    ids = tokens(9, rows=2)
    ids[1, :3] = PAD
    return ids


@KINDS
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_generation_from_a_folder_with_its_code(kind, options, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)
    original = relic(kind, rope_scaling={"type": "linear", "factor": 2.0})
    relics.reloaded(original, tmp_path)
    relics.with_its_code(tmp_path, kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    right = generation(original, padded_tokens(), use_cache=False, **options)
    same_as_uncached(generation(model, padded_tokens(), **options), right, STEPS)


@KINDS
@pytest.mark.parametrize("start", [lambda: None, transformers.DynamicCache, kvcompat.DynamicCache])
def test_generation_from_a_prefix(kind, start):
    model, ids = relic(kind), tokens(9)
    past = model(ids[:, :6], past_key_values=start()).past_key_values
    got = generation(model, ids, past_key_values=past)
    same_as_uncached(got, scenarios.uncached(model), [3, 1, 1, 1, 1])
    assert past[0][0].shape[2] == (6 if isinstance(past, tuple) else 13)


@KINDS
def test_generation_from_embeddings(kind):
    model = relic(kind)
    got = scenarios.embeddings(model)
    close(got["logits"], scenarios.uncached(model)["logits"])
    assert got["steps"] == STEPS


@FULL
@KINDS
def test_drafted_tokens_are_taken_back(kind):
    model, ids = relic(kind), tokens(4).repeat(1, 3)
    right = generation(model, ids, use_cache=False)["tokens"]
    assert generation(model, ids, prompt_lookup_num_tokens=3, eos_token_id=VOCAB)["tokens"] == right
    assert generation(model, ids, assistant_model=relic(kind, depth=1), eos_token_id=VOCAB)["tokens"] == right


def test_the_returned_cache_is_plain_tuples():
    result = relic().generate(tokens(4), max_new_tokens=2, return_dict_in_generate=True)
    assert type(result.past_key_values) is tuple


def test_threads_share_a_model():
    model, prompts = relic(), [tokens(length, seed=length) for length in range(3, 9)]
    right = [model.generate(ids, max_new_tokens=6).tolist() for ids in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda ids: model.generate(ids, max_new_tokens=6).tolist(), prompts)) == right


def test_a_model_built_before_install_generates():
    kvcompat.uninstall()
    code = old_code()
    kvcompat.install()
    model = build(code.TupleModel)
    same_as_uncached(scenarios.greedy(model), scenarios.uncached(model), STEPS)


def test_a_misspelt_argument_is_still_an_error():
    with pytest.raises(TypeError, match="atention_mask"):
        relic()(tokens(3), atention_mask=None)
    with pytest.raises(ValueError, match="atention_mask"):
        relic().generate(tokens(3), atention_mask=torch.ones(1, 3))


def test_a_cache_object_is_refused_for_an_unknown_layout():
    class TokensFirst(old_code().TupleModel):
        def forward(self, input_ids, past_key_values=None, use_cache=True):
            outputs = super().forward(input_ids)
            outputs["past_key_values"] = tuple((k.transpose(1, 2), v.transpose(1, 2)) for k, v in outputs[1])
            return outputs

    cache = kvcompat.DynamicCache()
    with pytest.raises(kvcompat.CacheError, match="layout of its own"):
        build(TokensFirst)(tokens(6), past_key_values=cache)
    assert cache.get_seq_length() == 0


@FULL
@pytest.mark.parametrize("forward", [relics.object_attention, relics.pair_attention])
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("family, settings", [("Llama", {}), ("Mistral", {"sliding_window": 4})])
def test_replaced_attention(forward, backend, family, settings):
    model = shipped(family, attn_implementation=backend, **settings)
    old = relics.replace_attention(copy.deepcopy(model), forward)
    for ids in (tokens(9), padded_tokens()):
        same_as_uncached(generation(old, ids), generation(model, ids, use_cache=False), STEPS)
    close(scenarios.by_hand(old)["logits"], scenarios.forward(model)["logits"][:, 8:])


@FULL
def test_a_forward_set_on_a_backend_class_runs_for_that_backend_only(monkeypatch):
    calls = []

    def forward(self, *args, past_key_value=None, attention_mask=None, position_ids=None, hidden_states=None):
        calls.append(self.config._attn_implementation)
        return relics.object_attention(self, hidden_states, attention_mask, position_ids, past_key_value)

    right = scenarios.uncached(shipped())
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaSdpaAttention, "forward", forward)
    for backend in ("eager", "sdpa"):
        same_as_uncached(scenarios.greedy(shipped(attn_implementation=backend)), right, STEPS)
    assert calls == ["sdpa"] * 10


@FULL
def test_a_cache_injected_under_the_old_name_is_used():
    class Mine(transformers.DynamicCache):
        pass

    def inject(generation_config, model_kwargs, *args, **kwargs):
        model_kwargs["past_key_values"] = Mine()

    model = shipped()
    model._prepare_cache_for_generation = inject
    got = scenarios.greedy(model)
    same_as_uncached(got, scenarios.uncached(shipped()), STEPS)
    assert got["cache"] == "Mine"


@FULL
def test_a_subclass_of_a_shipped_model_with_old_signatures():
    class Seeing(transformers.LlamaForCausalLM):
        def forward(self, input_ids, past_key_values=None, attention_mask=None, position_ids=None, **kwargs):
            assert kwargs.pop("images") == "here"
            return super().forward(input_ids, attention_mask, position_ids, past_key_values=past_key_values, **kwargs)

        def prepare_inputs_for_generation(self, input_ids, past_key_values=None, images=None, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, past_key_values=past_key_values, **kwargs)
            return {**inputs, "images": images}

    model = shipped()
    got = generation(scenarios.randomise(Seeing(model.config)), padded_tokens(), images="here")
    same_as_uncached(got, generation(model, padded_tokens(), use_cache=False), STEPS)


@FULL
def test_a_forward_that_needs_a_removed_method_is_refused():
    def forward(self, hidden_states, past_key_value=None):
        return self._attn(hidden_states)

    with pytest.raises(kvcompat.CacheError, match="calls _attn"):
        relics.replace_attention(shipped(), forward)(tokens(3))


@pytest.mark.skipif(not within("5.0"), reason="the release has these methods itself")
def test_a_sliding_cache_that_dropped_tokens_refuses_old_edits():
    cache = shipped("Mistral", sliding_window=4)(tokens(9)).past_key_values
    with pytest.raises(kvcompat.CacheError, match="dropped"):
        cache.to_legacy_cache()
    with pytest.raises(kvcompat.CacheError, match="dropped"):
        cache.key_cache[0] = cache.key_cache[0][:, :, :2]
    assert cache.get_seq_length() == 9


def test_a_setting_put_on_the_config_after_loading_counts():
    model = relic()
    model.config.forced_eos_token_id = 7
    assert generation(model, tokens(4))["tokens"][0][-1] == 7


@FULL
def test_a_wrapper_around_the_shipped_preparation_keeps_positions_and_cache():
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=32, n_layer=2, n_head=4, eos_token_id=VOCAB)
    model = scenarios.randomise(transformers.GPT2LMHeadModel(config))
    right = generation(model, padded_tokens(), use_cache=False)
    model.before = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda *args, **kwargs: model.before(*args, **kwargs)
    same_as_uncached(generation(model, padded_tokens()), right, STEPS)


def test_an_old_encoder_gets_a_mask_for_its_padding():
    class Translator(transformers.T5ForConditionalGeneration):
        def _update_model_kwargs_for_generation(self, *args, **kwargs):
            return super()._update_model_kwargs_for_generation(*args, **kwargs)

    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    model = scenarios.randomise(Translator(transformers.T5Config(vocab_size=VOCAB, **sizes)))
    right = generation(model, padded_tokens(), use_cache=False)
    same_as_uncached(generation(model, padded_tokens(), attention_mask=None), right, [1] * 5)


@pytest.mark.skipif(not within("4.48"), reason="earlier releases need no translation for it")
def test_a_loop_that_keeps_cache_position():
    model = shipped()
    got = scenarios.own_loop_with_positions(model)
    close(got["logits"], scenarios.uncached(model)["logits"][:4])
    assert got["steps"] == STEPS[:4]


def test_an_override_that_extends_position_ids_itself():
    class Placing(old_code().TupleModel):
        def _update_model_kwargs_for_generation(self, *args, **kwargs):
            updated = super()._update_model_kwargs_for_generation(*args, **kwargs)
            return {**updated, "position_ids": updated["position_ids"][:, -1:] + 1}

    got = generation(build(Placing), tokens(9), position_ids=torch.arange(9)[None])
    same_as_uncached(got, scenarios.uncached(relic()), STEPS)


def test_an_override_that_takes_the_tokens_for_the_first_positions():
    class Early(old_code().TupleModel):
        def _get_initial_cache_position(self, input_ids, model_kwargs):
            return {**model_kwargs, "cache_position": torch.arange(input_ids.shape[1])}

    same_as_uncached(scenarios.greedy(build(Early)), scenarios.uncached(relic()), STEPS)


def test_a_cache_that_comes_back_as_mems():
    class Remembering(old_code().TupleModel):
        def forward(self, input_ids, past_key_values=None, attention_mask=None, position_ids=None, **kwargs):
            outputs = super().forward(input_ids, attention_mask, position_ids, past_key_values)
            return transformers.utils.ModelOutput(logits=outputs.logits, mems=outputs.past_key_values)

    same_as_uncached(scenarios.greedy(build(Remembering)), scenarios.uncached(relic()), STEPS)


def test_a_model_that_keeps_its_cache_to_itself():
    class Hoarding(old_code().TupleModel):
        def forward(self, input_ids, cache_position, attention_mask=None, **kwargs):
            outputs = super().forward(input_ids, past_key_values=self.held if cache_position[0] else None)
            self.held = outputs.past_key_values
            return transformers.modeling_outputs.CausalLMOutput(logits=outputs.logits)

        def prepare_inputs_for_generation(self, input_ids, cache_position=None, **kwargs):
            return {"input_ids": input_ids[:, cache_position], "cache_position": cache_position}

    same_as_uncached(generation(build(Hoarding), tokens(9), use_cache=True), scenarios.uncached(relic()), STEPS)


def test_generate_asks_the_model_for_its_hidden_states():
    class Open(old_code().TupleModel):
        def forward(self, input_ids, attention_mask=None, output_hidden_states=None, **kwargs):
            outputs = super().forward(input_ids, attention_mask, **kwargs)
            outputs["hidden_states"] = (outputs.logits,) if output_hidden_states else None
            return outputs

    assert len(scenarios.generated_states(build(Open))["logits"]) == 11 * VOCAB


def masking_model():
    """One that builds a mask with a column for each token, as models did up to 4.52."""

    class Masking(old_code().ObjectModel):
        def _update_causal_mask(self):
            raise NotImplementedError

    return build(Masking, sliding_window=4, num_hidden_layers=2, hidden_size=32, num_attention_heads=4)


@pytest.mark.skipif(not within("4.56"), reason="a static cache has no sliding layers")
@pytest.mark.parametrize("name", ["StaticCache", "SlidingWindowCache"])
def test_a_static_cache_keeps_every_token_for_a_model_that_masks_by_itself(name):
    model = masking_model()
    cache = getattr(transformers, name)(config=model.config, max_batch_size=1, max_cache_len=16)
    for part in (slice(0, 6), slice(6, 7), slice(7, 9)):
        close(model(tokens(9)[:, part], past_key_values=cache).logits, model(tokens(9)).logits[:, part])
    assert cache.get_seq_length() == 9
    assert not isinstance(cache, transformers.SlidingWindowCache)


@pytest.mark.skipif(not within("4.53"), reason="the release has a HybridCache of the old kind")
def test_the_old_hybrid_cache_returns_a_window_and_refuses_a_chunk_past_it():
    cache, keys = old_static.HybridCache(shipped().config, 1, 16), torch.arange(9.0).view(1, 1, 9, 1)

    def update(start, stop):
        return cache.update(*[keys[:, :, start:stop]] * 2, 0, {"sliding_window": 4})[0].flatten().tolist()

    assert (update(0, 6), update(6, 7)) == ([0, 1, 2, 3, 4, 5], [3, 4, 5, 6])
    with pytest.raises(kvcompat.CacheError, match="one at a time"):
        update(7, 9)
    assert cache.get_seq_length() == 7
