#include <stddef.h>

typedef struct basket basket;
typedef int (*visitor)(void *data, const char *name, int price);
struct pair { double a, b; };
struct large { long values[5]; };

extern const int shop_primes[4];
extern int shop_visits;

void shop_set_rate(int rate);
int shop_price(int cents);
void shop_set_error(int code);
int shop_error(void);
int shop_fail(void);
int shop_crash(void);
struct pair shop_swap(struct pair given, float scale);
struct large shop_count(long a, long b, long c, long d, long e, long f, long g, long h);
int shop_edition(void);

basket *basket_new(void);
void basket_free(basket *basket);
void basket_watch(basket *basket, visitor visit, void *data);
int basket_add(basket *basket, const char *name, int price);
int basket_add_later(basket *basket, const char *name, int price);
const int *basket_total(basket *basket);
char *basket_receipt(basket *basket);
long shop_load(const char *path, const char *other);
void shop_greet(void);
long shop_sum(const int *values, int count);
