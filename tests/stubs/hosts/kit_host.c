#include <assert.h>

#include "kit_stubs.h"

#define OK(call) assert((call) == SFI_OK)

static sfi_status multiply(void *calls, int a, int b, int *result) {
  ++*(int *)calls;
  *result = a * b;
  return a < 0 ? SFI_HOST_ERROR : SFI_OK;
}

static sfi_status host_scale(void *data, double value, kit_char_ptr unit, double *result) {
  (void)data;
  *result = unit.address ? value * 10 : 0;
  return SFI_OK;
}

static void constants_and_macros(kit_library *kit) {
  int number;
  size_t size;
  bool odd;
  assert(kit_ANSWER == 42 && kit_MOST == UINT64_MAX && kit_HALF == 0.5 && kit_SAD == -1 && kit_LIMIT == 9);
  assert(strcmp(kit_GREETING, "hi\n\"there\" */ \xff") == 0 && kit_NO_NODE.address == UINT64_MAX);
  OK(kit_add_ten(kit, -15, &number)); assert(number == -5);
  OK(kit_subtract_from(kit, 1, 10, &number)); assert(number == 9);
  OK(kit_greeting_length(kit, &size)); assert(size == 5);
  OK(kit_is_odd(kit, 255, &odd)); assert(odd);
  OK(kit_ask_host(kit, &number)); assert(number == 15);
}

static void copies(kit_library *kit) {
  int values[] = {1, 2, 3}, number;
  unsigned char bytes[] = "12345";
  char text[32];
  size_t size = 4;
  long found;
  sfi_bytes result;
  OK(kit_sum(kit, values, 3, &found)); assert(found == 6);
  OK(kit_negate(kit, values, 2)); assert(values[1] == -2 && values[2] == 3);
  OK(kit_last_of(kit, bytes, &number)); assert(number == '4');
  OK(kit_fill(kit, bytes, &size)); assert(size == 3 && memcmp(bytes, "abc\0005", 5) == 0);
  OK(kit_text_length(kit, NULL, &size)); assert(size == 99);
  OK(kit_find(kit, "a-b", '-', &result)); assert(strcmp(result.data, "-b") == 0);
  free(result.data);
  OK(kit_shout(kit, "hey", &result)); assert(result.size == 3 && strcmp(result.data, "HEY") == 0);
  free(result.data);
  OK(kit_released(kit, &number)); assert(number == 1);
  sfi_value extra[] = {SFI_INT(-1), SFI_DOUBLE(2.5), SFI_LONG_DOUBLE(3)};
  OK(kit_format(kit, text, sizeof text, "%d %.1f %.0Lf", extra, 3, NULL)); assert(strcmp(text, "-1 2.5 3") == 0);

  kit_padded dirty;
  memset(&dirty, 0xff, sizeof dirty);
  OK(kit_padding_of(kit, dirty, &found)); assert(found == 0);

  assert(kit_sum(kit, values, SIZE_MAX / 4 + 2, &found) == SFI_BAD_RANGE);
  assert(kit_negate(kit, values, -1) == SFI_BAD_RANGE);
  assert(kit_endless(kit, &result) == SFI_BAD_RANGE && strstr(sfi_last_error(), "endless: its result: the "));
  assert(kit_overlong(kit, &size, &result) == SFI_BAD_RANGE);
}

static void pointers(kit_library *kit) {
  kit_node_ptr head;
  kit_int_ptr number;
  const kit_node *node;
  int *value, result;
  OK(kit_list(kit, &head));
  OK(kit_node_ptr_view(kit, head, 1, &node)); assert(node->whole == 0x20001 && node->class_ == 8);
  OK(kit_node_ptr_view(kit, node->next, 1, &node)); assert(node->low == 5 && node->high == -3 && node->cells[2] == 6);
  assert(kit_node_ptr_view(kit, node->next, 1, &node) == SFI_BAD_RANGE);
  kit_node_ptr pair;
  kit_node mine[2], theirs[2];
  memset(mine, 0xff, sizeof mine);
  OK(kit_node_ptr_new(kit, 2, &pair));
  OK(kit_node_ptr_write(kit, pair, 2, mine));
  OK(kit_node_ptr_read(kit, pair, 2, theirs));
  assert(theirs[1].value == -1 && theirs[1].high == -1 && ((char *)&theirs[1])[sizeof(int)] == 0);
  assert(kit_node_ptr_write(kit, pair, SIZE_MAX / sizeof *mine + 2, mine) == SFI_BAD_RANGE);
  assert(kit_node_ptr_write(kit, (kit_node_ptr){0}, 1, mine) == SFI_BAD_RANGE);
  OK(kit_counter(kit, &number));
  OK(kit_int_ptr_edit(kit, number, 1, &value));
  *value = 6;
  OK(kit_add(kit, 1, 1, &result)); assert(result == 3);
  assert(kit_int_ptr_edit(kit, number, (UINT64_C(1) << 62) + 1, &value) == SFI_BAD_RANGE);
  number.address++;
  assert(kit_int_ptr_edit(kit, number, 1, &value) == SFI_BAD_RANGE);
  OK(kit_wild(kit, &number));
  assert(kit_int_ptr_edit(kit, number, 1, &value) == SFI_BAD_RANGE);
}

static void callbacks_and_faults(kit_library *kit) {
  int calls = 0, result;
  kit_operation_binding binding = {multiply, &calls};
  kit_operation function;
  OK(kit_adder(kit, &function));
  OK(kit_operation_call(kit, function, 20, 1, &result)); assert(result == 22);
  OK(kit_operation_register(kit, &binding, &function));
  OK(kit_apply(kit, function, 6, 7, &result)); assert(result == 42 && calls == 1);
  assert(kit_apply(kit, function, -1, 7, &result) == SFI_HOST_ERROR);
  assert(kit_add(kit, 1, 1, &result) == SFI_NEEDS_RESET);
  OK(sfi_domain_reset(kit->domain));
  assert(kit_crash(kit) == SFI_FAULT && strcmp(sfi_last_fault()->kind, "abort") == 0);
  OK(sfi_domain_reset(kit->domain));
  assert(!kit_try_add(kit, 1, 1, &result) && result == 2);
  sfi_error *crash = kit_try_crash(kit), *next = kit_try_add(kit, 1, 1, &result);
  assert(sfi_error_status(next) == SFI_NEEDS_RESET && !sfi_error_fault(next));
  assert(sfi_error_status(crash) == SFI_FAULT && strcmp(sfi_error_fault(crash)->kind, "abort") == 0);
  sfi_error_free(next);
  assert(sfi_error_raise(crash) == SFI_FAULT && strstr(sfi_last_error(), "abort"));
}

int main(void) {
  kit_library kit;
  kit_host_scale_binding import = {host_scale, NULL};
  sfi_config *config = sfi_config_new();
  assert(kit_library_open(&kit, "kit.sfi", config) == SFI_NOT_FOUND);
  kit_host_scale_import(config, &import);
  OK(kit_library_open(&kit, "kit.sfi", config));
  sfi_config_free(config);
  constants_and_macros(&kit);
  copies(&kit);
  pointers(&kit);
  callbacks_and_faults(&kit);
  return kit_library_close(&kit);
}
