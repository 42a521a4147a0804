"""ThreadSanitizer cannot see the loader's locks by itself, and must not blame a host for that."""

from pathlib import Path

from support import build_module, run


def test_threads_that_share_a_module_and_a_pool_get_no_report(sfi_flags, tmp_path):
    module = build_module(tmp_path / "add.c", "long add(long a, long b) { return a + b; }")
    source, host = Path(__file__).with_name("hosts") / "sanitized.c", tmp_path / "host"
    run("gcc", "-O1", "-fsanitize=thread", source, "-o", host, *sfi_flags)
    # The sanitizer of gcc 12 fails to start where the kernel randomises more address bits.
    run("setarch", "--addr-no-randomize", host, module)
