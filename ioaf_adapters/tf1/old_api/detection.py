"""Tells from a program's source whether it was written for TensorFlow 1.

We must know before the program's first use of TensorFlow, since `tf.Variable` or `tf.zeros` may
come before any name that only the old API has. So we read the files that are running, and the
user's own files that those import. A name under `tensorflow.compat.v1` does not count: a program
that uses it has been ported already.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

# Hardly any program for TensorFlow 1 does without all of these names, and today's API has none.
_OF_TENSORFLOW = """
    Session InteractiveSession ConfigProto placeholder placeholder_with_default get_variable
    variable_scope get_default_graph reset_default_graph global_variables_initializer
    set_random_seed app flags logging gfile layers contrib examples train.Saver summary.FileWriter
"""
_OF_KERAS = "backend.get_session backend.set_session backend.gradients backend.placeholder"
_OF_CLEVERHANS = "attacks utils_tf utils_keras"
_OLD_NAMES = (
    *(f"tensorflow.{name}." for name in _OF_TENSORFLOW.split()),
    *(f"tensorflow.keras.{name}." for name in _OF_KERAS.split()),
    *(f"keras.{name}." for name in _OF_KERAS.split()),
    *(f"cleverhans.{name}." for name in _OF_CLEVERHANS.split()),
)
_OF_PYTHON_AND_OURS = Path(ast.__file__).parent, Path(__file__).parents[2]


def is_for_tensorflow_1(importer: FrameType) -> bool:
    """Return whether the program, whose innermost frame this is, uses a name of the old API."""
    files = list(dict.fromkeys(_running_files(importer)))
    for file in files:  # The list grows as we go.
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # Python will say so, if it imports the file.
            continue
        imports = list(_imports(tree))
        modules = [module for _, _, module in imports]
        aliases = {alias: meaning for alias, meaning, _ in imports}
        used = [*modules, *_attribute_chains(tree, aliases)]
        if any(f"{name}.".startswith(_OLD_NAMES) for name in used):
            return True
        for module in modules:
            for imported in _files_of(module, file):
                if imported not in files and not _is_library(imported):
                    files.append(imported)
    return False


def _running_files(frame: FrameType | None) -> Iterator[Path]:
    """Yield the user's files on the stack, and the main program even if it is installed."""
    while frame:
        path = frame.f_globals.get("__file__")
        is_main = frame.f_globals.get("__name__") == "__main__"
        if path and (is_main or not _is_library(Path(path))):
            yield Path(path)
        frame = frame.f_back


def _is_library(path: Path) -> bool:
    """Return whether the file is Python's, ours or installed. It may test for either API."""
    if "-packages" in str(path) or any(map(path.is_relative_to, _OF_PYTHON_AND_OURS)):
        return True
    # These may be folders of `pip install --target`.
    folders = (Path(folder) for folder in sys.path[1:] if folder and path.is_relative_to(folder))
    return any(any(folder.glob("*.dist-info")) for folder in folders)


def _imports(tree: ast.AST) -> Iterator[tuple[str, str, str]]:
    """Yield each name that an import binds, what it stands for, and the whole imported name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                meaning = alias.name if alias.asname else package
                yield alias.asname or package, meaning, alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = "." * node.level + ".".join(filter(None, [node.module, alias.name]))
                yield alias.asname or alias.name, name, name


def _attribute_chains(tree: ast.AST, aliases: dict[str, str]) -> Iterator[str]:
    """Yield the full name of each attribute of an imported name, as "tensorflow.train.Saver"."""
    for node in ast.walk(tree):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if attributes and isinstance(node, ast.Name) and node.id in aliases:
            yield ".".join([aliases[node.id], *attributes])


def _files_of(module: str, importer: Path) -> Iterator[Path]:
    """Yield the files that an import of this name from the file `importer` may run."""
    parts = module.lstrip(".").split(".")
    levels_up = len(module) - len(module.lstrip("."))
    if levels_up:
        folders = list(importer.parents)[levels_up - 1 : levels_up]
    else:
        folders = list(map(Path, sys.path))
    for folder in folders:
        for length in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:length])
            candidates = stem / "__init__.py", stem.with_name(f"{stem.name}.py")
            yield from (file for file in candidates if file.is_file())
