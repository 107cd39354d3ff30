// Under LD_PRELOAD, opening a file in the folder $SLOW_OPEN_IN takes $SLOW_OPEN_US longer.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int feedline_slow_open;  // by which handicaps.py sees that this is loaded

static void *after_a_wait(const char *function, const char *path) {
    const char *folder = getenv("SLOW_OPEN_IN"), *wait = getenv("SLOW_OPEN_US");
    if (path && folder && wait && atoi(wait) && strncmp(path, folder, strlen(folder)) == 0)
        usleep(atoi(wait));
    return dlsym(RTLD_NEXT, function);
}

#define SLOW(result, name, parameters, arguments) \
    result name parameters { return ((result(*) parameters)after_a_wait(#name, path)) arguments; }

SLOW(int, open, (const char *path, int flags, int mode), (path, flags, mode))
SLOW(int, open64, (const char *path, int flags, int mode), (path, flags, mode))
SLOW(void *, fopen, (const char *path, const char *mode), (path, mode))
SLOW(void *, fopen64, (const char *path, const char *mode), (path, mode))
