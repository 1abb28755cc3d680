/* Handle.get(timeout, device, reports_deaths) -> the message
 * Handle.get(timeout, device, reports_deaths, lane, desk) -> (tag, the message or None, an error or None)
 *
 * The second form is a pool's: a message that cannot be had is consumed, and its failure goes with its tag.
 * One that was lost with its sender's GPU work gives None for both.
 */
#include "module.h"

#include "../core/allocator.h"
#include "dlpack.h"
#include "wire.h"

enum { TIMEOUT, DEVICE, REPORTS_DEATHS, LANE, DESK, ARGUMENTS };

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
    uint32_t slot = part->slot + (is_reference ? arrival->head->cargo_count : 0);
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

static bool is_away_from_home(const struct placed *placed)
{
    return placed->part->kind != CUMP_PART_HANDLE && placed->lease->memory != placed->home;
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
        if (is_away_from_home(placed))
            status = move_group(arrival, i, wait);
        if (status == CUMP_OK && placed->part->kind != CUMP_PART_HANDLE && placed->lease != noted) {
            noted = placed->lease;
            status = cump_gpu_note_streams(placed->lease);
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
        if (status == CUMP_OK || receipt->is_final || !receipt->message)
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
        int status = cump_gpu_note_streams(placed->lease);
        if (status < 0)
            return cump_raise(state, status, NULL);
    }
    const struct cump_part *part = placed->part;
    PyObject *capsule =
        cump_dlpack_export(placed->lease, placed->start, part->dtype, part->dimensions, part->geometry);
    PyObject *tensor = capsule ? PyObject_CallOneArg(state->from_dlpack, capsule) : NULL;
    Py_XDECREF(capsule);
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

/* Takes `message`, which is NULL if an exception is set. */
static PyObject *with_tag(uint64_t tag, PyObject *message)
{
    if (message)
        return Py_BuildValue("(KNO)", tag, message, Py_None);
    if (!tag || !PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyObject *type = NULL;
    PyObject *error = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return Py_BuildValue("(KON)", tag, Py_None, error);
}

static int read_arguments(struct cump_state *state, PyObject *const *args, Py_ssize_t count,
                          struct arrival *arrival)
{
    struct cump_receipt *receipt = &arrival->receipt;
    receipt->reports_deaths = args[REPORTS_DEATHS] == Py_True;
    receipt->will_move = args[DEVICE] != Py_None;
    receipt->is_final = count == ARGUMENTS;
    if (receipt->is_final) {
        receipt->lane = PyLong_AsUnsignedLongLong(args[LANE]);
        if (PyErr_Occurred() || cump_py_desk(state, args[DESK], &receipt->desk) < 0)
            return CUMP_INTERRUPTED;
    }
    if (!receipt->will_move)
        return CUMP_OK;
    long ordinal = PyLong_AsLong(args[DEVICE]);
    return PyErr_Occurred() ? CUMP_INTERRUPTED : cump_memory_of_ordinal((int)ordinal, &arrival->target);
}

PyObject *cump_py_get(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    struct cump_state *state = cump_state_of(self);
    struct cump_call call;
    struct arrival arrival = {.receipt.queue = ((struct cump_py_handle *)self)->lease};
    arrival.parts = arrival.inline_parts;
    arrival.receipt.slots = arrival.receipt.inline_slots;
    if (count != LANE && count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "get takes %d or %d arguments", LANE, ARGUMENTS);
    if (cump_call_prepare(&call, args[TIMEOUT]) < 0)
        return NULL;
    int status = read_arguments(state, args, count, &arrival);
    while (status == CUMP_OK) {
        arrival.receipt.losses = 0;
        CUMP_RUN(&call, status, receive(&arrival, &call.wait));
        if (status < 0 || !arrival.receipt.losses)
            break;
        PyObject *result = PyObject_CallFunction(state->warn_of_losses, "I", arrival.receipt.losses);
        Py_XDECREF(result);
        status = result ? CUMP_OK : CUMP_INTERRUPTED;
    }
    PyObject *message = status == CUMP_OK ? build(state, &arrival) : cump_raise(state, status, state->Empty);
    close_arrival(&arrival);
    return arrival.receipt.is_final ? with_tag(arrival.receipt.tag, message) : message;
}
