/* XLA waits for the device without telling the driver: a thread sleeps on a futex, and a callback
 * on a stream wakes it. A lazy stream would never get there. So this library is preloaded, and
 * takes the place of libc's `syscall`. When a Python thread sleeps in XLA, and no other thread is
 * awake to wake it, the driver runs one callback at a time, with the work before it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>

/* <unistd.h> would declare `syscall` as variadic. */
ssize_t read(int file, void *to, size_t size);
int close(int file);
pid_t gettid(void);

void stand_in_run_one_callback(void);

/* One look can miss a thread that wakes another and sleeps. One that never sleeps is not waited
 * for beyond PATIENCE naps. */
enum { NAP_NANOSECONDS = 200000, QUIET_LOOKS = 2, PATIENCE = 2000 };

typedef long Syscall(long, long, long, long, long, long, long);

static void *(*python_thread)(void);

__attribute__((constructor)) static void find_python(void) {
    python_thread = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
}

static bool is_python_in_xla(const void *caller) {
    Dl_info library;
    if (!python_thread || !python_thread() || !dladdr(caller, &library))
        return false;
    return strstr(library.dli_fname, "/jaxlib/") || strstr(library.dli_fname, "/jax_plugins/");
}

static bool is_awake(int thread) {
    char path[64], status[128] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    char *name_end = read(file, status, sizeof status - 1) > 0 ? strrchr(status, ')') : NULL;
    close(file);
    return name_end && name_end[2] != 'S';
}

static bool others_sleep(void) {
    DIR *threads = opendir("/proc/self/task");
    bool any_awake = false;
    for (struct dirent *entry; !any_awake && (entry = readdir(threads));) {
        int thread = atoi(entry->d_name);
        any_awake = thread && thread != gettid() && is_awake(thread);
    }
    closedir(threads);
    return !any_awake;
}

long syscall(long number, long word, long operation, long value, long timeout, long e, long f) {
    static Syscall *real;
    if (!real)
        real = dlsym(RTLD_NEXT, "syscall");
    int command = operation & FUTEX_CMD_MASK;
    bool sleeps = number == SYS_futex && (command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET);
    if (!sleeps || !is_python_in_xla(__builtin_return_address(0)))
        return real(number, word, operation, value, timeout, e, f);

    struct timespec nap = {.tv_nsec = NAP_NANOSECONDS};
    long wait = FUTEX_WAIT | (operation & FUTEX_PRIVATE_FLAG);
    for (int naps = 1, quiet = 0;; naps++) {
        long result = real(SYS_futex, word, wait, value, (long)&nap, 0, 0);
        if (result == 0 || errno != ETIMEDOUT)
            return result;
        bool impatient = naps % PATIENCE == 0;
        if (quiet == QUIET_LOOKS || impatient) {
            stand_in_run_one_callback();
            quiet = 0;
        } else {
            quiet = others_sleep() ? quiet + 1 : 0;
        }
        if (impatient && timeout) /* late, which a timeout may be: JAX then looks for signals */
            return real(number, word, operation, value, timeout, e, f);
    }
}
