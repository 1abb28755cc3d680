#include "packer.h"

#include <structmember.h>

#include "dlpack.h"
#include "ledger/allocator.h"
#include "storage.h"

/* An array or span, as its framework describes it. */
struct source {
    enum cump_part_kind kind;
    uint8_t flags;
    uint32_t dtype;
    int dimensions;
    const int64_t *shape, *strides;
    struct cump_memory *memory;
    void *stream;
    const char *start;
    uint64_t bytes;
    PyObject *owner;
    uintptr_t identity; /* stands in for `start`, where that is not known */
};

void *cump_vector_extend(struct cump_vector *vector, size_t bytes)
{
    if (vector->used + bytes > vector->capacity) {
        size_t capacity = CUMP_MAX(2 * (vector->used + bytes), 256);
        char *data = PyMem_Realloc(vector->data, capacity);
        if (!data)
            return PyErr_NoMemory();
        vector->data = data;
        vector->capacity = capacity;
    }
    vector->used += bytes;
    return vector->data + vector->used - bytes;
}

static int fail(struct cump_packer *packer, int status)
{
    struct cump_state *state = cump_state_of(packer);
    cump_raise(state, status, state->Full);
    return -1;
}

static int enrol(struct cump_memory *memory, struct cump_wait *wait)
{
    int status = cump_graph_lock(wait);
    return status < 0 ? status : cump_graph_finish(cump_memory_enrol(memory));
}

static struct cump_part *add_part(struct cump_packer *packer, const struct source *source,
                                  struct cump_memory *home)
{
    int status = CUMP_OK;
    if (home != &cump_host_memory && !CUMP_LOAD(home->arena))
        CUMP_RUN(packer->call, status, enrol(home, &packer->call->wait));
    if (status < 0 ? fail(packer, status) : PyList_Append(packer->keep, source->owner))
        return NULL;
    struct cump_part *part = cump_vector_extend(&packer->parts, cump_part_size(source->dimensions));
    if (!part)
        return NULL;
    *part = (struct cump_part){.kind = source->kind,
                               .flags = source->flags,
                               .dimensions = (uint8_t)source->dimensions,
                               .home = (uint8_t)home->arena,
                               .dtype = source->dtype,
                               .twin = packer->head.part_count++,
                               .bytes = source->bytes};
    for (int i = 0; i < source->dimensions; i++) {
        part->geometry[i] = source->shape[i];
        part->geometry[source->dimensions + i] = source->strides[i];
    }
    if (home != &cump_host_memory)
        packer->gpus |= 1ULL << home->arena;
    return part;
}

static int add_copy(struct cump_packer *packer, const struct source *source, uint64_t bytes, uint32_t payload,
                    uint64_t offset)
{
    struct cump_copy *copy = cump_vector_extend(&packer->copies, sizeof *copy);
    if (!copy)
        return -1;
    *copy = (struct cump_copy){source->memory, source->stream, source->start, bytes, payload, offset};
    packer->has_torch_source |= source->kind == CUMP_PART_TORCH && source->memory == &cump_host_memory;
    packer->has_gpu_source |= source->memory != &cump_host_memory;
    return 0;
}

/* Where a tensor waits for its reader. One that changes GPU waits on the host, so that neither side needs
 * a context on the other's. */
static struct cump_memory *choose_transit(struct cump_packer *packer, const struct source *source,
                                          struct cump_memory *home)
{
    bool changes_gpu = source->memory != &cump_host_memory && source->memory != home;
    bool is_direct = cump_gpu_is_direct(home);
    if (!is_direct) {
        PyObject *result = PyObject_CallOneArg(cump_state_of(packer)->warn_of_fallback,
                                               cump_gpu_is_forced_through_host() ? Py_True : Py_False);
        if (!result)
            return NULL;
        Py_DECREF(result);
    }
    return is_direct && !changes_gpu && !packer->is_staging ? home : &cump_host_memory;
}

