"""The checks can fail: with any one rule switched off, one of them does.

The verifier has no such switch. It is patched into a copy of the source, built apart from the rest.
"""

import fcntl
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support import BUILD, ROOT, run

RULES = re.findall(
    r'^    \w+ = "(.+)",$', (ROOT / "verifier/src/rules.rs").read_text(), re.MULTILINE
)
CRATES = ["fuzz/oracles", "loader", "verifier"]
THREAD_TESTS = "tests/verifier/test_thread_rules.py"
STACK_TESTS = "tests/verifier/test_stack_limit.py"
RULE_TESTS = ["tests/verifier/test_near_misses.py", "tests/verifier/test_module_structure.py"]

# Those whose absence lets a short random program out.
ESCAPES = [
    "unguarded-read",
    "unguarded-write",
    "unguarded-string",
    "stack-pointer",
    "unguarded-branch",
    "unguarded-return",
]

# Each condition of the rules for threads: its file, and its text between « and », in context.
CONDITIONS = {
    "private-needs-threads": ("code", "(Shape::Private, _) if «self.threads» &&"),
    "private-use": ("code", "«self.window.back(0).uses_private_word()»"),
    "private-no-base": ("operand", "(Register::FS, false) if «base == Register::None»"),
    "private-no-index": ("operand", "&& «!has_index» => Self::Private"),
    "spill-range": (
        "private",
        "«(private::SPILL.start.into()..private::SPILL.end.into()).contains(&offset)»",
    ),
    "spill-alignment": ("private", "«offset.is_multiple_of(8)»"),
    "hop-only-to-rsp": ("private", "«self.instruction.op0_register() == Register::RSP»"),
    "hop-only-from-hop": ("private", "«self.names(Shape::Private, private::HOP_STACK.into())»"),
    "site-after-call": ("code", "«before.instruction.mnemonic() == Mnemonic::Call»"),
    "site-from-r11": ("code", "«copied_register(step) == Some(Register::R11)»"),
    "jump-above-site": ("guards", "Wanted::AboveReturnSite => «names_site»"),
    "return-compares-with-site": ("guards", "Wanted::ReturnSite => «names_site»"),
    "return-needs-equal": ("guards", "&& «matches!(jump, Code::Jne_rel8_64 | Code::Jne_rel32_64)»"),
    "return-touches": (
        "guards",
        "«(load.instruction.code(), load.shape) == (Code::Mov_r32_rm32, Shape::Stack)»",
    ),
    "return-carries-rsp": (
        "guards",
        "«(lea.instruction.code(), lea.shape) == (Code::Lea_r64_m, Shape::Stack)»",
    ),
    "return-carries-in-r11": ("guards", "«lea.instruction.op0_register() == Register::R11»"),
    "return-hops": ("guards", "«self.back(1).hops()»"),
    "return-pops-nothing": ("guards", "«self.back(0).instruction.code() == Code::Retnq»"),
}

# Those that are no single condition: the file, the text, and what takes its place.
CHOICES = {
    "hop-only-in-return": ("code", "= «self.open_hop.take()» {", "None"),
    "no-direct-branch-to-site": (
        "code",
        "«self.get(offset) == LEGAL_TARGET»",
        "self.get(offset) != 0",
    ),
    "site-is-marked": ("code", "step.instruction.ip(), «RETURN_SITE»", "LEGAL_TARGET"),
    "no-return-through-stack": (
        "code",
        "«self.window.hop_guard()»",
        "self.window.hop_guard().or(self.window.return_guard())",
    ),
    "no-target-in-spill-page": (
        "guards",
        "«(Shape::Private, private::TARGET, Wanted::AboveReturnSite)»",
        "(Shape::Rip, TARGET_SLOT, Wanted::AboveReturnSite)",
    ),
}
THREAD_RULES = {name: (*place, "true") for name, place in CONDITIONS.items()} | CHOICES

# The same for the rules that keep `ret` off a stack that others can write.
STACK_RULES = {
    "limit-everywhere": ("code", "&= «limited.is_some()»", "true"),
    "limit-truncates": ("guards", "«self.back(4).truncates(register)»", "true"),
    "limit-same-register": (
        "guards",
        "«compare.instruction.op0_register().full_register() == register»",
        "true",
    ),
    "limit-slot": ("guards", "«compare.names(Shape::Rip, STACK_LIMIT_SLOT.into())»", "true"),
    "limit-passes-below": (
        "guards",
        "«matches!(self.back(2).instruction.code(), Code::Jae_rel8_64 | Code::Jae_rel32_64)»",
        "true",
    ),
}
NO_RETURNS = {
    "returns-are-cut-off": ("image", "in «&self.findings.return_checks»", "&const { Vec::new() }")
}

