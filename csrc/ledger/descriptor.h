/* A descriptor that cump keeps open. A program may close any descriptor, as daemons do, and the number then
 * goes to its own files. So each use begins by asking whether it is still the same file. */
#ifndef CUMP_DESCRIPTOR_H
#define CUMP_DESCRIPTOR_H

#include <stdint.h>

/* Zeroed, it is none. The fields are atomics. */
struct cump_descriptor {
    int fd;
    uint64_t device, inode;
};

void cump_descriptor_keep(struct cump_descriptor *descriptor, int fd);

/* The number, or -1 if it is no longer that file's. */
int cump_descriptor_get(const struct cump_descriptor *descriptor);
void cump_descriptor_close(struct cump_descriptor *descriptor);

/* Takes `fd`, and returns it under a number that is not a standard stream's. Passes -1 on. */
int cump_descriptor_lift(int fd);

#endif
