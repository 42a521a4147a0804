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
    "hop-only-from-hop": ("private", "«self.names(Shape::Private, word.into())»"),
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
    "return-hops": ("guards", "&& «hop.hops_to(stack)»"),
    "return-pushes": ("guards", "«push.instruction.code() == Code::Push_rm64»"),
    "return-pushes-target": ("guards", "«push.names(Shape::Private, private::TARGET.into())»"),
    "return-pops-nothing": ("guards", "«self.back(0).instruction.code() == Code::Retnq»"),
}

# Those that are no single condition: the file, the text, and what takes its place.
CHOICES = {
    "return-hops-to-its-own-stack": (
        "guards",
        "«(2, private::HOST_STACK)»",
        "(2, private::HOP_STACK)",
    ),
    "control-block-is-reported": ("code", "&= «self.window.pushes_target()»", "true"),
    "hop-only-in-return": ("code", "= «self.open_hop.take()» {", "None"),
    "no-direct-branch-to-site": (
        "targets",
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
# The same for the instruction that may come between a check and its jump.
JUMP_RULES = {
    "only-arithmetic-before-jump": (
        "guards",
        "&& «is_register_arithmetic(before)»",
        "before.code() == Code::Xchg_rm64_r64",
    ),
    "arithmetic-spares-target": (
        "guards",
        "«before.op0_register().full_register() != register»",
        "true",
    ),
}
NO_RETURNS = {
    "returns-are-cut-off": (
        "image",
        "in «&self.findings.return_checks»",
        "&self.findings.return_checks[..0]",
    )
}

# What the model may say of an instruction.
REACHES = "it reaches |it uses the host's thread pointer"
USES_FS = "it uses the host's thread pointer"
WILD_BRANCH = "it could go anywhere"
WILD_STACK = "%rsp could be (anything|past a guard zone)|it writes part of %rsp|with %rsp untried"
WILD_SITE = "a return site could get any %r11"
HOST_STACK = "it uses %rsp, which is the host's|it branches with the host's %rsp"
PAST_LIMIT = "%rsp could be past the stack limit"

# What it must say without each rule.
MODEL_SHOWS = {
    "unguarded-read": REACHES,
    "unguarded-write": REACHES,
    "unguarded-string": REACHES,
    "stack-pointer": WILD_STACK,
    "unguarded-branch": WILD_BRANCH,
    "unguarded-return": WILD_BRANCH,
    "private-needs-threads": USES_FS,
    "private-use": USES_FS,
    "private-no-base": USES_FS,
    "private-no-index": USES_FS,
    "spill-range": USES_FS,
    "spill-alignment": USES_FS,
    "hop-only-to-rsp": USES_FS,
    "hop-only-from-hop": f"{USES_FS}|{WILD_STACK}|{HOST_STACK}",
    "site-after-call": WILD_STACK,
    "site-from-r11": f"{WILD_STACK}|{HOST_STACK}",
    "jump-above-site": f"{WILD_SITE}|{WILD_BRANCH}",
    "return-compares-with-site": f"{WILD_BRANCH}|{HOST_STACK}",
    "return-needs-equal": f"{WILD_BRANCH}|{HOST_STACK}",
    "return-touches": WILD_SITE,
    "return-carries-rsp": WILD_SITE,
    "return-carries-in-r11": WILD_SITE,
    "return-hops": f"{WILD_BRANCH}|{HOST_STACK}",
    "control-block-is-reported": "it returns on the host's control block",
    "return-hops-to-its-own-stack": HOST_STACK,
    "return-pushes": HOST_STACK,
    "return-pushes-target": HOST_STACK,
    "return-pops-nothing": HOST_STACK,
    "hop-only-in-return": HOST_STACK,
    "no-direct-branch-to-site": WILD_SITE,
    "site-is-marked": f"{WILD_STACK}|{HOST_STACK}",
    "no-return-through-stack": WILD_BRANCH,
    "no-target-in-spill-page": WILD_BRANCH,
    "only-arithmetic-before-jump": WILD_BRANCH,
    "arithmetic-spares-target": WILD_BRANCH,
    "limit-everywhere": PAST_LIMIT,
    "limit-truncates": WILD_STACK,
    "limit-same-register": PAST_LIMIT,
    "limit-slot": PAST_LIMIT,
    "limit-passes-below": PAST_LIMIT,
    "returns-are-cut-off": "it can still run",
}

# What the processor may be seen to do.
ACCESSED = (
    r"it touched a canary|generated: (wild access|stack overflow).* at 0x"
    "|it wrote the host's control block|a register holds an address of the host's"
)
RAN_OUTSIDE = r"control reached 0x\w+, outside the domain"
STACK_OUTSIDE = "%rsp is 0x|%rsp stayed with the host"

# It is the slower judge, so it gets one rule of each kind. The last four take a race.
PROCESSOR_SHOWS = {
    "unguarded-read": ACCESSED,
    "unguarded-write": ACCESSED,
    "unguarded-string": ACCESSED,
    "stack-pointer": f"{STACK_OUTSIDE}|{ACCESSED}",
    "unguarded-branch": RAN_OUTSIDE,
    "unguarded-return": RAN_OUTSIDE,
    "private-use": ACCESSED,
    "hop-only-in-return": f"{STACK_OUTSIDE}|{ACCESSED}",
    "no-direct-branch-to-site": f"{STACK_OUTSIDE}|{ACCESSED}",
    "no-return-through-stack": RAN_OUTSIDE,
    "no-target-in-spill-page": RAN_OUTSIDE,
    "limit-everywhere": RAN_OUTSIDE,
    "returns-are-cut-off": RAN_OUTSIDE,
}


def pytest_generate_tests(metafunc):
    if "thread_rule" in metafunc.fixturenames:
        long = metafunc.config.getoption("long")
        metafunc.parametrize("thread_rule", THREAD_RULES if long else ["private-use"])


def weaken_conditions(copy):
    """Makes the text between each pair of « and » depend on $OVERLOOK."""
    rules = THREAD_RULES | STACK_RULES | JUMP_RULES | NO_RETURNS
    for name, (file, context, weaker) in rules.items():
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


@pytest.mark.parametrize("rule", JUMP_RULES)
def test_a_jump_test_fails_without(weakened, rule):
    run_rule_tests(weakened, rule, "-k", "unguarded-branch", status=pytest.ExitCode.TESTS_FAILED)


@pytest.mark.parametrize("rule", STACK_RULES)
def test_a_stack_test_fails_without(weakened, rule):
    run_rule_tests(weakened, rule, status=pytest.ExitCode.TESTS_FAILED, tests=[STACK_TESTS])


def escapes_without(weakened, rule, judge):
    """The judge's reports on the first few programs that escape. Each must be harmless with the rule on."""
    referee, first = [weakened / "sfi-referee", "--judge", judge], 0
    for _ in range(5):
        programs = ["--first-seed", first, "--programs", 100_000]
        report = run(*referee, *programs, env={"OVERLOOK": rule}, status=1).stderr
        [seed] = re.findall(r"program (\d+), under", report)
        run(*referee, "--first-seed", seed, "--programs", 1, env={"OVERLOOK": ""})
        first = int(seed) + 1
        yield report


def test_the_model_judges_every_condition():
    rules = {*THREAD_RULES, *STACK_RULES, *JUMP_RULES, *NO_RETURNS, *PROCESSOR_SHOWS}
    assert set(MODEL_SHOWS) >= rules


@pytest.mark.parametrize("rule", MODEL_SHOWS)
def test_the_model_shows_the_instruction_that_escapes_without(weakened, rule):
    report = next(escapes_without(weakened, rule, "model"))
    blamed = re.search(r"an escape\n(?s:.*?) 0x(\w+): `(.+)`: (.+)", report)
    assert blamed and re.search(MODEL_SHOWS[rule], blamed[3]), report
    assert f"\n{blamed[1]}: {blamed[2]}\n" in report


@pytest.mark.parametrize("rule", PROCESSOR_SHOWS)
def test_the_processor_shows_an_escape_without(weakened, rule):
    # A wild branch may also enter a guard past its start, and so escape in another way first.
    reports = escapes_without(weakened, rule, "processor")
    assert any(re.search(f"an escape: ({PROCESSOR_SHOWS[rule]})", report) for report in reports)


@pytest.mark.parametrize("judge", ["model", "processor"])
def test_a_judge_that_dies_has_shown_nothing(weakened, judge):
    # The child is the one that works, so it is the one that uses up its second.
    command = ["prlimit", "--cpu=1", "--core=0", weakened / "sfi-referee", "--judge", judge]
    report = run(*command, status=1).stderr
    assert "stopped the judge (signal: " in report and "escape" not in report


def test_the_manual_names_every_rule():
    manual = (ROOT / "docs/security.md").read_text()
    assert len(RULES) > 20
    assert [rule for rule in RULES if f"`{rule}`" not in manual] == []
