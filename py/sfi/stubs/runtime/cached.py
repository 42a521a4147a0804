"""`functools.cached_property`, less the lock that it has before Python 3.12.

The child of a fork could find that lock held, for every instance of the class.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, make: Callable[[Any], Any]) -> None:
            self._make, self.__doc__ = make, make.__doc__

        def __set_name__(self, _: type, name: str) -> None:
            self._name = name

        def __get__(self, instance: object, _: object = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._name, self._make(instance))
