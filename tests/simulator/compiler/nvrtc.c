/* A stand-in for libnvrtc.so.13. The script in $STAND_IN_COMPILE builds a kernel's source for the
 * host, and what it prints is the "cubin", or else the log. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, COMPILATION_FAILED = 6 };

typedef struct {
    char *source, printed[1 << 16];
    int result;
} Program;

int nvrtcVersion(int *major, int *minor) {
    *major = 13;
    *minor = 0;
    return OK;
}

const char *nvrtcGetErrorString(int result) {
    return "NVRTC_ERROR_COMPILATION";
}

int nvrtcCreateProgram(Program **program, const char *source) {
    *program = calloc(1, sizeof **program);
    (*program)->source = strdup(source);
    return OK;
}

int nvrtcDestroyProgram(Program **program) {
    free((*program)->source);
    free(*program);
    return OK;
}

int nvrtcCompileProgram(Program *program, int count, const char **options) {
    if (!*program->source) { /* CuPy compiles nothing, to learn the compiler's version */
        strcpy(program->printed, "// stand-in\n");
        return OK;
    }
    char path[] = P_tmpdir "/nvrtc-XXXXXX", command[128];
    FILE *file = fdopen(mkstemp(path), "w");
    for (int i = 0; i < count; i++)
        fprintf(file, "%s\t", options[i]);
    fprintf(file, "\n%s", program->source);
    fclose(file);
    snprintf(command, sizeof command, "python -IS \"$STAND_IN_COMPILE\" %s 2>&1", path);
    FILE *output = popen(command, "r");
    size_t length = fread(program->printed, 1, sizeof program->printed - 2, output);
    program->result = pclose(output) || !length ? COMPILATION_FAILED : OK;
    unlink(path);
    return program->result;
}

/* CuPy drops the last byte of a cubin, so ours ends with two nulls. */
int nvrtcGetCUBINSize(const Program *program, size_t *size) {
    *size = strlen(program->printed) + 2;
    return OK;
}

int nvrtcGetCUBIN(const Program *program, char *to) {
    memcpy(to, program->printed, strlen(program->printed) + 2);
    return OK;
}

int nvrtcGetPTXSize(const Program *program, size_t *size) {
    return nvrtcGetCUBINSize(program, size);
}

int nvrtcGetPTX(const Program *program, char *to) {
    return nvrtcGetCUBIN(program, to);
}

static const char *log_of(const Program *program) {
    return program->result ? program->printed : "";
}

int nvrtcGetProgramLogSize(const Program *program, size_t *size) {
    *size = strlen(log_of(program)) + 1;
    return OK;
}

int nvrtcGetProgramLog(const Program *program, char *to) {
    strcpy(to, log_of(program));
    return OK;
}
