/* What the C stubs run on. */
#ifndef SFI_STUBS_H
#define SFI_STUBS_H

#include <stdlib.h>

#include "sfi_abi.h"

/* Changes the type of a pointer into a domain. */
#define SFI_CAST(type, pointer) ((type){(pointer).address})
#define SFI_NULL(type) ((type){0})

/* Runs `call` unless `status` already holds a failure. */
#define SFI_THEN(status, call) ((void)((status) == SFI_OK && ((status) = (call)) == SFI_OK))

/* The error behind a status, with no call into the loader for a success. */
SFI_INLINE sfi_error *sfi_outcome(sfi_status status) {
  return status == SFI_OK ? NULL : sfi_error_of(status);
}

static inline sfi_status sfi_refuse(sfi_status status, const char *message) {
  return sfi_error_raise(sfi_error_new(status, message));
}

static inline sfi_status sfi_host_out_of_memory(void) {
  return sfi_refuse(SFI_SYSTEM_ERROR, "the host is out of memory");
}

static __attribute__((cold, noinline, unused)) sfi_status sfi_refuse_about(sfi_status status, const char *name) {
  const char *reason = sfi_last_error();
  char *message = (char *)malloc(strlen(name) + strlen(reason) + sizeof ": ");
  if (!message) return status;
  sfi_refuse(status, strcat(strcat(strcpy(message, name), ": "), reason));
  free(message);
  return status;
}

/* Says which function and parameter a failed copy was for. A domain's own fault stays as it is. */
SFI_INLINE sfi_status sfi_about(const char *name, sfi_status status) {
  return status == SFI_BAD_RANGE || status == SFI_OUT_OF_MEMORY ? sfi_refuse_about(status, name) : status;
}

#define SFI_SHAPE static const __attribute__((unused)) sfi_shape
SFI_SHAPE sfi_void_shape = {0, 1, "", false, NULL};
SFI_SHAPE sfi_i8_shape = {1, 1, "I", true, NULL};
SFI_SHAPE sfi_u8_shape = {1, 1, "I", false, NULL};
SFI_SHAPE sfi_i16_shape = {2, 2, "I", true, NULL};
SFI_SHAPE sfi_u16_shape = {2, 2, "I", false, NULL};
SFI_SHAPE sfi_i32_shape = {4, 4, "I", true, NULL};
SFI_SHAPE sfi_u32_shape = {4, 4, "I", false, NULL};
SFI_SHAPE sfi_i64_shape = {8, 8, "I", true, NULL};
SFI_SHAPE sfi_u64_shape = {8, 8, "I", false, NULL};
SFI_SHAPE sfi_i128_shape = {16, 16, "II", true, NULL};
SFI_SHAPE sfi_u128_shape = {16, 16, "II", false, NULL};
SFI_SHAPE sfi_f32_shape = {4, 4, "S", false, NULL};
SFI_SHAPE sfi_f64_shape = {8, 8, "S", false, NULL};
SFI_SHAPE sfi_f128_shape = {16, 16, "X", false, SFI_LONG_DOUBLE_MASK};

/* The extra arguments of a variadic function. For a struct, write {&value, &its_shape}. */
#define SFI_INT(value) ((sfi_value){&(int){value}, &sfi_i32_shape})
#define SFI_LONG(value) ((sfi_value){&(long){value}, &sfi_i64_shape})
#define SFI_DOUBLE(value) ((sfi_value){&(double){value}, &sfi_f64_shape})
#define SFI_LONG_DOUBLE(value) ((sfi_value){&(long double){value}, &sfi_f128_shape})
#define SFI_POINTER(pointer) ((sfi_value){&(uint64_t){(pointer).address}, &sfi_u64_shape})

/* A result that was copied out, with a zero after it. `data` is null, or the host's to free. */
typedef struct sfi_bytes {
  char *data;
  size_t size;
} sfi_bytes;

/* Views `count` elements. A misaligned address is a bad range. */
static inline sfi_status sfi_view_array(sfi_domain *domain, uint64_t address, uint64_t count,
                                        const sfi_shape *shape, bool writable, void **view) {
  size_t size = count && address % shape->align ? SIZE_MAX : sfi_size_of(count, shape->size);
  return sfi_view(domain, address, size, writable, view);
}

static inline sfi_status sfi_refuse_size(size_t size) {
  if (size < SFI_DOMAIN_SIZE) return SFI_OK;
  return sfi_refuse(SFI_BAD_RANGE, size == SIZE_MAX ? SFI_NO_LENGTH : "its length does not fit a domain");
}

