"""List and read the files in directories and zip archives."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from sarmtl.errors import UserError
from sarmtl.io import run_files
from sarmtl.io.manifest import MANIFEST_SUFFIX

MAX_FILE_BYTES = 256 << 20
MAX_ARCHIVE_BYTES = 256 << 30
MAX_ARCHIVE_FILES = 2_000_000
MAX_DIRECTORY_DEPTH = 100

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class File(NamedTuple):
    """A file on disk or in a zip archive.

    Attributes:
        location: The path on disk of the file, or of the archive that contains it.
        member: The file's name in that archive, or empty for a file on disk.
        parts: The path components below the root. An archive counts as a directory.
        size: The size in bytes.
        stamp: A value that changes whenever the content does: the modification time, and the
            status change time or an archive member's CRC.
    """

    location: str
    member: str
    parts: tuple[str, ...]
    size: int
    stamp: tuple[int, int]

    @classmethod
    def from_path(cls, path: "File | str | os.PathLike[str]") -> "File":
        """Return the file at `path`. A missing file raises an error only when it is read."""
        if isinstance(path, File):
            return path
        return _stat_file(os.fspath(path), Path(path).parts)

    @property
    def path(self) -> str:
        """The path on disk, followed by the member name for a file in an archive."""
        return f"{self.location}/{self.member}" if self.member else self.location

    @property
    def name(self) -> str:
        """The last path component."""
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        """The file extension in lower case, including the dot."""
        return os.path.splitext(self.name)[1].lower()

    def open(self) -> IO[bytes]:
        """Open the file as a binary stream, without a size limit."""
        if not self.size and not self.member and not os.path.isfile(self.location):
            raise UserError(f"{self.path}: is missing, or is a pipe or device instead of a file")
        if self.member:
            modification_time, _ = self.stamp
            return _open_archive(self.location, modification_time, os.getpid()).open(self.member)
        return open(self.location, "rb")

    def read(self, limit: int | None = None) -> bytes:
        """Return the whole content, or its first `limit` bytes.

        Raises:
            UserError: If the file is unreadable, or exceeds `MAX_FILE_BYTES` without a `limit`.
        """
        if limit is None and self.size > MAX_FILE_BYTES:
            raise UserError(f"{self.path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        try:
            with self.open() as stream:
                return stream.read(limit or self.size)
        except (OSError, *_ZIP_ERRORS) as error:
            raise UserError(f"{self.path}: cannot be read ({error})") from error


@lru_cache(maxsize=16)
def _open_archive(location: str, modification_time: int, process_id: int) -> zipfile.ZipFile:
    """Open the archive at `location`. The other arguments are only cache keys.

    Each process needs a separate handle, because forked workers would share a file position.
    """
    return zipfile.ZipFile(location)


def _is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file, or metadata from a file manager or editor."""
    name = name.lower()
    return (
        name.startswith(".")
        or name.endswith((".lnk", ":zone.identifier"))
        or name in {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
    )


def _walk_archive(location: str, parts: tuple[str, ...]) -> Iterator[File]:
    """Yield the files in a zip archive in name order, with `parts` as their path prefix."""
    try:
        modification_time = os.stat(location).st_mtime_ns
        members = _open_archive(location, modification_time, os.getpid()).infolist()
    except (OSError, *_ZIP_ERRORS) as error:
        raise UserError(f"{location}: damaged zip archive ({error}). Download it again.") from error
    total_bytes = sum(member.file_size for member in members)
    if len(members) > MAX_ARCHIVE_FILES or total_bytes > MAX_ARCHIVE_BYTES:
        raise UserError(
            f"{location}: contains more than {MAX_ARCHIVE_FILES:,} files or "
            f"{MAX_ARCHIVE_BYTES >> 30} GiB. Extract the files that you need."
        )
    for member in sorted(members, key=lambda member: member.filename):
        components = member.filename.replace("\\", "/").split("/")
        components = [name for name in components if name not in ("", ".", "..")]
        if components and not member.is_dir() and not any(map(_is_system_file, components)):
            stamp = (modification_time, member.CRC)
            yield File(location, member.filename, (*parts, *components), member.file_size, stamp)


def _stat_file(location: str, parts: tuple[str, ...]) -> File:
    """Return the `File` for a path on disk."""
    try:
        status = os.stat(location)
        return File(location, "", parts, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))
    except OSError:  # A broken link is listed, and raises an error only if it is read.
        return File(location, "", parts, 0, (0, 0))


