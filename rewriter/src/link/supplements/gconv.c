/* The C library's private dlopen, for the gconv modules that are linked in. gconv.rs makes the table. */

#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From the field itself. Zero leads nowhere. */
typedef int32_t distance;

struct run {
    uint32_t size, offset;
    char bytes[];
};

struct relocation {
    distance place, target;
    /* The place takes a distance, as in a jump table, and not a pointer. */
    uint32_t is_distance;
};

struct module {
    distance image, name;
    /* Lists that end in zeros: of the names of the modules whose tables it uses, of runs and of relocations. */
    distance needed, runs, relocations;
    distance gconv, gconv_init, gconv_end;
};

extern const struct module __sfi_gconv_start[], __sfi_gconv_end[];

static void *at(const distance *field) { return *field ? (void *)((uintptr_t)field + *field) : NULL; }

static const struct run *after(const struct run *run) { return (const void *)(run->bytes + (run->size + 3) / 4 * 4); }

static void relocate(const struct relocation *relocation) {
    void *place = at(&relocation->place), *target = at(&relocation->target);
    if (relocation->is_distance) *(distance *)place = (uintptr_t)target - (uintptr_t)place;
    else *(void **)place = target;
}

/* glibc holds a lock around this. */
static const struct module *load(const char *name) {
    const struct module *module = __sfi_gconv_start;
    while (module < __sfi_gconv_end && strcmp(at(&module->name), name)) module++;
    if (module == __sfi_gconv_end) return NULL;
    char *image = at(&module->image);
    /* One that is filled in starts with its ELF header. */
    if (*image) return module;
    for (const struct run *run = at(&module->runs); run->size; run = after(run))
        memcpy(image + run->offset, run->bytes, run->size);
    for (const struct relocation *next = at(&module->relocations); next->place; next++) relocate(next);
    for (const char *needed = at(&module->needed); *needed; needed += strlen(needed) + 1) load(needed);
    return module;
}

/* glibc would go on as if the text were ASCII. A fault report shows this name, even with no standard error. */
__attribute__((noipa)) static void character_set_needs_iconv_open_linked(const char *name) {
    fprintf(stderr, "The module lacks the converter %s. Link it again with `-u iconv_open`.\n", name);
    abort();
}

const void *__wrap___libc_dlopen_mode(const char *path, int mode) {
    (void)mode;
    const struct module *module = load(basename(path));
    /* glibc opens its other libraries, such as NSS services, by their bare names. */
    if (!module && !HAS_ALL && strchr(path, '/')) character_set_needs_iconv_open_linked(basename(path));
    return module;
}

FILE *__real__IO_new_fopen(const char *path, const char *mode);

/* glibc's own name for fopen. The machine's list of character sets has an index, and so is quicker to load. But it
   may be missing, or not be where this glibc looks. */
FILE *__wrap__IO_new_fopen(const char *path, const char *mode) {
    FILE *file = __real__IO_new_fopen(path, mode);
    if (file || strcmp(basename(path), "gconv-modules")) return file;
    return fmemopen((char *)LIST, sizeof LIST - 1, "r");
}

void *__wrap___libc_dlsym(const struct module *module, const char *name) {
    if (!strcmp(name, "gconv")) return at(&module->gconv);
    if (!strcmp(name, "gconv_init")) return at(&module->gconv_init);
    if (!strcmp(name, "gconv_end")) return at(&module->gconv_end);
    return NULL;
}

int __wrap___libc_dlclose(void *module) {
    (void)module;
    return 0;
}

/* The modules tell the dynamic linker's profiler of each call. Newer static C libraries leave it out. */
__attribute__((weak)) void _dl_mcount_wrapper_check(void *function) { (void)function; }
