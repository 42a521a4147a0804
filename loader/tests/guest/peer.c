/* One of several domains that call each other and share memory. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

long next(long a, long b, long c, long d, long e, long f);

static long kept, note;

long add(long a, long b) { return a + b; }
long nothing(void) { return 0; }
long keep(long value) { return __atomic_exchange_n(&kept, value, __ATOMIC_RELAXED); }
long *note_address(void) { return &note; }
long weigh(long a, long b, long c, long d, long e, long f, long g) {
  return a + 10 * b + 100 * c + 1000 * d + 10000 * e + 100000 * f + 1000000 * g;
}
double scale(long n, double x) { return n * x; }
long double third(long n) { return n / 3.0L; }
long use_x87(long n) { return (long)(*(volatile long double *)&(long double){n} / 2); }
long divide(long a, long b) { return a / b; }
void spin(void) {
  for (;;) __asm__ volatile("");
}
long process_id(void) { return getpid(); }

long ask(long a, long b, long c, long d, long e, long f) { return next(a, b, c, d, e, f) + 1; }
long ask_often(long count, long a, long b) {
  long sum = 0;
  while (count--) sum += next(a, b, 0, 0, 0, 0);
  return sum;
}
long count_down(long n) { return n ? next(n - 1, 0, 0, 0, 0, 0) + 1 : 0; }
/* Like count_down, but each call has a frame of its own to lose. */
long sum_down(long n) {
  volatile long mine[8] = {n, n, n, n, n, n, n, n};
  long rest = n ? next(n - 1, 0, 0, 0, 0, 0) : 0;
  return rest + (mine[0] + mine[7]) / 2;
}
long apply_scale(double (*function)(long, double)) { return function(4, 2.5); }
long apply_third(long double (*function)(long)) { return function(1) * 3e18L; }
long apply(long (*function)(long), long value) { return function(value) + 1; }

struct node {
  struct node *next;
  long value;
  char name[16];
};

struct node *build(struct node *nodes, long count) {
  for (long i = 0; i < count; i++) {
    nodes[i] = (struct node){.next = i ? &nodes[i - 1] : NULL, .value = i};
    sprintf(nodes[i].name, "n%ld", i);
  }
  return &nodes[count - 1];
}
long walk(struct node *node) {
  long sum = 0;
  for (; node; node = node->next) sum += node->value + strlen(node->name);
  return sum;
}
void increment_all(struct node *node) {
  for (; node; node = node->next) node->value++;
}
long load(volatile long *place) { return *place; }
void store(volatile long *place, long value) { *place = value; }
void store_often(volatile long *place, long value, long count) {
  while (count--) *place = value;
}
long unmap(void *pages) { return munmap(pages, 4096); }
long unprotect(void *pages) { return mprotect(pages, 4096, PROT_READ | PROT_WRITE); }
long map_over(void *pages) {
  return (long)mmap(pages, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

/* return_often(top, count) makes calls whose return address lies in the word below `top`.
   ride(gate, rounds) returns from `gate` to `gate`, so that it almost never runs its own code.
   leak(mark) calls `next` with `mark` in every register, and returns how many hold something else after it
   that should not. seen(mark) counts the registers that hold `mark` on entry, and leaves its inverse in them all. */
__asm__(
    ".text\n"
    ".globl return_often, ride, seen, leak\n"
    ".type return_often, @function\n"
    "return_often:\n"
    "  push %rbp; mov %rsp, %rbp; mov %rdi, %rsp\n"
    "1: call 2f; dec %rsi; jnz 1b\n"
    "  mov %rbp, %rsp; pop %rbp; xor %eax, %eax\n"
    "2: ret\n"
    ".type ride, @function\n"
    "ride:\n"
    "  push %rbx; push %rbp; mov %rsi, %rbx; call 2f\n"
    "  dec %rbx; jz 1f; mov %rbp, %rsp; ret\n"
    "1: pop %rbp; pop %rbx; ret\n"
    "2: mov $500000, %ecx\n"
    "3: push %rdi; dec %ecx; jnz 3b\n"
    "  mov %rsp, %rbp; ret\n"
    ".macro FILL from\n"
    "  .irp r, rbx,rcx,rdx,rsi,rbp,r8,r9,r10,r11,r12,r13,r14,r15; mov \\from, %\\r; .endr\n"
    "  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; movq \\from, %xmm\\n; punpcklqdq %xmm\\n, %xmm\\n; .endr\n"
    ".endm\n"
    ".macro COUNT value\n"
    "  .irp r, rbx,rcx,rdx,rsi,rbp,r8,r9,r10,r11,r12,r13,r14,r15; cmp \\value, %\\r; jne 3f; inc %rax; 3:; .endr\n"
    "  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; .rept 2\n"
    "    movq %xmm\\n, %rcx; psrldq $8, %xmm\\n; cmp \\value, %rcx; jne 3f; inc %rax; 3:\n"
    "  .endr; .endr\n"
    ".endm\n"
    ".type seen, @function\n"
    "seen:\n"
    "  xor %eax, %eax; COUNT %rdi; not %rdi; FILL %rdi; ret\n"
    ".type leak, @function\n"
    "leak:\n"
    "  .irp r, rbx,rbp,r12,r13,r14,r15,rdi; push %\\r; .endr\n"
    "  FILL %rdi; call next\n"
    "  pop %rdi\n"
    "  .irp r, rbx,rbp,r12,r13,r14,r15; cmp %rdi, %\\r; je 3f; inc %rax; 3:; .endr\n"
    "  not %rdi; COUNT %rdi\n"
    "  .irp r, r15,r14,r13,r12,rbp,rbx; pop %\\r; .endr\n"
    "  ret\n");
