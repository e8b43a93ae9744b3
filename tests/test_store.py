"""`PrefixStore` in memory: what is reused, what never is, and the cap."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from harness import (
    PAD,
    close,
    count_tokens,
    decoder,
    full,
    generate,
    left_padded,
    same,
    since,
    tokens,
)
from stand_ins import stand_ins
from stored import TOKEN_BYTES, Served, after, linear
from test_vision import IMAGE, subject  # noqa: F401

import kvcompat
from kvcompat import CacheError

pytestmark = full
SYSTEM = tokens(300)
"""Long enough to be read in place."""


def prompt(user, length=20):
    """No two users' texts start alike."""
    return torch.cat([SYSTEM, torch.tensor([[3 + user]]), tokens(length - 1, seed=100 + user)], 1)


def test_turns_cost_their_new_tokens_and_the_system_prompt_is_held_once():
    served = Served()
    chats = [served.ask(prompt(user), computes=20 if user else 320) for user in range(4)]
    for turn in range(3):
        chats = [served.ask(after(chat, 7, turn), computes=8) for chat in chats]
    held = 300 + 4 * (chats[0].shape[1] - 301)
    assert held * TOKEN_BYTES < served.store.nbytes < 1.6 * held * TOKEN_BYTES
    assert served.store.stats[:3] == (16, 3 * 300 + 4 * (324 + 336 + 348), 320 + 3 * 20 + 12 * 8)
    assert "requests=16" in repr(served.store) and f"{served.store.nbytes:,}" in repr(served.store)


@pytest.mark.parametrize("shared", [1, 17, 299, 319])
def test_a_hit_is_to_the_token(shared):
    served = Served()
    served.ask(prompt(0))
    ids = prompt(0).clone()
    ids[0, shared] = 2
    served.ask(ids, computes=320 - shared)
    assert served.last.last_reuse.reused == shared
    served.ask(prompt(0), computes=1)


def test_a_long_prefix_is_read_where_it_lies():
    served = Served()
    served.ask(prompt(0))
    places = []
    for user in (1, 2, 3):
        served.ask(prompt(user))
        places.append(served.last.layers[0].store.spans[0].slots.keys)
    assert places[1].data_ptr() == places[2].data_ptr()


def test_a_conversation_of_many_turns_has_few_spans():
    served, chat = Served(max_position_embeddings=4096), tokens(4)
    for turn in range(12):
        chat = served.ask(after(chat, 260 if turn % 2 else 3, turn), new=2)
    assert served.last.last_reuse.computed == 261 and 0 < len(served.last.layers[0].store.spans) <= 8


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_decode(options):
    served = Served()
    for user in (0, 1):
        chat = served.ask(prompt(user), **options)
    assert served.last.last_reuse.reused == 300
    served.ask(after(chat[-1:], 4), **options)
    assert served.last.last_reuse.reused >= (320 if "num_beams" in options else 324)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_padded_batch_shares_the_system_prompt_and_then_goes_on_row_by_row(beams):
    served, lengths = Served(), (40, 22, 31)
    served.ask(prompt(9))
    rows = [prompt(user, length) for user, length in enumerate(lengths)]
    chats = served.ask(left_padded(*rows), computes=3 * 40, num_beams=beams)
    chats = [after(row[None, 40 - length :], 6) for row, length in zip(chats, lengths, strict=True)]
    if beams == 1:
        served.ask(left_padded(*chats), computes=3 * 7)
        served.ask(after(chats[1], 2, 5))
        assert served.last.last_reuse.computed <= 2
    served.ask(left_padded(rows[0], tokens(3, seed=8)), computes=2 * 3, num_beams=beams)
    served.ask(rows[2], computes=1)


def test_a_hole_in_the_mask_ends_what_is_stored():
    served, ids = Served(), prompt(0)
    served.ask(ids.masked_fill(torch.arange(320) == 200, PAD))
    served.ask(ids, computes=120)


