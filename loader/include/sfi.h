/* Runs verified modules in fault domains, inside the calling process. The manual is docs/hosts.md.
 *
 * A function that can fail returns an sfi_status, and writes its results only with SFI_OK. An
 * address in a domain is a uint64_t: the module chose it, so only sfi_view makes it a pointer.
 * No pointer argument may be null unless its comment says so.
 */
#ifndef SFI_H
#define SFI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined __GNUC__ && !defined __clang__
#define SFI_NO_PLT __attribute__((noplt))
#else
#define SFI_NO_PLT
#endif

/* Errors */

typedef enum sfi_status {
  SFI_OK = 0,
  /* After these four, the domain refuses calls until it is reset. */
  SFI_FAULT = 1,
  SFI_TIMEOUT = 2,
  SFI_CANCELLED = 3,
  SFI_HOST_ERROR = 4, /* a host function or a hook ended the call */
  SFI_NEEDS_RESET = 5,
  SFI_BUSY = 6,
  SFI_REJECTED = 7,
  SFI_NOT_FOUND = 8, /* an export, or a function for an import */
  SFI_BAD_RANGE = 9,
  SFI_OUT_OF_MEMORY = 10, /* in the domain */
  SFI_TOO_DEEP = 11,
  SFI_SYSTEM_ERROR = 12,
  SFI_INVALID = 13,
  SFI_POOL_FULL = 14,
  SFI_TOO_MANY_THREADS = 15
} sfi_status;

const char *sfi_status_name(sfi_status status); /* such as "SFI_FAULT" */

typedef struct sfi_frame {
  uint64_t address;     /* in the module, as objdump shows it */
  const char *function; /* or null */
  uint64_t offset;
  const char *file; /* or null */
  uint64_t line;
} sfi_frame;

typedef struct sfi_fault {
  const char *kind;   /* "wild access", "stack overflow", "abort", "exit", ... */
  const char *access; /* "read", "write", "execute", or null */
  bool has_address;
  uint64_t address;
  int signal;      /* what would have ended a process, or 0 */
  int exit_status; /* or -1 */
  const sfi_frame *frames; /* innermost first */
  size_t frame_count;
  const char *report; /* all of this as text, on several lines */
  const char *domain; /* the name of the one that stopped, which may be a linked one */
} sfi_fault;

/* One call's failure, which any thread may read. Null stands for a success, in all of these.
 * A function sfi_NAME that returns a status has a form sfi_try_NAME that returns one of these, for
 * the caller to free. Use it where the next call may be on another thread, as in Go or Node. */
typedef struct sfi_error sfi_error;

sfi_status sfi_error_status(const sfi_error *error);
/* These two stay valid until the error is freed, even if its domain and module go first. */
const char *sfi_error_message(const sfi_error *error);
const sfi_fault *sfi_error_fault(const sfi_error *error); /* null unless a domain stopped by itself or by time */
void sfi_error_free(sfi_error *error);

/* For C that goes between the two forms, as the stubs do. */
sfi_error *sfi_error_new(sfi_status status, const char *message);
sfi_error *sfi_error_of(sfi_status status);   /* for what a call on this thread has just returned */
sfi_status sfi_error_raise(sfi_error *error); /* frees it, and makes it this thread's last failure */

/* These describe the calling thread's last failure, and stay valid until its next, or an sfi_try_lend. */
const char *sfi_last_error(void);
const sfi_fault *sfi_last_fault(void);

/* Modules. One may be used by many threads at once, and freed before its domains. */

typedef struct sfi_module sfi_module;

typedef enum sfi_protect { SFI_PROTECT_ALL = 0, SFI_PROTECT_WRITES = 1 } sfi_protect;

/* Something to call in any domain of one module. Copy it freely, but do not change it. */
typedef struct sfi_function {
  uint64_t opaque[2];
} sfi_function;

sfi_status sfi_module_open(const char *path, sfi_protect weakest, sfi_module **module);
sfi_status sfi_module_from_bytes(const char *name, const void *bytes, size_t size,
                                 sfi_protect weakest, sfi_module **module);
void sfi_module_free(sfi_module *module); /* may be null */
sfi_status sfi_module_function(const sfi_module *module, const char *name, sfi_function *function);
bool sfi_module_has_threads(const sfi_module *module); /* whether it was built with --threads */
/* For a function pointer that came out of a domain. */
sfi_status sfi_module_function_at(const sfi_module *module, uint64_t pointer,
                                  sfi_function *function);

