/* The module's functions on processes. */
#include "module.h"

#include <errno.h>
#include <sys/mman.h>

#include "member/process.h"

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
    {"new_launch_file", new_launch_file, METH_NOARGS, NULL},
    {"open_pidfd", open_pidfd, METH_VARARGS, NULL},
    {"die_with", die_with, METH_O, NULL},
    {"kill_tree", kill_tree, METH_VARARGS, NULL},
    {0},
};
