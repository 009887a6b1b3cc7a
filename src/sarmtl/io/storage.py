"""Read and write output files. Writes are atomic, and replace a file only on request."""

import csv
import io
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, takewhile
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from sarmtl.errors import UserError, format_bullets

FORMAT_VERSION = 3

# A spreadsheet interprets a cell that starts with one of these characters as a formula or escape.
_FORMULA_PREFIX_PATTERN = re.compile(r"['=+\-@\t\r]")


def check_format_version(content: object, path: Path) -> None:
    """Raise UserError unless `content`, read from `path`, has a supported `format_version`."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by sarmtl.")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}. Upgrade sarmtl to open it.")


def check_paths_available(*paths: Path) -> None:
    """Raise UserError if any of `paths` exists, or if its directory is not writable.

    Commands call this before they start any computation.
    """
    if existing_paths := [str(path) for path in paths if os.path.lexists(path)]:
        raise UserError(
            "These paths already exist, and are never overwritten. Specify another output path, "
            "or move them:" + format_bullets(existing_paths)
        )
    for directory in {path.parent for path in paths}:
        check_writable(directory)


def check_writable(directory: Path) -> None:
    """Raise UserError unless `directory` or its nearest existing parent is a writable directory."""
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is not a writable directory. Specify another output path.")


@contextmanager
def write_atomically(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Args:
        path: The file to write.
        replace: If true, an existing file is replaced. Set it only if that file is known to be an
            earlier version of the same output.

    Raises:
        UserError: If `path` exists and `replace` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if not replace:
            check_paths_available(path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a hidden staging directory, and move its entries to `directory` if the block succeeds.

    A command that fails or is killed therefore leaves no file that blocks a retry.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(suffix=".partial", prefix=".", dir=directory) as staging_directory:
        yield Path(staging_directory)
        entries = list(Path(staging_directory).iterdir())
        check_paths_available(*(directory / entry.name for entry in entries))
        for entry in entries:
            entry.rename(directory / entry.name)


def strip_common_directory(paths: Sequence[PurePath]) -> list[PurePath]:
    """Return absolute `paths` relative to their common directory.

    A drive is treated as a directory, with its name reduced to word characters.
    """
    split_paths = [(re.sub(r"\W+", "_", path.anchor).strip("_"), *path.parts[1:]) for path in paths]
    names_by_level = zip(*(components[:-1] for components in split_paths), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, names_by_level)))
    return [PurePath(*components[common_depth:]) for components in split_paths]


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, with backslash escapes for the undecodable bytes of file names."""
    return text.encode(errors="backslashreplace")


def write_bytes(path: Path, data: bytes, *, replace: bool = False) -> None:
    """Write `data` to `path` atomically. See `write_atomically` for `replace`."""
    with write_atomically(path, replace=replace) as temporary_path:
        temporary_path.write_bytes(data)


def write_json(path: Path, content: dict[str, Any], *, replace: bool = False) -> None:
    """Write `content` and the current `format_version` to `path` atomically, as JSON."""
    text = json.dumps({**content, "format_version": FORMAT_VERSION}, indent=1) + "\n"
    write_bytes(path, encode_text(text), replace=replace)


def read_bytes(path: Path) -> bytes:
    """Return the content of a regular file. Other paths raise UserError, since pipes can block."""
    if not path.is_file():
        raise UserError(f"{path} is missing, or is not a file.")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    """Read a file from `write_json`, or raise UserError if it is damaged or unsupported."""
    try:
        content: dict[str, Any] = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    check_format_version(content, path)
    return content


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA_PREFIX_PATTERN.match(cell):
        return f"'{cell}"
    return cell


def generate_csv_lines(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[bytes]:
    """Yield `header` and `rows` as UTF-8 CSV lines.

    Text that a spreadsheet would interpret as a formula is prefixed with an apostrophe.
    """
    for row in chain([header], rows):
        line = io.StringIO()
        csv.writer(line).writerow([_escape_formula(cell) for cell in row])
        yield encode_text(line.getvalue())


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Iterable[object]], *, replace: bool = False
) -> None:
    """Write `header` and `rows` to `path` atomically, as CSV with formulas escaped."""
    with (
        write_atomically(path, replace=replace) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        file.writelines(generate_csv_lines(header, rows))


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read a file from `write_csv`, and return each row's unescaped cells by column name."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = ([cell.removeprefix("'") for cell in row] for row in csv.reader(file))
    return [dict(zip(header, row, strict=True)) for row in rows]
