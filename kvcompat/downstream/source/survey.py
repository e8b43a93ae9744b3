"""Write `removed_names.txt` by reading, not importing, the sources of every minor release.

Usage: python -m kvcompat.downstream.source.survey FOLDER, where FOLDER/4.36/transformers is a release, and so on.
"""

import ast
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

from kvcompat.downstream.source.releases import Release, label, minor
from kvcompat.downstream.source.removed_names import MODULE_ITSELF, TABLE

CORE = """activations cache_utils configuration_utils deepspeed file_utils generation generation.beam_search
generation.configuration_utils generation.logits_process generation.stopping_criteria generation.utils generation_utils
integrations.deepspeed modeling_attn_mask_utils modeling_flash_attention_utils modeling_outputs modeling_rope_utils
modeling_utils onnx onnx.utils optimization pytorch_utils utils utils.generic utils.import_utils
utils.model_parallel_utils generation.beam_constraints"""
FAMILIES = """bart bloom clip cohere falcon gemma gemma2 glm gpt2 gpt_neox gptj llama mistral mixtral opt phi phi3 qwen2
qwen2_moe qwen2_vl t5 whisper"""
MODULES = [
    "transformers",
    *(f"transformers.{name}" for name in CORE.split()),
    *(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES.split()),
]
STABLE_HOMES = {"collections", "contextlib", "dataclasses", "functools", "torch", "torch.nn", "typing"}
OTHER_FRAMEWORKS = re.compile(r"TF[A-Z0-9_]|Flax|FLAX_|tf_")
SERVED_LAZILY = {"BitNetConfig", "BaseImageProcessorFast"}  # importable, though `__init__.py` stops listing them

Names = dict[str, str | None]  # each name of a module, with the module that it was imported from
History = dict[Release, Names]


def _bindings(body: list[ast.stmt], package: str) -> Iterator[tuple[str, str | None]]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, None
        elif isinstance(node, ast.Import):
            yield from (((alias.asname or alias.name).partition(".")[0], None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = alias.asname or alias.name
                yield name, origin if name == alias.name else None
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            yield from ((name.id, None) for name in names if isinstance(name.ctx, ast.Store))
        elif isinstance(node, ast.If | ast.Try):
            yield from _bindings(node.body + node.orelse, package)


def read_names(root: Path, module: str) -> Names:
    stem = root.joinpath(*module.split("."))
    path, package = (
        (stem / "__init__.py", module) if stem.is_dir() else (stem.with_suffix(".py"), module.rpartition(".")[0])
    )
    if not path.exists():
        return {}
    names = {MODULE_ITSELF: None, **dict(_bindings(ast.parse(path.read_bytes()).body, package))}
    names.pop("*", None)
    if ".models." in module and "__all__" not in names:
        names["*"] = None  # a star import brings the helpers too
    return names


def _edges(name: str, history: History) -> list[Release]:
    edges: list[Release] = []
    seen = False
    for release, names in history.items():
        seen = seen or name in names
        if seen and (name not in names) != (len(edges) % 2 == 1):
            edges.append(release)
    return edges


def _home(name: str, module: str, histories: dict[str, History]) -> str | None:
    """A module that has held the same object ever since this one first had the name."""
    history = histories[module]
    first = min(release for release, names in history.items() if name in names)
    origin = [names[name] for names in history.values() if name in names][-1]
    if origin in STABLE_HOMES:
        return origin
    if origin in histories and all(name in names for release, names in histories[origin].items() if release >= first):
        return origin
    return None


def _is_surveyed(name: str, module: str, history: History) -> bool:
    origins = [names[name] for names in history.values() if name in names]
    if module == "transformers":  # models are exported by a scan at import time, which cannot be read off the source
        return name not in {MODULE_ITSELF, *SERVED_LAZILY} and all(
            origin and origin.startswith("transformers.") and ".models" not in origin for origin in origins
        )
    return True


def table(histories: dict[str, History]) -> Iterator[str]:
    for module, history in histories.items():
        groups = defaultdict(list)
        for name in sorted({name for release, names in history.items() if release < (5, 0) for name in names}):
            edges = _edges(name, history)
            if edges and _is_surveyed(name, module, history) and not OTHER_FRAMEWORKS.match(name):
                groups[tuple(edges), _home(name, module, histories) or "-"].append(name)
        for (group_edges, home), names in sorted(groups.items()):
            for chunk in textwrap.wrap(" ".join(names), 200):
                yield f"{module} {','.join(map(label, group_edges))} {home} {chunk}\n"


def main(folder: Path) -> None:
    roots = dict(sorted((minor(path.parent.name), path.parent) for path in folder.glob("*/transformers")))
    histories = {name: {release: read_names(root, name) for release, root in roots.items()} for name in MODULES}
    header = (
        f"# Written by survey.py from transformers {label(min(roots))} to {label(max(roots))}.\n"
        "# Columns: module; releases where the names go and return; a module that still has them, or -; the names.\n"
    )
    TABLE.write_text(header + "".join(table(histories)), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
