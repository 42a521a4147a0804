/* pthread_getattr_np for the main thread, whose stack the C library would look for in /proc/self/maps. */

#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/resource.h>

int __real_pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes);

static pthread_t main_thread;

static void note_main_thread(void) { main_thread = pthread_self(); }

__attribute__((used, section(".preinit_array"))) static void (*first)(void) = note_main_thread;

int __wrap_pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes) {
    if (!pthread_equal(thread, main_thread)) return __real_pthread_getattr_np(thread, attributes);
    struct rlimit limit;
    if (getrlimit(RLIMIT_STACK, &limit)) return errno;
    /* A domain starts at a multiple of 4 GiB. */
    uintptr_t top = (uintptr_t)&main_thread >> 32 << 32 | STACK_TOP;
    pthread_attr_init(attributes);
    pthread_attr_setguardsize(attributes, 0);
    return pthread_attr_setstack(attributes, (void *)(top - limit.rlim_max), limit.rlim_max);
}
