"""What the tools that are written in Python share."""

import shutil
import sysconfig


def tool(name: str) -> str:
    """One that was installed with this package comes before any on PATH."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name) or name


def printable(text: str) -> str:
    """Names come from files, and must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
