"""What a file's text tells about its caches: which expressions are caches, whose they are, which imports can move."""

import ast
import re
from collections import defaultdict
from functools import cached_property

from kvcompat.downstream.source.findings import MoveImport
from kvcompat.downstream.source.module import Module, constant, last_name, library_name, package
from kvcompat.downstream.source.removed_names import removals

PROVIDED = {
    *("Cache", "DynamicCache", "EncoderDecoderCache", "StaticCache", "HybridCache", "SlidingWindowCache"),
    *("SinkCache", "QuantizedCache", "OffloadedCache", "OffloadedStaticCache"),
}
FACTORIES = {"from_legacy_cache", "from_batch_splits"}
MODEL_CACHE = re.compile(r"past_(key_values?|kvs?)$")
ANY_CACHE = re.compile(r"cache|past|(^|_)p?kvs?($|_)", re.IGNORECASE)
Place = tuple[ast.AST | None, str]


class Caches:
    def __init__(self, module: Module) -> None:
        self._module = module

    def library_of(self, cls: ast.AST) -> str:
        """`transformers` or `kvcompat` for one of their cache classes or a subclass in this file, or else empty."""
        module = self._module
        local = (
            cls if isinstance(cls, ast.ClassDef) else module.classes.get(cls.id) if isinstance(cls, ast.Name) else None
        )
        for origin in module.imported_bases(local) if local else [module.resolve(cls)]:
            if (library_name(origin) or library_name(origin, "kvcompat")).endswith(("Cache", "CacheWithRepeat")):
                return package(origin)
        return ""

    def maker(self, node: ast.expr) -> str:
        """Whose cache, or cache class, the expression certainly is: a library, `other`, or empty if unknown."""
        if isinstance(node, ast.Call):
            return self._maker_of_self(node) if last_name(node.func) == "super" else self._maker_of_new(node)
        if not isinstance(node, ast.Name):
            return self.library_of(node)
        if node.id in ("self", "cls"):
            return self._maker_of_self(node)
        makers = self._variables.get((self._module.scope(node), node.id))
        if makers is None:
            return self._maker_of_class(node)
        return next(iter(makers)) if len(makers) == 1 else ""

    def _maker_of_class(self, node: ast.expr) -> str:
        is_local = isinstance(node, ast.Name) and node.id in self._module.classes
        return self.library_of(node) or ("other" if is_local else "")

    def _maker_of_self(self, node: ast.AST) -> str:
        owner = self._module.owner(node)
        return (self.library_of(owner) or "other") if owner else ""

    @cached_property
    def _variables(self) -> dict[tuple[ast.AST, str], set[str]]:
        """The makers of all the values that each variable of each scope is given."""
        module = self._module
        found = defaultdict(set)
        for arg in module.nodes(ast.arg):
            found[module.scope(arg), arg.arg].add("")
        for name in module.nodes(ast.Name):
            if isinstance(name.ctx, ast.Store):
                parent = module.parents[name]
                value = parent.value if isinstance(parent, ast.Assign | ast.AnnAssign) else None
                found[module.scope(name), name.id].add(self._maker_of_new(value) if isinstance(value, ast.Call) else "")
        return dict(found)

    def _maker_of_new(self, call: ast.Call) -> str:
        if isinstance(call.func, ast.Attribute) and call.func.attr in FACTORIES:
            return self._maker_of_class(call.func.value)
        return self._maker_of_class(call.func)

    def may_be_stock(self, node: ast.expr, names: re.Pattern[str] = ANY_CACHE) -> bool:
        """Whether the expression is a cache of transformers: known to be, or of unknown origin and named like one."""
        if maker := self.maker(node):
            return maker == "transformers"
        key = constant(node.slice) if isinstance(node, ast.Subscript) else None
        is_named = bool(names.search(key if isinstance(key, str) else last_name(node)))
        return is_named or any(self._place(source) in self._holders for source in _sources(node))

    def _place(self, node: ast.AST) -> Place | None:
        """A variable of a function, or an attribute of `self` in a class."""
        if isinstance(node, ast.Name):
            return self._module.scope(node), node.id
        if isinstance(node, ast.Attribute) and last_name(node.value) == "self":
            return self._module.owner(node), f"self.{node.attr}"
        return None

    @cached_property
    def _holders(self) -> set[Place]:
        """The places that a cache of transformers reaches through any number of assignments."""
        module, found, copies = self._module, set(), defaultdict(list)
        plain = [(target, node.value) for node in module.nodes(ast.Assign) for target in node.targets]
        others = [*module.nodes(ast.AnnAssign), *module.nodes(ast.NamedExpr)]
        assignments = [*plain, *((node.target, node.value) for node in others if node.value)]  # type: ignore[attr-defined]
        for target, value in assignments:
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                assignments += zip(target.elts, value.elts, strict=False)
            elif place := self._place(target):
                for source in _sources(value):
                    key = constant(source.slice) if isinstance(source, ast.Subscript) else last_name(source)
                    maker = self.maker(source)
                    is_instance = isinstance(source, ast.Call) and maker == "transformers"
                    if is_instance or (key == "past_key_values" and not maker):
                        found.add(place)
                    copies[self._place(source)].append(place)
        queue = list(found)
        for place in queue:
            queue += (each for each in copies.pop(place, ()) if each not in found)
            found.add(place)
        return found

    @cached_property
    def moves(self) -> tuple[MoveImport, ...]:
        """The imports of cache classes that can come from kvcompat with no change in what the file means."""
        return tuple(
            MoveImport(self._module.start(alias), "kvcompat")
            for statement in self._module.nodes(ast.ImportFrom)
            if not statement.level and package(statement.module or "") == "transformers"
            for alias in statement.names
            if alias.name in PROVIDED and self._can_move(alias)
        )

    def _can_move(self, alias: ast.alias) -> bool:
        variable = alias.asname or alias.name
        if not self._module.names[variable]:  # other files may import it from this one, for uses out of sight
            return ("transformers.cache_utils", alias.name) in removals()
        return self._module.once(_is_only_built, variable)


def _sources(value: ast.expr) -> list[ast.expr]:
    """The expressions whose value, or a copy of it, this one may have."""
    found, queue = [], [value]
    for node in queue:
        if isinstance(node, ast.IfExp):
            queue += node.body, node.orelse
        elif isinstance(node, ast.BoolOp):
            queue += node.values
        elif isinstance(node, ast.Call) and last_name(node.func) in ("copy", "deepcopy") and node.args:
            queue.append(node.args[0])
        else:
            found.append(node)
    return found


def _is_only_built(module: Module, variable: str) -> bool:
    """A class that is tested for, patched or handed on stands for transformers' own caches, and must stay."""
    return all(_builds(module, use) or _annotates(module, use) for use in module.names[variable])


def _builds(module: Module, name: ast.Name) -> bool:
    parent = module.parents[name]
    if isinstance(parent, ast.Attribute):
        call = module.parents[parent]
        return isinstance(call, ast.Call) and call.func is parent and parent.attr in {*FACTORIES, "__init__"}
    return isinstance(parent, ast.ClassDef) or (isinstance(parent, ast.Call) and parent.func is name)


def _annotates(module: Module, name: ast.Name) -> bool:
    inner: ast.AST = name
    for outer in module.ancestors(name):
        if inner is getattr(outer, "annotation", None) or inner is getattr(outer, "returns", None):
            return True
        inner = outer
    return False
