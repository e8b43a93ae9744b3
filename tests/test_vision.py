"""Vision-language models, with images. The survey of families covers their text."""

import pytest
import torch
import transformers
from harness import PAD, VOCAB, close, count_tokens, full, generate, same, static, step, tokens

import kvcompat
from kvcompat.adapters.loading import Calls
from kvcompat.adapters.release import within

pytestmark = full
IMAGE = VOCAB - 1
TEXT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
TEXT |= {"vocab_size": VOCAB, "intermediate_size": 48, "initializer_range": 0.3, "pad_token_id": PAD}
TEXT |= {"bos_token_id": 1, "eos_token_id": VOCAB}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}


def llava():
    config = transformers.LlavaConfig(
        vision_config=VISION, text_config=TEXT, image_token_index=IMAGE, image_seq_length=4
    )
    return transformers.LlavaForConditionalGeneration(config), lambda ids: {"pixel_values": torch.randn(1, 3, 8, 8)}


def gemma3():
    """The tokens of an image attend to each other both ways."""
    text = {**TEXT, "head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model, lambda ids: {"pixel_values": torch.randn(1, 3, 8, 8), "token_type_ids": (ids == IMAGE).long()}


def qwen2_vl():
    """Positions have three axes, and an image takes fewer of them than it has tokens."""
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    text = {**TEXT, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    marks = {"image_token_id": IMAGE, "video_token_id": VOCAB - 2, "vision_start_token_id": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **marks)
    model = transformers.Qwen2VLForConditionalGeneration(config)

    def image(ids):
        kinds = {"mm_token_type_ids": (ids == IMAGE).long()}
        wanted = kinds if kinds.keys() <= Calls(model).parameters.keys() else {}
        return {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]]), **wanted}

    return model, image


@pytest.fixture(params=[(llava, "4.48"), (gemma3, "4.57"), (qwen2_vl, "4.57")], ids=lambda each: each[0].__name__)
def subject(request):
    build, release = request.param
    if not within(release):
        pytest.skip(f"needs transformers {release}")
    model, image = build()
    ids = tokens(16) % 80 + 3
    ids[0, 2], ids[0, 3:7] = 2, IMAGE
    return model.eval(), ids, image


@pytest.mark.parametrize("beams", [1, 2])
def test_lossless_caches(subject, beams):
    model, ids, image = subject
    inputs = {**image(ids), "num_beams": beams}
    right = generate(model, ids, **inputs)
    for prepare in (lambda model: model, kvcompat.attach):
        for cache in (kvcompat.DynamicCache(config=model.config), static(model)):
            same(generate(prepare(model), ids, cache, **inputs), right)
    same(generate(model, ids, kvcompat.CompressedCache(model, keep=1), **inputs), right)


@pytest.mark.parametrize("method", ["kvzip", "snapkv", "keydiff"])
def test_compression_keeps_positions(subject, method):
    """With a budget that evicts nothing, the scorer still runs."""
    model, ids, image = subject
    inputs = image(ids)
    right = generate(model, ids, **inputs)
    same(generate(model, ids, kvcompat.CompressedCache(model, method, budget=64), **inputs), right)


def test_the_same_tokens_under_another_image_are_computed_again(subject):
    model, ids, image = subject
    first, second, cache = image(ids), image(ids), kvcompat.DynamicCache(config=model.config)
    right = generate(model, ids, **second)
    other = generate(kvcompat.attach(model), ids, cache, **first)
    assert (other.scores[0] - right.scores[0]).abs().max() > 1e-2
    same(generate(model, ids, cache, **second), right)


def test_an_image_does_not_shift_the_positions_of_other_prompts(subject):
    model, ids, image = subject
    text, cache = ids[:, 7:], kvcompat.DynamicCache(config=model.config)
    right = generate(model, text)
    generate(kvcompat.attach(model), text, cache)
    generate(model, ids, **image(ids))  # some models keep the shift for their next call
    same(generate(model, text, cache), right)


def test_a_second_turn_needs_neither_the_image_nor_the_models_memory_of_it(subject, tmp_path):
    model, ids, image = subject
    longer, cache = torch.cat([ids, ids[:, 7:12]], 1), kvcompat.DynamicCache(config=model.config)
    first, second = (torch.manual_seed(0) and image(each) for each in (ids, longer))
    right = generate(model, longer, **second)
    generate(kvcompat.attach(model), ids, cache, new=1, **first)
    cache.save(tmp_path / "turn")
    generate(model, ids[:, 7:])
    fed, marks = count_tokens(model), {name: each for name, each in second.items() if "token_type" in name}
    same(generate(model, longer, kvcompat.load(tmp_path / "turn"), **marks), right)
    assert fed[0] == 5


def with_image(image, ids, seed=0):
    torch.manual_seed(seed)
    return image(ids)


def test_another_question_needs_no_image(subject):
    model, ids, image = subject
    other, cache = torch.cat([ids[:, :12], ids[:, 7:13]], 1), kvcompat.DynamicCache()
    inputs = with_image(image, other)
    right = generate(model, other, **inputs)
    generate(kvcompat.attach(model), ids, cache, **with_image(image, ids))
    same(generate(model, other, cache, **{name: each for name, each in inputs.items() if "token_type" in name}), right)
    assert cache.last_reuse.reused == 12


def test_placeholders_are_never_computed_as_text(subject):
    model, ids, image = subject
    cache, other = kvcompat.DynamicCache(), ids.clone()
    generate(kvcompat.attach(model), ids, cache, **image(ids))
    other[0, 0] += 1
    with pytest.raises(kvcompat.CacheError, match="media"):
        generate(model, other, cache)
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize(("seed", "reused"), [(0, 12), (1, 3)])
def test_the_same_image_is_reused_and_so_is_the_text_before_another(subject, seed, reused):
    model, ids, image = subject
    other, cache = torch.cat([ids[:, :12], ids[:, 7:13]], 1), kvcompat.DynamicCache()
    right = generate(model, other, **with_image(image, other, seed))
    generate(kvcompat.attach(model), ids, cache, **with_image(image, ids))
    same(generate(model, other, cache, **with_image(image, other, seed)), right)
    # Before 5.0, Qwen2-VL works out the positions of images only for a whole prompt.
    assert cache.last_reuse.reused == reused or "whole prompt" in cache.last_reuse.reason


def test_two_conversations_in_a_hand_written_loop(subject):
    """The model remembers the positions of the last image that it saw, which belong to one of the caches."""
    model, ids, image = subject
    inputs, text = image(ids), ids[:, 7:]
    rights = generate(model, ids, **inputs), generate(model, text)
    caches = [kvcompat.DynamicCache(config=kvcompat.attach(model).config) for _ in rights]
    step(model, ids, caches[0], **inputs), step(model, text, caches[1])
    for index in range(1, 5):
        for right, cache in zip(rights, caches, strict=True):
            close(step(model, right.sequences[:, index - 6, None], cache)[:, -1], right.scores[index])
