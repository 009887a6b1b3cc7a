"""Results that the jobs of a sweep share, because they run in one process on the same files."""

from collections.abc import Callable
from typing import Any


class SharedResults:
    """A cache of the most recent result of each computation. It is off outside a sweep."""

    def __init__(self) -> None:
        """Start disabled."""
        self._sweep_id: object = None
        self._entries: dict[str, tuple[object, object, Any]] = {}

    def set_sweep(self, sweep_id: object) -> None:
        """Share results while `sweep_id` stays the same. None disables and empties the cache."""
        if sweep_id != self._sweep_id:
            self._entries.clear()
        self._sweep_id = sweep_id

    def get_or_compute[Result](
        self, name: str, compute: Callable[[], Result], key: object, source: object = None
    ) -> Result:
        """Return the result of `compute`, which callers must not modify.

        Args:
            name: Identifies the computation. Only its most recent result is kept.
            compute: Computes the result.
            key: The inputs of `compute` that are compared by value.
            source: A large input, which is compared by identity.
        """
        if self._sweep_id is None:
            return compute()
        entry = self._entries.pop(name, None)
        if not (entry and entry[0] == key and entry[1] is source):
            entry = None  # This frees the previous result before the next is computed.
            entry = key, source, compute()
        self._entries[name] = entry
        return entry[2]


SHARED_RESULTS = SharedResults()
