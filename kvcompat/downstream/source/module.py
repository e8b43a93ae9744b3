"""A parsed Python file, indexed once for all the rules."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar, cast

from kvcompat.downstream.source.findings import Position
from kvcompat.errors import CacheError

Node = TypeVar("Node", bound=ast.AST)
Key = TypeVar("Key")
Answer = TypeVar("Answer")
Function = ast.FunctionDef | ast.AsyncFunctionDef
Located = ast.expr | ast.stmt | ast.alias | ast.arg
MAX_ANCESTORS = 100


class Module:
    def __init__(self, tree: ast.Module, lines: list[str]) -> None:
        self.tree = tree
        self.lines = lines
        self.parents: dict[ast.AST, ast.AST] = {}
        self._by_type: dict[type, list[Any]] = defaultdict(list)
        self._answers: dict[object, Any] = {}
        queue: list[ast.AST] = [tree]
        for node in queue:
            self._by_type[type(node)].append(node)
            if not isinstance(node, ast.Name | ast.Constant):
                for child in ast.iter_child_nodes(node):
                    self.parents[child] = node
                    queue.append(child)

    def nodes(self, kind: type[Node]) -> list[Node]:
        return self._by_type[kind]

    def once(self, question: Callable[["Module", Key], Answer], key: Key) -> Answer:
        """Remembers an answer that takes a pass over the file, so that asking at every use stays linear."""
        if (question, key) not in self._answers:
            self._answers[question, key] = question(self, key)
        return cast(Answer, self._answers[question, key])

    def start(self, node: Located) -> Position:
        return self._position(node.lineno, node.col_offset)

    def end(self, node: Located) -> Position:
        return self._position(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def _position(self, line: int, utf8_offset: int) -> Position:
        text = self.lines[line - 1]
        return Position(line, 1 + (utf8_offset if text.isascii() else len(text.encode()[:utf8_offset].decode())))

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> ast.AST:
        """The function that holds the node, or the module."""
        return next((outer for outer in self.ancestors(node) if isinstance(outer, Function)), self.tree)

    def owner(self, node: ast.AST) -> ast.ClassDef | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, ast.ClassDef)), None)

    @cached_property
    def imports(self) -> dict[str, str]:
        """Each imported name with its dotted origin. The first import wins; a relative one starts with a dot."""
        found: dict[str, str] = {}
        statements: list[ast.Import | ast.ImportFrom] = [*self.nodes(ast.Import), *self.nodes(ast.ImportFrom)]
        for node in sorted(statements, key=lambda node: node.lineno):
            for alias in node.names:
                if isinstance(node, ast.ImportFrom):
                    origin = f"{'.' * node.level}{node.module or ''}.{alias.name}"
                    found.setdefault(origin if alias.name == "*" else alias.asname or alias.name, origin)
                else:
                    root = alias.name.partition(".")[0]
                    found.setdefault(alias.asname or root, alias.name if alias.asname else root)
        return found

    @cached_property
    def uses_transformers(self) -> bool:
        return any(package(origin) in ("transformers", "kvcompat") for origin in self.imports.values())

    @cached_property
    def names(self) -> dict[str, list[ast.Name]]:
        """Every mention of each plain name, read or written."""
        found = defaultdict(list)
        for node in self.nodes(ast.Name):
            found[node.id].append(node)
        return found

    @cached_property
    def attributes(self) -> dict[str, list[ast.Attribute]]:
        """Every mention of each attribute, on whatever object."""
        found = defaultdict(list)
        for node in self.nodes(ast.Attribute):
            found[node.attr].append(node)
        return found

    @cached_property
    def classes(self) -> dict[str, ast.ClassDef]:
        return {node.name: node for node in self.nodes(ast.ClassDef)}

    @cached_property
    def defined(self) -> set[str]:
        """The names of the functions, methods and classes of this file."""
        return {node.name for node in self.nodes(ast.FunctionDef)} | set(self.classes)

    def resolve(self, node: ast.AST) -> str:
        """The dotted origin of `name.attribute...` if the name was imported, and an empty string otherwise."""
        attributes = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in self.imports:
            return ".".join([self.imports[node.id], *reversed(attributes)])
        return ""

    def lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The class and those of its ancestors that this file defines."""
        found = [cls]
        for known in found:
            bases = (self.classes.get(base.id) for base in known.bases if isinstance(base, ast.Name))
            found.extend(base for base in bases if base and base not in found)
            if len(found) > MAX_ANCESTORS:
                raise CacheError(
                    f"the class {cls.name} has more ancestors in this file than the limit of {MAX_ANCESTORS}"
                )
        return found

    def imported_bases(self, cls: ast.ClassDef) -> list[str]:
        return [origin for known in self.lineage(cls) for base in known.bases if (origin := self.resolve(base))]


def package(origin: str) -> str:
    return origin.partition(".")[0]


def library_name(origin: str, library: str = "transformers") -> str:
    """The last part of a dotted origin within the library, and an empty string for any other."""
    return origin.rpartition(".")[2] if package(origin) == library else ""


def last_name(node: ast.AST) -> str:
    """`c` for both `c` and `a.b.c`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def constant(node: ast.AST) -> object:
    """The value of a literal, and `...` for anything else."""
    return node.value if isinstance(node, ast.Constant) else ...


def parameters(function: Function) -> set[str]:
    return {arg.arg for arg in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)}


def methods(cls: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}


def mentions(node: ast.AST) -> set[str]:
    """The names, attributes and strings anywhere under the node."""
    return {value if isinstance(value := constant(inner), str) else last_name(inner) for inner in ast.walk(node)}