/* Host functions */

typedef struct sfi_domain sfi_domain;

typedef union sfi_vector {
  uint64_t u64[2];
  double f64[2];
  float f32[4];
} sfi_vector;

typedef struct sfi_arguments {
  uint64_t integer[6]; /* %rdi, %rsi, %rdx, %rcx, %r8, %r9 */
  sfi_vector sse[8];
  uint64_t sse_count; /* %al, for a variadic function */
} sfi_arguments;

typedef struct sfi_results {
  uint64_t integer[2]; /* %rax, %rdx */
  sfi_vector sse[2];
  unsigned char x87[2][16]; /* each a long double */
  uint64_t x87_count;
} sfi_results;

/* An import or a callback. `stack` is the address of its stack arguments, and `results` starts as
 * zeros. It may use `domain`, even to call it. Any status but SFI_OK ends the domain's call. It may
 * throw, be cancelled, or switch to another coroutine of the same thread; after a longjmp out of it, see
 * sfi_abandon. With --threads it may run on many threads at once, the domain's own among them. */
typedef sfi_status (*sfi_host_function)(sfi_domain *domain, void *data,
                                        const sfi_arguments *arguments, uint64_t stack,
                                        sfi_results *results);

/* System calls */

typedef struct sfi_memory sfi_memory;

typedef struct sfi_syscall {
  uint64_t number;
  uint64_t arguments[6];
} sfi_syscall;

typedef enum sfi_verdict {
  SFI_PASS = 0,   /* to the next hook, and then the arbiter's rules */
  SFI_REFUSE = 1, /* with the errno in *value */
  SFI_ANSWER = 2, /* with the result in *value */
  SFI_STOP = 3    /* ends the domain's call */
} sfi_verdict;

typedef sfi_verdict (*sfi_hook)(void *data, const sfi_syscall *call, sfi_memory *memory,
                                uint64_t *value);
/* sfi_view for a hook. Null if the range is bad. */
void *sfi_memory_view(sfi_memory *memory, uint64_t address, size_t size, bool writable);

typedef void (*sfi_tracer)(void *data, const char *line);

/* Limits and grants. A new one gives 1 GiB of memory, clocks and random bytes. It may be freed
 * before its domains, but each `data` must outlive them. */

typedef struct sfi_config sfi_config;

sfi_config *sfi_config_new(void);
sfi_config *sfi_config_clone(const sfi_config *config);
void sfi_config_free(sfi_config *config); /* may be null */
/* What errors call the domain. The default is the module's name. */
void sfi_config_name(sfi_config *config, const char *name);
/* The default is 1 GiB, and with --threads 8 MiB more for the stack of each that it may have. */
void sfi_config_memory_limit(sfi_config *config, uint64_t bytes);
void sfi_config_mapping_limit(sfi_config *config, size_t count);
/* With --threads: the module's own, and each of the host's that has called it. The default is 256. */
void sfi_config_thread_limit(sfi_config *config, size_t count);
sfi_status sfi_config_timeout(sfi_config *config, double seconds); /* for each call */
/* Holds the host's signals back during each call. */
void sfi_config_block_signals(sfi_config *config);
/* Cheaper time limits and --threads, for a host that never installs a handler by a raw system call. */
void sfi_config_trust_signal_handlers(sfi_config *config);
/* Quicker loads, for one domain in the process. A host's null or truncated pointer may land in it. */
void sfi_config_at_address_zero(sfi_config *config);
void sfi_config_argument(sfi_config *config, const char *argument);
sfi_status sfi_config_env(sfi_config *config, const char *name, const char *value);
void sfi_config_standard_streams(sfi_config *config);
/* Grants a duplicate of `host_descriptor` as the domain's `number`. */
sfi_status sfi_config_descriptor(sfi_config *config, unsigned number, int host_descriptor);
sfi_status sfi_config_directory(sfi_config *config, const char *path, bool writable);
/* A writable file need not exist yet. */
sfi_status sfi_config_file(sfi_config *config, const char *path, bool writable);
/* The same two under another name, which is any absolute path. */
sfi_status sfi_config_directory_as(sfi_config *config, const char *path, const char *name,
                                   bool writable);
sfi_status sfi_config_file_as(sfi_config *config, const char *path, const char *name, bool writable);
/* Grants the distribution's public data for reading, such as /usr/share and /etc/fonts. */
sfi_status sfi_config_system(sfi_config *config);
void sfi_config_import(sfi_config *config, const char *name, sfi_host_function function,
                       void *data);
