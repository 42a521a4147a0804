"""With --long: builds the first release from history, and runs its own tests against this build."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import release as first
from installation import environment
from manual import Reader

from support import BUILD, ROOT, run

STUB_HOSTS = [f"stubs/test_stub_{name}.py" for name in ("examples", "hosts", "links", "threads")]
# The release's own test has version 2 stand for one that is too new.
NEW_DESCRIPTIONS = {
    "version 2, and version 1 still opens": """
        stub_links::test_a_damaged_description_is_refused_or_harmless"""
}
# Each run has the release's tools to use, its tests to run, and those that must fail, under the
# words of CHANGELOG.md that say why.
WITH_ITS_TOOLS = (
    ["sfi-link", "sfi-rewrite", "sfi-stubs"],
    [
        *(f"loader/test_{name}.py" for name in ("c_hosts", "python_api", "python_domains")),
        *(f"stubs/test_stub_{name}.py" for name in ("idioms", "python")),
        *STUB_HOSTS,
    ],
    {
        "Link a module again if it needs a pinned view or a writable region": """
            c_hosts::test_c_host[api-a_configuration_shares_a_region]
            python_api::test_a_view_keeps_its_memory_mapped
            python_domains::test_regions
            python_domains::test_the_host_s_lock_keeps_writers_out_and_python_running
            stub_links::test_a_compiled_host[rust-rs]
            stub_links::test_a_list_in_a_region_is_walked_with_no_copy[match]
            stub_links::test_a_list_in_a_region_is_walked_with_no_copy[sandbox]
            stub_links::test_a_shared_buffer_must_lie_in_what_both_sides_have""",
        "Replace a region's lock with its view": "stub_links::test_a_compiled_host[c-c]",
        "Run `sfi-stubs` again for stored C++ stubs": """
            stub_examples::test_libjpeg_from_cxx
            stub_hosts::test_a_module_cannot_subvert_a_reset_from_cxx
            stub_hosts::test_host[c++-cc-sfi-g++]
            stub_links::test_a_compiled_host[c++-cc]
            stub_threads::test_a_compiled_host[c++-cc]""",
        "The loader now defines `fcntl`": """
            c_hosts::test_the_header_declares_what_the_library_exports""",
        "State a `length` if you relied on Python's stubs to refuse a short buffer": """
            stub_idioms::test_more_names_of_lengths_are_checked""",
        "the warning about kept copies is gone": """
            stub_idioms::test_an_output_buffer_that_an_object_keeps_is_warned_of""",
        "Some errors are worded differently": """
            stub_idioms::test_a_list_of_pointers_takes_rows
            stub_links::test_a_bad_argument_stops_only_the_caller""",
        **NEW_DESCRIPTIONS,
    },
)
WITH_THESE_TOOLS = (
    [],
    ["builds/test_build_systems.py", "loader/test_overflow_example.py", *STUB_HOSTS],
    {
        "Replace a region's lock with its view": """
            stub_links::test_a_compiled_host[c-c]
            stub_links::test_a_compiled_host[c++-cc]""",
        "Some errors are worded differently": """
            stub_links::test_a_bad_argument_stops_only_the_caller""",
        **NEW_DESCRIPTIONS,
    },
)
# A test's parameters count only if they are one word.
FAILURE = re.compile(
    r"^(?:FAILED|ERROR) \S*test_(\w+)\.py(?:::(\w+(?:\[[\w+-]+\])?))?", re.MULTILINE
)


@pytest.fixture(scope="module")
def release():
    return first.install()


def test_the_stored_files_are_what_the_release_makes(release, tmp_path, request):
    """Only text is compared, as the rest depends on the compiler."""
    made, stored = tmp_path / "made", tmp_path / "stored"
    made.mkdir()
    stored.mkdir()
    first.make_files(release, made, tmp_path)
    if request.config.getoption("--update-snapshots"):
        same_each_time = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner"]
        run("tar", *same_each_time, "-cJf", first.STORED, "-C", made, ".")
    run("tar", "-xf", first.STORED, "-C", stored)
    run("diff", "--recursive", "--exclude=*.sfi*", made, stored)


def copy_of_its_tests(release, folder):
    """Cargo finds today's workspace above them, and they find today's headers and tools."""
    for name in "docs", "examples", "testbins", "tests":
        shutil.copytree(release.source / name, folder / name)
    for name in "README.md", "pyproject.toml":
        shutil.copy(release.source / name, folder)
    for name in "Cargo.lock", "loader":
        (folder / name).symlink_to(ROOT / name)


def prefix_with(tools, release, folder):
    (folder / "bin").mkdir()
    for name in tools:
        (folder / "bin" / name).symlink_to(release.prefix / "bin" / name)
    return folder


@pytest.mark.parametrize("page", first.PAGES)
def test_its_manual_with_its_own_modules(page, release, tmp_path):
    prefix = prefix_with(["sfi-embed", "sfi-link", "sfi-rewrite"], release, tmp_path)
    run("tar", "-xf", first.STORED, "-C", tmp_path)
    Reader(tmp_path, f"released-{page.lower()}", prefix).follow_page(tmp_path / f"{page}.md")


@pytest.mark.parametrize(
    ("tools", "files", "breaks"), [WITH_ITS_TOOLS, WITH_THESE_TOOLS], ids=["old", "new"]
)
def test_its_tests_fail_only_where_the_changelog_says(tools, files, breaks, release, tmp_path):
    changelog = " ".join((ROOT / "CHANGELOG.md").read_text().split())
    assert [words for words in breaks if words not in changelog] == []

    variables = environment(prefix_with(tools, release, tmp_path))
    # The mistakes that must not compile are no one's working program.
    options = ["--tb=short", f"--basetemp={tmp_path}/work", "-k", "not mistakes"]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{file}" for file in files)]
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        copy_of_its_tests(release, Path(folder))
        report = run(*command, cwd=folder, env=variables, status=1, timeout=3600).stdout
    failed = {f"{file}::{name}" for file, name in FAILURE.findall(report)}
    assert failed == set(" ".join(breaks.values()).split()), report
