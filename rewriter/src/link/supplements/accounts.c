/* The domain's own user and group, for when no granted /etc/passwd or /etc/group has them. */

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <string.h>
#include <unistd.h>

#define USER "nobody"
#define GROUP "nogroup"

/* The strings are constants, which the caller may not change anyway, so its buffer goes unused. */
static inline struct passwd own_passwd(void) {
    return (struct passwd){USER, "x", getuid(), getgid(), USER, "/nonexistent", "/usr/sbin/nologin"};
}

static inline struct group own_group(void) {
    static char *const members[] = {NULL};
    return (struct group){GROUP, "x", getgid(), (char **)members};
}

/* A file that the domain cannot open has no entries, which is no error. */
#define WRAP(function, Key, kind, is_own) \
    int __real_##function(Key, struct kind *, char *, size_t, struct kind **); \
    int __wrap_##function(Key key, struct kind *entry, char *buffer, size_t size, struct kind **result) { \
        int before = errno, error = __real_##function(key, entry, buffer, size, result); \
        if (*result || (error && error != ENOENT && error != EACCES)) return error; \
        if (is_own) *entry = own_##kind(), *result = entry; \
        errno = before; \
        return 0; \
    }

/* The C library calls each by a second name. */
#define WRAP_BOTH(function, ...) WRAP(function, __VA_ARGS__) WRAP(__##function, __VA_ARGS__)

#ifdef WANT___getpwuid_r
WRAP_BOTH(getpwuid_r, uid_t, passwd, key == getuid())
#endif

#ifdef WANT___getpwnam_r
WRAP_BOTH(getpwnam_r, const char *, passwd, !strcmp(key, USER))
#endif

#ifdef WANT___getgrgid_r
WRAP_BOTH(getgrgid_r, gid_t, group, key == getgid())
#endif

#ifdef WANT___getgrnam_r
WRAP_BOTH(getgrnam_r, const char *, group, !strcmp(key, GROUP))
#endif