void sfi_config_hook(sfi_config *config, sfi_hook hook, void *data); /* later hooks go first */
void sfi_config_trace(sfi_config *config, sfi_tracer tracer, void *data);
/* Runs every few milliseconds of a long call, on its thread. Any status but SFI_OK ends the call. */
void sfi_config_poll(sfi_config *config, sfi_status (*poll)(void *data), void *data);

/* Domains. Any thread may use one. Unless its module was built with --threads, a second gets
 * SFI_BUSY while the first is inside. */

/* `config` may be null. */
sfi_status sfi_domain_new(const sfi_module *module, const sfi_config *config, sfi_domain **domain);
/* Flushes a healthy domain's streams, through its hooks and wrappers, and ends it. The error says if
 * output was lost. With SFI_BUSY it is still open, as a call is inside. The handle must still be freed. */
sfi_status sfi_domain_close(sfi_domain *domain);
/* Frees nothing if it returns SFI_BUSY. Links to it then fail. `domain` may be null. If the domain was
 * not closed this flushes it, but runs none of your code, and reports lost output on standard error. */
sfi_status sfi_domain_free(sfi_domain *domain);
sfi_status sfi_domain_reset(sfi_domain *domain);
/* Gives up the domain's calls that wait in a host function and will never go on: it was left by longjmp, its
 * coroutine was freed, or its thread has ended. Until then the domain cannot be reset, freed or used by another
 * thread. Call it on their thread, if that is alive, and then reset or free the domain. */
sfi_status sfi_abandon(sfi_domain *domain);
/* A link that fails stops its caller, whatever the status. This tells. */
bool sfi_needs_reset(sfi_domain *domain);
/* Runs a program module to its end. It can have no imports or wrappers. `config` may be null. */
sfi_status sfi_run(const sfi_module *module, const sfi_config *config, int *exit_status);

/* Calls with any number of integers or pointers. `result` may be null, as may `arguments` if empty. */
SFI_NO_PLT sfi_status sfi_call(sfi_domain *domain, const sfi_function *function,
                               const uint64_t *arguments, size_t count, uint64_t *result);
/* Calls with any signature. `x87_count` is 1 for a long double result, and 2 for a complex one. */
sfi_status sfi_call_with(sfi_domain *domain, const sfi_function *function,
                         const sfi_arguments *arguments, const void *stack, size_t stack_size,
                         size_t x87_count, sfi_results *results);

/* Makes a function pointer for the module. It works until it is removed or the domain is reset. */
sfi_status sfi_add_callback(sfi_domain *domain, sfi_host_function function, void *data,
                            uint64_t *pointer);
sfi_status sfi_remove_callback(sfi_domain *domain, uint64_t pointer);

/* Gives the domain a duplicate of an open file, until it is removed or the domain is reset. The module
 * can use `descriptor`, which may be null, or open `name`, which is any absolute path. */
sfi_status sfi_add_file(sfi_domain *domain, const char *name, int host_descriptor, int *descriptor);
/* The same for a copy of some bytes, as a file that can only be read. */
sfi_status sfi_add_bytes(sfi_domain *domain, const char *name, const void *bytes, size_t size,
                         int *descriptor);
/* Takes it back, with every descriptor that the module has of it. */
sfi_status sfi_remove_file(sfi_domain *domain, const char *name);

sfi_status sfi_base(sfi_domain *domain, uint64_t *address);
sfi_status sfi_thread_count(sfi_domain *domain, size_t *count); /* as sfi_config_thread_limit counts */
/* Once that long has passed, each call that starts from now on gives SFI_TIMEOUT. INFINITY or a reset
 * takes the deadline away. With --threads, each of the host's threads has its own. */
sfi_status sfi_set_deadline(sfi_domain *domain, double seconds);
/* The last few system calls that the domain was refused, a line for each, as far as they fit. */
sfi_status sfi_refusals(sfi_domain *domain, char *text, size_t size);
sfi_status sfi_variable(sfi_domain *domain, const char *name, uint64_t *address);
/* The module's own malloc, free and fflush(NULL). */
sfi_status sfi_allocate(sfi_domain *domain, size_t size, uint64_t *address);
sfi_status sfi_allocate_copy(sfi_domain *domain, const void *bytes, size_t size, uint64_t *address);
sfi_status sfi_free(sfi_domain *domain, uint64_t address);
sfi_status sfi_flush(sfi_domain *domain);
/* Adds to a file, for `sfi-link --profile`, what a module linked with --instrument has counted since it
 * was last started or saved. */
