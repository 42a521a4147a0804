"""Time limits are elapsed time, so a machine that stalls can use one up on work that takes none."""

import contextlib

import sfi

ATTEMPTS = 10


def in_time(work, *arguments, **options):
    """The result of something that has a time limit, and should be done well within it."""
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(sfi.Timeout):
            return work(*arguments, **options)
    return work(*arguments, **options)


def timeouts(make, call):
    """The errors of an endless call, made again and again: a stall can end any one of them too soon."""
    for _ in range(ATTEMPTS):
        domain = in_time(make)
        try:
            call(domain)
        except sfi.Timeout as error:
            yield error
