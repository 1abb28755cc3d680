/* The unversioned DLPack structures, which every supported framework both writes and reads. */
#ifndef CUMP_DLPACK_H
#define CUMP_DLPACK_H

#include "module.h"

#define CUMP_DLPACK_NAME "dltensor"

enum { CUMP_DLPACK_CPU = 1, CUMP_DLPACK_CUDA = 2, CUMP_DLPACK_PINNED = 3 };
enum { CUMP_DLPACK_UNSIGNED = 1 };

union cump_dlpack_type {
    struct {
        uint8_t code, bits;
        uint16_t lanes;
    };
    uint32_t packed;
};

struct cump_dlpack {
    void *data;
    int32_t device_type, device_id;
    int32_t dimensions;
    union cump_dlpack_type type;
    int64_t *shape, *strides; /* in elements */
    uint64_t byte_offset;
    void *context;
    void (*deleter)(struct cump_dlpack *self);
};

/* A capsule that keeps `lease` until the framework frees the tensor. `geometry` is shape, then strides. */
PyObject *cump_dlpack_export(struct cump_lease *lease, void *start, uint32_t type, int dimensions,
                             const int64_t *geometry);

#endif
