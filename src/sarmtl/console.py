"""Configuration of standard output for the commands."""

import io
import sys


def escape_unencodable_output() -> None:
    """Make standard output escape characters that its encoding lacks, instead of raising."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
