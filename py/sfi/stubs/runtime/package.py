"""What a package that `sfi.package` wrote calls as it is imported."""

import hashlib
import re
from importlib.resources import files
from typing import Literal

from sfi._native import Module, __version__

FORMAT = 1
"""Of a package. `require_format` must keep its name and parameters in every format."""


def _release(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)[:3]]


def require_format(package: str, format: int, written_by: str) -> None:
    """A later release may use more of the runtime, with no change of format."""
    if format != FORMAT:
        problem = f"has format {format}, and this is sfi {__version__}, which reads format {FORMAT}"
    elif _release(written_by) > _release(__version__):
        problem = f"is newer than this sfi, which is {__version__}"
    else:
        return
    raise ImportError(
        f"the package {package} {problem}. Install sfi-runtime {written_by}, which wrote it,"
        f" or run the sfi-package of {__version__}",
        name=package,
    )


def open_module(package: str, name: str, sha256: str, protect: Literal["all", "writes"]) -> Module:
    """Stubs with another build's module would pass wrong arguments, so the digest must agree."""
    file = files(package) / name
    try:
        content = file.read_bytes()
    except OSError as error:
        reason = f"the package {package} needs its file {name}, which cannot be read: {error}"
        raise ImportError(reason, name=package) from None
    if hashlib.sha256(content).hexdigest() != sha256:
        reason = (
            f"{file} is not the module that its stubs were made for. Copy the whole package again"
        )
        raise ImportError(reason, name=package)
    return Module.from_bytes(package, content, protect=protect)
