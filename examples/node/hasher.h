/* crypt(3) for any thread. sandboxed.c runs it in a domain, and unprotected.c is for comparison. */
#ifndef HASHER_H
#define HASHER_H

typedef struct hasher hasher;

typedef struct outcome {
  const char *error_code; /* null for a success */
  char text[2048];        /* the hash, or what went wrong */
} outcome;

/* Returns null after a failure. */
hasher *hasher_open(const char *module_path, double time_limit, outcome *outcome);
void hasher_close(hasher *hasher);
void hasher_crypt(hasher *hasher, const char *password, const char *setting, outcome *outcome);

#endif
