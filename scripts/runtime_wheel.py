"""Writes the wheel sfi-runtime beside the whole wheel, from its files: `runtime_wheel.py WHEEL`.

Both give `import sfi`, and pip lets two wheels own a file, which then goes when either is removed.
So the runtime keeps its files in a folder of its own, and `sfi.py` leads there. Python prefers the
whole wheel's package `sfi/` to that module, whenever both are installed.
"""

import re
import subprocess
import sys
import tempfile
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

STUBS = "__init__|abi|description|expressions|model|type_names|links/__init__|links/operands|runtime/[^/]+"
FILES = rf"sfi/([^/]+\.(py|so)|stubs/({STUBS})\.py)"
FOLDER = "sfi_runtime.files"
ENTRY = f'''\
"""Makes `import sfi` find sfi-runtime. The whole wheel's `sfi/` comes first, if it is installed."""

import os as _os

__path__ = [_os.path.join(_os.path.dirname(__file__), "{FOLDER}")]
__spec__.submodule_search_locations = __path__
__package__ = __name__

from sfi.__init__ import *
from sfi.__init__ import __all__, __doc__
'''
METADATA = """\
Metadata-Version: 2.1
Name: sfi-runtime
Version: {Version}
Summary: Runs sfi's modules and generated Python stubs, with no compiler
Requires-Python: {Requires-Python}
"""


def runtime_files(whole: ZipFile) -> dict[str, bytes]:
    names = whole.namelist()
    [info] = [name.removesuffix("METADATA") for name in names if name.endswith("-info/METADATA")]
    metadata = METADATA.format_map(message_from_bytes(whole.read(f"{info}METADATA")))
    own_info = info.replace("sfi", "sfi_runtime", 1)
    kept = [name for name in names if re.fullmatch(FILES, name)]
    return {name.replace("sfi", FOLDER, 1): whole.read(name) for name in kept} | {
        "sfi.py": ENTRY.encode(),
        f"{own_info}METADATA": metadata.encode(),
        f"{own_info}WHEEL": whole.read(f"{info}WHEEL"),
    }


def main(wheel: Path) -> None:
    with ZipFile(wheel) as whole, tempfile.TemporaryDirectory() as stage:
        for name, content in runtime_files(whole).items():
            Path(stage, name).parent.mkdir(parents=True, exist_ok=True)
            Path(stage, name).write_bytes(content)
        pack = [sys.executable, "-m", "wheel", "pack", "--dest-dir", str(wheel.parent), stage]
        subprocess.run(pack, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