/* Allocates `count` zeroed elements, as aligned as malloc makes them. */
static inline sfi_status sfi_new_array(sfi_domain *domain, uint64_t count, const sfi_shape *shape,
                                       uint64_t *address) {
  size_t size = sfi_size_of(count, shape->size);
  void *view = NULL;
  sfi_status status = sfi_refuse_size(size);
  SFI_THEN(status, sfi_allocate(domain, size, address));
  SFI_THEN(status, sfi_view(domain, *address, size, true, &view));
  if (status == SFI_OK && size) memset(view, 0, size);
  return status;
}

/* Copies `count` elements in. Their padding becomes zeros, as the host's may hold secrets. */
static inline sfi_status sfi_write_array(sfi_domain *domain, uint64_t address, const void *host,
                                         uint64_t count, const sfi_shape *shape) {
  size_t size = sfi_size_of(count, shape->size);
  if (!shape->mask || !host) return sfi_write(domain, address, host, size);
  void *view = NULL;
  sfi_status status = sfi_view(domain, address, size, true, &view);
  if (status == SFI_OK) sfi_copy_data(view, host, count, shape);
  return status;
}

/* An argument's copy in the domain, for one call. */
typedef struct sfi_copy {
  uint64_t block, address;
  size_t size;
  void *destination;
} sfi_copy;

/* The copy has a zero after it. A null `host` gives a null address. */
static inline sfi_status sfi_copy_in(sfi_domain *domain, sfi_copy *copy, const void *host,
                                     uint64_t count, const sfi_shape *shape,
                                     sfi_direction direction) {
  if (!host) return SFI_OK;
  void *view = NULL;
  copy->size = sfi_size_of(count, shape->size);
  sfi_status status = sfi_refuse_size(copy->size);
  SFI_THEN(status, sfi_allocate(domain, copy->size + shape->align, &copy->block));
  copy->address = (copy->block + shape->align - 1) & ~(uint64_t)(shape->align - 1);
  SFI_THEN(status, sfi_view(domain, copy->address, copy->size + 1, true, &view));
  if (status != SFI_OK) return status;
  size_t given = direction & SFI_IN ? copy->size : 0;
  if (given) sfi_copy_data(view, host, count, shape);
  memset((char *)view + given, 0, copy->size + 1 - given);
  if (direction & SFI_OUT) copy->destination = (void *)(uintptr_t)host;
  return SFI_OK;
}

static inline sfi_status sfi_copy_string_in(sfi_domain *domain, sfi_copy *copy, const void *host) {
  size_t size = host ? strlen((const char *)host) : 0;
  return sfi_copy_in(domain, copy, host, size, &sfi_u8_shape, SFI_IN);
}

static inline sfi_status sfi_copy_out(sfi_domain *domain, const sfi_copy *copy) {
  return copy->destination ? sfi_read(domain, copy->address, copy->destination, copy->size) : SFI_OK;
}

/* The same, for just the `count` elements that the library says that it has filled. */
static inline sfi_status sfi_copy_filled_out(sfi_domain *domain, const sfi_copy *copy, uint64_t count,
                                             const sfi_shape *shape) {
  size_t size = sfi_size_of(count, shape->size);
  if (!copy->destination) return SFI_OK;
  if (size > copy->size) return sfi_refuse(SFI_BAD_RANGE, size == SIZE_MAX ? SFI_NO_LENGTH : SFI_OVERFILLED);
  return sfi_read(domain, copy->address, copy->destination, size);
}

/* Returns the first failure. A domain that has stopped is not asked: its reset frees all. */
static inline sfi_status sfi_free_copies(sfi_status status, sfi_domain *domain,
                                         const sfi_copy *copies, size_t count) {
  if (status != SFI_OK && (status <= SFI_BUSY || sfi_needs_reset(domain))) return status;
  sfi_error *first = sfi_outcome(status);
  for (size_t index = 0; index < count; index++) {
    sfi_status freed = copies[index].block ? sfi_free(domain, copies[index].block) : SFI_OK;
    if (!first) first = sfi_outcome(freed);
  }
  return first ? sfi_error_raise(first) : SFI_OK;
}

