"""A counter-based random number generator whose output is independent of any library's version."""

import hashlib
import json
from collections.abc import Sequence


class Sha256Rng:
    """Draws each value from the sha256 of `key` and a counter."""

    def __init__(self, *key: str | int) -> None:
        self._key = json.dumps(key).encode()
        self._counter = 0

    def draw_below(self, bound: int) -> int:
        """Return an integer from 0 to `bound` - 1."""
        self._counter += 1
        return int.from_bytes(hashlib.sha256(b"%b %d" % (self._key, self._counter)).digest()) % bound

    def draw_between(self, minimum: int, maximum: int) -> int:
        """Return an integer from `minimum` to `maximum`, inclusive."""
        return minimum + self.draw_below(maximum - minimum + 1)

    def choose[T](self, choices: Sequence[T]) -> T:
        """Return one element of `choices`."""
        return choices[self.draw_below(len(choices))]

    def sample[T](self, choices: Sequence[T], count: int) -> list[T]:
        """Return `count` elements of `choices`, without replacement."""
        remaining = list(choices)
        return [remaining.pop(self.draw_below(len(remaining))) for _ in range(count)]
