#include "descriptor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "wait.h"

void cump_descriptor_keep(struct cump_descriptor *descriptor, int fd)
{
    struct stat file = {0};
    fstat(fd, &file);
    CUMP_STORE(descriptor->fd, fd);
    CUMP_STORE(descriptor->inode, file.st_ino);
    CUMP_STORE(descriptor->device, file.st_dev);
}

int cump_descriptor_get(const struct cump_descriptor *descriptor)
{
    struct stat file;
    int fd = CUMP_LOAD(descriptor->fd);
    bool is_same = CUMP_LOAD(descriptor->inode) && fstat(fd, &file) == 0 &&
                   file.st_ino == CUMP_LOAD(descriptor->inode) &&
                   file.st_dev == CUMP_LOAD(descriptor->device);
    return is_same ? fd : -1;
}

void cump_descriptor_close(struct cump_descriptor *descriptor)
{
    int fd = cump_descriptor_get(descriptor);
    CUMP_STORE(descriptor->inode, 0);
    if (fd >= 0)
        close(fd);
}

int cump_descriptor_lift(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}
