"""Single-steps a child process, and holds its unwind tables against the calls that it really made."""

import bisect
import contextlib
import ctypes
import functools
import operator
import os
import signal
import subprocess
from pathlib import Path

from elftools.dwarf.callframe import FDE
from elftools.dwarf.dwarf_expr import DWARFExprParser
from pairing import DECODER, read_elf

TRACEME, CONTINUE, STEP, GET_REGISTERS = 0, 7, 9, 12
IMAGE_START = 0x1100_0000

# DWARF's numbers, and where each of its registers is in Linux's user_regs_struct.
RBP, RSP, R11, RIP = 6, 7, 11, 16
PRESERVED = (3, 6, 12, 13, 14, 15)
SLOTS = (10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16)
GS_BASE_SLOT, SLOT_COUNT = 22, 27

LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]


def ptrace(request, pid=0, data=0):
    assert LIBC.ptrace(request, pid, 0, data) == 0, os.strerror(ctypes.get_errno())


class Child:
    def __init__(self, pid, memory):
        self.pid, self.memory = pid, memory

    def resume(self, request):
        """Runs to the next trap, and returns the registers. Other signals are the child's own."""
        pending = 0
        while pending != signal.SIGTRAP:
            ptrace(request, self.pid, pending)
            _, status = os.waitpid(self.pid, 0)
            assert os.WIFSTOPPED(status), f"the program ended, with wait status {status:#x}"
            pending = os.WSTOPSIG(status)
        slots = (ctypes.c_uint64 * SLOT_COUNT)()
        ptrace(GET_REGISTERS, self.pid, slots)
        self.gs_base = slots[GS_BASE_SLOT]
        return [slots[slot] for slot in SLOTS]

    def read(self, address, size):
        return os.pread(self.memory.fileno(), size, address)

    def word(self, address):
        return int.from_bytes(self.read(address, 8), "little")


@contextlib.contextmanager
def traced(command):
    # Only the child can ask to be traced, and the call takes no lock.
    with subprocess.Popen(command, preexec_fn=lambda: ptrace(TRACEME)) as process:  # noqa: PLW1509
        try:
            os.waitpid(process.pid, 0)
            with Path(f"/proc/{process.pid}/mem").open("rb", buffering=0) as memory:
                yield Child(process.pid, memory)
        finally:
            process.kill()


