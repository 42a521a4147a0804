import shutil
from types import SimpleNamespace

import pytest
from stub_tools import HERE, generate

from support import compile_file, link_module, run


@pytest.fixture(scope="session")
def kit(tmp_path_factory):
    """The library that most of these tests call, with no glue."""
    folder, source = tmp_path_factory.mktemp("kit"), HERE / "library"
    compiled = compile_file(source / "kit.c", folder / "kit.o", "-O1", "-g")
    names = run("nm", "--extern-only", "--defined-only", "--format=just-symbols", compiled).stdout
    exports = [f"--export={name}" for name in names.split()]
    module = link_module(folder / "kit.sfi", compiled, "--import=host_scale", *exports)
    return SimpleNamespace(
        object=compiled, module=module, header=source / "kit.h", rules=source / "kit.toml"
    )


@pytest.fixture
def kit_stubs(kit, tmp_path):
    """Puts the module and its stubs for a language in `tmp_path`."""

    def make(language, *options):
        module = shutil.copy(kit.module, tmp_path / "kit.sfi")
        return generate(
            module, language, "--header", kit.header, "--marshalling", kit.rules, *options
        )

    return make


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two versions of a server, and a client that imports its functions and `extra`."""
    folder, source = tmp_path_factory.mktemp("pair"), HERE / "library"
    servers = [
        compile_file(source / "store.c", folder / f"{name}.o", "-O2", f"-DVERSION={version}")
        for version, name in enumerate(["store", "newer"], 1)
    ]
    client = compile_file(source / "shop.c", folder / "shop.o", "-O2", "-w")
    defined, used = (
        set(run("nm", option, "--format=just-symbols", path).stdout.split())
        for option, path in (("--defined-only", servers[0]), ("--undefined-only", client))
    )
    imports = [f"--import={name}" for name in [*sorted(defined & used), "extra"]]
    store, newer = (link_module(each.with_suffix(".sfi"), each) for each in servers)
    return SimpleNamespace(
        store=store,
        newer=newer,
        shop=link_module(folder / "shop.sfi", client, *imports),
        store_options=["--header", source / "store.h", "--marshalling", source / "store.toml"],
        source=source,
    )
