#include "copy/kernels.h"

#include <stdatomic.h>
#include <string.h>

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;

static _Atomic(const Kernels *) chosen;

/* The sets that this processor runs, the best one last. */
static int available(const Kernels *sets[3]) {
    int count = 0;
    sets[count++] = &kernels_portable;
#ifdef HAVE_X86_KERNELS
    if (__builtin_cpu_supports("avx2")) /* every processor with it has F16C too */
        sets[count++] = &kernels_avx2;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        sets[count++] = &kernels_avx512;
#endif
    return count;
}

const Kernels *kernels_current(void) {
    const Kernels *sets[3], *set = atomic_load_explicit(&chosen, memory_order_relaxed);
    return set ? set : sets[available(sets) - 1];
}

void kernels_select(const char *name) {
    const Kernels *sets[3];
    for (int i = 0, count = available(sets); i < count; i++)
        if (strcmp(sets[i]->name, name) == 0)
            atomic_store(&chosen, sets[i]);
}
