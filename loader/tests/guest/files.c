// For the tests of files, timers and closing in the Rust API.
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <unistd.h>

// It leaves the line in the output's buffer.
long copy_line(const char *from, const char *to) {
  char line[100];
  FILE *input = fopen(from, "r");
  return input && fgets(line, sizeof line, input) && fputs(line, fopen(to, "w")) >= 0;
}

static volatile long ticks;

static void tick(int signal) { ticks++; }

long start_timer_and_pause(void) {
  signal(SIGALRM, tick), setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, 0);
  return pause() == -1 && ticks > 0;
}

long spin_until_tick(void) {
  for (long before = ticks; ticks == before;) continue;
  return 1;
}