/* Tied weights are distinct objects over the same bytes. Returns 1 if `part` has joined an earlier one. */
static int join_twin(struct cump_packer *packer, const struct source *source, struct cump_part *part)
{
    if (!packer->extents || source->bytes == 0)
        return 0;
    const uint64_t identity[] = {source->identity ? source->identity : (uintptr_t)source->start,
                                 source->bytes, part->home,
                                 part->flags & (CUMP_PART_MOVABLE | CUMP_PART_REFERENCE)};
    PyObject *key = PyBytes_FromStringAndSize((const char *)identity, sizeof identity);
    PyObject *place = key ? PyLong_FromSsize_t((char *)part - packer->parts.data) : NULL;
    PyObject *first = place ? PyDict_SetDefault(packer->extents, key, place) : NULL;
    const struct cump_part *twin = first ? (void *)(packer->parts.data + PyLong_AsSsize_t(first)) : NULL;
    Py_XDECREF(key);
    Py_XDECREF(place);
    if (!twin || twin == part)
        return twin ? 0 : -1;
    part->slot = twin->slot;
    part->offset = twin->offset;
    part->twin = twin->twin;
    return 1;
}

static int add_snapshot(struct cump_packer *packer, const struct source *source)
{
    struct cump_memory *home =
        packer->target && source->flags & CUMP_PART_MOVABLE ? packer->target : source->memory;
    struct cump_memory *transit = choose_transit(packer, source, home);
    struct cump_part *part = transit ? add_part(packer, source, home) : NULL;
    int joined = part ? join_twin(packer, source, part) : -1;
    if (joined != 0)
        return joined;

    uint32_t slot = 0;
    while (slot < packer->head.payload_count && packer->payload[slot].memory != transit)
        slot++;
    if (slot == CUMP_MAX_PAYLOADS)
        return fail(packer,
                    CUMP_FAIL(CUMP_LIMIT, "one message can use at most %u GPUs", CUMP_MAX_PAYLOADS - 1));
    if (slot == packer->head.payload_count)
        packer->payload[packer->head.payload_count++] = (struct cump_payload){.memory = transit};
    struct cump_payload *payload = &packer->payload[slot];
    part->slot = slot;
    part->offset = cump_align(payload->bytes, slot == 0 ? CUMP_HOST_ALIGNMENT : CUMP_ALIGNMENT);
    payload->bytes = part->offset + CUMP_MAX(source->bytes, 1); /* an empty tensor still needs an address */
    packer->bytes += source->bytes;
    return source->bytes > 0 && add_copy(packer, source, source->bytes, slot, part->offset) < 0 ? -1 : 1;
}

static int add_reference(struct cump_packer *packer, struct source *source, struct cump_lease *lease,
                         uint64_t offset)
{
    if (!lease->object || lease->is_void)
        return fail(packer, CUMP_FAIL(CUMP_DEVICE, "this tensor's memory cannot be shared between processes; "
                                                   "send a snapshot, with share=False"));
    bool would_move = packer->target && source->flags & CUMP_PART_MOVABLE && packer->target != source->memory;
    if (would_move || (packer->is_staging && source->memory != &cump_host_memory))
        return fail(packer,
                    CUMP_FAIL(CUMP_DEVICE, "a shared tensor travels by reference, so it cannot change "
                                           "device; send a snapshot, with share=False or clone()"));
    source->flags |= CUMP_PART_REFERENCE | (lease->is_shared || !lease->base ? CUMP_PART_WHOLE : 0);
    source->flags |= packer->is_drop_in && source->memory == &cump_host_memory ? CUMP_PART_ONE_STORAGE : 0;
    source->identity = source->start ? 0 : (uintptr_t)lease;
    struct cump_part *part = add_part(packer, source, source->memory);
    int joined = part ? join_twin(packer, source, part) : -1;
    if (joined != 0)
        return joined;
    struct cump_lease **attached = (struct cump_lease **)packer->attachments.data;
    size_t count = packer->attachments.used / sizeof(struct cump_lease *);
    part->offset = offset;
    part->slot = (uint32_t)(count > 0 && attached[count - 1] == lease ? count - 1 : count);
    if (part->slot == count) {
        attached =
            (struct cump_lease **)cump_vector_extend(&packer->attachments, sizeof(struct cump_lease *));
        if (!attached)
            return -1;
        *attached = lease;
    }
    packer->bytes += source->bytes;
    packer->has_loan |= cump_ref_kind((cump_ref)lease->object) == CUMP_LOAN;
    return source->memory != &cump_host_memory && add_copy(packer, source, 0, 0, 0) < 0 ? -1 : 1;
}

