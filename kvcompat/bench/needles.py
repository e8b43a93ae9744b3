"""The recall task: five-digit codes planted in prose, and a question about each."""

import random
from collections.abc import Iterator
from itertools import cycle, islice, tee
from typing import NamedTuple

from kvcompat.adapters.upstream import Tokenizer

TOKENS_PER_CODE = 333
FOLLOWING_TOKENS = 128
_SPLIT = "<<QUESTION>>"
_THINGS = [
    *("garden", "harbour", "library", "castle", "bakery", "museum", "forest", "station", "island", "theatre"),
    *("bridge", "market", "tower", "farm", "hospital", "airport", "temple", "factory", "school", "hotel"),
]


class Question(NamedTuple):
    asked: list[int]
    """What follows the context, up to the answer."""
    answer: list[int]


class Document(NamedTuple):
    context: list[int]
    questions: list[Question]
    following: list[int]
    """The prose that comes next. It stays in the supply for the next document."""


def documents(tokenizer: Tokenizer, prose: list[str], tokens: int, questions: int, seed: int) -> Iterator[Document]:
    """Documents of about `tokens` tokens, each from the next stretch of `prose`, until there are enough questions."""
    chance = random.Random(seed)
    supply: Iterator[str] = cycle(prose)
    codes_each = min(max(round(tokens / TOKENS_PER_CODE), 1), len(_THINGS))

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return ids

    for asked in range(0, questions, codes_each):
        codes = {thing: str(chance.randrange(10_000, 100_000)) for thing in chance.sample(_THINGS, codes_each)}
        text, room = [], max(tokens - 14 * codes_each, 1)
        while room > 0:
            ids = encode(next(supply))
            text.append(tokenizer.decode(ids[:room]))
            following, room = ids[room:], room - len(ids)
        supply, ahead = tee(supply)
        while len(following) < FOLLOWING_TOKENS:
            following += encode(f" {next(ahead)}")
        for thing, code in codes.items():
            text.insert(chance.randrange(len(text) + 1), f"The secret code for the {thing} is {code}.")
        before, after = _framed(tokenizer, " ".join(text))
        yield Document(
            encode(before),
            [
                Question(
                    encode(f"\n\nWhat is the secret code for the {thing}?{after}The secret code for the {thing} is"),
                    encode(f" {code}"),
                )
                for thing, code in islice(codes.items(), questions - asked)
            ],
            following[:FOLLOWING_TOKENS],
        )


def _framed(tokenizer: Tokenizer, text: str) -> tuple[str, str]:
    """What comes before the question, and between it and the answer."""
    if not getattr(tokenizer, "chat_template", None):
        return text, "\n"
    chat = [{"role": "user", "content": text + _SPLIT}]
    before, _, after = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False).rpartition(
        _SPLIT
    )
    return before, after
