/* dlopen and its kin, for the libraries that are linked into the module. directory.rs makes the tables. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From the field itself. */
typedef int32_t distance;

struct symbol {
    distance name, version, address;
    uint32_t size;
    /* The `address` of an indirect one leads to a pointer. */
    uint16_t is_superseded, is_indirect;
};

struct library {
    distance path, name;
    /* The start and the end of its image, and of the two kinds of rewritten code. */
    distance ranges[3][2];
    /* The start and the end of each list, if it is deferred. */
    distance constructors[2], destructors[2];
    /* In order of name. */
    distance symbols;
    uint32_t symbol_count;
    /* The numbers of the libraries that its handle searches. */
    distance scope;
    uint32_t scope_size;
    /* So many of those, after the library itself, are the ones that it names. */
    uint32_t needed_count;
    /* It is a plugin, or only plugins need it. So it waits for dlopen. */
    uint32_t is_deferred;
};

/* Of each deferred library. */
extern struct state {
    /* The one whose constructors ended before its own. */
    const struct library *earlier;
    uint32_t is_open, is_global;
} __sfi_library_states[];

/* The program, then the libraries in the order of the search. */
extern const struct library __sfi_libraries[];
#define PROGRAM __sfi_libraries
#define LIBRARIES_END (PROGRAM + PROGRAM->scope_size)

extern char __executable_start[], __sfi_end[];

#define STATE(library) (__sfi_library_states[(library) - PROGRAM])

static __thread char message[512];
static __thread int has_failed;

static void *at(const distance *field) { return (void *)((uintptr_t)field + *field); }

static void *address_of(const struct symbol *symbol) {
    return symbol->is_indirect ? *(void **)at(&symbol->address) : at(&symbol->address);
}

static const char *path_of(const struct library *library) {
    return library == PROGRAM ? program_invocation_name : at(&library->path);
}

static void *fail(const char *subject, const char *cause, const char *detail) {
    snprintf(message, sizeof message, "%s: %s%s", subject, cause, detail);
    has_failed = 1;
    return NULL;
}

static const struct library *library_at(const void *address) {
    for (const struct library *library = PROGRAM + 1; library < LIBRARIES_END; library++)
        for (int kind = 0; kind < 3; kind++)
            if (at(&library->ranges[kind][0]) <= address && address < at(&library->ranges[kind][1])) return library;
    return PROGRAM;
}

static void *find_in(const struct library *library, const char *name, const char *version) {
    const struct symbol *symbol = at(&library->symbols), *end = symbol + library->symbol_count;
    for (const struct symbol *limit = end; symbol < limit;) {
        const struct symbol *middle = symbol + (limit - symbol) / 2;
        if (strcmp(at(&middle->name), name) < 0) symbol = middle + 1;
        else limit = middle;
    }
    for (; symbol < end && !strcmp(at(&symbol->name), name); symbol++) {
        const char *own = at(&symbol->version);
        if (version && *own ? !strcmp(own, version) : !symbol->is_superseded) return address_of(symbol);
    }
    return NULL;
}

static void *find(void *handle, const char *name, const char *version, const void *return_address) {
    const struct library *caller = library_at((const char *)return_address - 1);
    int is_global = handle == RTLD_DEFAULT || handle == RTLD_NEXT;
    const struct library *root = is_global ? PROGRAM : handle;
    const uint32_t *scope = at(&root->scope);
    has_failed = 0;
    for (uint32_t index = handle == RTLD_NEXT ? caller - PROGRAM + 1 : 0; index < root->scope_size; index++) {
        const struct library *library = PROGRAM + scope[index];
        if (is_global && library->is_deferred && !STATE(library).is_global) continue;
        void *address = find_in(library, name, version);
        if (address) return address;
    }
    /* A plugin also sees itself and what it needs. */
    scope = at(&caller->scope);
    for (uint32_t index = handle == RTLD_NEXT; is_global && caller->is_deferred && index < caller->scope_size; index++) {
        void *address = find_in(PROGRAM + scope[index], name, version);
        if (address) return address;
    }
    return fail(path_of(is_global ? caller : root), "undefined symbol: ", name);
}

