/* DLPack's structures. Every supported framework writes and reads the unversioned one. */
#ifndef CUMP_DLPACK_H
#define CUMP_DLPACK_H

#include "module.h"

#define CUMP_DLPACK_NAME "dltensor"
#define CUMP_DLPACK_EXCHANGE_NAME "dlpack_exchange_api"

enum { CUMP_DLPACK_CPU = 1, CUMP_DLPACK_CUDA = 2, CUMP_DLPACK_PINNED = 3 };
enum { CUMP_DLPACK_UNSIGNED = 1 };

union cump_dlpack_type {
    struct {
        uint8_t code, bits;
        uint16_t lanes;
    };
    uint32_t packed;
};

struct cump_dlpack_view {
    void *data;
    int32_t device_type, device_id;
    int32_t dimensions;
    union cump_dlpack_type type;
    int64_t *shape, *strides; /* in elements */
    uint64_t byte_offset;
};

struct cump_dlpack {
    struct cump_dlpack_view view;
    void *context;
    void (*deleter)(struct cump_dlpack *self);
};

struct cump_dlpack_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct cump_dlpack_versioned *self);
    uint64_t flags;
    struct cump_dlpack_view view;
};

/* A framework's C functions, which spare a capsule and a Python call. Each returns 0, or sets an exception.
 */
struct cump_dlpack_exchange {
    uint32_t major, minor;
    const struct cump_dlpack_exchange *earlier;
    void *allocate, *from_object;
    int (*to_object)(struct cump_dlpack_versioned *taken, void **object);
    int (*view)(void *object, struct cump_dlpack_view *view); /* optional */
};

/* A capsule that keeps `lease` until the framework frees the tensor. `geometry` is shape, then strides. */
PyObject *cump_dlpack_export(struct cump_lease *lease, void *start, uint32_t type, int dimensions,
                             const int64_t *geometry);
struct cump_dlpack_versioned *cump_dlpack_export_versioned(struct cump_lease *lease, void *start,
                                                           uint32_t type, int dimensions,
                                                           const int64_t *geometry);

#endif
