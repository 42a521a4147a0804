"""A link names every undefined symbol, and can make imports of the functions among them."""

import json
import re

import pytest

import sfi
from support import compile_text, link_module, refusal, run

NAMES = [f"host{number:02}" for number in range(35)]
SOURCE = "".join(f"int {name}(void);\n" for name in NAMES)
SOURCE += f"int total(void) {{ return {' + '.join(f'{name}()' for name in NAMES)}; }}\n"


@pytest.fixture(params=["object", "shared object"])
def build(request, tmp_path):
    def made_from(source):
        made = compile_text(tmp_path / "user.c", source, "-O2", "-fPIC")
        if request.param == "object":
            return made
        run("gcc", "-shared", "-o", tmp_path / "libuser.so", made)
        return tmp_path / "libuser.so"

    return made_from


def imports(module):
    return json.loads(run("sfi-verify", "--json", module).stdout)["imports"]


def test_the_error_names_them_all(build, tmp_path):
    message = run("sfi-link", "-o", tmp_path / "m.sfi", build(SOURCE), status=1).stderr
    first, *others = message.splitlines()
    assert "and 19 more" in first and "--import-undefined" in first
    rest = [line for line in others if line.startswith("  also undefined: ")]
    assert re.findall(r"host\d\d", "".join([first, *rest])) == NAMES


def test_all_become_imports(build, tmp_path):
    module = link_module(tmp_path / "m.sfi", build(SOURCE), "--import-undefined", "--import=host07")
    assert sorted(imports(module)) == NAMES
    supplied = {name: lambda *_, number=number: number for number, name in enumerate(NAMES)}
    with sfi.Domain(sfi.Module(module), imports=supplied) as domain:
        assert domain.function("total")() == sum(range(len(NAMES)))


def test_what_may_be_a_variable_is_not_imported(build, tmp_path):
    source = "extern int level; int hook(void), call(void); void *table = hook;\n"
    made = build(source + "int f(void) { return level + call(); }")
    command = ["sfi-link", "-o", tmp_path / "m.sfi", made, "--import-undefined"]
    assert "not known to be a function: hook, level;" in refusal(*command)
    run(*command, "--import=hook", "--allow-undefined")
    assert imports(tmp_path / "m.sfi") == ["hook", "call"]


def test_a_cxx_function_is_imported_by_its_mangled_name(tmp_path):
    made = compile_text(tmp_path / "user.cc", "int host(int); int f() { return host(1); }")
    assert imports(link_module(tmp_path / "m.sfi", made, "--import-undefined")) == ["_Z4hosti"]


def test_with_nothing_undefined_it_changes_nothing(add_object, tmp_path):
    plain = link_module(tmp_path / "plain.sfi", add_object)
    same = link_module(tmp_path / "same.sfi", add_object, "--import-undefined")
    assert plain.read_bytes() == same.read_bytes()