static int watch(struct cump_packer *packer, struct cump_guard *guard)
{
    struct cump_guard **slot =
        guard->deferral ? &guard : (struct cump_guard **)cump_vector_extend(&packer->watched, sizeof(void *));
    if (slot)
        *slot = guard;
    return slot ? 0 : -1;
}

static int offer_span(struct cump_packer *packer, struct cump_py_span *span)
{
    struct source source = {
        .kind = CUMP_PART_SPAN,
        .flags = (span->is_movable ? CUMP_PART_MOVABLE : 0) | (span->is_readonly ? CUMP_PART_READONLY : 0) |
                 (span->is_copied_out ? CUMP_PART_COPIED_OUT : 0),
        .memory = span->memory,
        .stream = span->stream,
        .start = span->start,
        .bytes = span->bytes,
        .owner = (PyObject *)span,
    };
    if (span->handle.lease)
        return add_reference(packer, &source, span->handle.lease, span->offset);
    if (Py_IS_TYPE(span->owner, cump_state_of(packer)->guard_type) &&
        watch(packer, (struct cump_guard *)span->owner) < 0)
        return -1;
    return add_snapshot(packer, &source);
}

/* Whether bytes in cump's own memory are to go by reference, which Python arranges. */
static bool goes_by_reference(const struct cump_packer *packer, const char *start)
{
    struct cump_lease *lease = packer->share == Py_False ? NULL : cump_lease_find(start);
    bool is_reference = lease && (packer->share == Py_True || cump_lease_is_shared(lease, start));
    cump_lease_release(lease);
    return is_reference;
}

/* NumPy resizes no array that has a weak reference, even when told not to check. */
static int forbid_resizing(struct cump_packer *packer, PyArrayObject *array)
{
    PyObject *base = PyArray_BASE(array);
    PyObject *reference = PyWeakref_NewRef(base && PyArray_Check(base) ? base : (PyObject *)array, NULL);
    int status = reference ? PyList_Append(packer->keep, reference) : -1;
    Py_XDECREF(reference);
    return status;
}

static int offer_array(struct cump_packer *packer, PyArrayObject *array)
{
    static_assert(sizeof(npy_intp) == sizeof(int64_t), "NumPy's geometry is read in place");
    int type = PyArray_TYPE(array);
    if (!PyTypeNum_ISNUMBER(type) || !PyArray_ISNOTSWAPPED(array) ||
        PyDataType_METADATA(PyArray_DESCR(array)))
        return 0;
    struct source source = {
        .kind = CUMP_PART_NUMPY,
        .dtype = (uint32_t)type,
        .dimensions = PyArray_NDIM(array),
        .shape = (const int64_t *)PyArray_DIMS(array),
        .strides = (const int64_t *)PyArray_STRIDES(array),
        .memory = &cump_host_memory,
        .start = PyArray_DATA(array),
        .owner = (PyObject *)array,
    };
    int64_t bytes =
        cump_dense_bytes(source.dimensions, source.shape, source.strides, 1, PyArray_ITEMSIZE(array));
    if (bytes < 0 || (bytes > 0 && goes_by_reference(packer, source.start)))
        return 0;
    source.bytes = (uint64_t)bytes;
    source.flags = bytes < PyArray_NBYTES(array) ? CUMP_PART_READONLY : 0; /* expanded, as broadcast_to's */
    return forbid_resizing(packer, array) < 0 ? -1 : add_snapshot(packer, &source);
}

/* Consumes a call's result. An error counts as true: Python will meet it again, and say more. */
static bool is_not_false(PyObject *result)
{
    Py_XDECREF(result);
    if (!result && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear(); /* only C was called, so no signal handler has run */
    return result != Py_False;
}

/* DLPack would silently drop these: gradients, attributes, names, a lazy conjugation or negation, and
 * the dtypes that it exports as others. */
static bool has_more_than_values(struct cump_state *state, PyObject *tensor)
{
    PyObject **attributes = _PyObject_GetDictPtr(tensor);
    if (attributes && *attributes && PyDict_GET_SIZE(*attributes) > 0)
        return true;
    if (is_not_false(PyObject_GetAttr(tensor, state->requires_grad)))
        return true;
    PyObject *dtype = PyObject_GetAttr(tensor, state->dtype);
    int is_exact = dtype ? PySet_Contains(state->exact_dtypes, dtype) : -1;
    Py_XDECREF(dtype);
    if (is_exact != 1)
        return true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(state->tensor_checks); i++)
        if (is_not_false(PyObject_CallOneArg(PyTuple_GET_ITEM(state->tensor_checks, i), tensor)))
            return true;
    return false;
}

