"""Memory that several domains and the host share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sfi import _native


class Region(_native.Region):
    """At least `size` bytes of zeros, at the same offset in each domain that is given them.

    `region.offset + index` serves as a pointer in all of those domains.
    """

    def view(self) -> memoryview:
        """Return the bytes with no copy, read-only. Domains on other threads may be changing them."""
        return self._view(False)

    @contextmanager
    def lock(self) -> Iterator[memoryview]:
        """Keep other threads out of the domains that can write the region, and give a writable view.

        Nothing made from the view, such as a numpy array, may be written to after the block.
        """
        view, turn = self._view(True), self._lock()
        try:
            yield view
        finally:
            with suppress(BufferError):
                view.release()
            turn.release()
