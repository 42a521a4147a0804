"""Each guard as it should be, then with one detail wrong, and exactly the rules that must fire."""

import pytest
from handmade import CODE, PAGE, SYMBOLS, Module, broken_rules, from_source

CASES = []


def case(rules, name, source, protect="all"):
    CASES.append(pytest.param(source, protect, rules, id=f"{rules or 'accepted'}: {name}"))


def cases(rules, *sources, protect="all"):
    for source in sources:
        case(rules, f"{source} ({protect})", source, protect)


def wrong(source, old, new):
    assert source.count(old) == 1
    return source.replace(old, new)


# Memory operands.

cases(
    "",
    "mov gs:[ebx + ecx*4 + 8], rax",
    "mov rax, gs:[r13d - 0x7fffffff]",
    "65 67 48 8b 04 25 10 00 00 00 = mov rax, gs:[0x10]",
    "67 65 a3 10 00 00 00 = mov gs:[0x10], eax",
    "lock cmpxchg16b gs:[esi]",
    "65 67 c4 e2 6d 90 04 8b = vpgatherdd ymm0, gs:[ebx + ymm1*4], ymm2",
    "65 67 62 f2 7d 49 a0 04 8b = vpscatterdd gs:[ebx + zmm1*4] {k1}, zmm0",
    "mov [rsp + 0x100000], rax",
    "mov [rsp - 0x100000], rax",
    "mov [rip + @DATA], rax",
    "mov [rip + @DOMAIN], rax",
    "lea rax, [rbx + rcx*8]",
    "0f 1f 04 00 = nop [rax + rax]",
    "44 0f b9 00 =",
    "bts dword ptr gs:[eax], 0x1f",
    "bts rax, rcx",
    "65 67 66 0f ae 33 = clwb gs:[ebx]",
)
WILD = [
    "[rbx]",
    "[ebx]",
    "gs:[rbx]",
    "gs:[rsp]",
    "[esp]",
    "[r12]",
    "[rsp + rax]",
    "[rsp + 0x100001]",
    "[rsp - 0x100001]",
    "[rip + @BELOW_DOMAIN]",
    "gs:[rip + @DATA]",
    "[eip + @DATA]",
    "gs:[eip + @DATA]",
]
for operand in WILD:
    cases("unguarded-read", f"mov rax, {operand}")
    cases("", f"mov rax, {operand}", protect="writes")
for protect in ["all", "writes"]:
    cases("unguarded-write", *(f"mov {operand}, rax" for operand in WILD), protect=protect)
    cases("unguarded-read", "mov rax, fs:[ebx]", "mov rax, fs:[rsp]", protect=protect)
    cases(
        "unguarded-write",
        "mov fs:[ebx], rax",
        "65 48 89 04 25 00 00 00 80 = mov gs:[0xffffffff80000000], rax",
        "65 a3 00 00 00 00 01 00 00 00 = movabs gs:[0x100000000], eax",
        "65 62 f2 7d 49 a0 04 8b = vpscatterdd gs:[rbx + zmm1*4] {k1}, zmm0",
        "62 f2 7d 49 a0 04 8c = vpscatterdd [rsp + zmm1*4] {k1}, zmm0",
        "xchg [rbx], rax",
        "cmpxchg [rbx], rax",
        "pop qword ptr [rbx]",
        "sete [rbx]",
        "fnstcw [rbx]",
        "stmxcsr [rbx]",
        "vmaskmovps [rbx], ymm0, ymm1",
        "pextrb [rbx], xmm0, 1",
        "66 0f ae 33 = clwb [rbx]",
        protect=protect,
    )
cases(
    "unguarded-read",
    "prefetcht0 [rbx]",
    "clflush [rbx]",
    "push qword ptr [rbx]",
    "vblendvps ymm0, ymm1, [rbx], ymm2",
    "c4 e3 f1 68 03 20 = vfmaddps xmm0, xmm1, xmm2, [rbx]",
    "c4 e2 6d 90 04 8c = vpgatherdd ymm0, [rsp + ymm1*4], ymm2",
)

# Instructions and prefixes.