/* False for what is not a dense tensor of whole bytes on the host or a CUDA GPU. */
static bool describe_tensor(PyObject *capsule, struct source *source, int *ordinal)
{
    const struct cump_dlpack *exported = PyCapsule_GetPointer(capsule, CUMP_DLPACK_NAME);
    if (!exported)
        return false;
    bool is_cuda = exported->device_type == CUMP_DLPACK_CUDA;
    bool is_host = exported->device_type == CUMP_DLPACK_CPU || exported->device_type == CUMP_DLPACK_PINNED;
    if (!(is_cuda || is_host) || !exported->data || exported->dimensions > CUMP_MAX_DIMENSIONS ||
        (exported->dimensions > 0 && !exported->strides) || exported->type.bits % 8 ||
        exported->type.lanes != 1)
        return false;
    int64_t item = exported->type.bits / 8;
    int64_t bytes = cump_dense_bytes(exported->dimensions, exported->shape, exported->strides, item, item);
    *ordinal = is_cuda ? exported->device_id : CUMP_HOST;
    *source = (struct source){
        .kind = CUMP_PART_TORCH,
        .flags = CUMP_PART_MOVABLE,
        .dtype = exported->type.packed,
        .dimensions = exported->dimensions,
        .shape = exported->shape,
        .strides = exported->strides,
        .start = (const char *)exported->data + exported->byte_offset,
        .bytes = (uint64_t)bytes,
    };
    return bytes > 0 && (is_host || cump_py_torch_stream(exported->device_id, &source->stream) == 0);
}

/* A tensor, with the memory that it had when it was exported. */
struct export {
    PyObject *tensor, *storage;
    struct source source;
};

static int snapshot_tensor(struct cump_packer *packer, struct export *export, bool *is_shared)
{
    struct cump_state *state = cump_state_of(packer);
    struct source *source = &export->source;
    bool is_host = source->memory == &cump_host_memory;
    PyObject *ask = is_host ? state->is_torch_shared : state->is_gpu_shared;
    bool is_special = ask && is_not_false(PyObject_CallOneArg(ask, export->storage));
    *is_shared = goes_by_reference(packer, source->start) || (packer->share == Py_None && is_special);
    if (*is_shared || PyErr_Occurred())
        return 0;
    struct cump_guard *guard = cump_guard_new(state, export->storage, is_host && !is_special);
    int taken = guard ? cump_guard_covers(guard, source->start, source->bytes) : -1;
    if (taken > 0 && source->stream && guard->is_resizable) {
        PyObject *result = PyObject_CallOneArg(state->keep_for_stream, export->tensor);
        Py_XDECREF(result);
        taken = result ? 1 : -1;
    }
    source->owner = (PyObject *)guard;
    if (taken > 0)
        taken = watch(packer, guard) < 0 ? -1 : add_snapshot(packer, source);
    Py_XDECREF(guard);
    return taken;
}

static int take_export(struct cump_packer *packer, struct export *export, struct cump_py_span *span,
                       bool *is_shared)
{
    struct source *source = &export->source;
    if (packer->on_host) {
        PyObject *address = PyLong_FromVoidPtr(export->tensor);
        int stays = address ? PyDict_Contains(packer->on_host, address) : -1;
        Py_XDECREF(address);
        if (stays < 0)
            return -1;
        source->flags &= stays ? ~CUMP_PART_MOVABLE : ~0;
    }
    if (!span)
        return snapshot_tensor(packer, export, is_shared);
    if (source->bytes != span->bytes || (span->start && source->start != span->start))
        return 0; /* another thread has rebound it */
    source->start = span->start;
    source->owner = (PyObject *)span;
    return add_reference(packer, source, span->handle.lease, span->offset);
}

