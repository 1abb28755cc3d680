#include "module.h"

#include <structmember.h>

#include "channel/handle.h"

static struct cump_lease *lease_of(PyObject *self)
{
    return ((struct cump_py_handle *)self)->lease;
}

PyObject *cump_py_handle_new(struct cump_state *state, struct cump_lease *lease)
{
    struct cump_py_handle *self = (struct cump_py_handle *)PyType_GenericAlloc(state->handle_type, 0);
    if (self)
        self->lease = lease;
    else
        cump_lease_release(lease);
    return (PyObject *)self;
}

void cump_py_handle_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    if (((struct cump_py_handle *)self)->weak_references)
        PyObject_ClearWeakRefs(self);
    Py_CLEAR(((struct cump_py_handle *)self)->deferred);
    cump_lease_release(lease_of(self));
    type->tp_free(self);
    Py_DECREF(type);
}

PyObject *cump_py_lease_id(PyObject *self, void *closure)
{
    (void)closure;
    return PyLong_FromUnsignedLongLong(lease_of(self) ? lease_of(self)->object : 0);
}

PyObject *cump_py_issue_ticket(PyObject *self, PyObject *stand_in)
{
    struct cump_call call = CUMP_CALL_FOREVER;
    cump_id stand_in_id = PyLong_AsUnsignedLongLong(stand_in);
    cump_id ticket = 0;
    int status;
    if (PyErr_Occurred())
        return NULL;
    if (!lease_of(self) || !lease_of(self)->object || lease_of(self)->state != CUMP_LEASE_IN_USE)
        return PyErr_Format(cump_state_of(self)->DeviceError,
                            "this memory cannot be shared between processes");
    CUMP_RUN(&call, status, cump_handle_issue_ticket(lease_of(self), stand_in_id, &ticket, &call.wait));
    return status < 0 ? cump_raise(cump_state_of(self), status, NULL) : PyLong_FromUnsignedLongLong(ticket);
}

int cump_py_desk(struct cump_state *state, PyObject *object, struct cump_lease **desk)
{
    *desk = Py_IS_TYPE(object, state->handle_type) ? lease_of(object) : NULL;
    if (object == Py_None || (*desk && cump_ref_kind((cump_ref)(*desk)->object) == CUMP_FLAG))
        return 0;
    PyErr_SetString(PyExc_TypeError, "a desk is a flag's handle");
    return -1;
}

static PyObject *command(PyObject *self, PyObject *argument)
{
    struct cump_call call = CUMP_CALL_FOREVER;
    long which = PyLong_AsLong(argument);
    int status;
    if (PyErr_Occurred())
        return NULL;
    CUMP_RUN(&call, status, cump_handle_command(lease_of(self), (enum cump_command)which, &call.wait));
    return cump_none_or_raise(cump_state_of(self), status);
}

static PyObject *read_state(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct cump_call call = CUMP_CALL_FOREVER;
    struct cump_handle_state state = {0};
    int status;
    CUMP_RUN(&call, status, cump_handle_read(lease_of(self), &state, &call.wait));
    if (status < 0)
        return cump_raise(cump_state_of(self), status, NULL);
    if (cump_ref_kind((cump_ref)lease_of(self)->object) == CUMP_FLAG)
        return Py_BuildValue("(KLi)", state.value, state.since, 0);
    return Py_BuildValue("(KKi)", state.size, state.dropped, state.is_full);
}

static PyObject *false_if_timed_out(PyObject *self, int status)
{
    if ((status < 0 && status != CUMP_TIMED_OUT) || PyErr_Occurred())
        return cump_raise(cump_state_of(self), status, NULL);
    return PyBool_FromLong(status == CUMP_OK);
}

static PyObject *wait_until_done(PyObject *self, PyObject *timeout)
{
    struct cump_call call;
    int status;
    if (cump_call_prepare(&call, timeout) < 0)
        return NULL;
    CUMP_RUN(&call, status, cump_handle_await(lease_of(self), &call.wait));
    return false_if_timed_out(self, status);
}

