"""Looks at each module as it is imported: for copies of the libraries, and for --watch."""

import ast
import inspect
import os
import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ..patching.libraries import Package, known
from ..patching.switchboard import SWITCHBOARD

_watched: dict[str, list[str]] = {}


def install(watch: Iterable[str]) -> None:
    for each in watch:
        path, _, name = each.rpartition(":")
        _watched.setdefault(path, []).append(name)
    execute, get_code = SourceFileLoader.exec_module, SourceFileLoader.get_code

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        _recognise(module)

    def code_of(loader: SourceFileLoader, name: str) -> Any:
        if _watched and os.path.realpath(loader.path) in _watched:  # never from, or to, a .pyc
            return compiled(loader.path)
        return get_code(loader, name)

    vars_of: Any = SourceFileLoader
    vars_of.exec_module, vars_of.get_code = exec_module, code_of


def definitions(tree: ast.AST, prefix: str = "") -> Iterable[tuple[str, ast.FunctionDef]]:
    """Each function, under its own name and under `Class.method`."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.FunctionDef):
            yield from dict.fromkeys((node.name, prefix + node.name), node).items()
        yield from definitions(node, f"{node.name}." if isinstance(node, ast.ClassDef) else "")


def compiled(path: str) -> CodeType:
    """The file's code, with `@watch` on the functions that were named."""
    with open(path, "rb") as file:  # ast.parse would show in a syntax error's traceback
        tree: Any = compile(file.read(), path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    for name, node in list(definitions(tree)):
        if name in _watched.get(os.path.realpath(path), ()):
            decorator = ast.parse("__import__('ioaf_adapters').watch", mode="eval").body
            node.decorator_list.append(ast.increment_lineno(decorator, node.lineno - 1))
    return compile(tree, path, "exec", dont_inherit=True)


def _recognise(module: ModuleType) -> None:
    """Patch a copy of a library that goes by another name. It is known by what it defines."""
    name = str(getattr(module, "__name__", ""))
    packages = [package for library in known().values() for package in library.packages]
    if any(name in package.modules for package in packages):
        return
    if found := _library_in(module, name):
        library, root = found
        if not any(package.name == root.partition(".")[0] for package in packages):
            SWITCHBOARD.patch(known()[library], Package(root, "", (name,)), module)


def _library_in(module: ModuleType, name: str) -> tuple[str, str] | None:
    """The library, and the name of its copy's top package."""
    names, parent = vars(module), name.rpartition(".")[0] or name

    def own(key: str) -> Any:
        value = names.get(key)
        return value if value is not None and getattr(value, "__module__", "") == name else None

    if "PyTorchModel" in names and f"{name}.attacks.base" in sys.modules:
        return "foolbox", name
    if "EvasionAttack" in names and name.endswith(".attacks"):
        return "art", parent
    if hasattr(own("Attack"), "set_mode_targeted_by_function"):
        return "torchattacks", parent
    members = map(own, ("APGDAttack", "SquareAttack", "FABAttack_PT"))
    if hasattr(own("AutoAttack"), "run_standard_evaluation") or any(
        hasattr(each, "attack_single_run") for each in members
    ):
        return "autoattack", parent
    for key in (
        "fast_gradient_method",
        "projected_gradient_descent",
        "sparse_l1_descent",
        "spsa",
        "carlini_wagner_l2",
        "hop_skip_jump_attack",
    ):
        if inspect.isfunction(function := own(key)) and "torch" in names:
            parameters = inspect.signature(function).parameters.keys()
            if parameters >= {"model_fn", "x", "clip_min", "clip_max"}:
                return "cleverhans", parent
    return None
