#include "postgres.h"

#include <limits.h>
#include <sfi.h>
#include <time.h>

#include "miscadmin.h"
#include "watch.h"

enum { TICK_MS = 10, RETRY_MICROSECONDS = 200 };

int watch_limit_ms;
volatile sig_atomic_t watch_is_armed, watch_ticks;
static timer_t timer;

static void tick_after(long microseconds) {
  struct itimerspec once = {.it_value.tv_nsec = microseconds * 1000};
  timer_settime(timer, 0, &once, NULL);
}

void watch_arm(void) {
  watch_is_armed = true;
  tick_after(TICK_MS * 1000);
}

static void on_tick(int signal, siginfo_t *info, void *context) {
  bool is_cancelled = (QueryCancelPending || ProcDiePending) && INTERRUPTS_CAN_BE_PROCESSED();
  bool is_late = watch_limit_ms != 0 && (watch_ticks - 1L) * TICK_MS >= watch_limit_ms;

  if (watch_ticks == 0) {
    watch_is_armed = false;
  } else if (is_cancelled || is_late) {
    /* It does nothing if the signal came in the loader's own code. */
    sfi_interrupt(context);
    tick_after(RETRY_MICROSECONDS);
  } else {
    watch_ticks += watch_ticks < INT_MAX;
    tick_after(TICK_MS * 1000);
  }
}

void watch_prepare(void) {
  static bool is_prepared;
  struct sigaction action = {.sa_sigaction = on_tick,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
  struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN};

  if (is_prepared) return;
  if (sigaction(SIGRTMIN, &action, NULL) != 0 || timer_create(CLOCK_MONOTONIC, &event, &timer) != 0)
    ereport(ERROR, errcode(ERRCODE_SYSTEM_ERROR), errmsg("could not make a timer: %m"));
  is_prepared = true;
}