sfi_status sfi_save_profile(sfi_domain *domain, const char *path);

sfi_status sfi_read(sfi_domain *domain, uint64_t address, void *bytes, size_t size);
sfi_status sfi_write(sfi_domain *domain, uint64_t address, const void *bytes, size_t size);
/* These two give pointers that are good only until this thread next runs the domain, or it is reset
 * or freed. With --threads, or in a region, the bytes of a view may change at any moment: sfi_read
 * what you mean to check. A string's do not. */
sfi_status sfi_view(sfi_domain *domain, uint64_t address, size_t size, bool writable, void **view);
/* The string must end within `limit` bytes. */
sfi_status sfi_view_string(sfi_domain *domain, uint64_t address, size_t limit, const char **view);

/* A writable view that is good until sfi_unpin, so it is checked once and not for each call. Meanwhile
 * the domain cannot unmap it or be reset. Any thread may read and write it at any time, even during
 * a call. A view of the domain's own stack slows its returns until the next reset. */
typedef struct sfi_pinned sfi_pinned;
sfi_status sfi_pin(sfi_domain *domain, uint64_t address, size_t size, sfi_pinned **pin, void **view);
void sfi_unpin(sfi_pinned *pin); /* may be null */

/* Targets: whatever an entry of a domain's table can lead to. The manual is docs/domains.md.
 * Each use copies the target, so it may be freed afterwards. */

typedef struct sfi_target sfi_target;

/* The bytes that count in each register, and 0 for one that is not used. Nothing else crosses. */
typedef struct sfi_signature {
  uint8_t integers[6], vectors[8];
  uint8_t integer_results[2], vector_results[2], x87_results;
  size_t stack; /* the size of the stack arguments */
} sfi_signature;

typedef void (*sfi_release_function)(void *data);

sfi_target *sfi_target_new(sfi_host_function function, void *data);
/* The same, and `release(data)` runs once the target is freed, no table or configuration has it,
 * and no call is in it. That may be on any thread, and `release` must not use the domain. */
sfi_target *sfi_target_new_owning(sfi_host_function function, void *data, sfi_release_function release);
/* Answers every call with `value`, from the gate itself. */
sfi_target *sfi_target_constant(uint64_t value);
/* Calls another domain. Pointers cross as they are. `signature` is what the caller passes; null
 * means six integers and a result. */
sfi_status sfi_target_link(sfi_domain *callee, const sfi_function *function,
                           const sfi_signature *signature, sfi_target **target);
/* Adds a first argument, after any earlier constants, that the caller can neither see nor forge. */
sfi_status sfi_target_with_constant(sfi_target *target, uint64_t value);
void sfi_target_free(sfi_target *target); /* may be null */

void sfi_config_bind(sfi_config *config, const char *name, const sfi_target *target);
/* Changes an import. Its wrappers stay, and a reset does not undo it. */
sfi_status sfi_rebind(sfi_domain *domain, const char *name, const sfi_target *target);
/* sfi_add_callback for any target. */
sfi_status sfi_add_target(sfi_domain *domain, const sfi_target *target, uint64_t *pointer);

/* What `sfi-stubs --lang links` writes. Its links copy pointer arguments from domain to domain. */

typedef struct sfi_description sfi_description;

sfi_status sfi_description_parse(const char *text, size_t size, sfi_description **description);
void sfi_description_free(sfi_description *description); /* may be null */
sfi_status sfi_description_link(const sfi_description *description, sfi_domain *callee,
                                const char *name, sfi_target **target);
/* Binds each import of `caller` that is a function of the library. */
sfi_status sfi_description_link_all(const sfi_description *description, sfi_domain *callee,
                                    const sfi_module *caller, sfi_config *config);

/* Wrappers see calls out of a domain, whatever their signatures. Later ones go outside earlier ones. */

typedef enum sfi_entries { SFI_ALL = 0, SFI_IMPORTS = 1, SFI_CALLBACKS = 2, SFI_SYSCALLS = 3 } sfi_entries;

