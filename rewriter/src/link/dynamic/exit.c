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
