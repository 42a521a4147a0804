/* The steps of starting and ending that the dynamic linker takes at another time than a static program does. */

#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* A library's IFUNC resolvers answer with zero until its byte is set: see shared_object/resolvers.rs.
   Each library comes after those that it needs. */
extern char __sfi_ready_start[], __sfi_ready_end[];

static void run_resolvers(void) {
    for (char *is_ready = __sfi_ready_start; is_ready < __sfi_ready_end; is_ready++) {
        *is_ready = 1;
        resolve(1);
    }
}

__attribute__((used, section(".preinit_array"))) static void (*first)(void) = run_resolvers;

/* Each library's constants that hold pointers are read-only from before its constructors run. images.rs lists them. */

struct relro {
    int32_t distance;
    uint32_t size;
};
extern const struct relro __sfi_relro_start[], __sfi_relro_end[];

static void protect_relro(void) {
    for (const struct relro *next = __sfi_relro_start; next < __sfi_relro_end; next++) {
        /* A program may have an `mprotect` of its own. If the host refuses this one, the pages stay writable. */
        long result = SYS_mprotect;
        __asm__ volatile("syscall"
                         : "+a"(result)
                         : "D"((uintptr_t)next + next->distance), "S"((uintptr_t)next->size), "d"((long)PROT_READ)
                         : "rcx", "r11", "memory");
    }
}

__attribute__((used, section(".sfi.init.relocated"))) static void (*second)(void) = protect_relro;

/* The dynamic linker registers one exit handler, after the libraries have started and before the program does,
   which runs every destructor. A static link would register it first, and so run it last. */

typedef void destructor(void);
extern destructor *__sfi_destructors_start[], *__sfi_destructors_end[];
int __cxa_atexit(void (*handler)(void *), void *argument, void *library);

static void run_destructors(void *unused) {
    (void)unused;
    for (destructor **next = __sfi_destructors_end; next > __sfi_destructors_start;) (*--next)();
}

static void register_destructors(void) { __cxa_atexit(run_destructors, 0, 0); }

__attribute__((used, section(".sfi.init.started"))) static destructor *entry = register_destructors;