/* It lasts until the wrapper returns, and cannot be copied. */
typedef struct sfi_crossing {
  sfi_entries kind;
  const char *name;        /* of an import (the module's text) or a system call, or null */
  uint64_t number;         /* a system call's, or a callback's pointer */
  sfi_arguments arguments; /* as they will be passed on */
  uint64_t stack;
  sfi_results results; /* what the domain will get */
} sfi_crossing;

/* Unless it calls one of the next four or sets `results`, the call is passed on afterwards. It is
 * otherwise like a host function. If it returns SFI_OK after a callee failed, the caller goes on. */
typedef sfi_status (*sfi_wrapper_function)(sfi_domain *domain, void *data, sfi_crossing *crossing);

sfi_status sfi_crossing_proceed(sfi_crossing *crossing);
sfi_status sfi_crossing_redirect(sfi_crossing *crossing, const sfi_target *target);
sfi_status sfi_crossing_answer(sfi_crossing *crossing, uint64_t value);
sfi_status sfi_crossing_refuse(sfi_crossing *crossing, int errno_value);
/* For a system call that has proceeded, the line that sfi-run --trace prints. Otherwise null. */
const char *sfi_crossing_trace(sfi_crossing *crossing);

typedef struct sfi_wrapper sfi_wrapper;

/* `name` chooses one import or system call, and null all of the kind. `wrapper` may be null. */
sfi_status sfi_config_wrap(sfi_config *config, sfi_entries entries, const char *name,
                           sfi_wrapper_function function, void *data);
sfi_status sfi_wrap(sfi_domain *domain, sfi_entries entries, const char *name,
                    sfi_wrapper_function function, void *data, sfi_wrapper **wrapper);
/* The same, and `release(data)` runs as for a target, or at once if this fails. */
sfi_status sfi_wrap_owning(sfi_domain *domain, sfi_entries entries, const char *name,
                           sfi_wrapper_function function, void *data, sfi_release_function release,
                           sfi_wrapper **wrapper);
sfi_status sfi_unwrap(sfi_domain *domain, const sfi_wrapper *wrapper);
void sfi_wrapper_free(sfi_wrapper *wrapper); /* frees only the handle; may be null */

/* Regions: memory at the same offset in several domains. One lasts while any domain has it. */

typedef struct sfi_region sfi_region;

sfi_status sfi_region_new(size_t size, sfi_region **region);
sfi_status sfi_region_at(uint32_t offset, size_t size, sfi_region **region);
void sfi_region_free(sfi_region *region); /* may be null */
uint32_t sfi_region_offset(const sfi_region *region);
size_t sfi_region_size(const sfi_region *region);
/* The host's mapping. An address in it serves as a pointer in each domain that has the region.
 * Any thread may read and write it at any time, and so may the sharers. */
void *sfi_region_view(const sfi_region *region);
/* Finds the `size` bytes that any sharer's pointer names. */
sfi_status sfi_region_locate(const sfi_region *region, uint64_t pointer, size_t size, size_t *index);
sfi_status sfi_region_read(const sfi_region *region, size_t index, void *bytes, size_t size);
sfi_status sfi_region_write(const sfi_region *region, size_t index, const void *bytes, size_t size);

void sfi_config_share(sfi_config *config, const sfi_region *region, bool writable);
/* A reset does not undo it. `address` may be null. */
sfi_status sfi_share(sfi_domain *domain, const sfi_region *region, bool writable, uint64_t *address);
sfi_status sfi_unshare(sfi_domain *domain, const sfi_region *region);
/* Maps whole pages of a region only while `body` runs, and returns its status. */
sfi_status sfi_lend(sfi_domain *domain, const sfi_region *region, size_t start, size_t size,
                    bool writable, sfi_status (*body)(sfi_domain *domain, void *data, uint64_t address),
                    void *data);

/* Pools keep a domain for each module and origin. Many threads may use one. */

typedef struct sfi_pool sfi_pool;
typedef struct sfi_lease sfi_lease;

sfi_pool *sfi_pool_new(size_t limit, const sfi_config *config); /* `config` may be null */
void sfi_pool_free(sfi_pool *pool);                             /* may be null; leases stay good */
/* Its leases never share a domain: a key gets another when all of its own are leased. */
sfi_pool *sfi_pool_new_exclusive(size_t limit, const sfi_config *config);
/* The key's domain as it was left, or reset if it had stopped or been another key's. */
sfi_status sfi_pool_get(sfi_pool *pool, const sfi_module *module, const void *origin, size_t size,
                        sfi_lease **lease);
