"""The tools that people use around a cache."""

import pytest
import torch
import transformers
from harness import (
    VOCAB,
    attached,
    close,
    count_tokens,
    decoder,
    every_cache,
    filled,
    full,
    generate,
    generates_right,
    left_padded,
    same,
    static,
    step,
    tokens,
    uncached,
)
from tokenizers import Tokenizer, models, pre_tokenizers

import kvcompat
from kvcompat.adapters.release import within

pytestmark = full


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", model_input_names=INPUTS)


INPUTS = ["input_ids", "attention_mask"]


@every_cache
def test_pipeline(make, tokenizer):
    model, ids = decoder(), tokens(14)
    right, cache = generate(model, ids, make(model)).sequences[0], make(model)
    writer = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    [got] = writer(
        tokenizer.decode(ids[0]), past_key_values=cache, max_new_tokens=5, do_sample=False, return_tensors=True
    )
    assert list(got["generated_token_ids"]) == right.tolist()
    assert cache.get_seq_length() == 18


def test_a_pipeline_computes_a_document_once(tokenizer):
    model, cache = attached(), kvcompat.DynamicCache()
    writer = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    for word in (5, 6):
        ids = torch.cat([tokens(40), torch.full((1, 3), word)], 1)
        [got] = writer(
            tokenizer.decode(ids[0]), past_key_values=cache, max_new_tokens=5, do_sample=False, return_tensors=True
        )
        assert list(got["generated_token_ids"]) == generate(decoder(), ids).sequences[0].tolist()
    assert cache.last_reuse[:2] == (40, 3)


@every_cache
def test_streamer(make, tokenizer):
    model, ids = attached(), tokens(14)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    generate(model, ids, make(model), streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(generate(model, ids, make(model)).sequences[0, 14:])


@pytest.mark.parametrize("beams", [1, 3])
def test_an_attached_generate_makes_our_cache(beams):
    ids = left_padded(tokens(9), tokens(5, seed=2))
    got = generate(attached(), ids, num_beams=beams)
    same(got, generate(decoder(), ids, use_cache=False, num_beams=beams))
    assert [type(value) for value in got.values()].count(kvcompat.DynamicCache) == 1


exports = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot export the masks of transformers")


class Exportable(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, cache, positions):
        """Up to 5.3 a static cache can only be exported with `cache_position`."""
        options = {} if within("5.4") else {"cache_position": positions}
        return step(self.model, ids, cache, **options), cache


@pytest.mark.parametrize("make", [lambda model: kvcompat.DynamicCache(), static], ids=["dynamic", "static"])
@exports
def test_export_takes_and_returns_a_cache(make):
    model, ids = decoder(), tokens(9)
    example = filled(model, tokens(7, seed=5), make(model))
    program = torch.export.export(Exportable(model), (ids[:, :1], example, torch.tensor([7])), strict=False).module()
    logits, cache = program(ids[:, 7:8], filled(model, ids[:, :7], make(model)), torch.tensor([7]))
    assert type(cache) is type(example) and cache.get_seq_length() == 8
    close(torch.cat([logits, step(model, ids[:, 8:], cache)], 1), uncached(model, ids)[:, 7:])


@exports
def test_one_exported_step_serves_a_static_cache_at_every_length():
    model, ids = decoder(), tokens(9)
    cache = filled(model, ids[:, :4], static(model))
    program = torch.export.export(Exportable(model), (ids[:, :1], cache, torch.tensor([4])), strict=False).module()
    for column in range(4, 9):
        logits, cache = program(ids[:, column : column + 1], cache, torch.tensor([column]))
        close(logits[:, 0], uncached(model, ids)[:, column])


def test_peft_prefix_tuning():
    peft = pytest.importorskip("peft")

    def tuned():
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        return peft.get_peft_model(decoder(), config).eval()

    plain, ours, ids = tuned(), kvcompat.attach(tuned()), tokens(8, rows=2)
    with torch.enable_grad():
        for model in (plain, ours):
            model(ids, labels=ids).loss.backward()
    got, right = (model.prompt_encoder.default.embedding.weight.grad for model in (ours, plain))
    assert right.abs().max() > 1e-3
    close(got, right, 1e-5)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    same(ours.generate(input_ids=ids, **options), plain.generate(input_ids=ids, **options))

    cache = kvcompat.DynamicCache(plain.get_prompt(2))  # the trained prefix, in a cache of ours
    close(step(plain.base_model, ids, cache), plain(ids).logits)


def test_a_prefix_is_not_reused_under_another_adapter():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model, cache, ids = peft.get_peft_model(decoder(), config), kvcompat.DynamicCache(), tokens(12)
    model.add_adapter("other", config)
    generates_right(kvcompat.attach(model.eval()), ids, cache)
    fed = count_tokens(model)
    generate(model, ids, cache, new=1)
    assert fed == [1]
    model.set_adapter("other")
    generates_right(model, ids, cache)
    with model.disable_adapter():
        generates_right(model, ids, cache)
