"""Regenerate reports without ever replacing a file that a user wrote or edited."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sarmtl.errors import UserError
from sarmtl.io.storage import (
    check_paths_available,
    check_writable,
    read_json,
    write_bytes,
    write_json,
)

MANIFEST_SUFFIX = ".sarmtl"


def _compute_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


class Manifest:
    """The hashes of a group of generated files, stored in a hidden file beside the main one."""

    def __init__(self, main_file: Path) -> None:
        """Load the stored hashes, if there is a valid manifest.

        Args:
            main_file: The file that names the group. The others are in or below its directory.
        """
        self.main_file = main_file
        self.directory = main_file.parent
        self.path = main_file.with_name(f".{main_file.name}{MANIFEST_SUFFIX}")
        self._hashes: dict[str, list[str]] = {}  # The keys are paths relative to `directory`.
        with suppress(UserError, KeyError, TypeError, ValueError):
            self._hashes = dict(read_json(self.path)["files"])

    def _get_key(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    def _is_unedited(self, path: Path) -> bool:
        hashes = self._hashes.get(self._get_key(path), [])
        return path.is_file() and _compute_hash(path.read_bytes()) in hashes

    def check_writable(self, paths: Iterable[Path] = ()) -> None:
        """Raise UserError unless the main file and each of `paths` is absent or unedited."""
        paths = dict.fromkeys([self.main_file, *paths])
        check_paths_available(*(path for path in paths if not self._is_unedited(path)))
        check_writable(self.directory)

    def write_files(self, contents: Mapping[Path, bytes]) -> None:
        """Write `contents`, and delete the group's unedited figures that are not among them."""
        self.check_writable(contents)
        for key in self._hashes:
            path = self.directory / key
            # Figures are exactly one directory below `directory`. Absolute paths, hidden
            # directories and `..` are excluded.
            is_figure = key.count("/") == 1 and key[0] not in "./"
            if is_figure and path not in contents and self._is_unedited(path):
                path.unlink()
        # The manifest is written first and keeps the old hashes, in case of an interruption.
        for path, data in contents.items():
            old_hashes = [_compute_hash(path.read_bytes())] if path.exists() else []
            self._hashes[self._get_key(path)] = [*old_hashes, _compute_hash(data)]
        write_json(self.path, {"files": self._hashes}, replace=True)
        for path, data in contents.items():
            write_bytes(path, data, replace=True)
