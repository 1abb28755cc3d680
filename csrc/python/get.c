/* From a message to a Python object.
 *
 * handle[timeout, device, reports_deaths] -> the next message
 * handle[timeout, device, reports_deaths, max_items, linger] -> a list of messages
 */
#include "module.h"

#include "dlpack.h"
#include "ledger/allocator.h"
#include "wire.h"

enum { TIMEOUT, DEVICE, REPORTS_DEATHS, MAX_ITEMS, LINGER, ARGUMENTS };

#define INLINE_PARTS 4

/* A part, and where it is in this process. */
struct placed {
    const struct cump_part *part;
    struct cump_lease *lease; /* borrowed from a slot, unless `is_moved` */
    char *start;
    struct cump_memory *home;
    bool is_moved;
};

struct arrival {
    struct cump_receipt receipt;
    struct cump_memory *target; /* NULL: each tensor goes where its sender meant it to */
    const struct cump_head *head;
    struct placed *parts;
    uint32_t placed_count;
    struct placed inline_parts[INLINE_PARTS];
};

static int place(struct arrival *arrival, const struct cump_part *part, struct placed *placed,
                 struct cump_wait *wait)
{
    bool is_reference = part->flags & CUMP_PART_REFERENCE;
    uint32_t slot = part->slot + (is_reference ? arrival->head->payload_count : 0);
    struct cump_lease **lease = &arrival->receipt.slots[slot];
    *placed = (struct placed){.part = part, .lease = *lease, .home = &cump_host_memory};
    if (part->kind == CUMP_PART_HANDLE)
        return CUMP_OK;

    int status = CUMP_OK;
    if (arrival->target && part->flags & CUMP_PART_MOVABLE)
        placed->home = arrival->target;
    else if (part->home != CUMP_HOST_ARENA)
        status = cump_memory_of_arena(part->home, &placed->home);
    if (status == CUMP_OK && is_reference) {
        bool is_at_home =
            part->home == CUMP_HOST_ARENA
                ? placed->home == &cump_host_memory
                : memcmp(placed->home->uuid, cump_ledger->arenas[part->home].uuid, CUMP_UUID_BYTES) == 0;
        if (!is_at_home)
            return CUMP_FAIL(CUMP_DEVICE,
                             "the message has a shared tensor, which travels by reference and so "
                             "cannot change device; it stays in the queue. Get it without device=");
    }
    if (status == CUMP_OK && placed->home->ops->open)
        status = placed->home->ops->open(placed->home);
    if (status == CUMP_OK && cump_ref_kind((cump_ref)(*lease)->object) == CUMP_LOAN)
        status = cump_loan_open(lease, wait);
    if (status < 0)
        return status;
    placed->lease = *lease;
    placed->start = (*lease)->base + part->offset + (slot == 0 ? cump_head_size(arrival->head) : 0);
    if (!is_reference)
        return CUMP_OK;
    return part->flags & CUMP_PART_WHOLE ? cump_lease_mark_shared(*lease, (*lease)->base, (*lease)->size)
                                         : cump_lease_mark_shared(*lease, placed->start, part->bytes);
}

static bool must_move(const struct arrival *arrival, const struct placed *placed)
{
    if (placed->part->kind == CUMP_PART_HANDLE || placed->is_moved)
        return false;
    bool is_snapshot = !(placed->part->flags & (CUMP_PART_REFERENCE | CUMP_PART_COPIED_OUT));
    return placed->lease->memory != placed->home || (arrival->receipt.has_other_readers && is_snapshot);
}

