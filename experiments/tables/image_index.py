"""Lists the images under a directory or in a zip archive, and resolves file names to them."""

import hashlib
import os
import posixpath
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

from tadet import data

from ..console import format_truncated_list
from ..images import ImageFile
from ..tabular.column_roles import choose_file_column
from ..tabular.path_matching import are_in_different_splits, get_stem, match_paths, normalize_path
from ..tabular.table import Table
from ..tabular.values import DIRECTORY_SPLIT_CODES, is_image_name

ZIP_UTF8_FLAG = 0x800


class ImageEntry(NamedTuple):
    """One image in an `ImageIndex`."""

    path: str  # Relative to the root, as if each archive were a directory.
    file: ImageFile


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS writes UTF-8 without the flag, so zipfile assumes CP437."""
    if not member.flag_bits & ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode("utf-8")
    return member.filename


class ImageIndex:
    """The images under the directory `root`, including those in archives; or in the archive `root`.

    Attributes:
        root: The directory or zip archive.
        errors: A message for each directory, archive or link that could not be listed so far.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.errors: list[str] = []

    # ---- Listing ----
    @cached_property
    def entries(self) -> list[ImageEntry]:
        """The result of `iterate_entries`."""
        return list(self.iterate_entries())

    def iterate_entries(self) -> Iterator[ImageEntry]:
        """Yield every image that is not hidden, with each directory sorted by name."""
        if self.root.is_file():
            return self._walk_archive(str(self.root), "")
        return self._walk_directory(str(self.root), "", [])

    def _walk_directory(self, path: str, prefix: str, ancestors: list[str]) -> Iterator[ImageEntry]:
        """Yield the images under `path`. `ancestors` are the real paths of its parents."""
        real_path = os.path.realpath(path)
        if real_path in ancestors:  # A symbolic link forms a cycle.
            return
        try:
            children = sorted(os.scandir(path), key=lambda child: child.name)
        except OSError as error:
            self.errors.append(f"{path} cannot be read: {error.strerror}.")
            return
        for child in children:
            if not child.name.startswith("."):
                yield from self._walk_child(child, prefix + child.name, [*ancestors, real_path])

    def _walk_child(
        self, child: os.DirEntry[str], relative_path: str, ancestors: list[str]
    ) -> Iterator[ImageEntry]:
        """Yield the images at or in one directory entry."""
        is_archive = child.name.lower().endswith(".zip")
        is_dangling = child.is_symlink() and not os.path.exists(child.path)
        if not is_dangling and child.is_dir():
            yield from self._walk_directory(child.path, f"{relative_path}/", ancestors)
        elif is_dangling or not child.is_file():
            if is_archive or is_image_name(child.name):
                self.errors.append(f"{child.path} cannot be read: it is not a regular file.")
        elif is_archive:
            yield from self._walk_archive(child.path, f"{relative_path[: -len('.zip')]}/")
        elif is_image_name(child.name):
            yield ImageEntry(relative_path, ImageFile(child.path))

    def _walk_archive(self, path: str, prefix: str) -> Iterator[ImageEntry]:
        """Yield the images in the zip archive `path`."""
        try:
            archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile, OSError, ValueError, NotImplementedError:
            cause = "is not a complete zip file, so its download failed"
            self.errors.append(f"{path} {cause}. Download it again.")
            return
        for member in archive.infolist():
            name = _decode_member_name(member)
            if is_image_name(name) and not posixpath.basename(name).startswith("."):
                image_file = ImageFile(f"{path}/{name}", archive, member.filename)
                yield ImageEntry(prefix + name, image_file)

    # ---- Resolving names ----
    def find_file_column(self, table: Table) -> int:
        """Return the column of `table` that names these images.

        Raises:
            FileNotFoundError: If there is no such column.
        """
        first_row = table.frame.row(0)
        column = table.file_column if sum(map(is_image_name, first_row)) == 1 else None
        if column is not None and self._find_literal_path(first_row[column]):
            return column
        column = choose_file_column(table, (entry.path for entry in self.entries))
        if column is None:
            message = f"no column names any of the {len(self.entries)} images in {self.root}"
            raise self._make_not_found_error(f"{table.source}: {message}.")
        return column

    def find_files(self, names: list[str]) -> list[ImageFile | None]:
        """Return the image for each of `names`, or None if there is none.

        Raises:
            ValueError: If a name matches two images equally well.
        """
        literal_files = [self._find_literal_path(name) for name in names]
        if all(literal_files):  # No match can be better, so the directory is not listed.
            return literal_files

        file_by_name = {}
        for name, image_file in zip(names, literal_files, strict=True):
            may_be_unlisted = os.path.isabs(name) or name.startswith(".") or "/." in name
            if image_file and may_be_unlisted:
                file_by_name[name] = image_file
        remaining_names = [name for name in dict.fromkeys(names) if name not in file_by_name]
        paths = [entry.path for entry in self.entries]
        try:
            matches = match_paths(remaining_names, paths, self._get_priority)
        except ValueError as error:
            hint = "Choose with --images, or remove one."
            raise ValueError(f"In {self.root}, {error} {hint}") from None
        prefix = f"{self.root.stem}/" if self.root.stem.lower() in DIRECTORY_SPLIT_CODES else ""
        for name, index in zip(remaining_names, matches.tolist(), strict=True):
            if index >= 0 and not are_in_different_splits(
                normalize_path(name), prefix + paths[index]
            ):
                file_by_name[name] = self.entries[index].file
        return [file_by_name.get(name) for name in names]

    def check_files_exist(self, names: Sequence[str], files: Sequence[ImageFile | None]) -> None:
        """Raise FileNotFoundError if any of `files`, the matches for `names`, is None."""
        missing_names = sorted(name for name, file in zip(names, files, strict=True) if not file)
        if not missing_names:
            return
        examples = format_truncated_list([name or "(a blank field)" for name in missing_names], 3)
        count = f"{len(missing_names)} of {len(names)}"
        message = f"{count} images are missing from {self.root}: {examples}."
        stem = get_stem(normalize_path(missing_names[0]))
        similar_paths = [entry.file.path for entry in self.entries if get_stem(entry.path) == stem]
        if similar_paths:
            message += f" {similar_paths[0]} is treated as a different image."
        raise self._make_not_found_error(message)

    def require_files(self, names: list[str]) -> list[ImageFile]:
        """Return the image for each of `names`, or raise FileNotFoundError."""
        files = self.find_files(names)
        self.check_files_exist(names, files)
        return [file for file in files if file]

    def _find_literal_path(self, name: str) -> ImageFile | None:
        """Return the image at exactly the path `name`, relative to the root, if there is one."""
        path = os.path.join(self.root, name)
        if not (is_image_name(name) and os.path.isfile(path)):
            return None
        return ImageFile(path if ".." in path else os.path.normpath(path))

    def _get_priority(self, index: int, prefix: str) -> tuple[bool, bool]:
        """Prefer CelebA's image directory, and then an extracted file to an archived one."""
        return prefix.endswith(f"{data.IMAGE_DIRECTORY}/"), self.entries[index].file.archive is None

    def _make_not_found_error(self, message: str) -> FileNotFoundError:
        """Return an error with `message` and its most likely cause."""
        cause = self.errors[0] if self.errors else "Pass their directory as --images."
        return FileNotFoundError(f"{message} {cause}")


def compute_short_checksum(opener: Callable[[], IO[bytes]]) -> int:
    """Return a file's checksum, as stored in `Split.checksums` and a model's `trained_on`."""
    with opener() as file:
        return int.from_bytes(hashlib.sha256(file.read()).digest()[:8], "little", signed=True)
