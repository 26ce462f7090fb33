"""Hooks into each import of a Python file under `ioaf run`, for two purposes.

- A program may bring its own copy of an attack library, under another name. Such a copy is known by
  what it defines, and is patched as the library would be.
- `--watch FILE:FUNC` names a hand-written attack. Its file is compiled as if that function had the
  decorator `@ioaf_adapters.watch`.
"""

import ast
import os
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ..adapters.integration import Package
from ..adapters.registry import integrations
from ..patching.registry import REGISTRY

_WATCH_DECORATOR = "__import__('ioaf_adapters').watch"

_watched_names_by_file: dict[str, list[str]] = {}


def install(watch: Iterable[str]) -> None:
    """Install the hooks for good. Each of `watch` is a real path, a colon and a function's name."""
    for function in watch:
        path, _, name = function.rpartition(":")
        _watched_names_by_file.setdefault(path, []).append(name)
    original_exec_module = SourceFileLoader.exec_module
    original_get_code = SourceFileLoader.get_code

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        original_exec_module(loader, module)
        _patch_if_copy_of_library(module)

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        if _watched_names_by_file and os.path.realpath(loader.path) in _watched_names_by_file:
            return compiled(loader.path)  # This code must neither come from a .pyc nor go into one.
        return original_get_code(loader, name)

    loader_class: Any = SourceFileLoader
    loader_class.exec_module = exec_module
    loader_class.get_code = get_code


def definitions(tree: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """Yield each function with its name. A method is yielded again as `Class.method`."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
            if prefix:
                yield prefix + node.name, node
        inner_prefix = f"{node.name}." if isinstance(node, ast.ClassDef) else ""
        yield from definitions(node, inner_prefix)


def compiled(path: str) -> CodeType:
    """Return the file's code, with `@watch` on the functions that --watch has named."""
    with open(path, "rb") as file:
        # `ast.parse` would show as a further frame in the traceback of a syntax error.
        tree: Any = compile(file.read(), path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    watched_names = _watched_names_by_file.get(os.path.realpath(path), ())
    for name, node in list(definitions(tree)):
        if name in watched_names:
            decorator = ast.parse(_WATCH_DECORATOR, mode="eval").body
            node.decorator_list.append(ast.increment_lineno(decorator, node.lineno - 1))
    return compile(tree, path, "exec", dont_inherit=True)


def _patch_if_copy_of_library(module: ModuleType) -> None:
    name = getattr(module, "__name__", None)
    libraries = integrations().values()
    packages = [package for library in libraries for package in library.packages]
    if not isinstance(name, str) or any(name in package.modules for package in packages):
        return
    for library in libraries:
        root = library.root_of_copy(module)
        if not root:
            continue
        top_package = root.partition(".")[0]
        if not any(package.name == top_package for package in packages):
            REGISTRY.patch(library, Package(root, "", (name,)), module)
