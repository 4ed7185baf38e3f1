/* Preloaded, this makes every fsync take 2 ms longer, as on an ordinary disk. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int descriptor) {
    usleep(2000);
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    usleep(2000);
    return syscall(SYS_fdatasync, descriptor);
}