cases(
    "",
    "fsin; paddb mm0, mm1; emms; aesenc xmm0, xmm1; sha1msg1 xmm0, xmm1; mulx rax, rbx, rcx",
    "vpaddd zmm16, zmm1, zmm31; kmovw k1, eax; vzeroupper; pause; lfence; std; cld",
    "rdtsc; rdtscp; rdrand rax; rdseed rax; xgetbv; lahf; sahf; pushfq; hlt; ud2; int3",
    "f3 0f 1e fa = endbr64; 66 90 = nop; 66 0f 1f 44 00 00 = nop [rax + rax]",
    "a:; jrcxz @a; jecxz @a; loop @a; loope @a; loopne @a",
    "67 e8 00 00 00 00 =",
    "fnstenv [rsp]; fldenv [rsp]",
    "f6 04 24 01 = test byte ptr [rsp], 1; d1 e0 = shl eax, 1; bswap eax",
    "48 e9 00 00 00 00 =",
    "66 f0 67 65 ff 00 = lock inc word ptr gs:[eax]",
    "65 67 f0 66 ff 00 = lock inc word ptr gs:[eax]",
)
cases(
    "forbidden-instruction",
    *["syscall", "sysenter", "int 0x80", "f1 = int1", "cpuid", "iretq", "in al, dx", "cli"],
    *["popfq", "leave", "cb = retf", "65 67 ff 28 =", "65 67 ff 18 ="],
    *[
        "mov gs, eax",
        "mov eax, fs",
        "pop gs",
        "push fs",
        "65 67 0f b5 00 = lgs eax, ptr gs:[eax]",
        "swapgs",
    ],
    *["wrgsbase rax", "wrfsbase rax", "rdfsbase rax", "0f 01 ef = wrpkru", "sgdt gs:[eax]"],
    *["65 67 0f ae 20 =", "65 67 0f ae 28 =", "fxsave gs:[eax]", "fxrstor gs:[eax]"],
    *["c7 f8 00 00 00 00 =", "f3 48 0f 1e c8 = rdsspq rax", "f3 48 0f ae e8 = incsspq rax"],
    *["push ax", "pop ax", "66 9c = pushf", "66 6a 00 ="],
    *["bt gs:[eax], rcx", "bts [rsp], ecx", "btr [rip + @DATA], cx", "btc gs:[eax], rcx"],
    *[
        "0f 01 fc = clzero",
        "65 67 c4 e2 7a 4b 04 08 =",
        "f3 0f a7 c8 =",
        "0f 18 20 =",
        "0f ff c0 =",
    ],
    # Spare encodings of `test` and `shl`, and a 16-bit `bswap`.
    *["f6 0c 24 01 =", "f7 c8 01 00 00 00 =", "d1 f0 =", "48 c1 f0 20 =", "66 0f c8 ="],
    # Operands that no explicit operand shows.
    *["xlatb", "enter 8, 3", "65 67 66 0f 38 f8 08 =", "0f 01 c8 = monitor", "6c ="],
)
cases(
    "prefix",
    "65 65 67 89 00 =",
    "65 67 67 89 00 =",
    "64 65 67 89 00 =",
    "65 2e 67 89 00 =",
    "3e 65 67 89 00 =",
    "36 65 67 89 00 =",
    "26 65 67 89 00 =",
    "48 65 67 89 00 =",
    "48 48 89 c0 =",
    "66 48 89 c0 =",
    "66 66 90 =",
    "f3 f2 0f 10 c0 =",
    "66 f3 0f 10 c0 =",
    "f3 89 c0 =",
    "67 89 c0 =",
    "65 89 c0 =",
    "f2 f0 ff 04 24 =",
    "3e 74 00 =",
    "f2 e9 00 00 00 00 =",
    # AMD takes a 16-bit displacement here, and then runs the rest.
    "66 e9 00 00 00 00 =",
    "66 e8 00 00 00 00 =",
    "66 0f 84 00 00 00 00 =",
    "66 eb 00 =",
)
cases("undecodable", "06 90 =", "f0 89 c0 =", "d5 90 =", "66 c5 f8 77 =", "62 f4 7c 18 01 c0 =")

# Confined registers.