/* Copies every part that makes the same journey as part `first` into one new block. */
static int move_group(struct arrival *arrival, uint32_t first, struct cump_wait *wait)
{
    struct placed *parts = arrival->parts;
    struct cump_lease *from = parts[first].lease;
    struct cump_memory *home = parts[first].home;
    struct cump_lease *to = NULL;
    uint64_t bytes = 0;
    for (uint32_t i = first; i < arrival->placed_count; i++)
        if (parts[i].lease == from && parts[i].home == home && parts[i].part->twin == i)
            bytes += cump_align(CUMP_MAX(parts[i].part->bytes, 1), CUMP_ALIGNMENT);
    struct cump_extent *extents = malloc((arrival->placed_count + 1) * sizeof *extents);
    int status = extents ? cump_memory_supply(home, bytes, &to, wait) : cump_status_of_errno("malloc");
    if (status != CUMP_OK || !extents) {
        free(extents);
        return status;
    }
    size_t count = 0;
    char *next = to->base;
    for (uint32_t i = first; i < arrival->placed_count; i++) {
        const struct cump_part *part = parts[i].part;
        if (parts[i].lease != from || parts[i].home != home)
            continue;
        if (part->twin == i) {
            extents[count++] = (struct cump_extent){next, parts[i].start, part->bytes};
            parts[i].start = next;
            next += cump_align(CUMP_MAX(part->bytes, 1), CUMP_ALIGNMENT);
        }
        parts[i].start = parts[part->twin].start;
        parts[i].lease = to;
        parts[i].is_moved = true;
        cump_lease_retain(to);
    }
    status = cump_transfer_between(to, from, extents, count);
    cump_lease_release(to);
    free(extents);
    return status;
}

static int place_parts(struct arrival *arrival, struct cump_wait *wait)
{
    const struct cump_head *head = arrival->head = (const struct cump_head *)arrival->receipt.slots[0]->base;
    if (head->part_count > INLINE_PARTS)
        arrival->parts = malloc(head->part_count * sizeof *arrival->parts);
    if (!arrival->parts)
        return cump_status_of_errno("malloc");
    int status = CUMP_OK;
    const char *next = (const char *)(head + 1);
    arrival->placed_count = 0;
    while (arrival->placed_count < head->part_count && status == CUMP_OK) {
        const struct cump_part *part = (const struct cump_part *)next;
        status = place(arrival, part, &arrival->parts[arrival->placed_count++], wait);
        next += cump_part_size(part->dimensions);
    }
    const struct cump_lease *noted = NULL;
    for (uint32_t i = 0; i < arrival->placed_count && status == CUMP_OK; i++) {
        struct placed *placed = &arrival->parts[i];
        if (must_move(arrival, placed))
            status = move_group(arrival, i, wait);
        bool is_kept =
            placed->part->kind != CUMP_PART_HANDLE && !(placed->part->flags & CUMP_PART_COPIED_OUT);
        if (status == CUMP_OK && is_kept && placed->lease != noted) {
            noted = placed->lease;
            cump_gpu_hand_out(placed->lease);
        }
    }
    return status;
}

static void close_arrival(struct arrival *arrival)
{
    for (uint32_t i = 0; i < arrival->placed_count; i++)
        if (arrival->parts[i].is_moved)
            cump_lease_release(arrival->parts[i].lease);
    if (arrival->parts != arrival->inline_parts)
        free(arrival->parts);
    arrival->parts = arrival->inline_parts;
    arrival->placed_count = 0;
    cump_receipt_close(&arrival->receipt);
}

/* Takes a message and brings its parts home. If that fails, the message is put back where it can be. */
static int receive(struct arrival *arrival, struct cump_wait *wait)
{
    struct cump_receipt *receipt = &arrival->receipt;
    for (;;) {
        int status = cump_receive(receipt, wait);
        if (status < 0 || receipt->slot_count == 0)
            return status;
        status = place_parts(arrival, wait);
        if (status == CUMP_OK || receipt->is_peek)
            return status;

        char detail[CUMP_DETAIL_BYTES];
        struct cump_wait patiently = {.deadline = CUMP_FOREVER};
        cump_status_save(detail);
        if (status != CUMP_GONE) {
            cump_receipt_put_back(receipt, &patiently);
            return CUMP_FAIL(status, "%s", detail);
        }
        cump_receipt_write_off(receipt, &patiently);
        close_arrival(arrival);
    }
}