/* Says whether the key had a domain with no lease. */
bool sfi_pool_evict(sfi_pool *pool, const sfi_module *module, const void *origin, size_t size);
size_t sfi_pool_len(const sfi_pool *pool);
/* Use it only until the lease is freed, and do not free it. */
sfi_domain *sfi_lease_domain(const sfi_lease *lease);
void sfi_lease_free(sfi_lease *lease); /* may be null */

/* Cancelling from another thread. Make the canceller before the call. It may outlive the domain. */

typedef struct sfi_canceller sfi_canceller;

sfi_status sfi_canceller_new(sfi_domain *domain, sfi_canceller **canceller);
void sfi_canceller_free(sfi_canceller *canceller); /* may be null */
/* Says whether a call was in progress. It does not wait, and is not for signal handlers. */
bool sfi_cancel(const sfi_canceller *canceller);

/* For a signal handler with SA_SIGINFO, whose third argument is `context`: ends the call that the
 * signal interrupted, with SFI_CANCELLED. It needs no canceller, so calls stay as quick as ever. False
 * if the thread was neither in a module's code nor blocked for one: try again at a later signal. */
bool sfi_interrupt(void *context);

/* Call this after installing a signal handler while domains exist, if it was not by sigaction or
 * signal, as with a raw system call. Making a domain does it too. */
sfi_status sfi_claim_signals(void);

/* Each of these is the function without `try_`, but returns an sfi_error: null for a success. */

sfi_error *sfi_try_module_open(const char *path, sfi_protect weakest, sfi_module **module);
sfi_error *sfi_try_module_from_bytes(const char *name, const void *bytes, size_t size,
                                     sfi_protect weakest, sfi_module **module);
sfi_error *sfi_try_module_function(const sfi_module *module, const char *name,
                                   sfi_function *function);
sfi_error *sfi_try_module_function_at(const sfi_module *module, uint64_t pointer,
                                      sfi_function *function);
sfi_error *sfi_try_config_timeout(sfi_config *config, double seconds);
sfi_error *sfi_try_config_env(sfi_config *config, const char *name, const char *value);
sfi_error *sfi_try_config_descriptor(sfi_config *config, unsigned number, int host_descriptor);
sfi_error *sfi_try_config_directory(sfi_config *config, const char *path, bool writable);
sfi_error *sfi_try_config_file(sfi_config *config, const char *path, bool writable);
sfi_error *sfi_try_config_directory_as(sfi_config *config, const char *path, const char *name,
                                       bool writable);
sfi_error *sfi_try_config_file_as(sfi_config *config, const char *path, const char *name,
                                  bool writable);
sfi_error *sfi_try_config_system(sfi_config *config);
sfi_error *sfi_try_domain_new(const sfi_module *module, const sfi_config *config,
                              sfi_domain **domain);
sfi_error *sfi_try_domain_close(sfi_domain *domain);
sfi_error *sfi_try_domain_free(sfi_domain *domain);
sfi_error *sfi_try_domain_reset(sfi_domain *domain);
sfi_error *sfi_try_abandon(sfi_domain *domain);
sfi_error *sfi_try_run(const sfi_module *module, const sfi_config *config, int *exit_status);
SFI_NO_PLT sfi_error *sfi_try_call(sfi_domain *domain, const sfi_function *function,
                                   const uint64_t *arguments, size_t count, uint64_t *result);
sfi_error *sfi_try_call_with(sfi_domain *domain, const sfi_function *function,
                             const sfi_arguments *arguments, const void *stack, size_t stack_size,
                             size_t x87_count, sfi_results *results);
sfi_error *sfi_try_add_callback(sfi_domain *domain, sfi_host_function function, void *data,
                                uint64_t *pointer);
sfi_error *sfi_try_remove_callback(sfi_domain *domain, uint64_t pointer);
sfi_error *sfi_try_base(sfi_domain *domain, uint64_t *address);
sfi_error *sfi_try_thread_count(sfi_domain *domain, size_t *count);
sfi_error *sfi_try_set_deadline(sfi_domain *domain, double seconds);
sfi_error *sfi_try_refusals(sfi_domain *domain, char *text, size_t size);
sfi_error *sfi_try_variable(sfi_domain *domain, const char *name, uint64_t *address);
sfi_error *sfi_try_allocate(sfi_domain *domain, size_t size, uint64_t *address);
sfi_error *sfi_try_allocate_copy(sfi_domain *domain, const void *bytes, size_t size,
                                 uint64_t *address);
