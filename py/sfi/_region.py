"""Memory that several domains and the host share."""

from sfi import _native


class Region(_native.Region):
    """At least `size` bytes of zeros, at the same offset in each domain that is given them.

    `region.offset + index` serves as a pointer in all of those domains.
    """