static PyObject *build_tensor(struct cump_state *state, const struct placed *placed)
{
    if (!state->from_dlpack || (placed->home != &cump_host_memory && !state->has_torch_cuda)) {
        bool needs_cuda = placed->home != &cump_host_memory;
        PyObject *result = PyObject_CallOneArg(state->need_torch, needs_cuda ? Py_True : Py_False);
        if (!result)
            return NULL;
        Py_DECREF(result);
        state->has_torch_cuda |= needs_cuda;
        cump_gpu_hand_out(placed->lease);
    }
    const struct cump_part *part = placed->part;
    PyObject *capsule =
        cump_dlpack_export(placed->lease, placed->start, part->dtype, part->dimensions, part->geometry);
    PyObject *tensor = capsule ? PyObject_CallOneArg(state->from_dlpack, capsule) : NULL;
    Py_XDECREF(capsule);
    if (tensor && part->flags & CUMP_PART_ONE_STORAGE)
        Py_SETREF(tensor, PyObject_CallOneArg(state->reunite, tensor));
    return tensor;
}

/* Takes the span. */
static PyObject *build_array(const struct cump_part *part, struct cump_py_span *span)
{
    const npy_intp *shape = (const npy_intp *)part->geometry;
    if (cump_py_need_numpy() < 0) {
        Py_DECREF(span);
        return NULL;
    }
    PyObject *array = PyArray_New(&PyArray_Type, part->dimensions, shape, (int)part->dtype,
                                  part->bytes ? shape + part->dimensions : NULL, span->start, 0,
                                  span->is_readonly ? 0 : NPY_ARRAY_WRITEABLE, NULL);
    if (!array)
        Py_DECREF(span);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, (PyObject *)span) < 0)
        Py_CLEAR(array);
    return array;
}

static PyObject *build_part(struct cump_state *state, const struct arrival *arrival,
                            const struct placed *placed)
{
    const struct cump_part *part = placed->part;
    if (part->kind == CUMP_PART_TORCH)
        return build_tensor(state, placed);
    if (part->kind == CUMP_PART_HANDLE) {
        cump_lease_retain(placed->lease);
        return cump_py_handle_new(state, placed->lease);
    }
    struct cump_py_span *span = cump_py_span_new(state, placed->lease, placed->start, part->bytes);
    if (!span)
        return NULL;
    bool has_other_readers = arrival->receipt.is_subscription && !placed->is_moved;
    span->is_readonly = (char)(part->flags & CUMP_PART_READONLY ||
                               (has_other_readers && !(part->flags & CUMP_PART_REFERENCE)));
    return part->kind == CUMP_PART_NUMPY ? build_array(part, span) : (PyObject *)span;
}

/* Parts with the same bytes get one torch storage. Takes `part`, and returns what stands for it. */
static PyObject *tie(struct cump_state *state, const struct placed *first, PyObject *first_part,
                     const struct placed *placed, PyObject *part)
{
    enum cump_part_kind kinds[] = {first->part->kind, placed->part->kind};
    if (kinds[0] == CUMP_PART_NUMPY || kinds[1] == CUMP_PART_NUMPY)
        return part;
    if (kinds[0] == CUMP_PART_TORCH || kinds[1] == CUMP_PART_TORCH)
        Py_SETREF(part, PyObject_CallFunctionObjArgs(state->tie, first_part, part, NULL));
    else if (first->part->flags == placed->part->flags)
        Py_SETREF(part, Py_NewRef(first_part));
    return part;
}