class Tables:
    """An image's .eh_frame and function names."""

    def __init__(self, path):
        elf = read_elf(path)
        info = elf.get_dwarf_info()
        self.parser = DWARFExprParser(info.structs)
        entries = (entry for entry in info.EH_CFI_entries() if isinstance(entry, FDE))
        self.entries = sorted(entries, key=lambda entry: entry["initial_location"])
        self.starts = [entry["initial_location"] for entry in self.entries]
        rows = subprocess.check_output(["nm", "-n", "--defined-only", path], text=True).splitlines()
        self.symbols = [
            (int(at, 16), name) for at, kind, name in map(str.split, rows) if kind in "tTW"
        ]
        copies = elf.get_section_by_name(".sfi.copies") or {"sh_addr": 0, "sh_size": 0}
        self.copies = range(copies["sh_addr"], copies["sh_addr"] + copies["sh_size"])
        self.row = functools.cache(self.find_row)

    def name(self, address):
        return self.symbols[bisect.bisect(self.symbols, (address, "~")) - 1][1]

    def find_row(self, address):
        entry = self.entries[bisect.bisect(self.starts, address) - 1]
        if 0 <= address - entry["initial_location"] < entry["address_range"]:
            return [row for row in entry.get_decoded().table if row["pc"] <= address][-1]
        return None

    def evaluate(self, expression, registers, child, *stack):
        stack = list(stack)
        for step in self.parser.parse_expr(expression):
            name = step.op_name.removeprefix("DW_OP_")
            if name.startswith("breg"):
                stack.append(registers[int(name[4:])] + step.args[0])
            elif name.startswith("lit"):
                stack.append(int(name[3:]))
            elif name == "const8u":
                stack.append(step.args[0])
            elif name == "deref":
                stack.append(child.word(stack.pop()))
            elif name == "plus_uconst":
                stack.append(stack.pop() + step.args[0])
            else:
                binary = {
                    "plus": operator.add,
                    "and": operator.and_,
                    "ge": operator.ge,
                    "shl": operator.lshift,
                }
                right = stack.pop()
                stack.append(binary[name](stack.pop(), right))
        return stack.pop()

    def caller(self, address, registers, child):
        """The caller's registers, or None if the tables decline to say."""
        row = self.row(address)
        if row is None or row[RIP].type == "UNDEFINED":
            return None
        rule = row["cfa"]
        frame = (
            self.evaluate(rule.expr, registers, child)
            if rule.expr
            else registers[rule.reg] + rule.offset
        )
        # A return with threads takes %rsp out of the domain, and carries it in %r11.
        has_hopped = registers[RSP] >> 32 != frame >> 32
        own_stack = range(registers[R11 if has_hopped else RSP], frame)
        caller = [*registers]
        caller[RSP] = frame
        for number in row.keys() & {*PRESERVED, RSP, RIP}:
            kind, argument = row[number].type, row[number].arg
            if kind == "OFFSET":
                caller[number] = child.word(frame + argument)
            elif kind == "REGISTER":
                caller[number] = registers[argument]
            elif kind == "VAL_OFFSET":
                caller[number] = frame + argument
            # In a realigned frame, gcc leaves its rules on %rbp in force after popping that.
            elif kind.endswith("EXPRESSION") and (number == RIP or registers[RBP] in own_stack):
                value = self.evaluate(argument, registers, child, frame)
                caller[number] = child.word(value) if kind == "EXPRESSION" else value
        return caller


def essence(registers):
    return [registers[number] for number in (RIP, RSP, *PRESERVED)]


def unwinding_error(calls, tables, bias, registers, child):
    """None if unwinding gives back each call's return address and preserved registers."""
    address = registers[RIP] - bias
    remaining = list(calls)
    # A cold stub is a frame of its own, which no call made.
    for _ in range(2 * len(calls)):
        is_stub = tables.name(address) == "__sfi_cold"
        try:
            registers = tables.caller(address, registers, child)
        except (OSError, OverflowError):
            return "goes astray"
        if registers is None:
            return "ends"
        if not (is_stub or essence(registers) == remaining.pop()):
            return "goes astray"
        if not remaining:
            return None
        address = registers[RIP] - bias - 1
    return "goes astray" if calls else None


def step_through(command, image):
    """Returns the functions that ran between two int3s, and where and how unwinding failed in each."""
    tables = Tables(image)
    functions, failures, calls = set(), {}, []
    with traced(command) as child:
        registers = child.resume(CONTINUE)
        bias = child.gs_base and child.gs_base + IMAGE_START
        decode = functools.cache(lambda at: next(DECODER.disasm_lite(child.read(at, 15), at, 1)))
        while True:
            # The loader's signal handler runs when the domain first enters x87 code.
            while bias and registers[RIP] >> 32 != bias >> 32:
                registers = child.resume(STEP)
            at, size, mnemonic, operands = decode(registers[RIP])
            if mnemonic == "int3":
                return functions, failures
            if calls and calls[-1][0] == at:
                calls.pop()
            name = tables.name(at - bias)
            functions.add(name)
            if error := unwinding_error(calls, tables, bias, registers, child):
                failures.setdefault(name, {})[f"{at - bias:#x} {mnemonic} {operands}"] = error
            if mnemonic.endswith("call"):
                calls.append([at + size, *essence(registers)[1:]])
            # An inlined call pushes its original's return address, and its return pops that.
            is_inlined = at - bias in tables.copies and operands == "r11"
            if is_inlined and mnemonic == "push":
                calls.append([registers[R11], *essence(registers)[1:]])
            elif is_inlined and mnemonic == "pop" and calls[-1][1] == registers[RSP] + 8:
                calls.pop()
            registers = child.resume(STEP)
