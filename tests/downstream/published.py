"""Uses of published packages on tiny models: `python published.py NAME` prints the result of one."""

import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers
from scenarios import VOCAB, generation, randomise, tokens


def absent(*names):
    """Packages that the code imports for parts that are not run here."""
    transformers.pipeline, transformers.LlamaForCausalLM  # noqa: B018 - before transformers can see the stand-ins
    sys.modules.update({name: MagicMock(__spec__=ModuleSpec(name, None), __all__=[]) for name in names})


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCAB, "num_key_value_heads": 2}
    return randomise(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)))


def tokenizer(folder):
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *(f"w{number}" for number in range(VOCAB - 5))]
    Path(folder, "vocab.txt").write_text("\n".join(words))
    return transformers.BertTokenizerFast.from_pretrained(folder, bos_token="[CLS]", eos_token="[SEP]")


def text(length):
    return " ".join(f"w{number % 90}" for number in tokens(length)[0].tolist())


def kvpress(folder):
    absent("cachetools", "datasets", "fire", "requests")
    import kvpress

    model, results = llama(), []
    snapkv = kvpress.SnapKVPress(0.5, window_size=4)
    for press in (kvpress.KnormPress(0.5), kvpress.ExpectedAttentionPress(0.5), snapkv, kvpress.AdaKVPress(snapkv)):
        with press(model):
            results.append(generation(model, tokens(40))["logits"].tolist())
    assert all(results.count(each) == 1 for each in results), "the presses did nothing"
    ask = transformers.pipeline("kv-press-text-generation", model=model, tokenizer=tokenizer(folder), device="cpu")
    return results, ask(text(40), questions=["w3", "w4 w5"], press=snapkv, max_new_tokens=4)


def llmlingua(folder):
    absent("nltk", "tiktoken")
    sys.modules["tiktoken"].encoding_for_model().encode = str.split
    from llmlingua import PromptCompressor

    tokenizer(folder).save_pretrained(folder)
    llama().save_pretrained(folder)
    return PromptCompressor(folder, device_map="cpu").compress_prompt([text(120)], rate=0.5, iterative_size=30)


def xtts(folder):
    absent("TTS.tts.layers.losses")
    from TTS.tts.layers.xtts.gpt import GPT
    from TTS.tts.layers.xtts.stream_generator import init_stream_support

    init_stream_support()
    audio = {"num_audio_tokens": 66, "start_audio_token": 64, "stop_audio_token": 65, "max_mel_tokens": 12}
    model = randomise(GPT(layers=2, model_dim=32, heads=4, number_text_tokens=300, **audio))
    model.init_gpt_for_inference()
    torch.manual_seed(0)
    prompt = model.eval().compute_embeddings(torch.randn(1, 4, 32), tokens(6))
    stream = model.get_generator(prompt, do_sample=True, top_k=5, num_beams=1, output_hidden_states=True)
    return [(token.tolist(), latent.tolist()) for token, latent in stream]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        print(globals()[sys.argv[1]](scratch))
