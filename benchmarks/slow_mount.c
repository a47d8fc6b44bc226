/* Preloaded into a command, this counts and delays every call on a path below $SLOW_FOLDER, as a network mount would.
   The counts of opens, reads and other calls go to the file $SLOW_COUNTS as three 64-bit integers. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { OPENS, READS, OTHERS, MOST_DESCRIPTORS = 1 << 20 };
static const char *folder;
static useconds_t delay;
static int64_t *counts;
static char is_slow[MOST_DESCRIPTORS];

#define REAL(name) static __typeof__(name) *real; if (!real) real = dlsym(RTLD_NEXT, #name)

__attribute__((constructor)) static void start(void) {
    counts = mmap(NULL, 3 * sizeof *counts, PROT_WRITE, MAP_SHARED, open(getenv("SLOW_COUNTS"), O_RDWR), 0);
    delay = atoi(getenv("SLOW_MICROSECONDS"));
    folder = getenv("SLOW_FOLDER");
}

static int is_below(const char *path) { return folder && !strncmp(path, folder, strlen(folder)); }
static int is_marked(int fd) { return fd >= 0 && fd < MOST_DESCRIPTORS && is_slow[fd]; }

static void pay(int applies, int kind) {
    if (!applies) return;
    __atomic_add_fetch(&counts[kind], 1, __ATOMIC_RELAXED);
    if (delay) usleep(delay);
}

int open64(const char *path, int flags, ...) {
    REAL(open64);
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    pay(is_below(path), OPENS);
    int fd = real(path, flags, mode);
    if (fd >= 0 && fd < MOST_DESCRIPTORS) is_slow[fd] = is_below(path);
    return fd;
}

int close(int fd) {
    REAL(close);
    if (is_marked(fd)) is_slow[fd] = 0;
    return real(fd);
}

#define SLOW(type, name, parameters, arguments, applies, kind) \
    type name parameters { REAL(name); pay(applies, kind); return real arguments; }

SLOW(DIR *, opendir, (const char *path), (path), is_below(path), OTHERS)
SLOW(int, stat64, (const char *path, struct stat64 *out), (path, out), is_below(path), OTHERS)
SLOW(int, lstat64, (const char *path, struct stat64 *out), (path, out), is_below(path), OTHERS)
SLOW(int, fstat64, (int fd, struct stat64 *out), (fd, out), is_marked(fd), OTHERS)
SLOW(ssize_t, read, (int fd, void *out, size_t n), (fd, out, n), is_marked(fd), READS)
SLOW(ssize_t, pread64, (int fd, void *out, size_t n, off64_t at), (fd, out, n, at), is_marked(fd), READS)
SLOW(ssize_t, preadv64, (int fd, const struct iovec *v, int n, off64_t at), (fd, v, n, at), is_marked(fd), READS)
SLOW(ssize_t, preadv64v2, (int fd, const struct iovec *v, int n, off64_t at, int flags), (fd, v, n, at, flags),
     is_marked(fd), READS)
