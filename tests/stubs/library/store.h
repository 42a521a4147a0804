/* A library for other domains to call, with one of each way that an argument can pass. */
#include <stddef.h>

typedef struct account account;

typedef struct stream {
  const unsigned char *in;
  unsigned in_left;
  unsigned char *out;
  unsigned out_left;
  const char *message;
  void *state;
  long total;
} stream;

typedef struct point {
  char tag;
  long x;
} point;

typedef struct wide {
  long cells[5];
} wide;

typedef struct label {
  const char *text;
  account *owner;
} label;

typedef struct item {
  struct item *next;
  long value;
} item;

long version(void);
double mix(float a, int b, double c);
long double halve(long double value);
long eighth(long a, long b, long c, long d, long e, long f, int g, const char *h);
wide spread(long first);
long padding_of(point value);
long sum(const int *values, int count);
void count_up(unsigned char *out, size_t *size);
void negate(int *values, size_t count);
void move_point(point *where);
size_t length_of(const char *text);
const char *find(const char *text, char wanted);
const char *name_of(int number);
char *shout(const char *text);
long where_is(const void *pointer);
long walk(const item *head);

account *open_account(long balance);
int open_into(account **made, long balance);
long deposit(account *to, long amount);
void close_account(account *closed);
long read_label(const label *given);

void stream_start(stream *s);
int stream_pump(stream *s, int lie);
long stream_end(stream *s);

void crash(void);
void spin(void);

/* No other domain can call these. */
int print(const char *format, ...);
void each(void (*visit)(int));
void guess(int *values);
void remember(const int *value);
long first_x(const point *points, int count);
long by_value(label given);
void *anything(void);
