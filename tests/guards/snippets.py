"""Random instances of each kind of instruction that gets a guard."""

from dataclasses import dataclass, field
from random import Random

REGISTERS = ["rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", *(f"r{n}" for n in range(8, 16))]
SUFFIXES = {8: "b", 16: "w", 32: "l", 64: "q"}


def sized(register, bits):
    if register[1].isdigit():
        return "%" + register + {8: "b", 16: "w", 32: "d", 64: ""}[bits]
    stem = register[1:]
    return "%" + {8: stem.removesuffix("x") + "l", 16: stem, 32: "e" + stem, 64: register}[bits]


@dataclass
class Snippet:
    """`setup` and `body` run with the flags and the red zone already filled."""

    random: Random
    name: str
    setup: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    # Registers that end up holding an address, and the operand that it is counted from.
    addresses: dict[str, str] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    flags_are_defined: bool = True

    def pick(self, *choices):
        return self.random.choice(choices)

    def register(self, *choices):
        """A register that has no other job here."""
        register = self.pick(*(r for r in choices or REGISTERS if r not in self.taken))
        self.taken.add(register)
        return register

    def number(self, value, *choices):
        register = self.register(*choices)
        self.setup.append(f"mov ${value}, %{register}")
        return register

    def pointer(self, symbol, offset=0, *choices):
        register = self.register(*choices)
        self.setup.append(f"lea {symbol}{offset:+}(%rip), %{register}")
        self.addresses[register] = f"{symbol}(%rip)"
        return register

    def thread_offset(self, symbol, offset, *choices):
        register = self.number(f"{symbol}@tpoff{offset:+}", *choices)
        self.addresses[register] = f"{symbol}@tpoff"
        return register

    def thread_operand(self, symbol="per_thread", offset=None):
        offset = self.random.randrange(192, 320, 16) if offset is None else offset
        shape = self.pick("fixed", "base", "index", "both")
        if shape == "fixed":
            return f"%fs:{symbol}@tpoff{offset:+}"
        displacement = self.pick(0, 8, -128, 4096)
        if shape == "base":
            return f"%fs:{displacement}(%{self.thread_offset(symbol, offset - displacement)})"
        index, scale = self.random.randint(-9, 9), self.pick(1, 2, 4, 8)
        if shape == "index":
            return f"%fs:{symbol}@tpoff{offset - index * scale:+}(,%{self.number(index)},{scale})"
        base = self.thread_offset(symbol, offset - displacement - index * scale)
        return f"%fs:{displacement}(%{base},%{self.number(index)},{scale})"

    def operand(self, symbol="memory", offset=None):
        """A memory operand of any shape. By default it is in the middle of `memory` or `per_thread`."""
        if symbol == "memory" and self.random.random() < 0.3:
            return self.thread_operand()
        offset = self.random.randrange(192, 320, 16) if offset is None else offset
        shape = self.pick("rip", "base", "base", "index", "index")
        if shape == "rip":
            return f"{symbol}{offset:+}(%rip)"
        displacement = self.pick(0, 8, -128, 4096, -0x7000_0000)
        if shape == "base":
            return f"{displacement}(%{self.pointer(symbol, offset - displacement)})"
        index, scale = self.random.randint(-9, 9), self.pick(1, 2, 4, 8)
        base = self.pointer(symbol, offset - displacement - index * scale)
        return f"{displacement}(%{base},%{self.number(index)},{scale})"

    def target(self, label):
        """The operand of an indirect branch to `label`."""
        place = self.pick("register", "register", "data", "data", "thread")
        if place == "register":
            return f"*%{self.pointer(label)}"
        if place == "thread":
            self.setup.append(f"mov %{self.pointer(label)}, %fs:thread_slot@tpoff")
            return "*" + self.thread_operand("thread_slot", 0)
        self.data.append(f"{self.name}_slot: .quad {label}")
        return "*" + self.operand(f"{self.name}_slot", 0)

    def next_function(self):
        """A name, and the lines that end this function and start one with that name."""
        label = f"{self.name}_next"
        return label, ["ud2", f".type {label}, @function", f"{label}:"]

    def forget_return_address(self, depth=8):
        self.body.append(f"movq $0, -{depth}(%rsp)")


def integer_access(s):
    bits = s.pick(8, 16, 32, 64)
    operand, value = s.operand(), sized(s.register(), bits)
    operation = s.pick("mov", "add", "adc", "sbb", "cmp", "xchg", "xor")
    s.body.append(s.pick(f"{operation} {operand}, {value}", f"{operation} {value}, {operand}"))


