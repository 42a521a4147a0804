import shutil

import pytest
from installation import EXAMPLES, PREFIX, environment

from support import run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The installation, moved to a path that needs quoting."""
    moved = tmp_path_factory.mktemp("prefix") / "pré fix"
    (moved / "bin").mkdir(parents=True)
    shutil.copy(PREFIX / "bin/sfi-config", moved / "bin")
    for tool in ("sfi-embed", "sfi-link", "sfi-rewrite", "sfi-stubs"):
        (moved / "bin" / tool).symlink_to(PREFIX / "bin" / tool)
    for folder in ("lib/cmake", "lib/pkgconfig", "share/sfi"):
        shutil.copytree(PREFIX / folder, moved / folder)
    (moved / "include").symlink_to(PREFIX / "include")
    for library in PREFIX.glob("lib/libsfi.*"):
        (moved / "lib" / library.name).symlink_to(library)
    return moved


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my projeçt 名"
    folder.mkdir()
    return folder


@pytest.fixture
def example(project):
    """Copies an example into the project."""
    return lambda name: shutil.copytree(EXAMPLES / name, project, dirs_exist_ok=True)


@pytest.fixture
def do(project, prefix):
    """Runs a command in the project, and returns all that it printed."""

    def command(*words, **options):
        done = run(*words, cwd=project, env=environment(prefix), **options)
        return done.stdout + done.stderr

    return command
