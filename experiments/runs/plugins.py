"""A user's method, named as FILE.py:CLASS, and the files on which its runs depend.

The dependencies are found statically: the user's modules in the file's import closure, and the
data files that are named by a setting, and by `input_files` or else by a string literal. Without
`input_files`, a run also records the files that the method opens, since it may compute a path.
"""

import ast
import importlib.util
import json
import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tadet import Method, train

from .. import source_hash
from ..filesystem import format_json, save_text, write_atomically
from ..methods.base import get_capabilities
from ..tabular.values import suggest_names
from .file_watching import WATCHERS, install_audit_hook

# The standard library, and the pseudo-files whose content changes from moment to moment.
SYSTEM_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("platstdlib"),
    "/proc",
    "/sys",
)
IMPORT_FUNCTIONS = ("__import__", "import_module")
OPENED_FILES_NAME = "opened_files.json"


@dataclass
class Dependencies:
    """What a method's file refers to, in the order of discovery."""

    user_modules: dict[str, Path] = field(default_factory=dict)
    toolkit_modules: list[str] = field(default_factory=list)
    data_files: list[Path] = field(default_factory=list)


def is_user_file(path: Path) -> bool:
    """Return whether `path` is an existing file that is neither a library's nor this project's."""
    if not os.path.isfile(path):  # Unlike `resolve`, it accepts any text.
        return False
    path = path.resolve()
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    if any(path.is_relative_to(Path(directory).resolve()) for directory in SYSTEM_DIRECTORIES):
        return False
    project_files = [*source_hash.SOURCES, "__init__.py"]  # The last is the installed package's.
    return all(path != source_hash.ROOT / name for name in project_files)


def find_user_module(name: str, directories: Sequence[Path]) -> Path | None:
    """Locate the module `name` without importing it, or return None if it is not the user's.

    `directories` are searched after `sys.path`, as a function may add one to it when it runs.
    """
    top_level, *submodules = name.split(".")
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top_level)
    if spec and spec.origin and not submodules:
        candidates = [Path(spec.origin)]
    else:
        roots = [directory / top_level for directory in directories]
        if spec:
            roots = [Path(location) for location in spec.submodule_search_locations or ()]
        stems = [root.joinpath(*submodules) for root in roots]
        candidates = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
    return next(filter(is_user_file, candidates), None)


def parse_references(path: Path, package: str) -> tuple[list[str], list[str]]:
    """Return the modules that the file `path` of `package` imports, and its string literals."""
    source = path.read_bytes()
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # An extension module, or one that cannot be imported.
        return [], []
    strings = {
        node: node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    names = list(source_hash.find_imports(source, package))
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORT_FUNCTIONS):
            for argument in strings.keys() & node.args[:1]:
                names += source_hash.list_name_prefixes(strings[argument])
    return names, list(strings.values())


def join_literals(directories: Sequence[Path], literals: Sequence[str]) -> list[Path]:
    """Return each of `literals` as a path relative to each of `directories`."""
    return [base / os.path.expanduser(literal) for base in directories for literal in literals]


