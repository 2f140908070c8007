/* A stand-in for libnvidia-ml.so.1. XLA sees no device unless it starts, and does without the rest.
 */
#include <stdio.h>

enum { OK };

int nvmlInit_v2(void) {
    return OK;
}

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, "580.0.0");
    return OK;
}

const char *nvmlErrorString(int result) {
    return "not in the stand-in";
}
