/* A domain has no /proc, and programs look there to find their data beside their executable. */

#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Where the executable was, with every link followed. */
extern const char __sfi_program_path[];
#define OWN_PATH __sfi_program_path

static int is_own_link(const char *path) {
    if (!path || strncmp(path, "/proc/", 6)) return 0;
    char *rest = (char *)path + 6;
    if (!strncmp(rest, "self", 4)) rest += 4;
    else if (strtol(rest, &rest, 10) != getpid()) return 0;
    return !strcmp(rest, "/exe");
}

static ssize_t answer(char *buffer, size_t size) {
    size_t length = strnlen(OWN_PATH, size);
    memcpy(buffer, OWN_PATH, length);
    return length;
}

/* Each is wrapped, and so is the form that _FORTIFY_SOURCE calls, which takes the buffer's true size as well. */
#define WRAP(Result, name, parameters, arguments, own) \
    Result __real_##name parameters; \
    Result __wrap_##name parameters { return is_own_link(path) ? own : __real_##name arguments; }

WRAP(ssize_t, readlink, (const char *path, char *to, size_t size), (path, to, size), answer(to, size))
WRAP(ssize_t, __readlink_chk, (const char *path, char *to, size_t size, size_t room), (path, to, size, room),
     answer(to, size < room ? size : room))
WRAP(ssize_t, readlinkat, (int from, const char *path, char *to, size_t size), (from, path, to, size), answer(to, size))
WRAP(ssize_t, __readlinkat_chk, (int from, const char *path, char *to, size_t size, size_t room),
     (from, path, to, size, room), answer(to, size < room ? size : room))
WRAP(char *, realpath, (const char *path, char *to), (path, to), (to ? strcpy(to, OWN_PATH) : strdup(OWN_PATH)))
WRAP(char *, __realpath_chk, (const char *path, char *to, size_t room), (path, to, room),
     (room <= strlen(OWN_PATH) ? __real___realpath_chk(path, to, room) : strcpy(to, OWN_PATH)))
WRAP(char *, canonicalize_file_name, (const char *path), (path), strdup(OWN_PATH))