void *__sfi_dlsym(void *handle, const char *name) { return find(handle, name, NULL, __builtin_return_address(0)); }

void *__sfi_dlvsym(void *handle, const char *name, const char *version) {
    return find(handle, name, version, __builtin_return_address(0));
}

/* Moves `part` back to the name before it in the path, with `.` and `..` worked out. Returns its length, or zero. */
static size_t step_back(const char *path, const char **part) {
    for (size_t undone = 0;;) {
        while (*part > path && (*part)[-1] == '/') --*part;
        size_t length = 0;
        while (*part > path && (*part)[-1] != '/') --*part, length++;
        if (length == 2 && !memcmp(*part, "..", 2)) undone++;
        else if (length == 1 && **part == '.') continue;
        else if (!length || !undone--) return length;
    }
}

/* Zero for a library of another name. It grows with each folder that the ends of the two paths share. */
static size_t likeness(const struct library *library, const char *path) {
    const char *own = path_of(library), *own_part = basename(own), *part = basename(path);
    if (!strcmp(path, own)) return SIZE_MAX;
    if (strcmp(part, own_part) && strcmp(part, at(&library->name))) return 0;
    for (size_t score = 1;; score += 2) {
        size_t length = step_back(own, &own_part);
        if (!length) return score + 1;
        if (step_back(path, &part) != length || memcmp(part, own_part, length)) return score;
    }
}

typedef void constructor(int, char **, char **);
typedef void destructor(void);

static int argument_count;
static char **arguments;
static const struct library *last_opened;

static void note_arguments(int count, char **words, char **environment) {
    (void)environment;
    argument_count = count, arguments = words;
}

__attribute__((used, section(".preinit_array"))) static constructor *first = note_arguments;

static void construct(const struct library *library) {
    if (!library->is_deferred || STATE(library).is_open) return;
    STATE(library).is_open = 1;
    const uint32_t *scope = at(&library->scope);
    for (uint32_t index = library->needed_count; index > 0; index--) construct(PROGRAM + scope[index]);
    constructor **next = at(&library->constructors[0]), **end = at(&library->constructors[1]);
    while (next < end) (*next++)(argument_count, arguments, environ);
    STATE(library).earlier = last_opened;
    last_opened = library;
}

static void destroy_plugins(void) {
    for (const struct library *library = last_opened; library; library = STATE(library).earlier) {
        destructor **start = at(&library->destructors[0]), **next = at(&library->destructors[1]);
        while (next > start) (*--next)();
    }
}

/* This runs after the program's destructors, and before those of the other libraries. */
__attribute__((used, section(".sfi.fini.plugins"))) static destructor *last = destroy_plugins;

static void *open_library(const struct library *library, int flags) {
    /* A constructor may call dlopen. */
    static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pthread_mutex_lock(&lock);
    int may_open = !(flags & RTLD_NOLOAD) || !library->is_deferred || STATE(library).is_open;
    const uint32_t *scope = at(&library->scope);
    for (uint32_t index = 0; may_open && flags & RTLD_GLOBAL && index < library->scope_size; index++)
        STATE(PROGRAM + scope[index]).is_global = 1;
    if (may_open) construct(library);
    pthread_mutex_unlock(&lock);
    has_failed = 0;
    return may_open ? (void *)library : NULL;
}

void *__sfi_dlopen(const char *path, int flags) {
    has_failed = 0;
    if (!path || !*path) return (void *)PROGRAM;
    const struct library *found = NULL;
    size_t best = 0;
    for (const struct library *library = PROGRAM + 1; library < LIBRARIES_END; library++) {
        size_t score = likeness(library, path);
        if (score >= best) found = score > best ? library : NULL, best = score;
    }
    if (found) return open_library(found, flags);
    if (best) return fail(path, "cannot open shared object file: ", "the module has several libraries of that name");
    /* The host remembers the calls that it refuses, so it can tell the user even if the program does not. */
    if (!(flags & RTLD_NOLOAD)) syscall(SYS_uselib, path);
    errno = ENOENT;
    return fail(path, "cannot open shared object file: ", "it is not linked into the module; add it with --plugin");
}