def test_embeddings_match_only_themselves():
    served, embeddings = Served(), torch.randn(1, 30, 32)
    mask = torch.ones(1, 30, dtype=torch.long)
    for changed, reused in ((None, 0), (None, 29), (12, 12)):
        embeddings[0, changed or 0] += bool(changed)
        got, right = (
            generate(model, mask[:, :0], inputs_embeds=embeddings, attention_mask=mask)
            for model in (served.model, served.reference)
        )
        same(got, right)
        assert served.cache_of(got).last_reuse.reused == reused


def test_a_pipeline_and_a_streamer(tmp_path, capsys):
    stand_ins(tmp_path)
    pipe = transformers.pipeline("text-generation", str(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct"))
    options = {"max_new_tokens": 4, "do_sample": False}
    right, store = pipe("one two three four", **options), kvcompat.PrefixStore()
    kvcompat.attach(pipe.model, store=store)
    pipe("one two three", namespace="a", **options)
    streamer = transformers.TextStreamer(pipe.tokenizer)
    assert pipe("one two three four", namespace="a", streamer=streamer, **options) == right
    assert store.stats.reused_tokens == 13 and "one two three four" in capsys.readouterr().out
    pipe("one two three", namespace="b", **options)
    assert store.stats.reused_tokens == 13


# What must find nothing.


def test_namespaces_are_apart():
    served = Served()
    names = [None, "", "None", "a", "../a", "\ud800"]
    for computes in (320, 1):
        for name in names:
            served.ask(prompt(0), computes=computes, namespace=name)
    with pytest.raises(CacheError, match="namespace must be a string"):
        served.ask(prompt(0), namespace=7)


def test_a_generate_within_another_stays_in_its_namespace():
    served = Served()

    def judge(ids, scores):
        served.model.generate(SYSTEM, max_new_tokens=1)
        return scores

    generate(served.model, tokens(4, seed=5), new=1, logits_processor=[judge], namespace="a")
    served.ask(SYSTEM, computes=1, namespace="a")
    served.ask(SYSTEM, computes=300)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].mlp.up_proj.weight.data[3, 3].add_(1),
        lambda model: model.double(),
        lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.1),
    ],
    ids=["weight", "precision", "attribute"],
)
def test_another_model_finds_nothing(change):
    served = Served()
    served.ask(prompt(0))
    for model in (served.model, served.reference):
        change(model)
    served.ask(prompt(0), computes=320)
    served.ask(prompt(0), computes=1)


def test_each_adapter_has_its_own_prefixes():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    served = Served(lambda: peft.get_peft_model(decoder(), config).eval())
    for computes in (320, 1):
        served.ask(prompt(0), computes=computes)
        with served.model.disable_adapter(), served.reference.disable_adapter():
            served.ask(prompt(0), computes=computes)


def test_a_model_that_changes_during_a_request_leaves_nothing():
    served = Served()
    weight = served.model.model.embed_tokens.weight
    generate(served.model, prompt(0), logits_processor=[lambda ids, scores: (weight.neg_(), scores)[1]], new=4)
    served.ask(prompt(0), computes=320)


def test_an_image_finds_only_itself(subject):  # noqa: F811
    model, ids, image = subject
    served, first, second = Served(lambda: copy.deepcopy(model)), image(ids), image(ids)
    served.ask(ids, uncached=False, **first)
    served.ask(ids, uncached=False, **second)
    assert served.last.last_reuse.reused <= 3
    for inputs in (first, second):
        served.ask(ids, uncached=False, **inputs)
        assert served.last.last_reuse.reused == 15
    served.ask(ids.masked_fill(ids == IMAGE, 5), uncached=False)


def test_a_hook_neither_reads_nor_writes():
    served = Served()
    served.ask(prompt(0))
    before = served.store.nbytes
    for model in (served.model, served.reference):
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 2)
    served.ask(prompt(1), computes=320)
    assert served.store.nbytes == before and "a hook" in served.last.last_reuse.reason
    kvcompat.attach(served.model, trust_hooks=True)
    served.ask(prompt(0), computes=320)
    served.ask(prompt(1), computes=20)


