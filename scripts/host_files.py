"""Installs what a host's build needs, apart from the compiled loader: `host_files.py PREFIX`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

# Each pattern's files go to that folder, with the version filled in.
FILES = {
    "loader/include/*": "include",
    "integrations/pkgconfig/*": "lib/pkgconfig",
    "integrations/cmake/*": "lib/cmake/sfi",
    "integrations/make/*": "share/sfi",
}
# With all the crates of this workspace that they need.
CRATES = ["sfi-build", "sfi-loader", "sfi-tainted"]


def workspace() -> Any:
    query = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    return json.loads(subprocess.check_output(query, cwd=ROOT))


def manifest(package: dict[str, Any]) -> str:
    """One that inherits nothing, so that the crate can be copied into any workspace."""
    lines = ["[package]"]
    for key in ("name", "version", "description", "edition", "rust_version"):
        lines.append(f"{key.replace('_', '-')} = {json.dumps(package[key])}")
    lines += [
        "publish = false",
        "",
        "[lib]",
        "test = false",
        "doctest = false",
        "",
        "[dependencies]",
    ]
    for needed in package["dependencies"]:
        if needed["kind"] is None:
            name = needed["name"]
            fields = {"path": f"../{name}"} if "path" in needed else {"version": needed["req"]}
            fields["default-features"] = needed["uses_default_features"]
            fields["features"] = needed["features"]
            fields["optional"] = needed["optional"]
            table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in fields.items())
            lines.append(f"{name} = {{ {table} }}")
    lines += ["", "[features]"]
    lines += [f"{name} = {json.dumps(parts)}" for name, parts in package["features"].items()]
    return "\n".join([*lines, ""])


def with_dependencies(name: str, packages: dict[str, Any]) -> set[str]:
    needed = packages[name]["dependencies"]
    own = [each["name"] for each in needed if each["kind"] is None and "path" in each]
    return {name}.union(*(with_dependencies(each, packages) for each in own))


def copy_crate(package: dict[str, Any], folder: Path) -> None:
    sources = Path(package["manifest_path"]).with_name("src")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(sources, folder / "src", ignore=shutil.ignore_patterns("bin"))
    (folder / "Cargo.toml").write_text(manifest(package))
    # A source may include a file from outside its crate.
    for source in sources.rglob("*.rs"):
        for name in re.findall(r'include_str!\("(\.\./[^"]+)"\)', source.read_text("utf-8")):
            copy = (folder / "src" / source.parent.relative_to(sources) / name).resolve()
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source.parent / name, copy)


def install(prefix: Path) -> None:
    packages = {each["name"]: each for each in workspace()["packages"]}
    version = packages["sfi-loader"]["version"].encode()
    for pattern, folder in FILES.items():
        (prefix / folder).mkdir(parents=True, exist_ok=True)
        for source in ROOT.glob(pattern):
            content = source.read_bytes().replace(b"@VERSION@", version)
            (prefix / folder / source.name).write_bytes(content)
    for name in {name for root in CRATES for name in with_dependencies(root, packages)}:
        copy_crate(packages[name], prefix / "share/sfi/crates" / name)


if __name__ == "__main__":
    install(Path(sys.argv[1]))
