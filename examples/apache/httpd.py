"""A throwaway Apache that has the module, for the benchmark and the tests."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parent
START_SECONDS = 60

# The number of children is fixed, so that the benchmark can add up their processor time.
MODELS = {
    "prefork": "StartServers 4\nMinSpareServers 1\nMaxSpareServers 4\nMaxRequestWorkers 4",
    "event": "StartServers 1\nServerLimit 1\nThreadsPerChild 25\nMaxRequestWorkers 25",
}
CONFIGURATION = """
ServerName localhost
Listen 127.0.0.1:{port}
LoadModule mpm_{model}_module {modules}/mod_mpm_{model}.so
LoadModule authz_core_module {modules}/mod_authz_core.so
LoadModule markdown_module "{build}/{module}"
{workers}
# These two count only if it is started by root.
User #65534
Group #65534
PidFile pid
ErrorLog log
DefaultRuntimeDir .
MaxKeepAliveRequests 0
DocumentRoot "{build}/pages"
MarkdownModule "{build}/markdown.sfi" 60
<Files "*.md">
    SetHandler markdown
</Files>
{more}
"""


def apxs(variable: str) -> str:
    return subprocess.check_output(["apxs", "-q", variable], text=True).strip()


@contextmanager
def temporary_build() -> Iterator[Path]:
    """A built copy of the example, with an empty `pages`, that the server's user can read."""
    with tempfile.TemporaryDirectory(prefix="sfi-apache-") as name:
        build = Path(name)
        shutil.copytree(EXAMPLE, build, dirs_exist_ok=True)
        for goal in "clean", "all":
            subprocess.run(["make", "--silent", goal], cwd=build, check=True)
        (build / "pages").mkdir()
        for folder in build, build / "pages":
            folder.chmod(0o755)
        yield build


def add_page(build: Path, name: str, content: bytes) -> None:
    page = build / "pages" / name
    page.write_bytes(content)
    page.chmod(0o644)


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    folder: Path

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def children(self) -> set[int]:
        command = ["ps", "--format=pid=", f"--ppid={self.process.pid}"]
        return set(
            map(int, subprocess.run(command, capture_output=True, check=False).stdout.split())
        )

    def wait_until_started(self, times: int = 1) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.log().count("resuming normal operations") < times:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Apache did not start:\n{self.log()}")
            time.sleep(0.02)


@contextmanager
def reserved_port() -> Iterator[int]:
    """Apache can listen on it, as it sets the same option, but the kernel gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def temporary_server(
    build: Path, model: str, module: str = "mod_markdown.so", more: str = ""
) -> Iterator[Server]:
    """It listens only on the loopback address, and reads none of the machine's configuration."""
    folder = Path(tempfile.mkdtemp(dir=build))
    program = Path(apxs("SBINDIR"), apxs("TARGET"))
    command = [str(program), "-d", str(folder), "-f", "httpd.conf", "-DFOREGROUND"]
    with reserved_port() as port, (folder / "log").open("ab") as log:
        places = {"port": port, "modules": apxs("LIBEXECDIR"), "build": build, "module": module}
        text = CONFIGURATION.format(model=model, workers=MODELS[model], more=more, **places)
        (folder / "httpd.conf").write_text(text)
        # Apache stops by signalling its whole process group, so it gets one of its own.
        with subprocess.Popen(command, stderr=log, env={}, start_new_session=True) as process:
            try:
                server = Server(process, port, folder)
                server.wait_until_started()
                yield server
            finally:
                process.terminate()
