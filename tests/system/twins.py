"""Runs one program natively and in a domain, and compares all that it prints and writes."""

import shutil
from dataclasses import dataclass

from support import run_module, run_native


@dataclass
class Outcome:
    stdout: str
    stderr: str
    files: dict[str, bytes]


class Twins:
    def __init__(self, folder, native, sandboxed, options=()):
        """`options` go to every sfi-run."""
        self.folder, self.inputs = folder, folder / "inputs"
        self.native, self.sandboxed, self.options = native, sandboxed, options
        self.inputs.mkdir()

    def input(self, name, content):
        (self.inputs / name).write_bytes(content)
        return self.inputs / name

    def agree(self, *arguments, environment=(), options=(), stdin="", status=0):
        """Runs each in the same empty folder, and returns what both did."""
        work = self.folder / "work"

        def outcome_of(runner, *command, **more):
            work.mkdir()
            done = runner(*command, *arguments, cwd=work, stdin=stdin, status=status, **more)
            paths = [path for path in work.rglob("*") if path.is_file()]
            files = {str(path.relative_to(work)): path.read_bytes() for path in paths}
            shutil.rmtree(work)
            return Outcome(done.stdout, done.stderr, files)

        native = outcome_of(run_native, "env", *environment, self.native)
        options = [*self.options, *options, "--dir", work, "--dir", f"{self.inputs}:ro"]
        options += [f"--env={setting}" for setting in environment]
        sandboxed = outcome_of(run_module, self.sandboxed, options=options)
        assert (sandboxed.stdout, sandboxed.stderr) == (native.stdout, native.stderr)
        assert sandboxed.files.keys() == native.files.keys()
        assert [name for name in native.files if sandboxed.files[name] != native.files[name]] == []
        return native
