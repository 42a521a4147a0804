/* Puts values in System V's registers and takes them out. The C and C++ stubs share it. */
#ifndef SFI_ABI_H
#define SFI_ABI_H

#include <sfi.h>
#include <string.h>

#define SFI_INLINE static inline __attribute__((always_inline, unused))
#define SFI_DOMAIN_SIZE ((uint64_t)1 << 32)

/* How a type travels. */
typedef struct sfi_shape {
  size_t size, align;
  /* For each eightbyte: I integer, S or U the low or high half of a vector register, N padding.
   * Or, for the whole: M memory, X long double, C complex long double. */
  char classes[3];
  bool is_signed;
  /* The bits that are not padding, which may hold the host's secrets. Null if there is none. */
  const char *mask;
} sfi_shape;

typedef struct sfi_value {
  const void *bytes;
  const sfi_shape *shape;
} sfi_value;

typedef enum sfi_direction { SFI_IN = 1, SFI_OUT = 2, SFI_INOUT = 3 } sfi_direction;

/* What earlier arguments have used up. */
typedef struct sfi_cursor {
  unsigned integers, vectors;
  size_t stack;
} sfi_cursor;

/* A size that wraps becomes one that no domain has. */
SFI_INLINE size_t sfi_size_of(uint64_t count, size_t size) {
  size_t product;
  return __builtin_mul_overflow(count, size, &product) ? SIZE_MAX : product;
}

/* A number in a length's expression. A negative one has no value, and nor has what is made from it. */
__extension__ typedef __int128 sfi_length;

#define SFI_NO_LENGTH "its length is negative, overflows, divides by zero, or is behind a null pointer"
#define SFI_OVERFILLED "the library says that it filled more than the capacity"

SFI_INLINE sfi_length sfi_compute(sfi_length left, char sign, sfi_length right) {
  uint64_t first = (uint64_t)left, second = (uint64_t)right, value;
  if (left < 0 || right < 0) return -1;
  if (sign == '/') return second ? (sfi_length)(first / second) : -1;
  bool overflows = sign == '+'   ? __builtin_add_overflow(first, second, &value)
                   : sign == '-' ? __builtin_sub_overflow(first, second, &value)
                                 : __builtin_mul_overflow(first, second, &value);
  return overflows ? -1 : (sfi_length)value;
}

/* A length with no value becomes a count that no domain has. */
SFI_INLINE uint64_t sfi_count_of(sfi_length length) { return length < 0 ? UINT64_MAX : (uint64_t)length; }

SFI_INLINE size_t sfi_x87_count(const sfi_shape *shape) {
  return shape->classes[0] == 'X' ? 1 : shape->classes[0] == 'C' ? 2 : 0;
}

SFI_INLINE void sfi_copy_data(void *to, const void *from, size_t count, const sfi_shape *shape) {
  if (!shape->mask) {
    if (count && shape->size) memcpy(to, from, count * shape->size);
    return;
  }
  for (size_t at = 0; at < count * shape->size; at++)
    ((char *)to)[at] = (char)(((const char *)from)[at] & shape->mask[at % shape->size]);
}

SFI_INLINE bool sfi_in_registers(const sfi_cursor *at, const sfi_shape *shape) {
  char first = shape->classes[0], second = shape->classes[1];
  return first != 'M' && !sfi_x87_count(shape) &&
         at->integers + (first == 'I') + (second == 'I') <= 6 &&
         at->vectors + (first == 'S') + (second == 'S') <= 8;
}

SFI_INLINE size_t sfi_stack_slot(sfi_cursor *at, const sfi_shape *shape) {
  size_t align = shape->align > 8 ? shape->align : 8;
  size_t offset = (at->stack + align - 1) & ~(align - 1);
  at->stack = offset + ((shape->size + 7) & ~(size_t)7);
  return offset;
}

/* Enough stack for one more argument. */
SFI_INLINE size_t sfi_stack_bound(const sfi_shape *shape) { return shape->size + shape->align + 8; }

/* Clang's code counts on its caller to extend a narrow integer. */
SFI_INLINE void sfi_widen(uint64_t words[2], const void *value, const sfi_shape *shape) {
  words[0] = words[1] = 0;
  sfi_copy_data(words, value, shape->size <= 16, shape);
  if (shape->is_signed && shape->size < 8 && words[0] >> (8 * shape->size - 1))
    words[0] |= UINT64_MAX << 8 * shape->size;
}

SFI_INLINE void sfi_to_registers(sfi_cursor *at, uint64_t *integer, sfi_vector *sse,
                                 const void *value, const sfi_shape *shape) {
  uint64_t words[2];
  sfi_widen(words, value, shape);
  for (int half = 0; half < 2; half++) {
    if (shape->classes[half] == 'I') integer[at->integers++] = words[half];
    if (shape->classes[half] == 'S') sse[at->vectors++].u64[0] = words[half];
    if (shape->classes[half] == 'U') sse[at->vectors - 1].u64[1] = words[half];
  }
}

SFI_INLINE void sfi_from_registers(sfi_cursor *at, const uint64_t *integer, const sfi_vector *sse,
                                   void *value, const sfi_shape *shape) {
  uint64_t words[2] = {0, 0};
  for (int half = 0; half < 2; half++) {
    if (shape->classes[half] == 'I') words[half] = integer[at->integers++];
    if (shape->classes[half] == 'S') words[half] = sse[at->vectors++].u64[0];
    if (shape->classes[half] == 'U') words[half] = sse[at->vectors - 1].u64[1];
  }
  if (shape->size && shape->size <= 16) memcpy(value, words, shape->size);
}

/* `stack` starts as zeros. */
SFI_INLINE void sfi_put_argument(sfi_cursor *at, sfi_arguments *registers, unsigned char *stack,
                                 const void *value, const sfi_shape *shape) {
  if (sfi_in_registers(at, shape)) {
    sfi_to_registers(at, registers->integer, registers->sse, value, shape);
    registers->sse_count = at->vectors;
  } else if (shape->size < 8) {
    uint64_t words[2];
    sfi_widen(words, value, shape);
    memcpy(stack + sfi_stack_slot(at, shape), words, 8);
  } else {
    sfi_copy_data(stack + sfi_stack_slot(at, shape), value, 1, shape);
  }
}

/* These two are not for a result in memory. */
SFI_INLINE void sfi_get_result(const sfi_results *results, void *value, const sfi_shape *shape) {
  sfi_cursor at = {0, 0, 0};
  if (sfi_x87_count(shape))
    memcpy(value, results->x87, shape->size);
  else
    sfi_from_registers(&at, results->integer, results->sse, value, shape);
}

SFI_INLINE void sfi_set_result(sfi_results *results, const void *value, const sfi_shape *shape) {
  sfi_cursor at = {0, 0, 0};
  results->x87_count = sfi_x87_count(shape);
  if (results->x87_count)
    sfi_copy_data(results->x87, value, 1, shape);
  else
    sfi_to_registers(&at, results->integer, results->sse, value, shape);
}

#define SFI_LONG_DOUBLE_MASK "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0"

#endif
