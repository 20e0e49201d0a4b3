"""Hashes of this project's source, which key runs and caches so that no result is stale.

A key covers the static import closure of the modules that compute the result. The closure is read
from syntax trees, so it does not depend on which modules the process has imported.
"""

import ast
import functools
import hashlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent  # The checkout, or the installed package `tadet`.
CORE_FILES = ("tadet.py", "metrics.py", "data.py", "train.py")
TOOLKIT_PREFIX = re.compile(r"(tadet\.)?experiments(\.|$)")


def read_sources() -> dict[str, bytes]:
    """Return the content of every source file, by its path relative to `ROOT`."""
    paths = [*(ROOT / name for name in CORE_FILES), *ROOT.glob("experiments/**/*.py")]
    return {
        path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths if path.is_file()
    }


# Read at import, so that a key describes the code that is running and not a later edit.
SOURCES = read_sources()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, or "" if there is no such file."""
    if not path.is_file():
        return ""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def is_toolkit_module(module: str) -> bool:
    """Return whether the absolute name `module` is a toolkit module, installed or not."""
    return bool(TOOLKIT_PREFIX.match(module) and find_module_file(module))


@functools.cache
def find_module_file(module: str) -> str | None:
    """Return the key in `SOURCES` of a toolkit module, by its absolute or relative name."""
    stem = f"experiments.{TOOLKIT_PREFIX.sub('', module)}".replace(".", "/").removesuffix("/")
    return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if path in SOURCES), None)


def walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes in `node` that are neither expressions nor under `if TYPE_CHECKING`."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING":
        children = list(node.orelse)
    for child in children:
        if not isinstance(child, ast.expr):
            yield child
            yield from walk_statements(child)


@functools.cache
def find_imports(source: bytes, package: str) -> tuple[str, ...]:
    """Return the absolute names that `source`, a module of `package`, imports anywhere.

    The parents of each name are included. So is `a.b` for `from a import b`, as `b` may be a
    module. A relative import that would leave the top-level package is skipped.
    """
    package_depth = package.count(".") + 1 if package else 0
    names = []
    for node in walk_statements(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= package_depth:
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{parent}.{alias.name}" for alias in node.names]
    prefixes = [prefix for name in names for prefix in list_name_prefixes(name)]
    return tuple(dict.fromkeys(prefixes))


def list_name_prefixes(module: str) -> list[str]:
    """Return the modules that importing `module` executes: "a", then "a.b", for "a.b"."""
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def find_source_files(*modules: str) -> list[str]:
    """Return the sorted paths of the core, and of the import closure of toolkit `modules`.

    Args:
        *modules: Names relative to the toolkit, such as "runs.runner", or a `__name__`.

    Raises:
        LookupError: If one of `modules` does not exist.
    """
    pending = []
    for module in modules:
        if find_module_file(module) is None:
            raise LookupError(f"The toolkit has no module {module!r}.")
        pending += list_name_prefixes(f"experiments.{TOOLKIT_PREFIX.sub('', module)}")
    paths = set(CORE_FILES)
    while pending:
        path = find_module_file(pending.pop())
        if path is not None and path not in paths:
            paths.add(path)
            package = path.rpartition("/")[0].replace("/", ".")
            pending += filter(is_toolkit_module, find_imports(SOURCES[path], package))
    return sorted(paths)


def hash_source_files(*paths: str) -> str:
    """Return the SHA-256 of exactly the source files at `paths`, such as "experiments/images.py".

    Raises:
        LookupError: If one of `paths` is not a source file.
    """
    digest = hashlib.sha256()
    for path in sorted(paths):
        if path not in SOURCES:
            raise LookupError(f"The project has no source file {path!r}.")
        digest.update(hashlib.sha256(SOURCES[path]).digest())
    return digest.hexdigest()


def hash_modules(*modules: str) -> str:
    """Return the SHA-256 of the files that `find_source_files` gives for `modules`."""
    return hash_source_files(*find_source_files(*modules))


def check_source_unedited(*modules: str) -> None:
    """Raise ValueError if a file that `hash_modules` covers has changed since it was imported.

    After an edit, a long-lived process may be running either the old code or the new.
    """
    for path in find_source_files(*modules):
        if not (ROOT / path).is_file() or (ROOT / path).read_bytes() != SOURCES[path]:
            raise ValueError(f"{path} has changed since it was imported. Restart Python.")