int __sfi_dlclose(void *handle) {
    (void)handle;
    return has_failed = 0;
}

int __sfi_dlinfo(void *handle, int request, void *result) {
    (void)request, (void)result;
    fail(path_of(handle), "unsupported dlinfo request", "");
    return -1;
}

char *__sfi_dlerror(void) {
    char *result = has_failed ? message : NULL;
    has_failed = 0;
    return result;
}

static const struct symbol *symbol_at(const struct library *library, const void *address) {
    const struct symbol *symbols = at(&library->symbols), *nearest = NULL;
    for (const struct symbol *symbol = symbols; symbol < symbols + library->symbol_count; symbol++) {
        uintptr_t offset = (uintptr_t)address - (uintptr_t)address_of(symbol);
        if ((offset == 0 || offset < symbol->size) && (!nearest || address_of(symbol) > address_of(nearest)))
            nearest = symbol;
    }
    return nearest;
}

int __sfi_dladdr(const void *address, Dl_info *info) {
    if (address < (void *)__executable_start || address >= (void *)__sfi_end) return 0;
    const struct library *library = library_at(address);
    const struct symbol *symbol = symbol_at(library, address);
    /* An archive that stands in for a library has no ranges. */
    for (const struct library *other = PROGRAM; !symbol && library == PROGRAM && ++other < LIBRARIES_END;)
        if ((symbol = symbol_at(other, address))) library = other;
    *info = (Dl_info){path_of(library), at(&library->ranges[0][0]), NULL, NULL};
    if (symbol) info->dli_sname = at(&symbol->name), info->dli_saddr = address_of(symbol);
    return 1;
}

/* The parts of a frame's line, which glibc writes as `file(symbol+offset) [address]`. */
struct line {
    const char *file, *symbol;
    char offset[24];
};

static struct line describe(const void *address) {
    Dl_info info;
    struct line line = {"", "", ""};
    if (!__sfi_dladdr(address, &info) || !info.dli_fname || !*info.dli_fname) return line;
    line.file = info.dli_fname, line.symbol = info.dli_sname ? info.dli_sname : "";
    uintptr_t here = (uintptr_t)address, start = (uintptr_t)(info.dli_sname ? info.dli_saddr : info.dli_fbase);
    snprintf(line.offset, sizeof line.offset, here < start ? "-%#tx)" : "+%#tx)",
             here < start ? start - here : here - start);
    return line;
}

static int print_line(char *text, size_t size, const void *address) {
    struct line line = describe(address);
    if (!*line.file) return snprintf(text, size, "[%p]", address);
    return snprintf(text, size, "%s(%s%s [%p]", line.file, line.symbol, line.offset, address);
}

char **__sfi_backtrace_symbols(void *const *addresses, int count) {
    size_t size = 0;
    for (int index = 0; index < count; index++) size += sizeof(char *) + print_line(NULL, 0, addresses[index]) + 1;
    char **lines = malloc(size);
    char *text = (char *)(lines + count);
    for (int index = 0; lines && index < count; index++)
        text += print_line(lines[index] = text, (char *)lines + size - text, addresses[index]) + 1;
    return lines;
}

/* It must not allocate, since it is what a program calls when its heap is in doubt. */
void __sfi_backtrace_symbols_fd(void *const *addresses, int count, int descriptor) {
    for (int index = 0; index < count; index++) {
        struct line line = describe(addresses[index]);
        char address[24];
        snprintf(address, sizeof address, "[%p]\n", addresses[index]);
        const char *parts[] = {line.file, *line.file ? "(" : "", line.symbol, line.offset, address};
        for (size_t part = 0; part < sizeof parts / sizeof *parts; part++)
            if (write(descriptor, parts[part], strlen(parts[part])) < 0) return;
    }
}
