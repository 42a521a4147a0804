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

    At the limit, a new key takes the place of the one that has been idle longest.
    """

    _options: dict[str, Any]
    _tenants: dict[int, tuple[bytes, dict[Any, Any], dict[Any, Any]]]
    """By a domain's base: its origin, and the targets and wrappers that outlast a lease."""

    def __new__(cls, limit: int, **options: Any) -> Self:
        pool = super().__new__(cls, limit, native_options(**options))
        pool._options = {**options, "imports": dict(options.get("imports") or {})}
        pool._tenants = {}
        return pool

    @contextmanager
    def get(self, module: _native.Module, origin: str | bytes) -> Iterator[Domain]:
        """Lease the key's domain: as it was left, or reset if it had stopped or been another key's.

        A domain is given to another key only when nothing from this block refers to it any more.
        """
        key = _as_bytes(origin)
        lease = self._get(module, key)
        try:
            yield self._as_left(Domain._leased(lease), key)
        finally:
            lease.release()

    def _as_left(self, domain: Domain, origin: bytes) -> Domain:
        tenant = self._tenants.get(domain.base)
        if tenant is None or tenant[0] != origin:
            tenant = self._tenants[domain.base] = origin, {}, {}
        _, domain._targets, domain._wrappers = tenant
        return domain

    def evict(self, module: _native.Module, origin: str | bytes) -> bool:
        """Close the key's domain, and say whether it had one with no lease."""
        return self._evict(module, _as_bytes(origin))

    def close(self) -> None:
        """Free each domain, as soon as nothing refers to it."""
        super().close()
        self._tenants.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