def load_over_own_base(s):
    base = s.pointer("memory", 200)
    del s.addresses[base]
    s.body.append(f"mov 8(%{base}), {sized(base, s.pick(32, 64))}")


def high_byte_access(s):
    value = s.register("rax", "rbx", "rcx", "rdx")
    if s.pick(True, False):
        operand = f"(%{s.pointer('memory', 200, *REGISTERS[:7])})"
    else:
        operand = f"%fs:(%{s.thread_offset('per_thread', 200, *REGISTERS[:7])})"
    s.body.append(s.pick(f"mov %{value[1]}h, {operand}", f"adc {operand}, %{value[1]}h"))


def implicit_register_access(s):
    s.taken |= {"rax", "rcx", "rdx"}
    operand, value = s.operand(), s.register()
    choices = [f"lock cmpxchg %{value}, {operand}", f"lock cmpxchg8b {operand}"]
    choices += [f"cmovle {operand}, %{value}", f"seto {operand}", f"lock incq {operand}"]
    s.body.append(s.pick(*choices))


def vector_access(s):
    operand, vector = s.operand(), f"%xmm{s.random.randrange(16)}"
    s.body.append(s.pick(f"movdqa {vector}, {operand}", f"paddd {operand}, {vector}"))


def push_and_pop(s):
    s.body += [f"push {s.operand()}", f"pop {s.operand()}"]


def string(s):
    s.pointer("memory", s.random.randrange(192, 320), "rsi")
    s.pointer("memory", s.random.randrange(192, 320), "rdi")
    s.number(s.pick(0, 1, 7), "rcx")
    operation = s.pick("movs", "stos", "lods", "cmps", "scas") + s.pick(*SUFFIXES.values())
    s.body += [s.pick("cld", "std"), s.pick("", "rep ") + operation, "cld"]


def table_lookup(s):
    s.pointer("memory", 100, "rbx")
    s.body.append("xlat")


def masked_store(s):
    s.pointer("memory", 200, "rdi")
    s.body.append(f"maskmovdqu %xmm{s.random.randrange(16)}, %xmm{s.random.randrange(16)}")


def bit_test(s):
    offset = sized(s.number(s.random.randint(-900, 900)), s.pick(16, 32, 64))
    operation = s.pick("bt", "bts", "btr", "btc", "lock bts", "lock btr", "lock btc")
    s.body.append(f"{operation} {offset}, {s.operand()}")
    s.body += ["setc memory(%rip)", "setz memory+1(%rip)"]
    s.flags_are_defined = False


def thread_local(s):
    base, value = s.number("per_thread@tpoff"), s.register()
    operand = s.pick("%fs:per_thread@tpoff", f"%fs:8(%{base})")
    s.body.append(s.pick(f"adc {operand}, %{value}", f"xchg %{value}, {operand}"))
    s.body.append(f"mov $0, %{base}")


def thread_local_load(s):
    """The destination may serve the guard, unless it is part of the address or keeps some bits."""
    base = s.thread_offset("per_thread", 200)
    if s.pick(True, False):
        del s.addresses[base]
        s.body.append(f"mov %fs:8(%{base}), {sized(base, s.pick(32, 64))}")
    else:
        s.body.append(f"mov {s.thread_operand()}, {sized(s.register(), s.pick(*SUFFIXES))}")


def thread_pointer(s):
    base, value = s.number("per_thread@tpoff+200"), s.register()
    s.body += s.pick(
        [f"add %fs:0, %{base}"],
        [f"mov %fs:0, %{value}", f"lea (%{base},%{value}), %{base}"],
        [f"mov %fs:0x10, %{value}", f"lea (%{base},%{value}), %{base}"],
    )
    s.body += [f"mov (%{base}), %{value}", f"notq 8(%{base})", f"mov $0, %{base}"]
    s.flags_are_defined = False


def thread_local_string(s):
    s.thread_offset("per_thread", 200, "rsi"), s.pointer("memory", 200, "rdi")
    s.thread_offset("per_thread", 100, "rbx"), s.number(s.pick(0, 1, 7), "rcx")
    copy = "movsq %fs:(%rsi), (%rdi)"
    s.body.append(s.pick(copy, f"rep {copy}", "lodsw %fs:(%rsi)", "xlat %fs:(%rbx)"))


