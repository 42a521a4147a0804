/* The domain's own user and group, for when no granted /etc/passwd or /etc/group has them.
   This is compiled once for each LOOKUP that a module reaches. */

#define _GNU_SOURCE
#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#if defined WANT_getpwuid_r || defined WANT_getpwnam_r
typedef struct passwd Entry;
#define DATABASE "/etc/passwd"
#define NAME pw_name
#define ID pw_uid
#define read_entry fgetpwent_r
#define print_own(line) sprintf(line, "nobody:x:%u:%u:nobody:/nonexistent:/usr/sbin/nologin\n", getuid(), getgid())
#else
typedef struct group Entry;
#define DATABASE "/etc/group"
#define NAME gr_name
#define ID gr_gid
#define read_entry fgetgrent_r
#define print_own(line) sprintf(line, "nogroup:x:%u:\n", getgid())
#endif

#if defined WANT_getpwuid_r || defined WANT_getgrgid_r
typedef id_t Key;
static int matches(Key id, const Entry *entry) { return id == entry->ID; }
#else
typedef const char *Key;
static int matches(Key name, const Entry *entry) { return !strcmp(name, entry->NAME); }
#endif

typedef int Lookup(Key, Entry *, char *buffer, size_t size, Entry **result);

/* Closes the file. */
static int search(FILE *file, Key key, Entry *entry, char *buffer, size_t size, Entry **result) {
    if (!file) return errno;
    int error;
    while (!(error = read_entry(file, entry, buffer, size, result)) && !matches(key, entry)) continue;
    fclose(file);
    return error;
}

/* A file that the domain cannot open has no entries, which is no error. */
static int is_missing(int error, const Entry *result) {
    return !result && (!error || error == ENOENT || error == EACCES);
}

static int look_up(Lookup *real, Key key, Entry *entry, char *buffer, size_t size, Entry **result) {
    char line[128];
    int before = errno, error = real(key, entry, buffer, size, result);
#if !__GLIBC_PREREQ(2, 34)
    /* It reads the file only through a shared object. */
    if (is_missing(error, *result)) error = search(fopen(DATABASE, "re"), key, entry, buffer, size, result);
#endif
    if (is_missing(error, *result))
        error = search(fmemopen(line, print_own(line), "r"), key, entry, buffer, size, result);
    if (is_missing(error, *result)) error = 0;
    errno = error ? error : before;
    return error;
}

#define JOIN(prefix, name) prefix##name
#define WRAP(prefix, name) \
    Lookup JOIN(__real_##prefix, name); \
    int JOIN(__wrap_##prefix, name)(Key key, Entry *entry, char *buffer, size_t size, Entry **result) { \
        return look_up(JOIN(__real_##prefix, name), key, entry, buffer, size, result); \
    }

/* The C library calls it by a second name, and the program may have a function of its own with the first. */
WRAP(, LOOKUP)
WRAP(__, LOOKUP)
