/* Preloaded into a process, makes everything under a folder named "flaky" behave like a bad mount.
 * Reads are always short there, and mmap always fails.
 *
 * FAIL_CALL    the call that fails: read (the default), open, stat, opendir or readdir
 * FAIL_ERRNO   the error that it gives
 * FAIL_EVERY   fail one call in this many
 * FAIL_NTH     fail this call alone, counted from 1
 * FAIL_PATH    fail every call on this absolute path
 * FAIL_FROM    fail every read that reaches this offset and begins less than 4096 bytes after it
 * CALL_LOG     a file that gets a line for each call: its name, "ok" or "failed", and the path
 * NO_PAUSES    if set, sleeping returns at once
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

/* Fills `path` as openat would resolve `name`. An empty name stands for the descriptor itself. */
static int is_flaky(int descriptor, const char *name, char path[PATH_MAX]) {
    char link[64] = "/proc/self/cwd", folder[PATH_MAX] = "";
    int caller_errno = errno; /* After readdir, errno alone tells the end from a failure. */
    if (descriptor != AT_FDCWD) snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    int is_known = *name == '/' || readlink(link, folder, sizeof folder - 1) > 0;
    int length = snprintf(path, PATH_MAX, "%s%s%s", folder, *name && *folder ? "/" : "", name);
    errno = caller_errno;
    return is_known && (strstr(path, "/flaky/") || (length >= 6 && length < PATH_MAX && !strcmp(path + length - 6, "/flaky")));
}

/* Logs the call, and sets errno if it is to fail. */
static int is_due(const char *call, const char *path, int always) {
    static long calls;
    const char *chosen = getenv("FAIL_CALL"), *broken = getenv("FAIL_PATH"), *log = getenv("CALL_LOG");
    int due = 0, caller_errno = errno;
    if (!strcmp(call, chosen ? chosen : "read")) {
        long number = __sync_add_and_fetch(&calls, 1), every = setting("FAIL_EVERY");
        due = always || (every && number % every == 0) || number == setting("FAIL_NTH") || (broken && !strcmp(path, broken));
    }
    if (log) {
        int descriptor = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CREAT, 0600);
        dprintf(descriptor, "%s %s %s\n", call, due ? "failed" : "ok", path);
        close(descriptor);
    }
    errno = due ? setting("FAIL_ERRNO") : caller_errno;
    return due;
}

static int fails(const char *call, int descriptor, const char *name) {
    char path[PATH_MAX];
    return is_flaky(descriptor, name, path) && is_due(call, path, 0);
}

ssize_t preadv64v2(int descriptor, const struct iovec *parts, int count, off64_t offset, int flags) {
    char path[PATH_MAX];
    if (!is_flaky(descriptor, "", path)) return REAL(preadv64v2)(descriptor, parts, count, offset, flags);
    struct iovec shorter = {parts[0].iov_base, parts[0].iov_len > 1001 ? 1001 : parts[0].iov_len};
    long from = setting("FAIL_FROM");
    if (is_due("read", path, from && offset + (long)shorter.iov_len > from && offset < from + 4096)) {
        memset(shorter.iov_base, 0xAB, shorter.iov_len);
        return -1;
    }
    return REAL(preadv64v2)(descriptor, &shorter, 1, offset, flags);
}

static int open_with(int folder, const char *name, int flags, va_list rest) {
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    return fails("open", folder, name) ? -1 : REAL(openat64)(folder, name, flags, mode);
}

int open64(const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int descriptor = open_with(AT_FDCWD, name, flags, rest);
    va_end(rest);
    return descriptor;
}

int openat64(int folder, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int descriptor = open_with(folder, name, flags, rest);
    va_end(rest);
    return descriptor;
}

int stat64(const char *name, struct stat64 *status) {
    return fails("stat", AT_FDCWD, name) ? -1 : REAL(stat64)(name, status);
}

int lstat64(const char *name, struct stat64 *status) {
    return fails("stat", AT_FDCWD, name) ? -1 : REAL(lstat64)(name, status);
}

int fstat64(int descriptor, struct stat64 *status) {
    return fails("stat", descriptor, "") ? -1 : REAL(fstat64)(descriptor, status);
}

int fstatat64(int folder, const char *name, struct stat64 *status, int flags) {
    return fails("stat", folder, name) ? -1 : REAL(fstatat64)(folder, name, status, flags);
}

DIR *opendir(const char *name) { return fails("opendir", AT_FDCWD, name) ? NULL : REAL(opendir)(name); }

DIR *fdopendir(int descriptor) { return fails("opendir", descriptor, "") ? NULL : REAL(fdopendir)(descriptor); }

/* Only the fourth step of a listing can fail. It follows ".", ".." and a name, so the listing breaks off midway. */
struct dirent64 *readdir64(DIR *folder) {
    static __thread int steps;
    steps = telldir(folder) ? steps + 1 : 1;
    return steps == 4 && fails("readdir", dirfd(folder), "") ? NULL : REAL(readdir64)(folder);
}

void *mmap64(void *address, size_t length, int protection, int flags, int descriptor, off64_t offset) {
    char path[PATH_MAX];
    if (descriptor < 0 || !is_flaky(descriptor, "", path))
        return REAL(mmap64)(address, length, protection, flags, descriptor, offset);
    errno = ENODEV;
    return MAP_FAILED;
}

void *mmap(void *address, size_t length, int protection, int flags, int descriptor, off_t offset) {
    return mmap64(address, length, protection, flags, descriptor, offset);
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *until, struct timespec *left) {
    return getenv("NO_PAUSES") ? 0 : REAL(clock_nanosleep)(clock, flags, until, left);
}