CONFINE_RSI = "mov esi, esi; add rsi, [rip + @BASE]"
CONFINE_RDI = "mov edi, edi; add rdi, [rip + @BASE]"
MOVS = "f3 a4 = rep movsb [rdi], [rsi]"
CMPS = "f3 a6 = repe cmpsb [rsi], [rdi]"
STOS = "f3 48 ab = rep stosq [rdi], rax"
SCAS = "f2 ae = repne scasb al, [rdi]"
LODS = "ac = lodsb al, [rsi]"
MASKMOVS = ["maskmovq mm0, mm1", "maskmovdqu xmm0, xmm1", "vmaskmovdqu xmm0, xmm1"]
BOTH = f"{CONFINE_RSI}; {CONFINE_RDI}"

cases("", f"{BOTH}; {MOVS}", f"{BOTH}; {CMPS}", f"{CONFINE_RSI}; {LODS}")
cases("", *(f"{CONFINE_RDI}; {user}" for user in [STOS, SCAS, *MASKMOVS]))
cases("", f"{CONFINE_RDI}; {MOVS}", CMPS, SCAS, LODS, protect="writes")
cases("unguarded-string", MOVS, STOS, *MASKMOVS, f"{CONFINE_RSI}; {MOVS}", protect="writes")
cases(
    "unguarded-string",
    *[MOVS, CMPS, STOS, SCAS, LODS, *MASKMOVS],
    *(f"{half}; {user}" for half in [CONFINE_RSI, CONFINE_RDI] for user in [MOVS, CMPS]),
    f"{CONFINE_RDI}; {CONFINE_RSI}; {MOVS}",
    f"{CONFINE_RSI}; nop; {CONFINE_RDI}; {MOVS}",
    f"{CONFINE_RSI}; {STOS}",
    f"{CONFINE_RDI}; {LODS}",
    f"{CONFINE_RDI}; {STOS}; {STOS}",
)
cases(
    "prefix",
    *(f"{BOTH}; {code} =" for code in ["67 a4", "64 a4", "65 a4", "f2 a4", "f2 f3 a6"]),
    *(f"{CONFINE_RDI}; {prefix} 66 0f f7 c1 =" for prefix in ["64", "65", "67"]),
)

# Every guard starts and ends its work on %rdi alike, so each is tried with each of these mistakes.

TRUNCATE = "mov edi, edi"
ADD_BASE = "add rdi, [rip + @BASE]"
LOOK_UP = "cmp byte ptr gs:[edi - 0x10000000], 0"
CHECK = f"{TRUNCATE}; {LOOK_UP}; jbe @miss; {ADD_BASE}"
RESTORE = "mov eax, [rip + @SPILL]; add al, 0x7f; sahf; mov rax, [rip + @DATA]"
PUT_RETURN = "mov [rsp], rdi"
PUT_SLOT = "mov [rip + @TARGET], rdi"
JUMP_SLOT = "jmp qword ptr [rip + @TARGET]"

