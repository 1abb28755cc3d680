#include "engine.h"

static PyObject **references_of(PyObject *self)
{
    return (PyObject **)((char *)self + sizeof(struct cump_py_base));
}

void *cump_py_base_new(PyTypeObject *type, size_t first_other_field)
{
    PyTypeObject *own = type;
    while (own->tp_dealloc != cump_py_base_dealloc)
        own = own->tp_base;
    struct cump_py_base *self = (struct cump_py_base *)type->tp_alloc(type, 0);
    if (self) {
        self->state = PyType_GetModuleState(own);
        self->references = (first_other_field - sizeof *self) / sizeof(PyObject *);
    }
    return self;
}

int cump_py_base_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    for (size_t i = 0; i < ((struct cump_py_base *)self)->references; i++)
        Py_VISIT(references_of(self)[i]);
    return 0;
}

int cump_py_base_clear(PyObject *self)
{
    for (size_t i = 0; i < ((struct cump_py_base *)self)->references; i++)
        Py_CLEAR(references_of(self)[i]);
    return 0;
}

void cump_py_base_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    cump_py_base_clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

int cump_py_discard(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

PyObject *cump_py_raise(PyObject *error)
{
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *cump_py_take_failure(struct cump_state *state)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyObject *error = cump_py_take_error();
    PyObject *is_interruption = PyObject_CallOneArg(state->is_interruption, error);
    if (!is_interruption) {
        Py_DECREF(error);
        return NULL;
    }
    bool goes_on = is_interruption == Py_True;
    Py_DECREF(is_interruption);
    return goes_on ? cump_py_raise_again(error) : error;
}

PyObject *cump_py_with_room(PyObject *handle, PyObject *method, PyObject *arguments)
{
    struct cump_state *state = cump_state_of(handle);
    PyObject *action = arguments ? PyObject_GetAttr(handle, method) : NULL;
    PyObject *result = action ? PyObject_Call(action, arguments, NULL) : NULL;
    if (action && !result && PyErr_ExceptionMatches(state->OutOfMemoryError)) {
        PyErr_Clear();
        Py_SETREF(action, PyMethod_New(state->retry_with_room, action));
        result = action ? PyObject_Call(action, arguments, NULL) : NULL;
    }
    Py_XDECREF(action);
    Py_XDECREF(arguments);
    return result;
}

int cump_py_to_deadline(PyObject *timeout, void *deadline)
{
    struct cump_call call;
    int status = cump_call_prepare(&call, timeout);
    *(int64_t *)deadline = call.wait.deadline;
    return status == 0;
}

int cump_py_read_deadline(PyObject *args, PyObject *keywords, int64_t *deadline)
{
    static char *names[] = {"timeout", NULL};
    *deadline = CUMP_FOREVER;
    return PyArg_ParseTupleAndKeywords(args, keywords, "|O&", names, cump_py_to_deadline, deadline) ? 0 : -1;
}

int cump_py_sleep(struct cump_condition *condition, uint32_t seen, int64_t deadline)
{
    PyThreadState *thread = PyEval_SaveThread();
    cump_condition_sleep(condition, seen, CUMP_MIN(CUMP_RECHECK, deadline - cump_now()));
    PyEval_RestoreThread(thread);
    return PyErr_CheckSignals();
}