def test_dropout_and_quantised_caches_leave_nothing():
    served = Served(attention_dropout=0.5)
    generate(served.model, prompt(0), cache_implementation="quantized", cache_config={"nbits": 4})
    generate(served.model.train(), prompt(0))
    assert served.store.stats[:4] == (2, 0, 640, 0)


def test_outputs_for_every_token_are_all_there():
    served = Served()
    served.ask(prompt(0))
    got, right = (generate(model, prompt(1), output_hidden_states=True) for model in (served.model, served.reference))
    close(got.hidden_states[0][-1], right.hidden_states[0][-1])


def test_a_rescaled_text_is_not_stored():
    rope = {"rope_type": "dynamic", "factor": 2.0}
    served = Served(max_position_embeddings=32, rope_scaling=rope)
    generate(served.model, tokens(40))
    assert served.store.nbytes == 0


def test_edits_to_a_returned_cache_do_not_reach_the_store():
    served = Served()
    for user in (0, 1, 0):
        served.ask(prompt(user))
        for layer in served.last.layers:
            layer.keys.zero_()
    served.ask(prompt(1), computes=1)


def test_a_cache_that_is_passed_bypasses_the_store():
    served = Served()
    generate(served.model, prompt(0), kvcompat.DynamicCache(), namespace="a")
    assert served.store.stats == (0,) * 6


def test_inference_mode_and_back():
    served = Served()
    with torch.inference_mode():
        served.ask(prompt(0))
    served.ask(prompt(1), computes=20)
    with torch.inference_mode():
        served.ask(prompt(2), computes=20)


def test_a_copy_of_the_model_has_no_store():
    served = Served()
    for twin in (copy.deepcopy(served.model), pickle.loads(pickle.dumps(served.model))):
        generate(twin, prompt(0))
    assert served.store.stats.requests == 0


# Sliding and linear-attention layers.


def gemma():
    return decoder("Gemma3Text", head_dim=8, sliding_window=8, layer_types=["sliding_attention", "full_attention"])


def mistral():
    return decoder("Mistral", sliding_window=8)


@since("4.57")
@pytest.mark.parametrize("build", [gemma, mistral, linear])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_next_turn_costs_its_new_tokens(build, restarts, tmp_path):
    served = Served(build, store={"path": tmp_path})
    # The second user shows where the system prompt ends, and from then on it is a place to start from.
    chats = [served.ask(prompt(user, 80), computes=each) for user, each in enumerate((None, 380, 80))]
    for turn in range(2):
        if restarts:
            served.restart()
        chats = [served.ask(after(chat, 3, turn), computes=4) for chat in chats]
    served.ask(after(prompt(0, 80), 9, 7), computes=9)  # a reply that was edited
    served.ask(prompt(3), computes=20, num_beams=2)


def test_a_model_that_cannot_go_on_from_a_state_stores_nothing():
    linear()  # or skip
    served = Served(lambda: decoder("Jamba", attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False))
    chats = [served.ask(prompt(user)[:, 230:]) for user in range(3)]
    served.ask(after(chats[0], 3))
    assert (served.store.nbytes > 0) == (served.last.last_reuse.computed == 4)


@since("4.57")
def test_a_sliding_layer_is_stored_for_about_one_window():
    served = Served(mistral)
    chat = served.ask(tokens(900))
    assert served.store.nbytes < 200 * TOKEN_BYTES
    served.ask(after(chat[:, :880], 3), computes=3)
    served.ask(left_padded(after(chat, 4), after(chat[:, :880], 4)), computes=2 * 5)


# The cap.


def test_the_least_recently_used_end_goes_first():
    served = Served(store={"max_bytes": 720 * TOKEN_BYTES})
    for user in (0, 1, 2, 0, 3):
        served.ask(prompt(user, 100))
        assert served.store.nbytes <= served.store.max_bytes
    for user, computes in ((0, 1), (3, 1), (1, 100)):
        served.ask(prompt(user, 100), computes=computes)