GUARDS = {
    "stos": ("unguarded-string", f"{CONFINE_RDI}; {STOS}"),
    "movs": ("unguarded-string", f"{BOTH}; {MOVS}"),
    "stack": ("stack-pointer", f"{CONFINE_RDI}; mov rsp, rdi"),
    "jmp": ("unguarded-branch", f"{CHECK}; jmp rdi"),
    "call": ("unguarded-branch", f"{CHECK}; call rdi"),
    "jmp slot": ("unguarded-branch", f"{CHECK}; {PUT_SLOT}; {RESTORE}; {JUMP_SLOT}"),
    "call slot": ("unguarded-branch", f"{CHECK}; {PUT_SLOT}; call qword ptr [rip + @TARGET]"),
    "ret $n": ("unguarded-return", f"{CHECK}; {PUT_RETURN}; {RESTORE}; ret 8"),
    "ret": ("unguarded-return", f"{CHECK}; {PUT_RETURN}; {RESTORE}; ret"),
}
VARIANTS = {
    TRUNCATE: ["8b ff = mov edi, edi", "mov edi, [rsp]", "mov edi, gs:[eax]", "lea edi, [rax + 1]"],
    LOOK_UP: ["cmp gs:[edi - 0x10000000], dil", "cmp byte ptr gs:[edi - 0x10000000], 0x7f"],
}
MISTAKES = {
    TRUNCATE: [
        *["nop", "mov rdi, rdi", "mov di, di", "mov dil, dil", "lea rdi, [rdi]", "mov eax, edi"],
        *["mov r15d, r15d", "mov [rsp], edi", "movsxd rdi, edi", f"{TRUNCATE}; not rdi"],
        # With a zero source, or a false comparison, these leave the upper half alone.
        *["bsf edi, eax", "bsr edi, eax", "tzcnt edi, eax", "cmpxchg edi, eax"],
    ],
    ADD_BASE: [
        *["nop", "add edi, [rip + @BASE]", "add rax, [rip + @BASE]", "sub rdi, [rip + @BASE]"],
        *["add rdi, [rip + @AFTER_BASE]", "add rdi, [rip + @SPILL]", "add rdi, rax"],
        *["add [rip + @BASE], rdi", "65 67 48 03 3c 25 00 f0 ff 00 = add rdi, gs:[0xfff000]"],
        *[f"{ADD_BASE}; {ADD_BASE}", f"{ADD_BASE}; not rdi", f"not rdi; {ADD_BASE}"],
    ],
    LOOK_UP: [
        "nop",
        "cmp byte ptr gs:[edi - 0xfffffff], 0",
        "cmp byte ptr gs:[eax - 0x10000000], 0",
        "cmp byte ptr gs:[edi + eax - 0x10000000], 0",
        "cmp word ptr gs:[edi - 0x10000000], 0",
        "cmp al, gs:[edi - 0x10000000]",
        "test gs:[edi - 0x10000000], al",
        f"{LOOK_UP}; cmp eax, ebx",
    ],
    "jbe @miss": ["nop", "jb @miss", "je @miss", "ja @miss", "jle @miss"],
    PUT_RETURN: ["nop", "mov [rsp + 8], rdi", "mov [rsp], edi", "mov [rsp], rax", "push rdi"],
    PUT_SLOT: ["nop", "mov [rip + @DATA], rdi", "mov [rip + @TARGET], edi", "mov [rsp], rdi"],
    "sahf": [
        *["nop", "pop rax", "push rax", "mov [rsp], rax", "mov [rip + @SPILL], rax"],
        *["mov rax, [rsp]", "add byte ptr [rsp], 1", "add bl, 1", "sahf; sahf; sahf; sahf"],
    ],
    "jmp rdi": ["jmp rax", "jmp r15", "jmp rsp", "jmp qword ptr gs:[edi]", "jmp qword ptr [rsp]"],
    "mov rsp, rdi": ["mov rsp, rax", "mov esp, edi", "xchg rsp, rdi", "mov rsp, gs:[edi]"],
}
# Reads may have any shape under `writes`, but those that a guard relies on may not.
MISTAKES_UNDER_WRITES = {
    ADD_BASE: [
        *["add rdi, gs:[rip + @BASE]", "add rdi, [eip + @BASE]", "add rdi, [rax + 0xfff000]"],
    ],
    LOOK_UP: ["cmp byte ptr [edi - 0x10000000], 0", "cmp byte ptr gs:[rdi - 0x10000000], 0"],
    JUMP_SLOT: ["jmp qword ptr gs:[rip + @TARGET]", "jmp qword ptr [eip + @TARGET]"],
    "jmp rdi": ["jmp qword ptr [rdi]"],
    "mov rsp, rdi": ["mov rsp, [rdi]"],
}

for name, (rule, guard) in GUARDS.items():
    source = f"{guard}; miss:; ud2"
    case("", name, f"start:; {source}; jmp @start")
    for rules, changes, protect in [
        ("", VARIANTS, "all"),
        (rule, MISTAKES, "all"),
        (rule, MISTAKES_UNDER_WRITES, "writes"),
    ]:
        for old in (old for old in changes if old in guard):
            for new in changes[old]:
                case(rules, f"{name} with {new} for {old}", wrong(source, old, new), protect)

    lines = guard.split("; ")
    for index in range(1, len(lines)):
        entered = "; ".join([*lines[:index], "inside:", *lines[index:], "miss:"])
        case("branch-target", f"into {name} at {index}", f"jmp @inside; {entered}; ud2")
        case("branch-target", f"back into {name} at {index}", f"{entered}; call @inside")

    # What is inside a guard gets no leave from the ordinary checks.
    case("unguarded-read", f"{name} from a wild load", wrong(source, TRUNCATE, "mov edi, [rax]"))
    case("prefix", f"{name} with a prefix", wrong(source, TRUNCATE, "f3 89 ff ="))

