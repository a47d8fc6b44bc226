/* Preloaded, this makes files under a folder named "flaky" behave as on a bad network mount:
   they cannot be mapped, and read() gives EFAULT. pread() works, except that every third call gives EIO. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_flaky(int descriptor) {
    char link[64], path[4096];
    if (descriptor < 0) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, sizeof path - 1);
    path[length < 0 ? 0 : length] = 0;
    return strstr(path, "/flaky/") != NULL;
}

void *mmap(void *address, size_t length, int protection, int flags, int descriptor, off_t offset) {
    if (is_flaky(descriptor)) return errno = ENODEV, MAP_FAILED;
    return (void *)syscall(SYS_mmap, address, length, protection, flags, descriptor, offset);
}

void *mmap64(void *address, size_t length, int protection, int flags, int descriptor, off64_t offset) {
    return mmap(address, length, protection, flags, descriptor, offset);
}

ssize_t read(int descriptor, void *buffer, size_t count) {
    if (is_flaky(descriptor)) return errno = EFAULT, -1;
    return syscall(SYS_read, descriptor, buffer, count);
}

ssize_t pread64(int descriptor, void *buffer, size_t count, off64_t offset) {
    static int calls;
    if (is_flaky(descriptor) && ++calls % 3 == 0) return errno = EIO, -1;
    return syscall(SYS_pread64, descriptor, buffer, count, offset);
}