def list_declared_files(directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the files in `names`, a method's `input_files`, with each directory expanded."""
    files = []
    for path in join_literals([directory], [names] if isinstance(names, str) else names):
        if not path.exists():
            raise FileNotFoundError(f"The method's input_files has {path}, which does not exist.")
        files += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return files


def find_dependencies(path: Path, input_files: Sequence[str] | None) -> Dependencies:
    """Traverse the import graph from the method's file `path`, breadth first."""
    importlib.invalidate_caches()
    dependencies = Dependencies()
    queue = [(path, "")]  # Each file, and the package against which its imports are resolved.
    while queue:
        file, package = queue.pop(0)
        names, literals = parse_references(file, package)
        directories = [file.parent, Path.cwd()]
        directories += filter(os.path.isdir, join_literals(directories, literals))
        dependencies.data_files += filter(is_user_file, join_literals(directories, literals))
        for name in names:
            if source_hash.is_toolkit_module(name):
                dependencies.toolkit_modules.append(name)
            module = find_user_module(name, directories)
            if module and name not in dependencies.user_modules:
                dependencies.user_modules[name] = module
                is_package = module.stem == "__init__"
                queue.append((module, name if is_package else name.rpartition(".")[0]))
    if input_files is not None:
        dependencies.data_files = list_declared_files(path.parent, input_files)
    dependencies.data_files = list(dict.fromkeys(map(Path.resolve, dependencies.data_files)))
    return dependencies


class MethodPlugin:
    """A user's method class, with the hashes that its files had when it was loaded."""

    def __init__(self, path: Path, class_name: str) -> None:
        self.path = path
        self.class_name = class_name
        self.file_hashes: dict[Path, str] = {}
        self.source_hash = self.get_file_hash(path)
        self.preloaded_modules = set(sys.modules)
        self.opened_files: set[Path] = set()
        self.source_names = {str(path)}  # As stack frames name the method's source files.
        install_audit_hook()
        WATCHERS.add(self)
        self.method_class = train.find_method(f"{path}:{class_name}")
        self.input_files = get_capabilities(self.method_class).input_files
        # Found after the file has run, since it may extend `sys.path`.
        self.dependencies = find_dependencies(path, self.input_files)
        self.source_names.update(map(str, self.dependencies.user_modules.values()))
        self.hash_dependencies({})

    def record_opened_file(self, path: Path) -> None:
        """Hash a file that the method's code is opening, if it is the user's."""
        if path not in self.opened_files and is_user_file(path):
            self.opened_files.add(path)  # First, since hashing opens it again.
            self.get_file_hash(path)

    def read_opened_files(self, directory: Path) -> dict[Path, str]:
        """Return the hash of each file that the method opened for the run in `directory`."""
        path = directory / OPENED_FILES_NAME
        hashes = json.loads(path.read_bytes()) if path.exists() else {}
        return {self.path.parent / name: file_hash for name, file_hash in hashes.items()}

    def save_opened_files(self, directory: Path) -> None:
        """Add to `read_opened_files` those that still exist, unless there are `input_files`."""
        if self.input_files is not None:
            return
        hashes = {path: self.get_file_hash(path) for path in self.opened_files if path.exists()}
        hashes |= self.read_opened_files(directory)
        prefix = os.path.join(self.path.parent, "")  # Removed, so that a project can move.
        record = {str(path).removeprefix(prefix): hashes[path] for path in sorted(hashes)}
        write_atomically(directory / OPENED_FILES_NAME, save_text, format_json(record))

    def hash_changed_inputs(self, directory: Path) -> list[str]:
        """Return the present hashes of `read_opened_files` if any has changed, or else none."""
        recorded = self.read_opened_files(directory)
        hashes = [self.get_file_hash(path) for path in recorded]
        return [] if hashes == list(recorded.values()) else hashes

    def get_file_hash(self, path: Path) -> str:
        """Return the hash that `path` had when it was first requested, so that a key is stable."""
        if path not in self.file_hashes:
            self.file_hashes[path] = source_hash.hash_file(path)
        return self.file_hashes[path]

    def list_data_files(self, settings: Mapping[str, Any]) -> list[Path]:
        """Return the data files that the method's source names, and then those in `settings`."""
        values = [value for value in settings.values() if isinstance(value, str)]
        setting_paths = join_literals([Path.cwd(), self.path.parent], values)
        setting_files = filter(self.get_file_hash, setting_paths)
        return list(dict.fromkeys([*self.dependencies.data_files, *setting_files]))

    def list_files(self, settings: Mapping[str, Any]) -> list[Path]:
        """Return every file other than the method's own on which a run with `settings` depends."""
        return [*self.dependencies.user_modules.values(), *self.list_data_files(settings)]

    def hash_dependencies(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the hashes of `list_files`. They omit the paths, so that a project can move."""
        return [self.get_file_hash(path) for path in self.list_files(settings)]

    def is_edited(self, path: Path) -> bool:
        """Return whether `path` has changed since it was first hashed."""
        return source_hash.hash_file(path) != self.get_file_hash(path)

    def is_outdated(self) -> bool:
        """Return whether loading the method again could give another class or another key."""
        if any(map(self.is_edited, self.file_hashes)):
            return True
        return find_dependencies(self.path, self.input_files) != self.dependencies

    def unload_modules(self) -> None:
        """Remove the modules that it imported, or that were edited, so that they load again."""
        for name, path in self.dependencies.user_modules.items():
            if name not in self.preloaded_modules or self.is_edited(path):
                sys.modules.pop(name, None)
                parent, _, child = name.rpartition(".")
                if parent in sys.modules:  # `from parent import child` would find the attribute.
                    vars(sys.modules[parent]).pop(child, None)

    def check_files_unedited(self, settings: Mapping[str, Any]) -> None:
        """Raise ValueError if a file that training may still read differs from the run's key."""
        modules = self.dependencies.user_modules
        lazy_modules = [path for name, path in modules.items() if name not in sys.modules]
        for path in filter(self.is_edited, [*lazy_modules, *self.list_data_files(settings)]):
            raise ValueError(
                f"{path} has changed since {self.class_name} was loaded. Run the command again. "
                "If the method writes that file, list only those that it reads in its input_files."
            )


LOADED_PLUGINS: dict[tuple[Path, str], MethodPlugin] = {}


def load_plugin(name: str) -> MethodPlugin | None:
    """Return the current version of the --method `name`, or None if it is not FILE.py:CLASS."""
    file, _, class_name = name.rpartition(":")
    if not file.endswith(".py"):
        return None
    # Every plugin is checked, since the requested one may share a module with another.
    for key, plugin in list(LOADED_PLUGINS.items()):
        if plugin.is_outdated():
            del LOADED_PLUGINS[key]
            plugin.unload_modules()
    key = (Path(file).expanduser().resolve(), class_name)
    if key not in LOADED_PLUGINS:
        LOADED_PLUGINS[key] = MethodPlugin(*key)
    return LOADED_PLUGINS[key]


def find_method(name: str, methods: Mapping[str, type[Method]]) -> type[Method]:
    """Return the class that the --method `name` specifies: one of `methods`, or FILE.py:CLASS."""
    plugin = load_plugin(name)
    if plugin:
        return plugin.method_class
    if name not in methods:
        raise ValueError(
            f"--method {name} is unknown. {suggest_names(name, methods)} "
            "Specify your own as FILE.py:CLASS."
        )
    return methods[name]
