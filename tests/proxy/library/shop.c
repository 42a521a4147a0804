// A library with state of its own, threads, versions and variables.
#define _GNU_SOURCE
#include "shop.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

struct basket {
  int watchers, total;
  visitor visit[4];
  void *data[4];
};

const int shop_primes[4] = {2, 3, 5, 7};
int shop_visits;
static int rate = 1;
static __thread int error;

void shop_set_rate(int new_rate) { rate = new_rate; }
int shop_price(int cents) { return cents * rate; }
void shop_set_error(int code) { error = code; }
int shop_error(void) { return error; }
int shop_fail(void) { return errno = errno == EDOM ? ERANGE : EINVAL, -1; }
int shop_crash(void) { return *(volatile int *)8; }
struct pair shop_swap(struct pair given, float scale) { return (struct pair){given.b * scale, given.a}; }
struct large shop_count(long a, long b, long c, long d, long e, long f, long g, long h) { return (struct large){a + b, c + d, e, f + g, h}; }

int first_edition(void) { return 1; }
int second_edition(void) { return 2; }
__asm__(".symver first_edition, shop_edition@SHOP_1\n.symver second_edition, shop_edition@@SHOP_2");

basket *basket_new(void) { return calloc(1, sizeof(basket)); }
void basket_free(basket *basket) { free(basket); }
void basket_watch(basket *basket, visitor visit, void *data) { basket->visit[basket->watchers] = visit, basket->data[basket->watchers++] = data; }

int basket_add(basket *basket, const char *name, int price) {
  for (int i = 0; i < basket->watchers; i++) price = basket->visit[i](basket->data[i], name, price);
  return basket->total += price;
}

struct job { basket *basket; const char *name; int price; };
static void *add(void *given) {
  struct job *job = given;
  return job->price = basket_add(job->basket, job->name, job->price), NULL;
}

int basket_add_later(basket *basket, const char *name, int price) {
  struct job job = {basket, name, price};
  pthread_t thread;
  pthread_create(&thread, NULL, add, &job), pthread_join(thread, NULL);
  return job.price;
}

const int *basket_total(basket *basket) { return &basket->total; }

char *basket_receipt(basket *basket) {
  char *text;
  return asprintf(&text, "total %d", basket->total) < 0 ? NULL : text;
}

long shop_load(const char *path, const char *other) {
  struct stat status;
  FILE *file = stat(path, &status) ? NULL : fopen(path, "r");
  return file ? status.st_size * 1000 + fgetc(file) + 100000 * !!fopen(other, "r") : -errno;
}

void shop_greet(void) { puts("hello"), fputs("warning\n", stderr); }
long shop_sum(const int *values, int count) { return count ? *values + shop_sum(values + 1, count - 1) : 0; }
