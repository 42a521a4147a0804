"""A module's inputs as a bill of materials in CycloneDX 1.6.

Scanners match packages, so each is a component with its files inside it. There is no date or
serial number, so that one module always gives the same text.
"""

import hashlib
from typing import Any
from urllib.parse import quote

from sfi import __version__
from sfi.inspect.inventory import Input, Package, by_package

Json = dict[str, Any]

TYPES = {"archive": "library", "shared-object": "library", "executable": "application"}


def _escape(word: str) -> str:
    return quote(word, safe=":")


def package_url(package: Package) -> str:
    version, epoch = package.version, ""
    if package.format == "rpm":
        epoch, _, version = version.rpartition(":")
    qualifiers = {
        "arch": package.architecture,
        "distro": "-".join(filter(None, (package.distribution, package.release))),
        "epoch": epoch,
        "upstream": package.source,
    }
    # "linux" is what os-release means by no ID.
    vendor = package.distribution.lower() or "linux"
    url = f"pkg:{package.format}/{_escape(vendor)}/{_escape(package.name)}@{_escape(version)}"
    query = "&".join(f"{key}={_escape(value)}" for key, value in qualifiers.items() if value)
    return f"{url}?{query}".removesuffix("?")


def _file(file: Input) -> Json:
    component: Json = {
        "type": "file" if file.package else TYPES.get(file.kind, "file"),
        "name": file.name,
    }
    if file.of_members:
        component["properties"] = [{"name": "sfi:blake3-of-members", "value": file.blake3}]
    else:
        component["hashes"] = [{"alg": "BLAKE3", "content": file.blake3}]
    if file.path:
        component["evidence"] = {"occurrences": [{"location": file.path}]}
    if file.build_id:
        component["properties"] = [{"name": "sfi:build-id", "value": file.build_id}]
    return component


def _numbered(components: list[Json], prefix: str) -> list[Json]:
    return [{"bom-ref": f"{prefix}{number}", **each} for number, each in enumerate(components, 1)]


def bill_of_materials(name: str, content: bytes, is_program: bool, inputs: list[Input]) -> Json:
    components: list[Json] = []
    for package, files in by_package(inputs).items():
        if package is None:
            components += map(_file, files)
            continue
        components.append(
            {
                "type": "library",
                "name": package.name,
                "version": package.version,
                "purl": package_url(package),
                "components": _numbered([*map(_file, files)], f"input-{len(components) + 1}."),
            }
        )
    components = _numbered(components, "input-")
    module = {
        "bom-ref": "module",
        "type": "application" if is_program else "library",
        "name": name,
        "hashes": [{"alg": "SHA-256", "content": hashlib.sha256(content).hexdigest()}],
    }
    tool = {"type": "application", "name": "sfi-inspect", "version": __version__}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"tools": {"components": [tool]}, "component": module},
        "components": components,
        "dependencies": [{"ref": "module", "dependsOn": [each["bom-ref"] for each in components]}],
    }
