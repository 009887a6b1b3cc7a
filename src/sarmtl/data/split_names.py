"""Recognise directory names that denote the training, validation or test split."""

import re
from collections.abc import Sequence
from functools import lru_cache

# Matches names such as `Training_set` and `test_15_deg`. Group 1 is the split, and the optional
# group 2 is a depression in degrees.
SPLIT_NAME_PATTERN = re.compile(
    r"(?:.*[\W_])?(train|val|test)(?:ing|id|idation)?(?:[\W_]*(?:set|data|images?))?"
    r"(?:[\W_]*(\d\d)(?:[\W_]*deg\w*)?\W*)?",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return `train`, `val` or `test` if `name` is a spelling of that split, or else None."""
    match = SPLIT_NAME_PATTERN.fullmatch(name)
    return match[1].lower() if match else None


def find_split_directory(directories: Sequence[str]) -> tuple[int, str] | tuple[None, None]:
    """Find the directory that names the split among the path components `directories`.

    The deepest match that still has a class directory below it takes precedence. The split of
    `my_test/train/ship` is therefore `train`, and that of `test/train` is `test` (class `train`).

    Returns:
        The index in `directories` and the split name, or (None, None) if nothing matches.
    """
    matches = [
        (index, split_name)
        for index, directory in enumerate(directories)
        if (split_name := parse_split_name(directory))
    ]
    if not matches:
        return None, None
    non_leaf_matches = [(index, name) for index, name in matches if index < len(directories) - 1]
    return non_leaf_matches[-1] if non_leaf_matches else matches[-1]
