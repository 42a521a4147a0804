/* Runs the module's IFUNC resolvers again. It goes before each C file that needs it. */

#include <elf.h>
#include <stdint.h>

extern char __executable_start[];
extern const Elf64_Dyn _DYNAMIC[];

static uintptr_t tag(Elf64_Sxword wanted) {
    const Elf64_Dyn *entry = _DYNAMIC;
    while (entry->d_tag != DT_NULL && entry->d_tag != wanted) entry++;
    return entry->d_un.d_val;
}

static void resolve_table(uintptr_t table, uintptr_t size, int only_null) {
    uintptr_t base = (uintptr_t)__executable_start;
    /* glibc may have added the base to the dynamic section's addresses. */
    const Elf64_Rela *entry = (const Elf64_Rela *)(table < base ? base + table : table);
    for (const Elf64_Rela *end = entry + size / sizeof *entry; entry < end; entry++) {
        void **slot = (void **)(base + entry->r_offset);
        if (ELF64_R_TYPE(entry->r_info) == R_X86_64_IRELATIVE && !(only_null && *slot))
            *slot = ((void *(*)(void))(base + entry->r_addend))();
    }
}

static void resolve(int only_null) {
    resolve_table(tag(DT_JMPREL), tag(DT_PLTRELSZ), only_null);
    resolve_table(tag(DT_RELA), tag(DT_RELASZ), only_null);
}