static PyObject *build(struct cump_state *state, const struct arrival *arrival)
{
    const struct cump_head *head = arrival->head;
    if (arrival->receipt.slot_count == 0)
        Py_RETURN_NONE;
    if (head->pickle_bytes == 0)
        return build_part(state, arrival, &arrival->parts[0]);
    char *start = (char *)(head + 1) + head->part_bytes;
    PyObject *pickle =
        (PyObject *)cump_py_span_new(state, arrival->receipt.slots[0], start, head->pickle_bytes);
    PyObject *parts = pickle ? PyList_New(head->part_count) : NULL;
    for (uint32_t i = 0; parts && i < head->part_count; i++) {
        PyObject *part = build_part(state, arrival, &arrival->parts[i]);
        uint32_t twin = arrival->parts[i].part->twin;
        if (part && twin != i)
            part = tie(state, &arrival->parts[twin], PyList_GET_ITEM(parts, twin), &arrival->parts[i], part);
        if (part)
            PyList_SET_ITEM(parts, i, part);
        else
            Py_CLEAR(parts);
    }
    PyObject *arguments[] = {pickle, parts};
    PyObject *message = parts ? PyObject_Vectorcall(state->decode, arguments, 2, NULL) : NULL;
    Py_XDECREF(pickle);
    Py_XDECREF(parts);
    return message;
}

static int aim(struct arrival *arrival, PyObject *device)
{
    arrival->parts = arrival->inline_parts;
    arrival->receipt.slots = arrival->receipt.inline_slots;
    arrival->receipt.will_move = device != Py_None;
    if (device == Py_None)
        return CUMP_OK;
    long ordinal = PyLong_AsLong(device);
    return PyErr_Occurred() ? CUMP_INTERRUPTED : cump_memory_of_ordinal((int)ordinal, &arrival->target);
}

static int open_and_place(struct arrival *arrival, struct cump_lease *lease, cump_opener *open,
                          struct cump_wait *wait)
{
    int status = open(lease, &arrival->receipt, wait);
    return status < 0 || arrival->receipt.slot_count == 0 ? status : place_parts(arrival, wait);
}

PyObject *cump_py_open(PyObject *self, PyObject *device, cump_opener *open)
{
    struct cump_state *state = cump_state_of(self);
    struct cump_lease *lease = cump_py_lease(state, self);
    struct cump_call call = CUMP_CALL_FOREVER;
    struct arrival arrival = {0};
    int status = lease ? aim(&arrival, device) : CUMP_INTERRUPTED;
    if (status < 0)
        return cump_raise(state, status, NULL);
    CUMP_RUN(&call, status, open_and_place(&arrival, lease, open, &call.wait));
    PyObject *object = status < 0 ? cump_raise(state, status == CUMP_GONE ? CUMP_DEVICE : status, NULL)
                                  : build(state, &arrival);
    close_arrival(&arrival);
    return object;
}

/* Whether the exception that is set came from a signal's handler, rather than from the message. */
static bool is_interruption(struct cump_state *state)
{
    PyObject *error = cump_py_take_error();
    PyObject *answer = PyObject_CallOneArg(state->is_interruption, error);
    if (answer)
        cump_py_raise_again(error);
    else
        Py_DECREF(error); /* the question was interrupted in turn */
    Py_XDECREF(answer);
    return answer != Py_False;
}

static void put_back(struct arrival *arrival)
{
    struct cump_wait patiently = {.deadline = CUMP_FOREVER};
    if (arrival->receipt.slot_count == 0 || arrival->receipt.is_peek)
        return;
    Py_BEGIN_ALLOW_THREADS
    cump_receipt_put_back(&arrival->receipt, &patiently);
    Py_END_ALLOW_THREADS
}

