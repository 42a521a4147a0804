"""A throwaway PostgreSQL server that has the extension, for the benchmark and the tests."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

EXAMPLE = Path(__file__).resolve().parent
PORT = 5432  # only part of the socket's name

DEFINITIONS = """
CREATE EXTENSION plsfi;
CREATE FUNCTION overlap(polygon, polygon) RETURNS boolean
    AS '{build}/overlap.sfi:overlap' LANGUAGE plsfi IMMUTABLE STRICT PARALLEL SAFE COST 1;
CREATE FUNCTION unprotected_overlap(polygon, polygon) RETURNS boolean
    AS '{build}/unprotected.so' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1;
"""


def run(*command: str | Path, **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


@dataclass(frozen=True)
class Server:
    folder: Path
    programs: Path

    @property
    def psql(self) -> list[str | Path]:
        """A client of this server, whatever the user's environment and files say."""
        place = [f"--host={self.folder}", f"--port={PORT}", "--username=sfi", "--dbname=postgres"]
        return ["env", "-i", self.programs / "psql", "-XAtq", "--no-password", *place]

    def sql(self, text: str) -> str:
        return run(*self.psql, "--set=ON_ERROR_STOP=1", input=text).strip()

    def tool(self, name: str, *arguments: str | Path) -> None:
        """Run one of the server's own programs, which refuse to run as root."""
        identity: dict[str, Any] = {}
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        data = f"--pgdata={self.folder}/data"
        run(self.programs / name, data, *arguments, cwd=self.folder, env={}, **identity)


def build(folder: Path) -> None:
    """Build a copy of the example, and install it under `folder`."""
    shutil.copytree(EXAMPLE, folder / "build", copy_function=shutil.copy)
    environment = {"PKG_CONFIG_PATH": f"{sys.prefix}/lib/pkgconfig"} | os.environ
    make = ["make", "clean", "install", f"DESTDIR={folder}"]
    run(*make, cwd=folder / "build", env=environment, umask=0o022)
    (folder / "build").chmod(0o755)


@contextmanager
def temporary_server() -> Iterator[Server]:
    """It listens only on a socket in a folder that no other user can enter."""
    with tempfile.TemporaryDirectory(prefix="sfi-postgres-") as name:
        server = Server(Path(name), Path(run("pg_config", "--bindir").strip()))
        build(server.folder)
        server.tool("initdb", "--username=sfi", "--auth=trust", "--encoding=UTF8", "--no-sync")
        settings = {
            "listen_addresses": "",
            "unix_socket_directories": name,
            "port": PORT,
            "extension_destdir": name,  # in Debian's and Ubuntu's builds
            "shared_buffers": "1GB",
            "fsync": "off",
            "autovacuum": "off",
        }
        with (server.folder / "data/postgresql.conf").open("a") as file:
            file.writelines(f"{key} = '{value}'\n" for key, value in settings.items())
        try:
            server.tool("pg_ctl", "start", "--log=log")
            server.sql(DEFINITIONS.format(build=server.folder / "build"))
            yield server
        finally:
            if (server.folder / "data/postmaster.pid").exists():
                server.tool("pg_ctl", "stop", "--mode=immediate")
