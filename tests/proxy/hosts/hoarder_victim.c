// Usage: hoarder_victim CASE
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../hostile/hoarder.h"

#define IS(asked) (!strcmp(words[1], asked))

// Each block knows its arena. None is touched, however large.
static void *allocate(void *arena, size_t size) { return memcpy(malloc(sizeof arena), &arena, sizeof arena); }
static void release(void *arena, void *block) { *(void **)block == arena ? free(block) : abort(); }

static jmp_buf out;
static void jump(void) { longjmp(out, 1); }
static void stay(void) {}

int main(int count, char **words) {
  static char arenas[2], row[1 << 17];
  struct pool *pool = hoard_open(allocate, release, arenas);
  struct cursor cursor;
  if (IS("same arena") || IS("other arena")) {
    hoard_take(pool, 1);
    printf("%d", hoard_give_back(hoard_open(allocate, release, arenas + IS("other arena"))));
  } else if (IS("many jumps")) {
    static int status, jumps;
    for (; jumps < 1000 && !status; jumps++)
      if (!setjmp(out)) status = hoard_signal(jump);
    printf("%d %d", status, hoard_signal(stay));
  } else if (IS("many results")) {
    while (count < 1000 && hoard_view(count)) count++;
    printf("%d", count < 1000);
  } else if (IS("slow rows") || IS("wide rows")) {
    const char *rows[100];
    for (int i = 0; i < 100; i++) rows[i] = row;
    if (IS("slow rows")) hoard_dawdle();
    printf("%d", hoard_rows(rows, 100));
  } else if (IS("cursor")) {
    hoard_begin(pool, &cursor, 7);
    struct cursor copy = cursor;
    printf("%ld %d", hoard_look(&copy), (unsigned long)copy.place[1] >> 57 != 0);
    copy.place[2] = arenas;
    printf(" %ld", hoard_look(&copy));
  } else if (IS("forged cursor")) {
    printf("%d", hoard_begin(pool, &cursor, (unsigned long)&cursor));
  } else if (IS("header")) {
    printf("%x %x", hoard_size("\1\2\3\4\5", 5, 0x040302), hoard_size("\1\2\3\4\5", 2, 2));
    printf(" %x", hoard_size(NULL, 5, 0));
    printf(" %d", hoard_size("\1\2\3\4\5", 2, 0x040302));
  } else if (IS("getter")) {
    for (int i = 0, more; i < 5; i++) {
      if (i == 4) hoard_signal(stay);
      more = i % 2 * 10;
      int result = hoard_asked(pool, &more);
      printf("%d ", result == more ? result : -1);
    }
  } else if (IS("granted")) {
    printf("%c", hoard_first_byte());
  }
}
