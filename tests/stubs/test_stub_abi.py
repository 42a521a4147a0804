"""Generated signatures give the same results through each language's stubs as in a native call."""

import shutil
from types import SimpleNamespace

import pytest
from stub_dialects import C, Cxx, Native, Rust, python_host
from stub_signatures import Case
from stub_tools import build_host, generate

import sfi
from support import compile_text, link_module, run

SIGNATURES = 24
MORE_FOR_PYTHON = 150


def pytest_generate_tests(metafunc):
    if "abi" in metafunc.fixturenames:
        seeds = range(10 if metafunc.config.getoption("long") else 1)
        metafunc.parametrize("abi", seeds, indirect=True, scope="module")


def prepare(folder, case):
    (folder / "abi.h").write_text(Native().header(case))
    library = compile_text(folder / "library.c", Native().library(case), "-g", "-Wno-psabi")
    host = compile_text(folder / "native.c", Native().host(case), "-Wno-psabi")
    run("gcc", "-o", folder / "native", host, library)
    module, expected = link_module(folder / "abi.sfi", library), run(folder / "native").stdout
    assert len(expected.splitlines()) > 10 * len(case.signatures)
    return SimpleNamespace(
        case=case, header=folder / "abi.h", library=library, module=module, expected=expected
    )


@pytest.fixture(scope="module")
def abi(request, tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("abi"), Case(request.param, SIGNATURES))


def test_python_from_the_header_and_from_dwarf(tmp_path):
    abi = prepare(tmp_path, Case(100, MORE_FOR_PYTHON))
    for header in (abi.header, ()):
        assert python_host(abi.case, sfi.load(abi.module, header=header)) == abi.expected


def test_links_agree_with_a_detour_through_python(tmp_path):
    abi = prepare(tmp_path, Case(101, MORE_FOR_PYTHON))
    client, server, slow_client, slow_server = (
        sfi.load(abi.module, header=abi.header) for _ in range(4)
    )
    numbers = [each.number for each in abi.case.signatures if not each.is_variadic]
    assert len(numbers) > 100
    for number in numbers:
        call, back = f"call{number}", f"back{number}"
        pointer = client.sfi.domain.add_callback(getattr(server, call))
        # The gate makes a call by itself only after many in a row.
        for _ in range(300):
            server.digest()
        returned = client.sfi.domain.function(back)(pointer)
        assert returned == getattr(slow_client, back)(getattr(slow_server, call)), number
        assert server.digest() == slow_server.digest(), number


@pytest.mark.parametrize(
    ("language", "backend"), [("c", "sfi"), ("c++", "sfi"), ("rust", "sfi"), ("rust", "none")]
)
def test_compiled_hosts(abi, language, backend, tmp_path):
    dialect, suffix, name = {
        "c": (C, "c", "abi"),
        "c++": (Cxx, "cc", "stubs"),
        "rust": (Rust, "rs", "abi"),
    }[language]
    module = shutil.copy(abi.module, tmp_path / "abi.sfi")
    generate(module, language, "--header", abi.header, "--backend", backend, "--name", name)
    source = tmp_path / f"host.{suffix}"
    source.write_text(dialect().host(abi.case))
    quiet = [] if language == "rust" else ["-Wno-psabi"]
    host = build_host(source, tmp_path, *quiet, linked=abi.library if backend == "none" else None)
    assert run(host, cwd=tmp_path).stdout == abi.expected
