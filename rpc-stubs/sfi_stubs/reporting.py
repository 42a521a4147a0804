"""How the commands end when their input is bad."""

import sys
from collections.abc import Callable

from sfi import Error
from sfi._tools import describe, printable
from sfi.stubs.readers.cxx import CxxError


def say(command: str, message: object) -> None:
    print(*map(printable, f"{command}: {message}".split("\n")), sep="\n", file=sys.stderr)


def status_of(command: str, work: Callable[[], int]) -> int:
    """The status that `work` gives, or 1 once its error has been reported."""
    try:
        return work()
    except RecursionError:
        say(command, "the declarations nest too deeply")
    except CxxError as error:
        say(command, f"{printable(error.args[0])}\n{error.advice}")
    except OSError as error:
        say(command, printable(describe(error)))
    except Error as error:
        say(command, error)
    return 1