RETURN = f"{GUARDS['ret'][1]}; miss:; ud2"
case(
    "", "six restores", wrong(RETURN, "sahf", "mov al, [rip + @DATA]; mov ax, [rip + @DATA]; sahf")
)
case("", "the long form of add", wrong(RETURN, "add al, 0x7f", "80 c0 7f = add al, 0x7f"))
case("", "a far miss", wrong(RETURN, "jbe @miss", "jbe @GATES"))
case("", "the other form of mov", f"{CONFINE_RDI}; 48 8b e7 = mov rsp, rdi")
case("stack-pointer", "restoring %rsp", wrong(RETURN, "sahf", "mov rsp, [rip + @DATA]"))

# One instruction may set the flags on the way out of a jump's guard, if it writes neither the
# target, memory nor %rsp.
JUMP = f"{GUARDS['jmp'][1]}; miss:; ud2"
JUMP_BY_SLOT = f"{GUARDS['jmp slot'][1]}; miss:; ud2"


def before_jump(code, branch="jmp rdi"):
    return wrong(JUMP, "jmp rdi", f"{code}; {branch}")


for arithmetic in ["shr eax, 16", "add rbx, rdi", "cmp rax, rsp", "xor bh, 1"]:
    case("", f"{arithmetic} before a jump", before_jump(arithmetic))
    case("unguarded-branch", f"{arithmetic} before a call", before_jump(arithmetic, "call rdi"))
    case(
        "unguarded-branch",
        f"{arithmetic} before a jump through the slot",
        wrong(JUMP_BY_SLOT, JUMP_SLOT, f"{arithmetic}; {JUMP_SLOT}"),
    )
    case(
        "unguarded-return",
        f"{arithmetic} before a return",
        wrong(RETURN, "; ret", f"; {arithmetic}; ret"),
    )
for mistake in [
    *["add rdi, rbx", "shr edi, 1", "sub di, 1", "xor dil, 1", "48 03 fb = add rdi, rbx"],
    *["xor qword ptr [rsp], 1", "add rax, [rip + @DATA]", "shr eax, 1; shr eax, 1"],
    *["xadd rax, rdi", "xchg rbx, rdi", "pop rax"],
]:
    case("unguarded-branch", f"{mistake} before a jump", before_jump(mistake))
case(
    "unguarded-branch",
    "a high byte of the target before a jump",
    before_jump("xor bh, 1").replace("rdi", "rbx").replace("edi", "ebx"),
)
case("stack-touch unguarded-branch", "add rsp before a jump", before_jump("add rsp, 8"))
case("branch-target", "to the arithmetic", "jmp @inside; " + before_jump("inside:; shr eax, 16"))
case("branch-target", "past the arithmetic", "jmp @inside; " + before_jump("shr eax, 16; inside:"))

case("unguarded-return", "a slot at %gs", wrong(RETURN, PUT_RETURN, "mov gs:[esp], rdi"))
case("unguarded-return", "another slot", wrong(RETURN, PUT_RETURN, "mov [rip + @DOMAIN], rdi"))
case("branch-target", "a miss inside", wrong(RETURN, "jbe @miss;", "jbe @next; next:;"))
case("prefix", "rep ret", wrong(RETURN, "; ret;", "; f3 c3 =;"))
case("prefix", "a 16-bit ret", wrong(RETURN, "; ret;", "; 66 c3 =;"))
case("prefix", "a 16-bit jump", f"{CHECK}; 66 ff e7 =; miss:; ud2")
case("prefix", "notrack", f"{CHECK}; 3e ff e7 =; miss:; ud2")
case("", "ret $n", wrong(RETURN, "; ret;", "; c2 ff ff = ret 0xffff;"))
case("prefix", "a 16-bit ret $n", wrong(RETURN, "; ret;", "; 66 c2 08 00 =;"))
cases("unguarded-return", "ret", "ret 8")
cases("unguarded-branch", "jmp rax", "call rax", JUMP_SLOT)
OTHER_SLOT = f"{CHECK}; {PUT_SLOT}; {JUMP_SLOT}; miss:; ud2".replace("TARGET", "SPILL")
case("unguarded-branch", "a slot that a signal frame could cover", OTHER_SLOT)

# Checked accesses.

ADDRESS = "[rbx + rcx*4 + 8]"
LEA, XOR, SHR, JNZ = f"lea r11, {ADDRESS}", "xor r11, rsp", "shr r11, 0x20", "jne @miss"
STORE = f"mov {ADDRESS}, rax"
CHECKED = f"{LEA}; {XOR}; {SHR}; {JNZ}; {STORE}; miss:; ud2"


