/* The C library's private dlopen, for the gconv modules that are linked in. gconv.rs makes the table. */

#define _GNU_SOURCE
#include <stdint.h>
#include <string.h>

/* From the field itself. Zero leads nowhere. */
typedef int32_t distance;

struct pointer {
    distance place, target;
};

struct module {
    distance name, pointers;
    uint32_t pointer_count;
    distance gconv, gconv_init, gconv_end;
};

extern const struct module __sfi_gconv_start[], __sfi_gconv_end[];

static void *at(const distance *field) { return *field ? (void *)((uintptr_t)field + *field) : NULL; }

static void relocate(const struct module *module) {
    const struct pointer *pointers = at(&module->pointers);
    for (uint32_t index = 0; index < module->pointer_count; index++)
        *(void **)at(&pointers[index].place) = at(&pointers[index].target);
}

/* The few without a `gconv` function hold tables that the others share. glibc has a lock around this. */
static void relocate_shared_tables(void) {
    static int is_done;
    if (is_done) return;
    for (const struct module *module = __sfi_gconv_start; module < __sfi_gconv_end; module++)
        if (!module->gconv) relocate(module);
    is_done = 1;
}

void *__wrap___libc_dlopen_mode(const char *path, int mode) {
    (void)mode;
    const char *name = basename(path);
    for (const struct module *module = __sfi_gconv_start; module < __sfi_gconv_end; module++) {
        if (strcmp(at(&module->name), name)) continue;
        relocate_shared_tables();
        relocate(module);
        return (void *)module;
    }
    return NULL;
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
