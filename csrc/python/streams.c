/* What C borrows from the frameworks: torch's CPU threads, and the calling thread's current CUDA streams.
 * torch has a C function for those, which suits a deleter with no GIL; the others are asked in Python. */
#include "module.h"

#include <dlfcn.h>

typedef int32_t torch_stream_finder(int32_t ordinal, void **stream);

static torch_stream_finder *find_torch_stream; /* atomic, as is the next */
static PyObject *find_other_streams;

int cump_py_torch_stream(int ordinal, void **stream)
{
    torch_stream_finder *find = CUMP_LOAD(find_torch_stream);
    return find && find(ordinal, stream) == 0 ? 0 : -1;
}

static int ask_python(int ordinal, void **streams, int room)
{
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    int count = 0;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *finder = Py_XNewRef(find_other_streams);
    PyObject *found = finder ? PyObject_CallFunction(finder, "i", ordinal) : NULL;
    for (; found && PyList_Check(found) && count < CUMP_MIN(PyList_GET_SIZE(found), room); count++)
        streams[count] = PyLong_AsVoidPtr(PyList_GET_ITEM(found, count));
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(finder);
    Py_XDECREF(found);
    Py_XDECREF(finder);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
    return count;
}

int cump_py_current_streams(int ordinal, void *streams[CUMP_MAX_CURRENT_STREAMS])
{
    int count = cump_py_torch_stream(ordinal, &streams[0]) == 0;
    if (CUMP_LOAD(find_other_streams) && Py_IsInitialized() && PyGILState_GetThisThreadState())
        count += ask_python(ordinal, streams + count, CUMP_MAX_CURRENT_STREAMS - count);
    return count;
}

static PyObject *use_torch_streams(PyObject *module, PyObject *address)
{
    (void)module;
    void *function = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred())
        return NULL;
    CUMP_STORE(find_torch_stream, (torch_stream_finder *)function);
    Py_RETURN_NONE;
}

static PyObject *use_other_streams(PyObject *module, PyObject *finder)
{
    (void)module;
    Py_XDECREF(CUMP_EXCHANGE(find_other_streams, Py_NewRef(finder)));
    Py_RETURN_NONE;
}

static PyObject *torch_stream(PyObject *module, PyObject *argument)
{
    void *stream = NULL;
    long ordinal = PyLong_AsLong(argument);
    if (PyErr_Occurred())
        return NULL;
    if (cump_py_torch_stream((int)ordinal, &stream) < 0)
        return cump_raise(
            PyModule_GetState(module),
            CUMP_FAIL(CUMP_DEVICE, "torch did not give its current stream on cuda:%ld", ordinal), NULL);
    return PyLong_FromVoidPtr(stream);
}

/* use_team(path): copies torch tensors with the OpenMP threads of that loaded library, if it has them. */
static PyObject *use_team(PyObject *module, PyObject *path)
{
    (void)module;
    const char *name = PyBytes_AsString(path);
    void *library = name ? dlopen(name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library)
        return name ? Py_NewRef(Py_None) : NULL;
    struct cump_team team = {
        .parallel = (__typeof__(team.parallel))dlsym(library, "GOMP_parallel"),
        .max_threads = (int (*)(void))dlsym(library, "omp_get_max_threads"),
        .size = (int (*)(void))dlsym(library, "omp_get_num_threads"),
        .rank = (int (*)(void))dlsym(library, "omp_get_thread_num"),
    };
    if (team.parallel && team.max_threads && team.size && team.rank)
        cump_host_use_team(&team);
    Py_RETURN_NONE;
}

PyMethodDef cump_stream_functions[] = {
    {"use_team", use_team, METH_O, NULL},
    {"use_torch_streams", use_torch_streams, METH_O, NULL},
    {"use_other_streams", use_other_streams, METH_O, NULL},
    {"torch_stream", torch_stream, METH_O, NULL},
    {0},
};