def checked(rules, old, *news, protect="all"):
    for new in news:
        case(rules, f"checked access with {new} for {old}", wrong(CHECKED, old, new), protect)


checked("", STORE, STORE, f"mov r11, {ADDRESS}", f"lock xadd {ADDRESS}, rbx")
checked("", STORE, f"push qword ptr {ADDRESS}", f"mov edi, {ADDRESS}; {ADD_BASE}; mov rsp, rdi")
checked("", XOR, "4c 33 dc = xor r11, rsp")
checked("", JNZ, "jne @GATES")
for operand in ["[rbx]", "[rsp + rax]", "[rsp + 0x100001]", "[rcx*8]"]:
    case("", f"checked {operand}", CHECKED.replace(ADDRESS, operand))
for protect in ["all", "writes"]:
    for old, mistakes in {
        LEA: [
            *["nop", f"lea r11d, {ADDRESS}", f"lea r10, {ADDRESS}", "lea r11, [ebx + ecx*4 + 8]"],
            f"{LEA}; inc rbx",
        ],
        XOR: ["nop", "xor r11d, esp", "xor r11, rbp", "xor r10, rsp", "and r11, rsp"],
        SHR: ["shr r11, 0x21", "shr r11, 0", "shr r11d, 0x20", "shl r11, 0x20", "shr r10, 0x20"],
        JNZ: ["nop", "je @miss", "ja @miss", "loopne @miss", f"{JNZ}; inc rbx"],
        STORE: [
            *["mov [rbx + rcx*4 + 9], rax", "mov [rbx + rcx*8 + 8], rax", "mov [rbx + 8], rax"],
            *["mov [rdx + rcx*4 + 8], rax", "mov [rbx + rdx*4 + 8], rax", f"{STORE}; {STORE}"],
            *["mov [ebx + ecx*4 + 8], rax", f"mov gs:{ADDRESS}, rax", f"mov fs:{ADDRESS}, rax"],
            f"pop qword ptr {ADDRESS}",
            "62 f2 7d 49 a0 44 8b 02 = vpscatterdd [rbx + zmm1*4 + 8] {k1}, zmm0",
        ],
    }.items():
        checked("unguarded-write", old, *mistakes, protect=protect)
for operand in ["[r11]", "[rbx + r11]", "[ebx]", "[rip + @BELOW_DOMAIN]"]:
    case("unguarded-write", f"checked {operand}", CHECKED.replace(ADDRESS, operand))
case(
    "unguarded-write",
    "a 32-bit lea of the same constant",
    f"67 4c 8d 1c 25 08 00 00 00 =; {XOR}; {SHR}; {JNZ}; 48 89 04 25 08 00 00 00 =; miss:; ud2",
)
checked("unguarded-write", LEA, f"mov r11, {ADDRESS}", protect="writes")
checked("unguarded-read", STORE, "mov rax, [rbx + rcx*4]")
checked("unguarded-branch", STORE, f"jmp qword ptr {ADDRESS}", f"call qword ptr {ADDRESS}")
checked("forbidden-instruction", STORE, f"bts {ADDRESS}, rax")
checked("stack-pointer", STORE, f"mov rsp, {ADDRESS}")
# The upper half of an untried %rsp may be a neighbour's.
checked("stack-touch", LEA, f"sub rsp, 8; {LEA}")
checked("branch-target", JNZ, "jne @next; next:")
for line in [XOR, SHR, JNZ, STORE]:
    entered = wrong(CHECKED, line, f"inside:; {line}")
    case("branch-target", f"into a checked access at {line}", f"{entered}; jmp @inside")

# The stack pointer.

