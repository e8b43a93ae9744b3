"""After an error that looks like a change in transformers: the command that runs the program on an older release."""

import re
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata

from kvcompat.downstream.releases.arguments import project_folders
from kvcompat.downstream.releases.requirement import required_release
from kvcompat.downstream.source.releases import Release, label, minor, preceding
from kvcompat.downstream.source.removed_names import MODULE_ITSELF, removals
from kvcompat.errors import CacheError

# Arguments and attributes that many scripts use, with the first release that lacks them.
REMOVED = {
    **dict.fromkeys(("evaluation_strategy", "dispatch_batches", "split_batches"), (4, 51)),
    "sharded_ddp": (4, 35),
    "use_flash_attention_2": (4, 53),
}
_LANDMARKS = [(4, 57), (4, 47), (4, 44), (4, 40), (4, 36), (4, 31)]  # each lies just before a large change
_ABOUT_A_NAME = (AttributeError, ImportError, TypeError, ValueError)
_SIGNATURE = re.compile(r"keyword argument|positional argument|not used by the model|no longer")


def advice(error: BaseException, arguments: Sequence[str], pinned: str | None) -> str:
    """Empty if the error is about something else. `pinned` is the release of a run with `--release`."""
    causes = [cause for cause in _chain(error) if _concerns_transformers(cause)]
    if not causes:
        return ""

    def command(releases: str) -> str:
        return f"\n    {shlex.join(['kvcompat', 'run', '--release', releases, *arguments])}\n"

    current = minor(pinned or metadata.version("transformers"))
    opening = f"\nkvcompat: this code may be written for a transformers older than {label(current)}."
    ends = [end for cause in causes for end in _removed_in(cause) if end <= current]
    older = sorted({*(each for each in _LANDMARKS if each < current), *map(preceding, ends)}, reverse=True)
    likely = [label(each) for each in older if all(each < end for end in ends)]
    reason = "Run it on one:"
    with suppress(CacheError):
        required = required_release(project_folders(arguments))
        if required.is_capped:
            return "" if minor(required.release) == current else f"{opening} {required}:{command('pinned')}"
        if not ends and minor(required.release) < current:
            reason, likely = f"{required}:", list(dict.fromkeys([required.release, *likely]))
    if not likely:
        return ""
    others = f"If that fails too, try several at once:{command(','.join(likely[1:]))}" if likely[1:] else ""
    return f"{opening} {reason}{command(likely[0])}{others}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _is_from_transformers(value: object) -> bool:
    """Whether it is a module or a class of transformers, or derives from one, or is an instance of such a class."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    return any(cls.__module__.startswith("transformers.") for cls in classes)


def _concerns_transformers(error: BaseException) -> bool:
    if not isinstance(error, _ABOUT_A_NAME):
        return False
    message = str(error)
    if re.search(r"(from|module|named) '?transformers['. ]|transformers has removed", message):
        return True
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    # As in "'LlamaAttention' object has no attribute", "BertTokenizer has no attribute" and "Trainer.__init__() got"
    subject = re.match(r"(?:type object )?'?(\w+)", message)
    names_a_class = subject is not None and _is_transformers_class(subject[1])
    if isinstance(error, AttributeError):
        return (
            names_a_class
            or _is_from_transformers(error.obj)
            or any(each.startswith("transformers.") for each in modules[-1:])
        )
    inside = any(module.startswith("transformers.") for module in modules)
    return bool(_SIGNATURE.search(message)) and (inside or names_a_class)


def _is_transformers_class(name: str) -> bool:
    modules = (vars(module) for key, module in list(sys.modules.items()) if key.startswith("transformers.") and module)
    return any(isinstance(each.get(name), type) and _is_from_transformers(each[name]) for each in modules)


def _removed_in(error: BaseException) -> Iterator[Release]:
    words = re.findall(r"[\w.]+", str(error))[:40]
    yield from (REMOVED[word] for word in words if word in REMOVED)
    for module in (word for word in words if word.startswith("transformers")):
        for name in (*words, MODULE_ITSELF):
            if removal := removals().get((module, name)):
                yield removal.releases.edges[0]
