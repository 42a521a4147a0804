/* Starts a dynamic executable. The module's C library has run every constructor by the time that it calls `main`. */

#include <alloca.h>
#include <elf.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

extern char **environ;

/* copies.rs makes the list. An early one is an archive's, whose code may use it at once. */
extern const struct copy {
    volatile char *to;
    const char *from;
    uint32_t size, is_early;
} __sfi_copies[];

/* The room starts as zeros. Where it has anything else, the C library has just set a variable such as `environ`. */
static void copy_variables(uint32_t is_early) {
    for (const struct copy *copy = __sfi_copies; copy->to; copy++)
        for (uint32_t index = 0; copy->is_early == is_early && index < copy->size; index++)
            if (copy->from[index]) copy->to[index] = copy->from[index];
}

void __real__dl_relocate_static_pie(void);

/* There is no thread pointer yet, and no `memcpy`. */
void __wrap__dl_relocate_static_pie(void) {
    __real__dl_relocate_static_pie();
    copy_variables(1);
}

/* A library's variable may hold what one of its IFUNC resolvers gave, and those run just before this. */
static void copy_from_libraries(void) { copy_variables(0); }

__attribute__((used, section(".preinit_array"))) static void (*first)(void) = copy_from_libraries;

static char **arguments, **copied_arguments;

/* The program's `_start` calls this in place of `__libc_start_main`. */
void __sfi_start_main(int (*own_main)(int, char **, char **), int count, char **words) {
    exit(own_main(count, words == copied_arguments ? arguments : words, environ));
}

/* `_start` wants the initial stack. It gets a copy, as `pthread_exit` needs the frames above this one. */
int main(int count, char **words) {
    char **end = words + count + 1;
    while (*end) end++;
    /* A constructor's `unsetenv` leaves more than one null. */
    while (!*end) end++;
    while (*end != (char *)AT_NULL) end += 2;
    size_t size = (end + 2 - (words - 1)) * sizeof *words;
    char **stack = memcpy(alloca(size), words - 1, size);
    arguments = words, copied_arguments = stack + 1;
    __asm__ volatile("mov %0, %%rsp; jmp __sfi_program_entry" : : "r"(stack), "d"(0) : "memory");
    __builtin_unreachable();
}
