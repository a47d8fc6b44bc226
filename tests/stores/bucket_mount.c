/* Preloaded, gives everything under $MOUNT_AT the limits that gcsfuse and Mountpoint for S3 document.
 *
 * MOUNT_RULES holds any of these words:
 *   no-folder-rename  EMFILE for a folder that holds something, as in a flat bucket under gcsfuse
 *   no-rename         EPERM for a folder and ENOSYS for a file
 *   streams           ends the process at a write out of order, or at a fifth file open for writing
 *   append-only       one writer, in order, until the first sync; no reader and no deletion meanwhile; no reopening
 *   no-delete         EPERM
 *   fleeting-folders  a folder goes with its last file
 * Links, chmod and truncation always fail, and flock always succeeds, as between two machines.
 *
 * Each path that starts with MOUNT_UNSEEN is listed but not found, as when the mount has cached its absence.
 * MOUNT_MOST_BYTES limits a file. MOUNT_FAULT is `kill`, `stop` or `fail`, and strikes at call number MOUNT_FAULT_AT
 * among those that change a path containing MOUNT_FAULT_ON. `fail` gives EIO, and at a close it loses the file.
 * `outage` is `fail` from then on. A fault that strikes creates the file `struck` in the working folder.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FAIL(number) return errno = (number), -1
#define MOST_DESCRIPTORS 1024

static struct upload {
    char path[PATH_MAX];
    off_t size;
    int is_synced, is_cancelled;
    atomic_int is_open;
} uploads[MOST_DESCRIPTORS];
static atomic_int calls, open_uploads;

static int has(const char *rule) { return getenv("MOUNT_RULES") && strstr(getenv("MOUNT_RULES"), rule); }

static int is_mounted(const char *path) {
    const char *root = getenv("MOUNT_AT");
    return root && !strncmp(path, root, strlen(root));
}

static char *path_of(int descriptor, char *path) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = 0;
    return path;
}

static struct upload *upload_of(int descriptor) {
    return descriptor >= 0 && descriptor < MOST_DESCRIPTORS && uploads[descriptor].is_open ? &uploads[descriptor] : 0;
}

static int is_being_written(const char *path) {
    for (int descriptor = 0; descriptor < MOST_DESCRIPTORS; descriptor++)
        if (uploads[descriptor].is_open && !strcmp(uploads[descriptor].path, path)) return 1;
    return 0;
}

static int fails(const char *path) {
    const char *fault = getenv("MOUNT_FAULT"), *on = getenv("MOUNT_FAULT_ON");
    if (!fault || (on && !strstr(path, on))) return 0;
    int call = calls++, due = atoi(getenv("MOUNT_FAULT_AT"));
    if (strcmp(fault, "outage") ? call != due : call < due) return 0;
    syscall(SYS_close, syscall(SYS_openat, AT_FDCWD, "struck", O_WRONLY | O_CREAT, 0600));
    if (!strcmp(fault, "kill")) raise(SIGKILL);
    return strcmp(fault, "stop") ? 1 : raise(SIGSTOP);
}

static int holds_something(const char *path) {
    DIR *folder = opendir(path);
    int entries = 0;
    while (folder && readdir(folder)) entries++;
    if (folder) closedir(folder);
    return entries > 2;
}

static void drop_empty_folders(const char *file) {
    char path[PATH_MAX];
    strcpy(path, file);
    do *strrchr(path, '/') = 0;
    while (has("fleeting-folders") && strlen(path) > strlen(getenv("MOUNT_AT")) && !rmdir(path));
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    int writes = is_mounted(path) && (flags & O_ACCMODE) != O_RDONLY;
    if (is_mounted(path) && has("append-only") && !(flags & O_EXCL))
        if (is_being_written(path) || (writes && !access(path, F_OK))) FAIL(EPERM);
    if (writes && fails(path)) FAIL(EIO);
    int descriptor = REAL(open64)(path, flags, mode);
    if (writes && descriptor >= 0) {
        if (descriptor >= MOST_DESCRIPTORS || (++open_uploads > 4 && has("streams"))) abort();
        struct upload *upload = &uploads[descriptor];
        strcpy(upload->path, path);
        upload->size = upload->is_synced = upload->is_cancelled = 0;
        upload->is_open = 1;
    }
    return descriptor;
}

ssize_t pwrite64(int descriptor, const void *data, size_t count, off64_t offset) {
    struct upload *upload = upload_of(descriptor);
    if (!upload) return REAL(pwrite64)(descriptor, data, count, offset);
    const char *most = getenv("MOUNT_MOST_BYTES");
    if (offset != upload->size && has("streams")) abort();
    if (has("append-only") && (upload->is_synced || upload->is_cancelled)) FAIL(EIO);
    if (has("append-only") && offset != upload->size) FAIL((upload->is_cancelled = 1, EINVAL));
    if (most && offset + (off_t)count > atol(most)) FAIL((upload->is_cancelled = 1, EFBIG));
    if (fails(upload->path)) FAIL(EIO);
    ssize_t written = REAL(pwrite64)(descriptor, data, count, offset);
    if (written > 0) upload->size = offset + written;
    return written;
}

ssize_t write(int descriptor, const void *data, size_t count) {
    struct upload *upload = upload_of(descriptor);
    return upload ? pwrite64(descriptor, data, count, upload->size) : REAL(write)(descriptor, data, count);
}

int fsync(int descriptor) {
    struct upload *upload = upload_of(descriptor);
    return upload ? (upload->is_synced = 1, 0) : REAL(fsync)(descriptor);
}

int close(int descriptor) {
    struct upload *upload = upload_of(descriptor);
    int is_lost = upload && (upload->is_cancelled || fails(upload->path));
    if (is_lost) REAL(unlink)(upload->path);
    if (upload) upload->is_open = 0, open_uploads--;
    int result = REAL(close)(descriptor);
    if (is_lost) FAIL(EIO);
    return result;
}

int rename(const char *from, const char *to) {
    struct stat status;
    if (is_mounted(from) && !lstat(from, &status)) {
        if (has("no-rename")) FAIL(S_ISDIR(status.st_mode) ? EPERM : ENOSYS);
        if (has("no-folder-rename") && holds_something(from)) FAIL(EMFILE);
        if (fails(to)) FAIL(EIO);
    }
    return REAL(rename)(from, to);
}

int unlink(const char *path) {
    if (!is_mounted(path) || access(path, F_OK)) return REAL(unlink)(path);
    if (has("no-delete") || (has("append-only") && is_being_written(path))) FAIL(EPERM);
    if (fails(path)) FAIL(EIO);
    int result = REAL(unlink)(path);
    if (!result) drop_empty_folders(path);
    return result;
}

int unlinkat(int folder, const char *name, int flags) {
    char path[2 * PATH_MAX];
    if (flags || !is_mounted(path_of(folder, path))) return REAL(unlinkat)(folder, name, flags);
    return unlink(strcat(strcat(path, "/"), name));
}

int link(const char *from, const char *to) { return is_mounted(to) ? (errno = EPERM, -1) : REAL(link)(from, to); }

int symlink(const char *to, const char *at) { return is_mounted(at) ? (errno = EPERM, -1) : REAL(symlink)(to, at); }

int chmod(const char *path, mode_t mode) { return is_mounted(path) ? (errno = EPERM, -1) : REAL(chmod)(path, mode); }

int ftruncate64(int descriptor, off64_t size) {
    return upload_of(descriptor) ? (errno = EPERM, -1) : REAL(ftruncate64)(descriptor, size);
}

int flock(int descriptor, int operation) {
    char path[PATH_MAX];
    return is_mounted(path_of(descriptor, path)) ? 0 : syscall(SYS_flock, descriptor, operation);
}

/* A FUSE mount has no block device. */
int fstatat64(int folder, const char *name, struct stat64 *status, int flags) {
    char path[PATH_MAX];
    const char *unseen = getenv("MOUNT_UNSEEN");
    if (unseen && !strncmp(name, unseen, strlen(unseen))) FAIL(ENOENT);
    int result = REAL(fstatat64)(folder, name, status, flags);
    if (!result && is_mounted(folder == AT_FDCWD ? name : path_of(folder, path))) status->st_dev = 77;
    return result;
}

int fstat64(int descriptor, struct stat64 *status) { return fstatat64(descriptor, "", status, AT_EMPTY_PATH); }

int stat64(const char *path, struct stat64 *status) { return fstatat64(AT_FDCWD, path, status, 0); }

int lstat64(const char *path, struct stat64 *status) { return fstatat64(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW); }