def stack_pointer_write(s):
    distance = s.pick(256, 4096, 0x18_0000)
    register = s.register()
    s.setup.append(f"lea -{distance}(%rsp), %{register}")
    s.addresses[register] = "(%rsp)"
    down = s.pick(
        [f"mov %{register}, %rsp"],
        [f"xchg %{register}, %rsp"],
        [f"lea -{distance}(%rsp), %rsp"],
        [f"sub ${distance}, %rsp"],
        [f"mov %{register}, stack_slot(%rip)", f"mov {s.operand('stack_slot', 0)}, %rsp"],
    )
    amount = s.number(distance)
    up = s.pick(
        f"lea {distance}(%rsp), %rsp", f"lea (%rsp,%{amount}), %rsp", f"add %{amount}, %rsp"
    )
    s.body += [*down, up]


def frame(s):
    s.taken.add("rbp")
    s.body += [*s.pick(["enter $32, $0"], ["push %rbp", "mov %rsp, %rbp", "push $1"]), "leave"]


def flags_through_stack(s):
    s.body += [f"push ${s.random.getrandbits(12) & 0x8D5}", "popf"]


def indirect_jump(s):
    label, lines = s.next_function()
    s.body += [f"jmp {s.target(label)}", *lines]


def switch(s):
    """The sum changes the flags, and the compare after it makes new ones that the cases read."""
    table, label = f"{s.name}_table", f".L{s.name}_case"
    base, index, target = s.pointer(table), s.number(1), s.register()
    s.data.append(f"{table}: .long {label}0 - {table}, {label}1 - {table}")
    s.body += [f"movslq (%{base},%{index},4), %{target}", f"add %{base}, %{target}"]
    s.body += [f"cmp %{s.register()}, %{s.register()}", f"jmp *%{target}"]
    s.body += [f"{label}0: ud2", f"{label}1: mov $0, %{target}"]


def call_and_return(s):
    callee = s.pick("returns_here", "returns_elsewhere")
    s.body.append(f"call {s.pick(lambda: callee, lambda: s.target(callee))()}")
    s.forget_return_address()


def results_in_scratch(s):
    """The callee leaves its results in %r11 and the flags, and returns in one way or another."""
    s.taken.add("r11")
    callee, link = f"{s.name}_callee", s.register()
    way_back = s.pick("ret", f"pop %{link}; jmp *%{link}", "jmp returns_here")
    s.functions += [f"local_fn {callee}", "add $0x7f, %r11", way_back]
    s.body += [f"call {s.pick(lambda: callee, lambda: s.target(callee))()}", f"mov $0, %{link}"]
    s.forget_return_address()


def label_after_call(s):
    """With threads the label is a return site, which each kind of branch has to get past."""
    label = s.pick(f".L{s.name}_after", f"{s.name}_after")
    if not label.startswith(".L"):
        s.body.append(f".globl {label}")
    s.body += s.pick(
        lambda: ["nop"],
        lambda: [f"jc {label}"],
        lambda: [f"jnc 1f; jmp {s.target(label)}; 1:"],
        lambda: [f"jnc 1f; push %{s.pointer(label)}; ret; 1:"],
    )()
    # A label inside a function that data points to, as for a computed goto, needs no bytes kept.
    s.data.append(f".quad {label}")
    s.functions.append(f"endfn {s.name}")
    s.body += ["call returns_here", f"{label}:"]
    s.forget_return_address()


def return_with_pop(s):
    s.body += ["push $1", "push $2", "call pops_two"]
    s.forget_return_address(24)


def return_as_jump(s):
    label, lines = s.next_function()
    s.body += [f"push %{s.pointer(label)}", "ret", *lines]
    s.forget_return_address()


def short_branch(s):
    s.number(s.pick(0, 1, 2), "rcx")
    operand, value = f"(%{s.pointer('memory', 200)})", s.register()
    s.body += [f"{s.pick('jrcxz', 'loop', 'loope')} 1f", *[f"xchg %{value}, {operand}"] * 23, "1:"]


def system_call(s):
    """write(1, memory, 0). The kernel leaves %rcx and %r11 with values of its own."""
    s.number(1, "rax"), s.number(1, "rdi"), s.pointer("memory", 0, "rsi"), s.number(0, "rdx")
    s.body += ["syscall", "mov $0, %ecx", "mov $0, %r11d"]


def cpuid(s):
    s.number(0, "rax")
    s.body += ["cpuid", "mov $0, %eax"]


KINDS = [
    integer_access,
    load_over_own_base,
    high_byte_access,
    implicit_register_access,
    vector_access,
    push_and_pop,
    string,
    table_lookup,
    masked_store,
    bit_test,
    thread_local,
    thread_local_load,
    thread_pointer,
    thread_local_string,
    stack_pointer_write,
    frame,
    flags_through_stack,
    indirect_jump,
    switch,
    call_and_return,
    results_in_scratch,
    label_after_call,
    return_with_pop,
    return_as_jump,
    short_branch,
    system_call,
    cpuid,
]
