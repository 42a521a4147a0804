/* A client of store.h. */
#include "store.h"

/* Returns the line of the first check that fails, or 0. */
int check_all(void);
long misuse(int which);
long pump_lying(int lie);
long ask_version(void);
long ask_extra(long value);
long new_account(long balance);
long pay(long token, long amount);
long build_list(void *room, long count);
long walk_there(long head);
long peek(const long *at);
long process_id(void);
long call_pointer(long (*function)(long), long value);

/* The host says what this is. */
long extra(long value);