def _find_generated_entries(names: set[str]) -> set[str]:
    """Return the names of sarmtl's outputs, detected by files that it always writes together."""
    generated: set[str] = set()
    if {run_files.CONFIG, run_files.LOG} <= names or {run_files.RESULTS, run_files.SPLIT} <= names:
        generated.update(run_files.RUN_FILES)
    if {run_files.PREDICTIONS, run_files.MASKS, run_files.OVERLAYS} <= names:
        generated.update(run_files.PREDICT_FILES)
    if {run_files.DETECTIONS, run_files.OVERLAYS} <= names:
        generated.update(run_files.DETECT_FILES)
    for name in names:
        if name.endswith(MANIFEST_SUFFIX):
            # The manifest of the report NAME is the hidden file `.NAME.sarmtl`.
            report_name = name[1:].removesuffix(MANIFEST_SUFFIX)
            generated |= {report_name, run_files.FORMAT_1_REPORTS, run_files.SWEEP_CONFIG}
        elif name.endswith(".html"):
            stem = name.removesuffix(".html")
            tables = {f"{stem}.{extension}" for extension in ("html", "tex", "md", "csv")}
            if tables <= names:
                suffixes = ("figures", "classes.tex", "classes.md", "classes.csv")
                generated |= tables | {f"{stem}_{suffix}" for suffix in suffixes}
    return generated


def _list_directory(location: str, depth: int, *, skip_generated: bool) -> list[str]:
    """Return the sorted entries of a directory `depth` levels below the root, except metadata."""
    if depth > MAX_DIRECTORY_DEPTH:
        top_directory = Path(location).parents[MAX_DIRECTORY_DEPTH - 1]
        raise UserError(
            f"{top_directory}: has directories nested more than {MAX_DIRECTORY_DEPTH} deep. "
            "Move it out of the data directory."
        )
    try:
        names = set(os.listdir(location))
    except OSError as error:
        raise UserError(f"{location}: cannot be listed ({error.strerror})") from error
    if skip_generated:
        names -= _find_generated_entries(names)
    return [name for name in sorted(names) if not _is_system_file(name)]


def walk_files(
    root: Path,
    excluded_directories: Iterable[Path] = (),
    on_error: Callable[[str], None] | None = None,
    *,
    is_dataset: bool = True,
) -> Iterator[File]:
    """Return an iterator over the files below `root`, in name order.

    Args:
        root: A directory, a zip archive or a single file.
        excluded_directories: The directories to skip.
        on_error: Receives the error message for each archive below `root` that cannot be opened.
            By default the error is raised.
        is_dataset: If true, zip archives are treated as directories, and sarmtl's outputs are
            skipped.

    Raises:
        UserError: If `root` does not exist or, during iteration, a directory cannot be listed.
    """

    def walk_path(location: str, parts: tuple[str, ...], skipped: frozenset[str]) -> Iterator[File]:
        if os.path.isdir(location):
            real_path = os.path.realpath(location)
            if real_path in skipped:  # An excluded directory, or a link to an ancestor.
                return
            skipped |= {real_path}
            for name in _list_directory(location, len(parts), skip_generated=is_dataset):
                yield from walk_path(os.path.join(location, name), (*parts, name), skipped)
        elif is_dataset and location.lower().endswith(".zip") and os.path.isfile(location):
            if parts:  # The archive counts as a directory that is named without the suffix.
                parts = (*parts[:-1], parts[-1][: -len(".zip")])
            try:
                yield from _walk_archive(location, parts)
            except UserError as error:
                if on_error is None or not parts:
                    raise
                on_error(str(error))
        else:
            yield _stat_file(location, parts or (os.path.basename(location),))

    if not root.exists():
        raise UserError(f"{root} does not exist. Check the path.")
    excluded_paths = set(map(os.path.realpath, excluded_directories)) - {os.path.realpath(root)}
    return walk_path(str(root), (), frozenset(excluded_paths))
