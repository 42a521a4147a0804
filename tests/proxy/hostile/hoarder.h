// An interface by which a library may use up what is the program's, or mix up its objects.
#include <stddef.h>

struct pool;
struct cursor { void *place[3]; };

typedef void *(*allocator)(void *data, size_t size);
typedef void (*releaser)(void *data, void *block);
typedef void (*signaller)(void);

struct pool *hoard_open(allocator allocate, releaser release, void *data);
int hoard_take(struct pool *pool, size_t size);
int hoard_give_back(struct pool *pool);
int hoard_signal(signaller signal);
const char *hoard_view(int number);
int hoard_dawdle(void);
int hoard_rows(const char **rows, int count);
int hoard_begin(struct pool *pool, struct cursor *cursor, unsigned long word);
long hoard_look(struct cursor *cursor);
int hoard_size(const unsigned char *header, size_t length, int answer);
int hoard_asked(struct pool *pool, int *more);
int hoard_first_byte(void);
