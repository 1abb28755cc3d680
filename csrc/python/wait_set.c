/* WaitSet: add(handle, flags, key) -> watch, remove(watch), poll(timeout) -> keys, and fileno(). */
#include "module.h"

#include "channel/wait_set.h"

#define FEW_KEYS 256 /* that one poll returns */

struct wait_set {
    PyObject_HEAD
    struct cump_lease *lease;
    struct cump_descriptor socket;
};

static PyObject *new_wait_set(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)args;
    (void)keywords;
    struct cump_call call = CUMP_CALL_FOREVER;
    struct wait_set *self = (struct wait_set *)PyType_GenericAlloc(type, 0);
    int status;
    if (!self)
        return NULL;
    CUMP_RUN(&call, status, cump_wait_set_new(&self->lease, &call.wait));
    if (status < 0) {
        cump_raise(PyType_GetModuleState(type), status, NULL);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void dealloc(PyObject *object)
{
    struct wait_set *self = (struct wait_set *)object;
    PyTypeObject *type = Py_TYPE(object);
    cump_lease_release(self->lease);
    cump_descriptor_close(&self->socket);
    type->tp_free(object);
    Py_DECREF(type);
}

static struct cump_lease *lease_of(PyObject *self)
{
    struct cump_lease *lease = ((struct wait_set *)self)->lease;
    if (!lease->is_void)
        return lease;
    PyErr_SetString(cump_state_of(self)->DomainError, "a forked child cannot take over its parent's wait");
    return NULL;
}

static PyObject *add(PyObject *self, PyObject *args)
{
    struct cump_state *state = cump_state_of(self);
    struct cump_call call = CUMP_CALL_FOREVER;
    PyObject *object = NULL;
    unsigned flags = 0;
    unsigned long long key = 0;
    cump_id watch = 0;
    int status;
    if (!PyArg_ParseTuple(args, "OIK", &object, &flags, &key) || !lease_of(self))
        return NULL;
    bool is_parcel = Py_IS_TYPE(object, state->parcel_type);
    struct cump_lease *target = is_parcel ? cump_py_parcel_place(object) : cump_py_lease(state, object);
    if (!target) /* a parcel has no place if it was a stopped process that held it up */
        return is_parcel ? PyLong_FromLong(0) : NULL;
    struct cump_lease *set = lease_of(self);
    CUMP_RUN(&call, status, cump_wait_set_add(set, target, flags, key, &watch, &call.wait));
    return status < 0 ? cump_raise(state, status, NULL) : PyLong_FromUnsignedLongLong(watch);
}

static PyObject *remove_watch(PyObject *self, PyObject *argument)
{
    struct cump_call call = CUMP_CALL_FOREVER;
    cump_id watch = PyLong_AsUnsignedLongLong(argument);
    struct cump_lease *set = PyErr_Occurred() ? NULL : lease_of(self);
    int status;
    if (!set)
        return NULL;
    CUMP_RUN(&call, status, cump_wait_set_remove(set, watch, &call.wait));
    return cump_none_or_raise(cump_state_of(self), status);
}

static PyObject *poll_set(PyObject *self, PyObject *timeout)
{
    struct cump_call call;
    struct cump_lease *set = lease_of(self);
    uint64_t keys[FEW_KEYS] = {0};
    int count;
    if (!set || cump_call_prepare(&call, timeout) < 0)
        return NULL;
    call.wait.recheck = CUMP_IDLE_RECHECK;
    CUMP_RUN(&call, count, cump_wait_set_poll(set, keys, FEW_KEYS, &call.wait));
    if ((count < 0 && count != CUMP_TIMED_OUT) || PyErr_Occurred())
        return cump_raise(cump_state_of(self), count, NULL);
    PyObject *list = PyList_New(CUMP_MAX(count, 0));
    for (int i = 0; list && i < count; i++) {
        PyObject *key = PyLong_FromUnsignedLongLong(keys[i]);
        if (key)
            PyList_SET_ITEM(list, i, key);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *get_descriptor(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct cump_call call = CUMP_CALL_FOREVER;
    struct cump_lease *set = lease_of(self);
    int fd;
    if (!set)
        return NULL;
    CUMP_RUN(&call, fd, cump_wait_set_descriptor(set, &((struct wait_set *)self)->socket, &call.wait));
    return fd < 0 ? cump_raise(cump_state_of(self), fd, NULL) : PyLong_FromLong(fd);
}

static PyObject *is_inherited(PyObject *self, void *closure)
{
    (void)closure;
    return PyBool_FromLong(((struct wait_set *)self)->lease->is_void);
}

static PyMethodDef methods[] = {{"add", add, METH_VARARGS, NULL},
                                {"remove", remove_watch, METH_O, NULL},
                                {"poll", poll_set, METH_O, NULL},
                                {"fileno", get_descriptor, METH_NOARGS, NULL},
                                {0}};

static PyGetSetDef properties[] = {{.name = "is_inherited", .get = is_inherited}, {0}};

static PyType_Slot slots[] = {{Py_tp_new, new_wait_set},
                              {Py_tp_dealloc, dealloc},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {0}};

PyType_Spec cump_wait_set_spec = {
    .name = "cump._core.WaitSet",
    .basicsize = sizeof(struct wait_set),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
