// Many threads in one domain, from C. It is run as `crew_host MODULE`.
#include <pthread.h>
#include <stdio.h>

#include "crew_stubs.h"

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, sfi_last_error()), exit(1)))
#define OK(call) CHECK((call) == SFI_OK)

enum { THREADS = 4 };
static crew_library crew;

static sfi_status square(void *data, long value, long *result) {
  (void)data;
  return *result = value * value, SFI_OK;
}

static void *work(void *number) {
  long result;
  OK(crew_meet(&crew, THREADS, NULL));
  for (int round = 1; round <= 500; round++) {
    const int values[] = {round, (int)(long)number};
    CHECK(crew_sum(&crew, values, 2, &result) == SFI_OK && result == round + (long)number);
    CHECK(crew_my_calls(&crew, &result) == SFI_OK && result == round);
  }
  return NULL;
}

static void *be_refused(void *unused) {
  CHECK(crew_my_calls(&crew, NULL) == SFI_TOO_MANY_THREADS);
  return unused;
}

int main(int argc, char **argv) {
  CHECK(argc == 2);
  OK(crew_library_open(&crew, argv[1], NULL));
  CHECK(sfi_module_has_threads(crew.module));
  pthread_t threads[THREADS];
  for (long at = 0; at < THREADS; at++) pthread_create(&threads[at], NULL, work, (void *)at);
  for (long at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);

  crew_job_binding binding = {square, NULL};
  crew_job job;
  long result;
  OK(crew_job_register(&crew, &binding, &job));
  CHECK(crew_on_workers(&crew, job, 4, &result) == SFI_OK && result == 14);
  for (int round = 0; round < 2000; round++) {
    sfi_bytes text;
    OK(crew_shifting_text(&crew, &text));
    CHECK(strlen(text.data) == text.size && (text.size == 1 || text.size == 2000));
    free(text.data);
  }
  crew_int_ptr cells;
  int *live, copy[2];
  OK(crew_int_ptr_new(&crew, 2, &cells));
  OK(crew_int_ptr_edit(&crew, cells, 2, &live));
  live[1] = 7;
  CHECK(crew_int_ptr_read(&crew, cells, 2, copy) == SFI_OK && copy[1] == 7);
  OK(crew_int_ptr_write(&crew, cells, 1, (const int[]){5}));
  CHECK(crew_int_ptr_read(&crew, cells, 2, copy) == SFI_OK && copy[0] == 5 && copy[1] == 7);
  OK(sfi_domain_reset(crew.domain));
  OK(crew_library_close(&crew));

  size_t count;
  sfi_config *config = sfi_config_new();
  sfi_config_thread_limit(config, 1);
  OK(crew_library_open(&crew, argv[1], config));
  CHECK(crew_my_calls(&crew, NULL) == SFI_OK && sfi_thread_count(crew.domain, &count) == SFI_OK && count == 1);
  pthread_create(threads, NULL, be_refused, NULL), pthread_join(*threads, NULL);
  puts("done");
}