# The processor is the slower judge, so it gets one of each kind. The last two take a race.
THREAD_ESCAPES = [
    "private-use",
    "hop-only-in-return",
    "no-direct-branch-to-site",
    "no-return-through-stack",
    "no-target-in-spill-page",
]
JUDGED = [("model", rule) for rule in [*ESCAPES, *THREAD_RULES, *STACK_RULES, *NO_RETURNS]]
JUDGED += [
    ("processor", rule) for rule in [*ESCAPES, *THREAD_ESCAPES, "limit-everywhere", *NO_RETURNS]
]


def pytest_generate_tests(metafunc):
    if "thread_rule" in metafunc.fixturenames:
        long = metafunc.config.getoption("long")
        metafunc.parametrize("thread_rule", THREAD_RULES if long else THREAD_ESCAPES[:1])


def weaken_conditions(copy):
    """Makes the text between each pair of « and » depend on $OVERLOOK."""
    for name, (file, context, weaker) in (THREAD_RULES | STACK_RULES | NO_RETURNS).items():
        before, text, after = re.split("[«»]", context)
        switch = f'std::env::var("OVERLOOK").as_deref() == Ok("{name}")'
        choice = f"(if {switch} {{ {weaker} }} else {{ {text} }})"
        path = copy / f"verifier/src/{file}.rs"
        patch(path, path, re.escape(before + text + after), before + choice + after)


def patch(source, copy, pattern, replacement):
    text, count = re.subn(pattern, replacement, source.read_text(), flags=re.DOTALL)
    assert count == 1, pattern
    status = source.stat()
    copy.write_text(text)
    # Cargo goes by times, and what is patched in comes from this file.
    newest = max(status.st_mtime_ns, Path(__file__).stat().st_mtime_ns)
    os.utime(copy, ns=(newest, newest))


@pytest.fixture(scope="session")
def weakened():
    """A directory of executables that overlook the rule named by $OVERLOOK."""
    copy = BUILD / "weakened"
    copy.mkdir(parents=True, exist_ok=True)
    with (copy / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for crate in CRATES:
            shutil.rmtree(copy / crate, ignore_errors=True)
            shutil.copytree(ROOT / crate, copy / crate)
        shutil.copy(ROOT / "Cargo.lock", copy)
        patch(
            ROOT / "Cargo.toml",
            copy / "Cargo.toml",
            r"\nmembers = \[.*?\]",
            f"\nmembers = {CRATES}",
        )
        report = "verifier/src/report.rs"
        switch = 'std::env::var("OVERLOOK").as_deref() != Ok(rule.name())'
        patch(ROOT / report, copy / report, r"if !self\.is_full\(\)", rf"\g<0> && {switch}")
        weaken_conditions(copy)
        quick = '--config=profile.dev.package."*".opt-level=0'
        decoder = "--config=profile.dev.package.iced-x86.opt-level=1"
        packages = ["--package=sfi-verifier", "--package=sfi-oracles"]
        run("cargo", "build", "--target-dir=target", quick, decoder, *packages, cwd=copy)
    return copy / "target/debug"


def run_rule_tests(weakened, rule, *options, status, tests=RULE_TESTS):
    env = {"PATH": f"{weakened}:{os.environ['PATH']}", "OVERLOOK": rule}
    pytest_command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider"]
    run(*pytest_command, *options, *tests, env=env, cwd=ROOT, status=status)


def test_the_copy_passes_with_every_rule_on(weakened):
    run_rule_tests(
        weakened, "", status=pytest.ExitCode.OK, tests=[*RULE_TESTS, THREAD_TESTS, STACK_TESTS]
    )


@pytest.mark.parametrize("rule", RULES)
def test_a_test_fails_without(weakened, rule):
    run_rule_tests(weakened, rule, "-k", rule, status=pytest.ExitCode.TESTS_FAILED)


def test_a_thread_test_fails_without(weakened, thread_rule):
    run_rule_tests(weakened, thread_rule, status=pytest.ExitCode.TESTS_FAILED, tests=[THREAD_TESTS])


@pytest.mark.parametrize("rule", STACK_RULES)
def test_a_stack_test_fails_without(weakened, rule):
    run_rule_tests(weakened, rule, status=pytest.ExitCode.TESTS_FAILED, tests=[STACK_TESTS])


@pytest.mark.parametrize(("judge", "rule"), JUDGED)
def test_a_judge_sees_an_escape_without(weakened, rule, judge):
    command = [weakened / "sfi-referee", "--judge", judge, "--programs", 100_000]
    report = run(*command, env={"OVERLOOK": rule}, status=1).stderr
    assert "an escape" in report or "(signal: " in report


def test_the_manual_names_every_rule():
    manual = (ROOT / "docs/security.md").read_text()
    assert len(RULES) > 20
    assert [rule for rule in RULES if f"`{rule}`" not in manual] == []
