"""Real models. These run with `--download`."""

import shutil
import subprocess
import wave

import pytest
import torch
import transformers
from harness import full

import kvcompat
from kvcompat.cli import main

pytestmark = [pytest.mark.download, full]
SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"


@pytest.mark.parametrize("options", [[], ["--attach", "--dtype", "bfloat16"], ["--cache", "CompressedCache"]])
def test_verify(options, capsys):
    assert main(["verify", SMOL, *options]) == 0, capsys.readouterr().out


def speech(text, path):
    subprocess.run(["espeak-ng", "-s", "140", "-w", path, text], check=True)
    with wave.open(str(path)) as file:
        sound = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
        ratio = 16_000 / file.getframerate()
    return torch.nn.functional.interpolate(sound[None, None], scale_factor=ratio, mode="linear")[0, 0].numpy()


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_whisper_transcribes_shrinking_batches_through_one_cache(tmp_path):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    colours = ["red", "green", "blue", "yellow", "black", "white", "brown", "orange"]
    sounds = [speech(f"The house on the corner is {colour}.", tmp_path / "speech.wav") for colour in colours]
    features = processor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    cache = kvcompat.EncoderDecoderCache(*(kvcompat.StaticCache(model.config, 8, slots) for slots in (64, 1500)))
    for rows in (8, 4, 2, 1):
        cache.reset()
        options = {"input_features": features[-rows:], "language": "en", "max_new_tokens": 32}
        got, right = (
            processor.batch_decode(model.generate(**options, **extra), skip_special_tokens=True)
            for extra in ({"past_key_values": cache}, {})
        )
        assert got == right and "corner" in got[-1]
        assert len(cache.self_attention_cache.layers[0].keys) == rows
