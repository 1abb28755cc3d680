#include "dlpack.h"

#include "wire.h"

/* Runs on any thread, with or without the GIL. */
static void delete_tensor(struct cump_dlpack *tensor)
{
    cump_lease_release(tensor->context);
    free(tensor);
}

/* A framework that takes the tensor renames the capsule. */
static void delete_if_untaken(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, CUMP_DLPACK_NAME))
        delete_tensor(PyCapsule_GetPointer(capsule, CUMP_DLPACK_NAME));
}

static void delete_versioned(struct cump_dlpack_versioned *tensor)
{
    cump_lease_release(tensor->context);
    free(tensor);
}

/* Allocates a structure of `size` with the geometry behind it, and describes the tensor. */
static void *allocate(size_t size, struct cump_lease *lease, struct cump_dlpack_view *view,
                      const int64_t *geometry)
{
    size_t geometry_bytes = 2 * (size_t)view->dimensions * sizeof *geometry;
    char *tensor = malloc(size + geometry_bytes);
    if (!tensor)
        return PyErr_NoMemory();
    bool is_host = lease->memory == &cump_host_memory;
    view->device_type = is_host ? CUMP_DLPACK_CPU : CUMP_DLPACK_CUDA;
    view->device_id = is_host ? 0 : lease->memory->ordinal;
    view->shape = memcpy(tensor + size, geometry, geometry_bytes);
    view->strides = view->shape + view->dimensions;
    cump_lease_retain(lease);
    return tensor;
}

PyObject *cump_dlpack_export(struct cump_lease *lease, void *start, uint32_t type, int dimensions,
                             const int64_t *geometry)
{
    struct cump_dlpack_view view = {.data = start, .dimensions = dimensions, .type.packed = type};
    struct cump_dlpack *tensor = allocate(sizeof *tensor, lease, &view, geometry);
    if (!tensor)
        return NULL;
    *tensor = (struct cump_dlpack){.view = view, .context = lease, .deleter = delete_tensor};
    PyObject *capsule = PyCapsule_New(tensor, CUMP_DLPACK_NAME, delete_if_untaken);
    if (!capsule)
        delete_tensor(tensor);
    return capsule;
}

struct cump_dlpack_versioned *cump_dlpack_export_versioned(struct cump_lease *lease, void *start,
                                                           uint32_t type, int dimensions,
                                                           const int64_t *geometry)
{
    struct cump_dlpack_view view = {.data = start, .dimensions = dimensions, .type.packed = type};
    struct cump_dlpack_versioned *tensor = allocate(sizeof *tensor, lease, &view, geometry);
    if (tensor)
        *tensor = (struct cump_dlpack_versioned){
            .major = 1, .view = view, .context = lease, .deleter = delete_versioned};
    return tensor;
}

int64_t cump_dense_bytes(int dimensions, const int64_t *shape, const int64_t *strides, int64_t stride_bytes,
                         int64_t item_bytes)
{
    int left = 0;
    for (int i = 0; i < dimensions; i++) {
        if (shape[i] == 0)
            return 0;
        left += shape[i] > 1 && strides[i] != 0;
    }
    /* Each stride must equal what the smaller ones cover. */
    int64_t covered = item_bytes;
    for (; left > 0; left--) {
        int i = dimensions - 1;
        while (i >= 0 && (shape[i] == 1 || strides[i] * stride_bytes != covered))
            i--;
        if (i < 0)
            return -1;
        covered *= shape[i];
    }
    return covered;
}