/* With a span, the tensor goes as a reference to it. Without one it goes as a snapshot, unless it turns out
 * to be shared, which is then reported. */
static int export_tensor(struct cump_packer *packer, PyObject *tensor, struct cump_py_span *span,
                         bool *is_shared)
{
    struct cump_state *state = cump_state_of(packer);
    struct export export = {.tensor = tensor};
    int ordinal = CUMP_HOST;
    int taken = 0;
    PyObject *capsule = PyObject_CallOneArg(state->to_dlpack, tensor);
    if (!capsule)
        is_not_false(NULL);
    if (capsule && describe_tensor(capsule, &export.source, &ordinal)) {
        /* Some versions point to the tensor's own geometry, which another thread may change. */
        int64_t geometry[2][CUMP_MAX_DIMENSIONS];
        size_t geometry_bytes = (size_t)export.source.dimensions * sizeof(int64_t);
        if (geometry_bytes > 0) {
            export.source.shape = memcpy(geometry[0], export.source.shape, geometry_bytes);
            export.source.strides = memcpy(geometry[1], export.source.strides, geometry_bytes);
        }
        int status = cump_memory_of_ordinal(ordinal, &export.source.memory);
        export.storage = status < 0 ? NULL : PyObject_CallMethodNoArgs(tensor, state->untyped_storage);
        if (status < 0)
            fail(packer, status);
        else if (export.storage)
            taken = take_export(packer, &export, span, is_shared);
    }
    Py_XDECREF(export.storage);
    Py_XDECREF(capsule);
    return PyErr_Occurred() ? -1 : taken;
}

static int offer_tensor(struct cump_packer *packer, PyObject *tensor)
{
    struct cump_state *state = cump_state_of(packer);
    bool is_shared = packer->share == Py_True;
    if (has_more_than_values(state, tensor))
        return PyErr_Occurred() ? -1 : 0;
    int taken = is_shared ? 0 : export_tensor(packer, tensor, NULL, &is_shared);
    if (taken != 0 || !is_shared || packer->target)
        return taken;
    /* Sharing may move the tensor's memory, so it is exported afterwards. */
    PyObject *span = PyObject_CallFunctionObjArgs(state->share_whole, tensor, packer->share, NULL);
    if (!span)
        return -1;
    if (Py_IS_TYPE(span, state->span_type))
        taken = export_tensor(packer, tensor, (struct cump_py_span *)span, &is_shared);
    Py_DECREF(span);
    return taken;
}

static bool is_array(PyObject *object)
{
    return PyArray_API && Py_IS_TYPE(object, &PyArray_Type);
}

/* 1 if the object is of a type that may be a part. */
static int is_candidate(struct cump_state *state, PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    if (!state->Tensor && type->tp_flags & Py_TPFLAGS_HEAPTYPE && strcmp(type->tp_name, "Tensor") == 0) {
        PyObject *result = PyObject_CallNoArgs(state->load_torch);
        if (!result)
            return -1;
        Py_DECREF(result);
    }
    if (!PyArray_API && strcmp(type->tp_name, "numpy.ndarray") == 0 && cump_py_need_numpy() < 0)
        return -1;
    return (PyObject *)type == state->Tensor || is_array(object) || type == state->span_type ||
           cump_py_is_handle(state, type);
}

int cump_packer_offer(struct cump_packer *packer, PyObject *object)
{
    struct cump_state *state = cump_state_of(packer);
    int candidate = is_candidate(state, object);
    if (candidate <= 0)
        return candidate;
    if (is_array(object))
        return packer->is_drop_in ? 0 : offer_array(packer, (PyArrayObject *)object);
    if (Py_IS_TYPE(object, state->span_type))
        return offer_span(packer, (struct cump_py_span *)object);
    if (!cump_py_is_handle(state, Py_TYPE(object)))
        return offer_tensor(packer, object);
    struct source source = {.kind = CUMP_PART_HANDLE, .memory = &cump_host_memory, .owner = object};
    return add_reference(packer, &source, ((struct cump_py_handle *)object)->lease, 0);
}