sfi_error *sfi_try_free(sfi_domain *domain, uint64_t address);
sfi_error *sfi_try_add_file(sfi_domain *domain, const char *name, int host_descriptor,
                            int *descriptor);
sfi_error *sfi_try_add_bytes(sfi_domain *domain, const char *name, const void *bytes, size_t size,
                             int *descriptor);
sfi_error *sfi_try_remove_file(sfi_domain *domain, const char *name);
sfi_error *sfi_try_flush(sfi_domain *domain);
sfi_error *sfi_try_save_profile(sfi_domain *domain, const char *path);
sfi_error *sfi_try_read(sfi_domain *domain, uint64_t address, void *bytes, size_t size);
sfi_error *sfi_try_write(sfi_domain *domain, uint64_t address, const void *bytes, size_t size);
sfi_error *sfi_try_view(sfi_domain *domain, uint64_t address, size_t size, bool writable,
                        void **view);
sfi_error *sfi_try_view_string(sfi_domain *domain, uint64_t address, size_t limit, const char **view);
sfi_error *sfi_try_pin(sfi_domain *domain, uint64_t address, size_t size, sfi_pinned **pin,
                       void **view);
sfi_error *sfi_try_target_link(sfi_domain *callee, const sfi_function *function,
                               const sfi_signature *signature, sfi_target **target);
sfi_error *sfi_try_target_with_constant(sfi_target *target, uint64_t value);
sfi_error *sfi_try_rebind(sfi_domain *domain, const char *name, const sfi_target *target);
sfi_error *sfi_try_add_target(sfi_domain *domain, const sfi_target *target, uint64_t *pointer);
sfi_error *sfi_try_description_parse(const char *text, size_t size, sfi_description **description);
sfi_error *sfi_try_description_link(const sfi_description *description, sfi_domain *callee,
                                    const char *name, sfi_target **target);
sfi_error *sfi_try_description_link_all(const sfi_description *description, sfi_domain *callee,
                                        const sfi_module *caller, sfi_config *config);
sfi_error *sfi_try_crossing_proceed(sfi_crossing *crossing);
sfi_error *sfi_try_crossing_redirect(sfi_crossing *crossing, const sfi_target *target);
sfi_error *sfi_try_crossing_answer(sfi_crossing *crossing, uint64_t value);
sfi_error *sfi_try_crossing_refuse(sfi_crossing *crossing, int errno_value);
sfi_error *sfi_try_config_wrap(sfi_config *config, sfi_entries entries, const char *name,
                               sfi_wrapper_function function, void *data);
sfi_error *sfi_try_wrap(sfi_domain *domain, sfi_entries entries, const char *name,
                        sfi_wrapper_function function, void *data, sfi_wrapper **wrapper);
sfi_error *sfi_try_wrap_owning(sfi_domain *domain, sfi_entries entries, const char *name,
                               sfi_wrapper_function function, void *data, sfi_release_function release,
                               sfi_wrapper **wrapper);
sfi_error *sfi_try_unwrap(sfi_domain *domain, const sfi_wrapper *wrapper);
sfi_error *sfi_try_region_new(size_t size, sfi_region **region);
sfi_error *sfi_try_region_at(uint32_t offset, size_t size, sfi_region **region);
sfi_error *sfi_try_region_locate(const sfi_region *region, uint64_t pointer, size_t size,
                                 size_t *index);
sfi_error *sfi_try_region_read(const sfi_region *region, size_t index, void *bytes, size_t size);
sfi_error *sfi_try_region_write(const sfi_region *region, size_t index, const void *bytes,
                                size_t size);
sfi_error *sfi_try_share(sfi_domain *domain, const sfi_region *region, bool writable,
                         uint64_t *address);
sfi_error *sfi_try_unshare(sfi_domain *domain, const sfi_region *region);
sfi_error *sfi_try_lend(sfi_domain *domain, const sfi_region *region, size_t start, size_t size,
                        bool writable,
                        sfi_status (*body)(sfi_domain *domain, void *data, uint64_t address),
                        void *data);
sfi_error *sfi_try_pool_get(sfi_pool *pool, const sfi_module *module, const void *origin, size_t size,
                            sfi_lease **lease);
sfi_error *sfi_try_canceller_new(sfi_domain *domain, sfi_canceller **canceller);
sfi_error *sfi_try_claim_signals(void);

#ifdef __cplusplus
}
#endif

#endif
