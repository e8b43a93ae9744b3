"""Tiny random models under the names of pretrained ones."""

import transformers
from harness import decoder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "


def stand_ins(folder):
    """Folders with the names of the hub's models, which `from_pretrained` finds first."""
    alphabet = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"pad_token": "<pad>", "chat_template": CHAT, "model_input_names": ["input_ids", "attention_mask"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **options)
    for part in (tokenizer, decoder(vocab_size=len(alphabet), max_position_embeddings=8192)):
        part.save_pretrained(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
