"""The C libraries of other Debian releases, which `scripts/unpack_glibc.sh` puts under build/."""

from dataclasses import dataclass

from support.tools import BUILD


@dataclass(frozen=True)
class Glibc:
    codename: str
    version: str

    def __str__(self):
        return f"glibc{self.version}"

    @property
    def compilers(self):
        return BUILD / "glibc" / self.codename / "compilers"


NEW = Glibc("trixie", "2.41")
# Its threads are in a library of their own.
OLD = Glibc("bullseye", "2.31")
OTHER_GLIBCS = [NEW, OLD]
