// @cc: gcc
// @flags: -fopenmp
// @link: -lgomp
#include <omp.h>

#include "show.h"

static int private_count;
#pragma omp threadprivate(private_count)

static long fibonacci(int n) {
    long a, b;
    if (n < 2) return n;
#pragma omp task shared(a) if (n > 12)
    a = fibonacci(n - 1);
    b = fibonacci(n - 2);
#pragma omp taskwait
    return a + b;
}

int main(void) {
    long sum = 0, seen = 0, order = 0;
    SHOW(omp_get_num_procs());
    omp_set_num_threads(4);
#pragma omp parallel for reduction(+ : sum) schedule(dynamic, 1000)
    for (long i = 0; i < 1000000; i++) sum += i * i % 7;
#pragma omp parallel
    {
        private_count = omp_get_thread_num();
#pragma omp barrier
#pragma omp critical
        seen |= 1 << private_count;
#pragma omp for ordered schedule(static, 1)
        for (int i = 1; i < 10; i++) {
#pragma omp ordered
            order = 10 * order + i;
        }
#pragma omp single
        SHOW(fibonacci(20));
    }
    SHOW(sum), SHOW(seen), SHOW(order);
}
