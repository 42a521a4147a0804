/* Returns on stacks that others can write. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>

long next(long);

static ucontext_t caller, coroutine;

static __attribute__((noipa)) long depth(long n) { return n ? 1 + (depth(n - 1) ^ next(0)) : 0; }
static long (*volatile through_pointer)(long) = depth;
static long result;

static void body(void) { result = through_pointer(20) + (long)strtold("1.5e1", NULL); }

/* Gives 35, from a coroutine that calls the host, calls through a pointer and uses x87 code. */
long on_coroutine(void *stack, long size) {
  getcontext(&coroutine);
  coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
  coroutine.uc_link = &caller;
  makecontext(&coroutine, body, 0);
  swapcontext(&caller, &coroutine);
  return result;
}

/* Hands the host a buffer on the domain's own stack. */
long lend_stack(void) {
  volatile long word = 0;
  next((long)&word);
  return word + depth(3);
}

void return_here(void);
static long handler_top, handler_rounds;

static void move_stack(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  registers[REG_RSP] = handler_top;
  registers[REG_RIP] = (greg_t)return_here;
  registers[REG_RSI] = handler_rounds;
}

/* Gets to `top` with no write to %rsp: the loader makes it, for the return of a signal handler. It ends by `exit`. */
long return_after_signal(long top, long rounds) {
  handler_top = top, handler_rounds = rounds;
  sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = move_stack, .sa_flags = SA_SIGINFO}, NULL);
  return raise(SIGUSR1);
}

/* Each of return_on, import_on, keep_on and pop_on (top, rounds) makes calls whose return address is the word below `top`:
   to a plain function, to the host, to one that keeps %r11 and the flags, and to one that pops an argument.
   walk_up() pops until it faults. stack_limit() gives the two words after the base. */
__asm__(
    ".text\n"
    ".macro ON name, before, callee, after\n"
    ".globl \\name; .type \\name, @function\n"
    "\\name: push %rbp; push %rbx; mov %rsp, %rbp; mov %rdi, %rsp; mov %rsi, %rbx\n"
    "1: \\before; call \\callee; \\after; dec %rbx; jnz 1b\n"
    "  xor %eax, %eax\n"
    "2: mov %rbp, %rsp; pop %rbx; pop %rbp; ret\n"
    ".endm\n"
    "ON return_on, nop, leaf, nop\n"
    "ON import_on, nop, next, nop\n"
    "ON keep_on, \"mov %rbx, %r11; stc\", keeper, \"mov $1, %eax; jnc 2f; cmp %rbx, %r11; jne 2f\"\n"
    "ON pop_on, \"add $8, %rsp; push %rbx\", popper, \"mov $1, %eax; sub $8, %rsp; cmp %rdi, %rsp; jne 2f\"\n"
    ".type leaf, @function; leaf: ret\n"
    ".type keeper, @function; keeper: ret\n"
    ".type popper, @function; popper: ret $8\n"
    ".globl return_here; .type return_here, @function\n"
    "return_here: call leaf; dec %rsi; jnz return_here\n"
    "  xor %edi, %edi; mov $231, %eax; syscall; ud2\n"
    ".globl walk_up; .type walk_up, @function\n"
    "walk_up: add $0xff000, %rsp; pop %rax; jmp walk_up\n"
    ".globl stack_limit; .type stack_limit, @function\n"
    "stack_limit: mov $0xfff008, %eax; mov (%rax), %rax; ret\n");
