"""The Python packages, and the modules in each, depend on each other in one direction only."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from sfi.stubs import python_printer
from sfi.stubs.model import Interface
from support import ROOT

PACKAGES = [ROOT / name for name in ("py/sfi", "rpc-stubs/sfi_stubs", "bench/sfi_bench")]


def imported_names(source, package):
    """Imports in functions count, and so do those that only a type checker follows."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


def prefixes(name):
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def import_graph(folders):
    """A native module, which has only a `.pyi` here, is taken to import nothing."""
    files = {}
    for folder in folders:
        for path in [*folder.rglob("*.pyi"), *folder.rglob("*.py")]:
            name = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
            files[name.removesuffix(".__init__")] = path, name.rpartition(".")[0]
    graph = {module: set() for module in files}
    for module, (path, package) in files.items():
        source = path.read_text() if path.suffix == ".py" else ""
        for name in imported_names(source, package):
            if found := [each for each in prefixes(name) if each in files]:
                *parents, target = found
                # Importing a module runs the packages above it, unless the importer is in them too.
                graph[module] |= {target, *(set(parents) - set(prefixes(package)))}
    return graph


def find_cycle(folders):
    graph = import_graph(folders)
    packages = {folder.name: set() for folder in folders}
    for module, imports in graph.items():
        own = prefixes(module)[0]
        packages[own] |= {prefixes(each)[0] for each in imports} - {own}
    try:
        TopologicalSorter(packages).prepare()
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_imports_form_a_cycle():
    assert find_cycle(PACKAGES) is None


def test_the_stubs_that_load_runs_import_no_other_package():
    [source] = python_printer.files(Interface([]), "library").values()
    used = {prefixes(name)[0] for name in imported_names(source, "")}
    assert used & {folder.name for folder in PACKAGES} == {"sfi"}


@pytest.mark.parametrize(
    "closing",
    [
        {"a/low.py": "from a import high"},
        {"a/low.py": "def later():\n    from .high import value"},
        {"a/low.py": "if TYPE_CHECKING:\n    import a.high"},
        {"a/low.py": "from a import value"},
        {"a/low.py": "import a.inner.leaf", "a/inner/__init__.py": "import a.high"},
        {"a/low.py": "import b.leaf"},
    ],
    ids=["plain", "lazy", "for types", "own package", "inner package", "two packages"],
)
def test_a_cycle_is_found(closing, tmp_path):
    def cycle_with(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return find_cycle([tmp_path / "a", tmp_path / "b"])

    one_way = {
        "a/__init__.py": "from a.high import value",
        "a/high.py": "from a import low",
        "b/user.py": "import a",
    }
    assert not cycle_with(one_way | dict.fromkeys(["a/low.py", "a/inner/leaf.py", "b/leaf.py"], ""))
    assert cycle_with(closing)