/* Copies out a result, a string if `size` is null, and then gives it to `release` if there is one. */
static inline sfi_status sfi_fetch(sfi_domain *domain, uint64_t address, const size_t *size,
                                   const sfi_function *release, sfi_bytes *result) {
  sfi_bytes copy = {NULL, 0};
  if (address) {
    void *view = NULL;
    const char *text = NULL;
    sfi_status status = size ? sfi_refuse_size(*size) : sfi_view_string(domain, address, SIZE_MAX, &text);
    if (size) SFI_THEN(status, sfi_view(domain, address, *size, false, &view));
    if (status != SFI_OK) return status;
    copy.size = size ? *size : strlen(text);
    if (!(copy.data = (char *)calloc(copy.size + 1, 1))) return sfi_host_out_of_memory();
    if (copy.size) memcpy(copy.data, size ? view : text, copy.size);
    if (release && (status = sfi_call(domain, release, &address, 1, NULL)) != SFI_OK) {
      free(copy.data);
      return status;
    }
  }
  if (result)
    *result = copy;
  else
    free(copy.data);
  return SFI_OK;
}

/* A call that is not all integers and pointers. */
typedef struct sfi_outgoing {
  sfi_domain *domain;
  sfi_cursor at;
  sfi_arguments registers;
  unsigned char *stack;
  sfi_copy room; /* for a result in memory */
} sfi_outgoing;

/* `stack` starts as zeros, and has the sfi_stack_bound of each argument. */
SFI_INLINE sfi_outgoing sfi_begin(sfi_status *status, sfi_domain *domain, unsigned char *stack,
                                  void *result, const sfi_shape *shape) {
  sfi_outgoing call;
  memset(&call, 0, sizeof call);
  call.domain = domain;
  call.stack = stack;
  if (shape->classes[0] == 'M') {
    SFI_THEN(*status, sfi_copy_in(domain, &call.room, result, 1, shape, SFI_OUT));
    call.registers.integer[call.at.integers++] = call.room.address;
  }
  return call;
}

SFI_INLINE void sfi_put(sfi_outgoing *call, const void *value, const sfi_shape *shape) {
  sfi_put_argument(&call->at, &call->registers, call->stack, value, shape);
}

/* For a variadic function: a stack with room for `extra` too, which the caller frees. */
static inline unsigned char *sfi_stack_for(size_t bound, const sfi_value *extra, size_t count) {
  for (size_t index = 0; index < count; index++) bound += sfi_stack_bound(extra[index].shape);
  return (unsigned char *)calloc(bound, 1);
}

static inline void sfi_put_extra(sfi_outgoing *call, const sfi_value *extra, size_t count) {
  for (size_t index = 0; index < count; index++) sfi_put(call, extra[index].bytes, extra[index].shape);
}

SFI_INLINE sfi_status sfi_finish(sfi_status status, sfi_outgoing *call, const sfi_function *function,
                                 void *result, const sfi_shape *shape) {
  sfi_results results;
  SFI_THEN(status, sfi_call_with(call->domain, function, &call->registers, call->stack,
                                 call->at.stack, sfi_x87_count(shape), &results));
  if (shape->classes[0] != 'M') {
    if (status == SFI_OK) sfi_get_result(&results, result, shape);
    return status;
  }
  SFI_THEN(status, sfi_copy_out(call->domain, &call->room));
  return sfi_free_copies(status, call->domain, &call->room, 1);
}

/* The arguments of a call from a domain. */
typedef struct sfi_incoming {
  sfi_domain *domain;
  const sfi_arguments *registers;
  uint64_t stack;
  sfi_cursor at;
} sfi_incoming;

/* Takes the next. A variadic callback does this for its extra arguments. */
SFI_INLINE sfi_status sfi_take(sfi_incoming *from, void *value, const sfi_shape *shape) {
  if (!sfi_in_registers(&from->at, shape))
    return sfi_read(from->domain, from->stack + sfi_stack_slot(&from->at, shape), value, shape->size);
  sfi_from_registers(&from->at, from->registers->integer, from->registers->sse, value, shape);
  return SFI_OK;
}

SFI_INLINE sfi_incoming sfi_receive(sfi_domain *domain, const sfi_arguments *registers,
                                    uint64_t stack, const sfi_shape *result) {
  sfi_incoming from = {domain, registers, stack, {result->classes[0] == 'M', 0, 0}};
  return from;
}

/* The return stub of a call from a domain. */
SFI_INLINE sfi_status sfi_reply(const sfi_incoming *from, sfi_results *results, const void *value,
                                const sfi_shape *shape) {
  if (shape->classes[0] != 'M') {
    sfi_set_result(results, value, shape);
    return SFI_OK;
  }
  void *view = NULL;
  results->integer[0] = from->registers->integer[0];
  sfi_status status = sfi_view(from->domain, results->integer[0], shape->size, true, &view);
  if (status == SFI_OK) sfi_copy_data(view, value, 1, shape);
  return status;
}

#endif
