"""Prose for the benchmarks, with no download: the language reference that ships with Python, or a user's file."""

import re
from pathlib import Path
from pydoc_data.topics import topics

from kvcompat.adapters.upstream import Tokenizer
from kvcompat.errors import CacheError

MAX_FILE_BYTES = 64 * 2**20


def sentences(path: str | None = None) -> list[str]:
    if path is None:
        paragraphs = dict.fromkeys(each for topic in topics.values() for each in topic.split("\n\n"))
        text = " ".join(each for each in paragraphs if re.match(r"[A-Z]", each) and each.endswith("."))
    else:
        try:
            if Path(path).stat().st_size > MAX_FILE_BYTES:
                raise CacheError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB; pass a part of it")
            text = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CacheError(f"cannot read {path} as UTF-8 text: {error}") from error
    found = re.split(r"(?<=[.!?]) ", " ".join(text.split()))
    if not found[0]:
        raise CacheError(f"{path} has no text")
    return found


def token_ids(tokenizer: Tokenizer, count: int, path: str | None = None) -> list[int]:
    ids: list[int] = []
    for sentence in sentences(path):
        ids += tokenizer.encode(f" {sentence}", add_special_tokens=False)
        if len(ids) >= count:
            return ids[:count]
    raise CacheError(f"the text has {len(ids)} tokens, and this benchmark needs {count}; pass a longer one")