/* The pickler asks before it looks in its memo, so an object must get the same answer every time. */
static PyObject *number_part(struct cump_packer *packer, PyObject *object, PyObject *address)
{
    PyObject *number = PyDict_GetItemWithError(packer->numbers, address);
    if (number || PyErr_Occurred())
        return Py_XNewRef(number);
    int taken = cump_packer_offer(packer, object);
    if (taken < 0)
        return NULL;
    number = taken ? PyLong_FromUnsignedLong(packer->head.part_count - 1) : Py_NewRef(Py_None);
    if (number &&
        (PyDict_SetItem(packer->numbers, address, number) < 0 || PyList_Append(packer->visited, object) < 0))
        Py_CLEAR(number);
    return number;
}

static PyObject *persistent_id(PyObject *self, PyObject *const *args, size_t count, PyObject *keywords)
{
    struct cump_packer *packer = (struct cump_packer *)self;
    if (PyVectorcall_NARGS(count) != 1 || keywords || !packer->call)
        return PyErr_Format(PyExc_TypeError, "a Packer takes one object, during its put");
    int candidate = is_candidate(cump_state_of(self), args[0]);
    if (candidate <= 0)
        return candidate < 0 ? NULL : Py_NewRef(Py_None);
    if (!packer->visited) {
        Py_XSETREF(packer->numbers, PyDict_New());
        Py_XSETREF(packer->extents, PyDict_New());
        packer->visited = packer->numbers && packer->extents ? PyList_New(0) : NULL;
    }
    PyObject *address = packer->visited ? PyLong_FromVoidPtr(args[0]) : NULL;
    PyObject *number = address ? number_part(packer, args[0], address) : NULL;
    Py_XDECREF(address);
    return number;
}

struct cump_packer *cump_packer_new(struct cump_state *state, struct cump_call *call, PyObject *share)
{
    struct cump_packer *packer = (struct cump_packer *)PyType_GenericAlloc(state->packer_type, 0);
    if (!packer)
        return NULL;
    packer->vectorcall = persistent_id;
    packer->call = call;
    packer->share = Py_NewRef(share);
    packer->payload[packer->head.payload_count++].memory = &cump_host_memory;
    packer->keep = PyList_New(0);
    if (!packer->keep)
        Py_CLEAR(packer);
    return packer;
}

static void dealloc(PyObject *self)
{
    struct cump_packer *packer = (struct cump_packer *)self;
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(packer->share);
    Py_XDECREF(packer->keep);
    Py_XDECREF(packer->numbers);
    Py_XDECREF(packer->extents);
    Py_XDECREF(packer->on_sent);
    Py_XDECREF(packer->on_host);
    PyMem_Free(packer->watched.data);
    Py_XDECREF(packer->visited);
    Py_XDECREF(packer->pieces);
    PyMem_Free(packer->parts.data);
    PyMem_Free(packer->copies.data);
    PyMem_Free(packer->attachments.data);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *when_sent(PyObject *self, PyObject *callback)
{
    struct cump_packer *packer = (struct cump_packer *)self;
    if (!packer->on_sent)
        packer->on_sent = PyList_New(0);
    return packer->on_sent && PyList_Append(packer->on_sent, callback) == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *keep_on_host(PyObject *self, PyObject *tensor)
{
    struct cump_packer *packer = (struct cump_packer *)self;
    if (!packer->on_host)
        packer->on_host = PyDict_New();
    PyObject *address = packer->on_host ? PyLong_FromVoidPtr(tensor) : NULL;
    int status = address ? PyDict_SetItem(packer->on_host, address, tensor) : -1;
    Py_XDECREF(address);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"when_sent", when_sent, METH_O, NULL}, {"keep_on_host", keep_on_host, METH_O, NULL}, {0}};

static PyMemberDef members[] = {
    {"share", T_OBJECT, offsetof(struct cump_packer, share), 0, NULL},
    {"on_host", T_OBJECT, offsetof(struct cump_packer, on_host), READONLY, NULL},
    {"is_drop_in", T_BOOL, offsetof(struct cump_packer, is_drop_in), 0, NULL},
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(struct cump_packer, vectorcall), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, dealloc},
    {Py_tp_call, PyVectorcall_Call},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec cump_packer_spec = {
    .name = "cump._core.Packer",
    .basicsize = sizeof(struct cump_packer),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
