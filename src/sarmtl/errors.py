"""The exception that entry points print without a traceback, and message formatting."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class UserError(Exception):
    """Invalid data or settings. The message names the cause and the remedy."""


@contextmanager
def convert_to_user_error(path: str | None) -> Iterator[None]:
    """Convert any exception to a UserError that names the file `path`, or an array if None.

    Decoders raise many exception types on corrupt input.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path or 'An array'}: {error}") from error


def format_bullets(items: Iterable[str], max_items: int = 10) -> str:
    """Format the first `max_items` items as an indented list to append to a message."""
    lines = list(items)
    if len(lines) > max_items:
        lines[max_items:] = [f"and {len(lines) - max_items} more"]
    return "".join(f"\n  - {line}" for line in lines)


def format_validation_error(error: "ValidationError") -> str:
    """Format a pydantic validation error as a list with one line per invalid field."""
    lines = []
    for details in error.errors():
        field_name = ".".join(map(str, details["loc"]))
        line = f"{field_name}: {details['msg']}".lstrip(": ").replace("Value error, ", "")
        if not isinstance(details["input"], dict):
            line += f" (got {reprlib.repr(details['input'])})"
        lines.append(line)
    return format_bullets(lines)