def test_a_text_longer_than_the_cap_leaves_its_start():
    served = Served(store={"max_bytes": 200 * TOKEN_BYTES})
    for _ in range(3):
        served.ask(prompt(0))
    assert 150 < served.last.last_reuse.reused < 200 and served.store.nbytes <= 200 * TOKEN_BYTES


def test_what_a_running_request_reads_stays():
    served = Served(store={"max_bytes": 400 * TOKEN_BYTES})
    served.ask(SYSTEM)

    def meanwhile(ids, scores):
        served.ask(tokens(300, seed=7))
        served.ask(SYSTEM, computes=1)
        return scores

    generate(served.model, prompt(0), new=1, logits_processor=[meanwhile])
    for computes in (None, 1):
        served.ask(tokens(300, seed=8), computes=computes)


def test_a_request_that_fails_holds_nothing_back():
    served = Served(store={"max_bytes": 400 * TOKEN_BYTES})
    served.ask(SYSTEM)
    with pytest.raises(ZeroDivisionError):
        generate(served.model, prompt(0), logits_processor=[lambda ids, scores: 1 / 0])
    for computes in (None, 1):
        served.ask(tokens(300, seed=8), computes=computes)


def test_host_memory_takes_what_leaves_and_gives_it_back():
    served = Served(store={"max_bytes": 400 * TOKEN_BYTES, "max_host_bytes": 800 * TOKEN_BYTES})
    texts = [torch.cat([torch.tensor([[3 + seed]]), tokens(299, seed=seed)], 1) for seed in range(4)]
    for text in texts:
        served.ask(text, new=1)
    assert 600 * TOKEN_BYTES < served.store.stats.host_bytes <= 800 * TOKEN_BYTES
    for index, computes in ((2, 1), (3, 1), (0, 300)):
        served.ask(texts[index], computes=computes, new=1)


def test_threads_share_a_small_store(tmp_path):
    served = Served(store={"max_bytes": 450 * TOKEN_BYTES, "path": tmp_path, "max_disk_bytes": 600 * TOKEN_BYTES})
    right = [generate(served.reference, prompt(user, 30), use_cache=False) for user in range(6)]

    def ask(request):
        same(generate(served.model, prompt(request % 6, 30)), right[request % 6])
        assert served.store.nbytes <= served.store.max_bytes

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(36)))
    stats = served.store.stats
    assert stats.requests == 36 and stats.reused_tokens >= 28 * 300 and stats.disk_bytes


def test_clear_and_close():
    served = Served()
    served.ask(prompt(0))
    served.store.clear()
    assert served.store.nbytes == 0
    served.ask(prompt(0), computes=320)
    served.store.close()
    served.ask(prompt(0), computes=320)
    assert served.store.nbytes == 0 and "closed" in repr(served.store) and "closed" in served.last.last_reuse.reason


def test_attaching_again_keeps_the_store_and_detaching_drops_it():
    model, store = decoder(), kvcompat.PrefixStore(2e6)
    fed = count_tokens(kvcompat.attach(kvcompat.attach(model, store=store), fast=False))
    generate(model, SYSTEM, new=1)
    generate(model, SYSTEM, new=1)
    kvcompat.detach(model)
    generate(kvcompat.attach(model), SYSTEM, new=1)
    assert fed == [300, 1, 300]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"max_bytes": bad}, "max_bytes") for bad in (-1, 0.5, "1GB", None, True, float("inf"), float("nan"))),
        ({"max_host_bytes": -1}, "max_host_bytes"),
        ({"max_disk_bytes": 5}, "needs a path"),
        ({"path": __file__}, "must be a folder"),
        ({"path": 3}, "must be a folder"),
        ({"path": ""}, "must be a folder"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(CacheError, match=message):
        kvcompat.PrefixStore(**settings)


def test_only_a_store_can_be_attached():
    with pytest.raises(CacheError, match="PrefixStore"):
        kvcompat.attach(decoder(), store=kvcompat.DynamicCache())
