/* Ends a domain's work when the query is cancelled or one call takes too long.
 *
 * PostgreSQL's signal handlers only set flags, which a function in a domain never looks at. So a
 * timer looks for it. The timer runs only while calls keep coming, and costs a call two stores. */
#include <signal.h>

extern int watch_limit_ms; /* zero for none */
extern volatile sig_atomic_t watch_is_armed;
extern volatile sig_atomic_t watch_ticks; /* zero unless a domain is at work */

/* Before this process first makes a domain. A timer does not survive fork. */
void watch_prepare(void);
void watch_arm(void);

/* Nothing between these two may raise an error, which is a longjmp. */
static inline void watch_begin(void) {
  watch_ticks = 1;
  if (unlikely(!watch_is_armed)) watch_arm();
}

static inline void watch_end(void) { watch_ticks = 0; }