/* True once a get would not block, whether it would return or raise. */
static PyObject *await_message(PyObject *self, PyObject *args)
{
    struct cump_call call;
    PyObject *timeout = NULL;
    int reports_deaths = 0;
    int status;
    if (!PyArg_ParseTuple(args, "Op", &timeout, &reports_deaths) || cump_call_prepare(&call, timeout) < 0)
        return NULL;
    struct cump_receipt receipt = {
        .queue = lease_of(self), .is_peek = true, .reports_deaths = reports_deaths};
    CUMP_RUN(&call, status, cump_receive(&receipt, &call.wait));
    return false_if_timed_out(self,
                              status == CUMP_SHUT_DOWN || status == CUMP_PRODUCER_DIED ? CUMP_OK : status);
}

static PyObject *await_room(PyObject *self, PyObject *args)
{
    struct cump_call call;
    PyObject *timeout = NULL;
    unsigned long long bytes = 0;
    int status;
    if (!PyArg_ParseTuple(args, "OK", &timeout, &bytes) || cump_call_prepare(&call, timeout) < 0)
        return NULL;
    CUMP_RUN(&call, status, cump_send_await_room(lease_of(self), bytes, &call.wait));
    return false_if_timed_out(self, status);
}

static PyObject *withdraw(PyObject *self, PyObject *argument)
{
    struct cump_call call = CUMP_CALL_FOREVER;
    uint64_t tag = PyLong_AsUnsignedLongLong(argument);
    int status;
    if (PyErr_Occurred())
        return NULL;
    CUMP_RUN(&call, status, cump_handle_withdraw(lease_of(self), tag, &call.wait));
    return status == CUMP_GONE ? Py_NewRef(Py_False) : false_if_timed_out(self, status);
}

static PyObject *subscribe(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct cump_call call = CUMP_CALL_FOREVER;
    struct cump_lease *lease = NULL;
    int status;
    CUMP_RUN(&call, status, cump_handle_subscribe(lease_of(self), &lease, &call.wait));
    struct cump_state *state = cump_state_of(self);
    return status < 0 ? cump_raise(state, status, NULL) : cump_py_handle_new(state, lease);
}

static PyObject *get_summary(PyObject *self, void *closure)
{
    (void)closure;
    cump_ref ref = (cump_ref)lease_of(self)->object;
    return PyUnicode_FromString(cump_ref_kind(ref) == CUMP_QUEUE ? CUMP_QUEUE_AT(ref)->options.summary : "");
}

/* handle[arguments] gets, and handle[arguments] = message puts. After a call, the interpreter runs pending
 * signal handlers before it hands the result on, and one that raised would lose the message. After a
 * subscript it does not. */
static PyObject *subscript(PyObject *self, PyObject *key)
{
    if (!PyTuple_CheckExact(key))
        return PyErr_Format(PyExc_TypeError, "a handle's subscript is a tuple");
    return cump_py_get(self, PySequence_Fast_ITEMS(key), PyTuple_GET_SIZE(key));
}

static int assign(PyObject *self, PyObject *key, PyObject *message)
{
    PyObject *args[] = {message, NULL, NULL, NULL, NULL};
    if (!message || !PyArg_UnpackTuple(key, "put", 4, 4, &args[1], &args[2], &args[3], &args[4]))
        return -1;
    PyObject *result = cump_py_put(self, args, 5);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static PyMethodDef methods[] = {
    {"put", CUMP_FAST(cump_py_put), NULL},
    {"get", CUMP_FAST(cump_py_get), NULL},
    {"command", command, METH_O, NULL},
    {"read", read_state, METH_NOARGS, NULL},
    {"wait", wait_until_done, METH_O, NULL},
    {"await_message", await_message, METH_VARARGS, NULL},
    {"await_room", await_room, METH_VARARGS, NULL},
    {"withdraw", withdraw, METH_O, NULL},
    {"subscribe", subscribe, METH_NOARGS, NULL},
    {"issue_ticket", cump_py_issue_ticket, METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "id", .get = cump_py_lease_id}, {.name = "summary", .get = get_summary}, {0}};

static PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(struct cump_py_handle, weak_references), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, cump_py_handle_dealloc},
    {Py_mp_subscript, subscript},
    {Py_mp_ass_subscript, assign},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {0},
};

PyType_Spec cump_handle_spec = {
    .name = "cump._core.Handle",
    .basicsize = sizeof(struct cump_py_handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
