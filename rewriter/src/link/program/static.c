/* Starts a static executable. It has a C library of its own, so the module's does no more than relocate.
   There is no thread pointer here, and no `memcpy`. */

#include <elf.h>
#include <stdint.h>

enum { MOST_HEADERS = 64 };

extern const Elf64_Ehdr __ehdr_start;
extern char __sfi_program_base[];

/* The program's own, changed so that its unwinder finds the rewritten code. */
static volatile Elf64_Phdr headers[MOST_HEADERS + 1];
static unsigned count;

static const Elf64_Phdr *headers_of(const Elf64_Ehdr *file) { return (const void *)((const char *)file + file->e_phoff); }

static void add(const Elf64_Phdr *header, uintptr_t base) {
    volatile Elf64_Phdr *next = &headers[count++];
    next->p_type = header->p_type, next->p_flags = header->p_flags, next->p_align = header->p_align;
    next->p_offset = header->p_offset, next->p_filesz = header->p_filesz, next->p_memsz = header->p_memsz;
    next->p_vaddr = (header->p_type == PT_PHDR ? (uintptr_t)headers : base + header->p_vaddr) - (uintptr_t)__sfi_program_base;
}

/* Its pointers already lead to the rewritten code. It still runs its resolvers, once it knows the processor. */
static void skip_relative_relocations(Elf64_Dyn *entries) {
    uintptr_t size = 0;
    for (Elf64_Dyn *entry = entries; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_RELACOUNT) size = entry->d_un.d_val * sizeof(Elf64_Rela);
    for (Elf64_Dyn *entry = entries; entry->d_tag != DT_NULL; entry++) {
        /* Older headers lack the name of DT_RELRSZ. */
        if (entry->d_tag == DT_RELACOUNT || entry->d_tag == 35) entry->d_un.d_val = 0;
        if (entry->d_tag == DT_RELA) entry->d_un.d_val += size;
        if (entry->d_tag == DT_RELASZ) entry->d_un.d_val -= size;
    }
}

static void make_headers(void) {
    const Elf64_Phdr *header = headers_of(&__ehdr_start);
    for (const Elf64_Phdr *end = header + __ehdr_start.e_phnum; header < end; header++)
        if (header->p_type == PT_GNU_EH_FRAME || (header->p_type == PT_LOAD && header->p_flags & PF_X))
            add(header, (uintptr_t)&__ehdr_start);
    const Elf64_Ehdr *program = (const void *)__sfi_program_base;
    header = headers_of(program);
    for (const Elf64_Phdr *end = header + program->e_phnum; header < end && count < MOST_HEADERS; header++) {
        if (header->p_type == PT_DYNAMIC) skip_relative_relocations((void *)(__sfi_program_base + header->p_vaddr));
        if (header->p_type != PT_GNU_EH_FRAME) add(header, (uintptr_t)program);
    }
}

void _dl_relocate_static_pie(void);
void __sfi_program_entry(void);

void __wrap___libc_start_main(void *unused, int argument_count, char **arguments) {
    (void)unused;
    _dl_relocate_static_pie();
    make_headers();
    char **end = arguments + argument_count + 1;
    while (*end++) {}
    for (Elf64_auxv_t *entry = (void *)end; entry->a_type != AT_NULL; entry++) {
        if (entry->a_type == AT_PHDR) entry->a_un.a_val = (uintptr_t)headers;
        if (entry->a_type == AT_PHNUM) entry->a_un.a_val = count;
        if (entry->a_type == AT_ENTRY) entry->a_un.a_val = (uintptr_t)__sfi_program_entry;
    }
    __asm__ volatile("mov %0, %%rsp; jmp __sfi_program_entry" : : "r"(arguments - 1), "d"(0) : "memory");
    __builtin_unreachable();
}

/* The module's start-up file names it, and never gets to call it. */
int main(void) { __builtin_trap(); }
