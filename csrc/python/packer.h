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
    PyObject *pieces;  /* list: the pickle, if the message needs one */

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

/* put.c: the steps of sending. Each returns a status, in which CUMP_INTERRUPTED stands for any exception that
 * is set already. */

/* Packs an object, and completes `outgoing`, which has its address. */
int cump_packer_pack(struct cump_packer *packer, PyObject *object, struct cump_py_packing packing,
                     struct cump_outgoing *outgoing);

/* Reserves and fills the message, and publishes it. Each may be asked for alone. */
enum { CUMP_FILL = 1, CUMP_PUBLISH = 2 };
int cump_packer_send(struct cump_packer *packer, struct cump_outgoing *outgoing, int steps);

/* A GPU that turns out not to export memory is marked so, and the message is packed again for the host. So is
 * one whose source has moved. */
static inline bool cump_asks_for_repacking(int status)
{
    return status == CUMP_UNSUPPORTED || status == CUMP_SOURCE_MOVED;
}

#endif
