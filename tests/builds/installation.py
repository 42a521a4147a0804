"""The installed wheel, as a user's build sees it."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path

from support import ROOT, run

PREFIX = Path(sys.prefix)
EXAMPLES = ROOT / "examples/builds"


def environment(prefix=PREFIX):
    """MAKEFLAGS would pass on the options of the `make test` that runs these."""
    return {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "MAKEFLAGS": "", "MAKELEVEL": ""}


@functools.cache
def cargo_target():
    query = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    return json.loads(run(*query, cwd=ROOT).stdout)["target_directory"]


def cargo(project, action, *arguments, status=0):
    """With the wheel's profile, versions and target folder, so that its compiled crates serve again."""
    if not (project / "sfi").exists():
        crates = run("sfi-config", "--crates", env=environment()).stdout.strip()
        (project / "sfi").symlink_to(crates)
        shutil.copy(ROOT / "Cargo.lock", project)
    variables = environment() | {"CARGO_TARGET_DIR": cargo_target()}
    return run("cargo", action, "--release", *arguments, cwd=project, env=variables, status=status)
