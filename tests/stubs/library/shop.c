#include "shop.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
  if (!(condition)) return __LINE__

static int check_values(void) {
  CHECK(mix(1.5f, -2, 0.25) == -2.75 && halve(3) == 1.5L);
  CHECK(eighth(1, 2, 3, 4, 5, 6, -7, "four") == 18 && spread(10).cells[4] == 14);
  CHECK(((long (*)(long, long))(void *)padding_of)(-1, -1) == 0);
  return 0;
}

static int check_copies(void) {
  int values[] = {1, 2, 3};
  negate(values, 2);
  CHECK(values[1] == -2 && values[2] == 3 && sum(values, 3) == 0 && sum(values, 0) == 0 && sum(NULL, 0) == -1);
  enum { LARGE = 300000 };
  int *large = calloc(LARGE, sizeof *large);
  large[LARGE - 1] = 5;
  for (int round = 0; round < 1001; round += 1 + round) negate(large, LARGE);
  CHECK(large[LARGE - 1] == 5);
  free(large);

  unsigned char out[] = "abcde";
  size_t size = 4;
  count_up(out, &size);
  CHECK(size == 3 && !memcmp(out, "\1\2\3\0e", 6));
  point moved;
  memset(&moved, 7, sizeof moved);
  move_point(&moved);
  CHECK(moved.tag == 8 && (&moved.tag)[1] == 7 && (char)moved.x == 8);

  const char *text = "a-b", *name = name_of(1);
  CHECK(length_of(text) == 3 && find(text, '-') == text + 1 && find(text, 0) == text + 3 && !find(text, 'x'));
  CHECK(!strcmp(name, "number 1") && name_of(2) == name && !strcmp(name_of(1000000), "number 1000000"));
  char *loud = shout("hey");
  CHECK(!strcmp(loud, "HEY"));
  free(loud);
  return 0;
}

static int check_handles(void) {
  account *first = open_account(10), *second = (account *)-1;
  CHECK(open_into(&second, 20) == 0 && first != second && deposit(first, 1) == 11 && deposit(second, 1) == 21);
  CHECK(read_label(&(label){"abc", second}) == 24);
  close_account(first), close_account(second);
  return 0;
}

static int check_stream(void) {
  stream s, other = {0};
  memset(&s, 0x55, sizeof s);
  stream_start(&s);
  CHECK((long)s.state == 0x5555555555555555 && (long)s.in == (long)s.state && s.total == 0 && !s.message);
  unsigned char out[] = "......", *in = (unsigned char *)"abcd";
  s.in = in, s.in_left = 4, s.out = out, s.out_left = 1;
  CHECK(stream_pump(&s, 0) == 0 && s.in == in + 1 && s.in_left == 3 && s.out == out + 1 && s.out_left == 0);
  CHECK(stream_pump(&other, 0) == -1 && !strcmp(other.message, "not started"));
  s.out_left = 5;
  CHECK(stream_pump(&s, 0) == 0 && s.out_left == 2 && !strcmp((char *)out, "ABCD.."));
  CHECK(stream_end(&s) == 4 && stream_end(&s) == -1 && stream_end(&other) == -1);
  return 0;
}

int check_all(void) { return check_values() ?: check_copies() ?: check_handles() ?: check_stream(); }

long misuse(int which) {
  static const int constant[] = {1};
  int values[1] = {0};
  account *closed;
  switch (which) {
    case 0: return sum(values, -1);
    case 1: return sum(values, 1 << 30);
    case 2: return negate((int *)constant, 1), 0;
    case 3: return length_of((char *)16);
    case 4: return deposit((account *)values, 1);
    case 5: return close_account(closed = open_account(1)), deposit(closed, 1);
    case 6: return where_is(values);
    case 7: return stream_pump(&(stream){.in = (void *)16, .in_left = 1}, 0);
    case 8: return *(volatile long *)open_account(1);
    case 9: return crash(), 0;
    default: return spin(), 0;
  }
}

long pump_lying(int lie) {
  unsigned char out[8];
  stream s = {(unsigned char *)"abcd", 4, out, sizeof out};
  stream_start(&s);
  return stream_pump(&s, lie);
}

long ask_version(void) { return version(); }
long ask_extra(long value) { return extra(value); }
long new_account(long balance) { return (long)open_account(balance); }
long pay(long token, long amount) { return deposit((account *)token, amount); }

long build_list(void *room, long count) {
  item *items = room;
  for (long at = 0; at < count; at++) items[at] = (item){at ? &items[at - 1] : NULL, at + 1};
  return (long)&items[count - 1];
}
long walk_there(long head) { return walk((item *)head); }
long peek(const long *at) { return *at; }
long process_id(void) { return getpid(); }
long call_pointer(long (*function)(long), long value) { return function(value); }