/* Leaves the arrival open. `is_interrupted` says that the error is a handler's; the message is then back. */
static PyObject *take(struct cump_state *state, struct arrival *arrival, struct cump_call *call,
                      bool *is_interrupted)
{
    int status = CUMP_OK;
    arrival->parts = arrival->inline_parts;
    arrival->receipt.slots = arrival->receipt.inline_slots;
    while (status == CUMP_OK) {
        arrival->receipt.losses = 0;
        CUMP_RUN(call, status, receive(arrival, &call->wait));
        if (status < 0 || !arrival->receipt.losses)
            break;
        PyObject *result = PyObject_CallFunction(state->warn_of_losses, "I", arrival->receipt.losses);
        Py_XDECREF(result);
        status = result ? CUMP_OK : CUMP_INTERRUPTED;
    }
    *is_interrupted = status < 0 && PyErr_Occurred() && is_interruption(state);
    if (status < 0)
        return cump_raise(state, status, state->Empty);
    PyObject *message = build(state, arrival);
    *is_interrupted = message ? PyErr_CheckSignals() < 0 : is_interruption(state);
    if (!*is_interrupted)
        return message;
    Py_XDECREF(message);
    put_back(arrival);
    return NULL;
}

/* A batch's arrivals stay open until its end, so that all can be put back. */
struct taken {
    struct arrival arrival;
    struct taken *earlier;
};

static PyObject *take_many(struct cump_py_handle *self, struct arrival like, struct cump_call *call,
                           Py_ssize_t most, PyObject *linger)
{
    struct cump_state *state = cump_state_of(self);
    struct taken *latest = NULL;
    bool is_interrupted = false;
    PyObject *messages = PyList_New(0);
    while (messages && PyList_GET_SIZE(messages) < most && !PyErr_Occurred()) {
        struct taken *taken = PyMem_Malloc(sizeof *taken);
        if (!taken) {
            PyErr_NoMemory();
            break;
        }
        *taken = (struct taken){like, latest};
        PyObject *message = take(state, &taken->arrival, call, &is_interrupted);
        if (!message)
            close_arrival(&taken->arrival);
        else
            is_interrupted = PyList_Append(messages, message) < 0;
        Py_XDECREF(message);
        if (!latest && !PyErr_Occurred())
            is_interrupted = cump_call_prepare(call, linger) < 0;
        latest = taken;
        like.receipt.reports_deaths = false;
    }
    if (PyErr_Occurred() && messages && PyList_GET_SIZE(messages) > 0 && !is_interrupted) {
        if (PyErr_ExceptionMatches(state->Empty) || PyErr_ExceptionMatches(state->ShutDown))
            PyErr_Clear();
        else
            Py_XSETREF(self->deferred, cump_py_take_error());
    }
    for (struct taken *earlier; latest; latest = earlier) {
        earlier = latest->earlier;
        if (is_interrupted)
            put_back(&latest->arrival);
        close_arrival(&latest->arrival);
        PyMem_Free(latest);
    }
    if (PyErr_Occurred())
        Py_CLEAR(messages);
    return messages;
}

PyObject *cump_py_get(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    struct cump_py_handle *handle = (struct cump_py_handle *)self;
    struct cump_state *state = cump_state_of(self);
    struct cump_call call;
    struct arrival arrival = {.receipt.queue = handle->lease};
    if (count != MAX_ITEMS && count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "get takes %d or %d arguments", MAX_ITEMS, ARGUMENTS);
    if (handle->deferred)
        return cump_py_raise_again(CUMP_EXCHANGE(handle->deferred, NULL));
    if (cump_call_prepare(&call, args[TIMEOUT]) < 0)
        return NULL;
    arrival.receipt.reports_deaths = args[REPORTS_DEATHS] == Py_True;
    int status = aim(&arrival, args[DEVICE]);
    if (status < 0)
        return cump_raise(state, status, NULL);
    if (count == ARGUMENTS) {
        Py_ssize_t most = PyLong_AsSsize_t(args[MAX_ITEMS]);
        return PyErr_Occurred() ? NULL : take_many(handle, arrival, &call, most, args[LINGER]);
    }
    bool is_interrupted = false;
    PyObject *message = take(state, &arrival, &call, &is_interrupted);
    close_arrival(&arrival);
    return message;
}