CHANGES = [
    *["sub rsp, 8", "add rsp, 8", "add rsp, 0x100000", "sub rsp, 0x100000", "add rsp, -0x100000"],
    *["and rsp, -0x40", "and rsp, -0x100000", "lea rsp, [rsp - 0x100000]"],
]
TOUCHES = [
    *["push rax", "pop rax", "pushfq", "call @end", "mov [rsp + 0x100000], al"],
    *["mov rax, [rsp - 0x100000]", "test [rsp], al", "cmp dword ptr [rsp], 0", "nop; push 0"],
]
NOT_TOUCHES = [
    *["nop", "0f 1f 04 24 = nop [rsp]", "lea rax, [rsp]", "prefetcht0 [rsp]", "mov rax, rsp"],
    *["vmaskmovps [rsp], ymm0, ymm1", "mov rax, gs:[esp]", "mov rax, [rip + @DATA]"],
]
cases("", *(f"{change}; push rax; {change}; push rax; jmp @end; end:" for change in CHANGES))
cases("", *(f"sub rsp, 8; {touch}; jmp @end; end:" for touch in TOUCHES))
cases("", "push rsp", "cmp rsp, rax", "mov rbp, rsp", "mov ah, 1")
cases(
    "stack-touch",
    *(f"{change}; {change}; push rax" for change in CHANGES),
    *(f"again:; {change}; jmp @again" for change in CHANGES),
    *(f"sub rsp, 8; {other}; jmp @end; end:" for other in NOT_TOUCHES),
    *(f"again:; sub rsp, 8; {branch} @again; push rax" for branch in ["jne", "loop", "jrcxz"]),
    "sub rsp, 8; jmp @GATES",
    f"sub rsp, 8; {RETURN}",
)
cases(
    "stack-touch",
    *(f"sub rsp, 8; mov rax, {operand}; jmp @end; end:" for operand in WILD),
    protect="writes",
)
cases(
    "stack-pointer",
    *["sub rsp, 0x100001", "add rsp, 0x100001", "add rsp, -0x100001", "sub rsp, rax"],
    *["and rsp, -0x100001", "and rsp, 0", "and rsp, 0x7f", "or rsp, -8", "adc rsp, 8", "inc rsp"],
    *["sub esp, 8", "sub sp, 8", "mov spl, 0", "and esp, 0xfffffff0", "mov rsp, rbp", "pop rsp"],
    *["lea rsp, [rsp + 0x100001]", "lea rsp, [rsp + rax]", "lea rsp, [rbp - 8]", "8f c4 = pop rsp"],
    *["lea rsp, [esp + 8]", "lea esp, [rsp + 8]", "lea rsp, [rip + @DATA]", "mov rsp, [rsp]"],
    *["cmove rsp, rax", "movq rsp, xmm0", "rdrand rsp", "kmovw esp, k1", "blsr rsp, rax"],
    f"mov esp, esp; add rsp, [rip + @BASE]; mov rsp, rsp; {CONFINE_RDI}",
    # A second destination.
    *["mulx rax, rsp, rbx", "mulx rsp, rax, rbx", "xadd rax, rsp", "xadd gs:[eax], rsp"],
    *["48 87 e3 = xchg rbx, rsp", "48 94 = xchg rsp, rax", "xchg [rsp], spl"],
)

# Direct branches.

GATES = SYMBOLS["GATES"]
cases("", *(f"jmp {target:#x}" for target in [GATES, GATES + 16, CODE - 16, CODE + PAGE - 1]))
cases(
    "branch-target",
    *(f"jmp {target:#x}" for target in [GATES + 1, GATES + 8, GATES - 16, GATES - PAGE, CODE - 1]),
    *(f"call {target:#x}" for target in [0, CODE + 1, CODE + PAGE, SYMBOLS["DATA"]]),
    "e9 00 00 00 80 =",
    # The constant hides a system call.
    *(f"{branch} {CODE + 3:#x}; mov eax, 0x50f" for branch in ["jmp", "jne", "loop", "jrcxz"]),
)


@pytest.mark.parametrize(("source", "protect", "rules"), CASES)
def test_code(tmp_path, source, protect, rules):
    assert broken_rules(tmp_path, from_source(source, protect), "--protect", protect) == rules


@pytest.mark.parametrize(
    ("tail", "rules"),
    [
        (b"\x90", ""),
        (b"\x0f\x05", "forbidden-instruction"),
        (b"\x0f", "undecodable"),
        (b"\x65", "undecodable"),
        (b"\xb8\0\0\0", "undecodable"),
        (bytes(64), "unguarded-write"),
    ],
)
def test_the_last_bytes_of_the_last_page_are_checked(tmp_path, tail, rules):
    assert broken_rules(tmp_path, Module(tail.rjust(3 * PAGE, b"\xcc"))) == rules
