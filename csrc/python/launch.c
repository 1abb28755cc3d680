/* The module's functions on processes. */
#include "module.h"

#include <errno.h>
#include <sys/mman.h>

#include "member/process.h"

/* A NULL-terminated array that borrows from a list of bytes. */
static char **to_strings(PyObject *list)
{
    char **strings = (char **)PyMem_Calloc((size_t)PyList_GET_SIZE(list) + 1, sizeof *strings);
    if (!strings)
        return (char **)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        if (PyBytes_AsStringAndSize(PyList_GET_ITEM(list, i), &strings[i], NULL) < 0) {
            PyMem_Free((void *)strings);
            return NULL;
        }
    }
    return strings;
}

static int *to_descriptors(PyObject *list)
{
    int *fds = PyMem_Calloc((size_t)PyList_GET_SIZE(list) + 1, sizeof *fds);
    if (!fds)
        return (int *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        fds[i] = PyObject_AsFileDescriptor(PyList_GET_ITEM(list, i));
        if (fds[i] < 0) {
            PyMem_Free(fds);
            return NULL;
        }
    }
    return fds;
}

/* launch(argv, env, keep_fds) -> pid */
static PyObject *launch(PyObject *module, PyObject *args)
{
    PyObject *lists[3];
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyList_Type, &lists[0], &PyList_Type, &lists[1], &PyList_Type,
                          &lists[2]))
        return NULL;
    char **argv = to_strings(lists[0]);
    char **env = argv ? to_strings(lists[1]) : NULL;
    int *fds = env ? to_descriptors(lists[2]) : NULL;
    PyObject *result = NULL;
    if (fds) {
        int pid = argv[0] ? cump_launch(argv, env, fds, (size_t)PyList_GET_SIZE(lists[2]))
                          : CUMP_FAIL(CUMP_INVALID, "argv is empty");
        result = pid < 0 ? cump_raise(PyModule_GetState(module), pid, NULL) : PyLong_FromLong(pid);
    }
    PyMem_Free((void *)argv);
    PyMem_Free((void *)env);
    PyMem_Free(fds);
    return result;
}

/* A Python that was built for an old C library, as conda's are, has no os.memfd_create. */
static PyObject *new_launch_file(PyObject *module, PyObject *unused)
{
    (void)unused;
    int fd = memfd_create("cump-launch", MFD_CLOEXEC);
    return fd < 0 ? cump_raise(PyModule_GetState(module), cump_status_of_errno("memfd_create"), NULL)
                  : PyLong_FromLong(fd);
}

static PyObject *open_pidfd(PyObject *module, PyObject *args)
{
    (void)module;
    int pid = 0;
    if (!PyArg_ParseTuple(args, "i", &pid))
        return NULL;
    int fd = cump_pidfd_open(pid);
    return fd < 0 && errno != ENOSYS ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

static PyObject *die_with(PyObject *module, PyObject *argument)
{
    int fd = PyObject_AsFileDescriptor(argument);
    return fd < 0 ? NULL : cump_none_or_raise(PyModule_GetState(module), cump_process_die_with(fd));
}

static PyObject *kill_tree(PyObject *module, PyObject *args)
{
    (void)module;
    int pid = 0;
    if (!PyArg_ParseTuple(args, "i", &pid))
        return NULL;
    if (pid <= 1)
        return PyErr_Format(PyExc_ValueError, "%d is not a worker's pid", pid);
    Py_BEGIN_ALLOW_THREADS
    cump_process_kill_tree(pid);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyMethodDef cump_launch_functions[] = {
    {"launch", launch, METH_VARARGS, NULL},         {"new_launch_file", new_launch_file, METH_NOARGS, NULL},
    {"open_pidfd", open_pidfd, METH_VARARGS, NULL}, {"die_with", die_with, METH_O, NULL},
    {"kill_tree", kill_tree, METH_VARARGS, NULL},   {0},
};
