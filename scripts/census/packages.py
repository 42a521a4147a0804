"""Reads the list of packages, and unpacks each with the libraries that it needs. Nothing is installed."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Package:
    """`source` is a name for apt, or the path of a .deb."""

    source: str
    runs: list[list[str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return Path(self.source).name.removesuffix(".deb")


def read_list(path: Path) -> list[Package]:
    packages: list[Package] = []
    for line in path.read_text().splitlines():
        if line.startswith(" "):
            packages[-1].runs.append(line.split())
        elif line and not line.startswith("#"):
            packages.append(Package(line))
    return packages


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


class Tree:
    """A folder that stands for `/`, in which packages are unpacked."""

    def __init__(self, work: Path) -> None:
        self.root, self.archives = work / "root", work / "archives"
        for folder in self.root, self.archives:
            folder.mkdir(parents=True, exist_ok=True)

    def download(self, name: str) -> Path:
        if not any(self.archives.glob(f"{name}_*.deb")):
            output_of("apt-get", "download", "--", name, cwd=self.archives)
        return max(self.archives.glob(f"{name}_*.deb"))

    def unpack(self, package: Package) -> tuple[str, list[Path]]:
        """Returns its version and its regular files."""
        archive = Path(package.source)
        if archive.suffix != ".deb":
            plan = output_of("apt-get", "-s", "--no-install-recommends", "install", "--", archive)
            for name in re.findall(r"^Inst (lib\S+)", plan, re.MULTILINE):
                output_of("dpkg-deb", "--extract", self.download(name), self.root)
            archive = self.download(package.source)
        names = output_of("dpkg-deb", "--vextract", archive, self.root).splitlines()
        # A file may have several names, and counts once.
        paths = [self.root / name for name in sorted(names, reverse=True)]
        files = {it.stat().st_ino: it for it in paths if it.is_file() and not it.is_symlink()}
        return output_of("dpkg-deb", "--field", archive, "Version").strip(), sorted(files.values())
