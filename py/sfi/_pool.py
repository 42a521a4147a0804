"""A domain for each module and origin."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sfi import _native
from sfi._domain import Domain, native_options

if TYPE_CHECKING:
    from typing_extensions import Self


def _as_bytes(origin: str | bytes) -> bytes:
    return origin.encode(errors="surrogatepass") if isinstance(origin, str) else origin


class Pool(_native.Pool):
    """Keeps up to `limit` domains, each made with these options of `Domain`.

    At the limit, a new key takes the place of the one that has been idle longest. In an `exclusive`
    pool no two leases share a domain, so a key may have several.
    """

    def __new__(cls, limit: int, *, exclusive: bool = False, **options: Any) -> Self:
        return super().__new__(cls, limit, exclusive, native_options(**options))

    @contextmanager
    def get(self, module: _native.Module, origin: str | bytes) -> Iterator[Domain]:
        """Lease the key's domain: as it was left, or reset if it had stopped or been another key's.

        A domain is given to another key only when nothing from this block refers to it any more.
        """
        lease = self._get(module, _as_bytes(origin))
        try:
            yield Domain._leased(lease)
        finally:
            lease.release()

    def evict(self, module: _native.Module, origin: str | bytes) -> bool:
        """Close the key's domain, and say whether it had one with no lease."""
        return self._evict(module, _as_bytes(origin))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
