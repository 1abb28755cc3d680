/* A Packer collects the parts of one message. It is the pickler's persistent_id: it numbers the tensors
 * that it can take as they are, and leaves every other object to Python. */
#ifndef CUMP_PACKER_H
#define CUMP_PACKER_H

#include "module.h"
#include "wire.h"

#define CUMP_MAX_PAYLOADS (CUMP_MAX_STREAMS + 1)

struct cump_vector {
    char *data;
    size_t used, capacity; /* bytes */
};

/* Returns room for `bytes` more, or NULL with MemoryError set. */
void *cump_vector_extend(struct cump_vector *vector, size_t bytes);

struct cump_packer {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    struct cump_call *call; /* NULL once its put has ended */
    PyObject *share;
    struct cump_memory *target; /* NULL: each tensor stays where it is */
    bool is_staging;
    bool is_drop_in; /* it then leaves NumPy's arrays to the pickler */

    PyObject *keep;    /* list: what owns the parts' memory */
    PyObject *numbers; /* dict: an object's address -> its part's number, or None */
    PyObject *extents; /* dict: a source address -> where in `parts` its first copy is described */
    PyObject *on_host; /* dict, by address: the host tensors that stay there whatever device is asked for */
    PyObject *on_sent; /* list of callables, made on demand */
    PyObject *visited; /* list: the objects in `numbers`, whose addresses must not be reused */

    struct cump_head head;
    struct cump_vector parts, copies, attachments;
    struct cump_vector watched; /* the guards in `keep` that cannot keep their memory */
    struct cump_payload payload[CUMP_MAX_PAYLOADS];
    uint64_t bytes, gpus;
    bool has_loan, has_gpu_source, has_torch_source;
};

struct cump_packer *cump_packer_new(struct cump_state *state, struct cump_call *call, PyObject *share);

/* 1 if it has made `object` the next part, 0 if that is for Python to reduce, -1 on an error. */
int cump_packer_offer(struct cump_packer *packer, PyObject *object);

#endif
