/* Preloaded into a process, makes files under a path that contains "flaky" behave like a bad mount.
 *
 * FAIL_ERRNO   the error that reads give; 0 for short reads alone
 * FAIL_EVERY   fail one read in this many
 * FAIL_FROM    instead, always fail reads that reach this offset and begin less than 4096 bytes after it
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

static int is_flaky(int descriptor) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return descriptor >= 0 && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/flaky/");
}

ssize_t preadv64v2(int descriptor, const struct iovec *parts, int count, off64_t offset, int flags) {
    static long calls;
    ssize_t (*real)(int, const struct iovec *, int, off64_t, int) = dlsym(RTLD_NEXT, "preadv64v2");
    if (!is_flaky(descriptor)) return real(descriptor, parts, count, offset, flags);
    struct iovec shorter = {parts[0].iov_base, parts[0].iov_len > 1001 ? 1001 : parts[0].iov_len};
    long every = setting("FAIL_EVERY"), from = setting("FAIL_FROM");
    int is_due = every && __sync_add_and_fetch(&calls, 1) % every == 0;
    if (is_due || (from && offset + (long)shorter.iov_len > from && offset < from + 4096)) {
        memset(shorter.iov_base, 0xAB, shorter.iov_len);
        errno = setting("FAIL_ERRNO");
        return -1;
    }
    return real(descriptor, &shorter, 1, offset, flags);
}

void *mmap64(void *address, size_t length, int protection, int flags, int descriptor, off64_t offset) {
    void *(*real)(void *, size_t, int, int, int, off64_t) = dlsym(RTLD_NEXT, "mmap64");
    if (!is_flaky(descriptor)) return real(address, length, protection, flags, descriptor, offset);
    errno = ENODEV;
    return MAP_FAILED;
}

void *mmap(void *address, size_t length, int protection, int flags, int descriptor, off_t offset) {
    return mmap64(address, length, protection, flags, descriptor, offset);
}
