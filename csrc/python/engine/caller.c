/* Caller(pool, mailboxes, on_host, notifier, future_type, pickler, refusal). `on_host` says of each worker
 * whether it sees no GPU, and `refusal` is the error's text once the pool takes no more tasks. */
#include "engine.h"

#include <unistd.h>

#include "python/wire.h"

#define MOST_NAMES 1000
#define UNMOVED INT_MIN /* in place of a device */

static struct cump_py_caller *caller_of(PyObject *self)
{
    return (struct cump_py_caller *)self;
}

/* A task that either kind of worker may take waits on the host, where both can reach it. */
static int device_for_all(PyObject *on_host)
{
    Py_ssize_t count = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(on_host); i++)
        count += PyTuple_GET_ITEM(on_host, i) == Py_True;
    if (count == 0)
        return UNMOVED;
    return count == PyTuple_GET_SIZE(on_host) ? CUMP_HOST : CUMP_STAGED;
}

static PyObject *new_caller(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    struct cump_py_caller *caller = cump_py_base_new(type, offsetof(struct cump_py_caller, inputs_seen));
    if (!caller)
        return NULL;
    PyObject *given[7];
    if (PyArg_ParseTuple(args, "O!O!O!OO!OU", caller->base.state->pool_type, &given[0], &PyTuple_Type,
                         &given[1], &PyTuple_Type, &given[2], &given[3], &PyType_Type, &given[4], &given[5],
                         &given[6])) {
        caller->pool = Py_NewRef(given[0]);
        caller->mailboxes = Py_NewRef(given[1]);
        caller->on_host = Py_NewRef(given[2]);
        caller->notifier = Py_NewRef(given[3]);
        caller->future_type = Py_NewRef(given[4]);
        caller->pickler = Py_NewRef(given[5]);
        caller->refusal = Py_NewRef(given[6]);
        caller->share = Py_NewRef(Py_None);
        caller->device = device_for_all(caller->on_host);
        caller->pid = getpid();
        caller->keeps_order = true;
        caller->method_names = PyDict_New();
        caller->own = caller->method_names ? cump_py_mailbox_new(caller->pool, CUMP_FOR_CALLER) : NULL;
    }
    if (!caller->own)
        Py_CLEAR(caller);
    return (PyObject *)caller;
}

static int check_open(struct cump_py_caller *caller)
{
    int flags = cump_py_pool_flags(caller->pool);
    if (flags > 0 && flags & CUMP_POOL_FAILED)
        cump_py_raise(PyObject_CallFunction(caller->base.state->failure_of, "Ois", caller->pool,
                                            CUMP_TASK_ENDED, "the call"));
    else if (flags > 0)
        PyErr_SetObject(PyExc_ValueError, caller->refusal);
    return flags == 0 ? 0 : -1;
}

/* If the exception that is set is the pool's refusal, puts its reason in its place and returns true. */
static bool explain_refusal(struct cump_py_caller *caller)
{
    if (!PyErr_ExceptionMatches(caller->base.state->ShutDown))
        return false;
    PyObject *error = cump_py_take_error();
    bool is_refusal = check_open(caller) < 0;
    if (is_refusal)
        Py_DECREF(error);
    else
        cump_py_raise_again(error);
    return is_refusal;
}

PyObject *cump_caller_new_feeder(struct cump_py_caller *caller)
{
    PyObject *feeder = cump_py_mailbox_new(caller->pool, CUMP_FOR_FEEDER);
    if (!feeder)
        explain_refusal(caller);
    return feeder;
}

/* After a future has been sent, a task may be waiting for it in the last one. */
static PyObject *find_unordered(struct cump_py_caller *caller)
{
    uint64_t sent = CUMP_LOAD(caller->base.state->inputs_sent);
    PyObject *mailbox = NULL;
    CUMP_LOCK_OBJECT(caller);
    mailbox = sent == caller->inputs_seen ? Py_XNewRef(caller->unordered) : NULL;
    CUMP_UNLOCK_OBJECT();
    if (mailbox)
        return mailbox;
    mailbox = cump_py_mailbox_new(caller->pool, CUMP_FOR_CALLER);
    CUMP_LOCK_OBJECT(caller);
    caller->inputs_seen = sent;
    Py_XSETREF(caller->unordered, Py_XNewRef(mailbox));
    CUMP_UNLOCK_OBJECT();
    return mailbox;
}

/* Returns the task. */
static PyObject *send_task(struct cump_py_caller *caller, PyObject *call, struct cump_route route)
{
    PyObject *target = Py_None;
    int device = caller->device;
    if (route.index && route.index != Py_None) {
        Py_ssize_t index = PyLong_AsSsize_t(route.index);
        target = PyErr_Occurred() ? NULL : PyTuple_GetItem(caller->mailboxes, index);
        if (!target)
            return NULL;
        device = PyTuple_GET_ITEM(caller->on_host, index) == Py_True ? CUMP_HOST : UNMOVED;
    }
    bool is_ordered = route.feeder || target != Py_None || caller->keeps_order;
    PyObject *own =
        is_ordered ? Py_NewRef(route.feeder ? route.feeder : caller->own) : find_unordered(caller);
    if (!own)
        return NULL;
    PyObject *task = cump_py_with_room(
        own, caller->base.state->submit,
        Py_BuildValue("(OONOIIOO)", call, caller->share,
                      device == UNMOVED ? Py_NewRef(Py_None) : PyLong_FromLong(device), caller->pickler,
                      route.method, route.flags, target, route.stream ? route.stream : Py_None));
    Py_DECREF(own);
    return task;
}

PyObject *cump_caller_submit(struct cump_py_caller *caller, PyObject *name, PyObject *call,
                             struct cump_route route)
{
    PyTypeObject *type = (PyTypeObject *)caller->future_type;
    PyObject *task = send_task(caller, call, route);
    if (task || explain_refusal(caller) || PyErr_ExceptionMatches(caller->base.state->Full))
        return cump_future_new(type, name, caller->notifier, task);
    return cump_future_new_failed(type, name, caller->notifier, cump_py_take_failure(caller->base.state));
}

/* Never its repr, which for a partial or a module would print tensors. */
PyObject *cump_py_task_name(struct cump_state *state, PyObject *function)
{
    PyObject *inner = Py_NewRef(function);
    while (inner && PyObject_TypeCheck(inner, (PyTypeObject *)state->partial))
        Py_SETREF(inner, PyObject_GetAttrString(inner, "func"));
    PyObject *name = inner ? PyObject_GetAttr(inner, state->qualified_name) : NULL;
    if (inner && (name ? !PyUnicode_Check(name) : PyErr_ExceptionMatches(PyExc_AttributeError))) {
        PyErr_Clear();
        Py_XSETREF(name, PyObject_GetAttr((PyObject *)Py_TYPE(inner), state->qualified_name));
    }
    if (name)
        Py_SETREF(name, PyUnicode_FromFormat("task %U", name));
    Py_XDECREF(inner);
    return name;
}

/* (function, args, kwargs), or (module, name, args, kwargs), which mostly needs no pickler. */
static PyObject *shorten(struct cump_py_caller *caller, PyObject *function, PyObject *args, PyObject *kwargs)
{
    PyObject *name =
        PyObject_CallFunctionObjArgs(caller->base.state->name_for, function, caller->pickler, NULL);
    if (name == Py_None)
        Py_SETREF(name, PyTuple_Pack(3, function, args, kwargs));
    else if (name)
        Py_SETREF(name, PyTuple_Pack(4, PyTuple_GET_ITEM(name, 0), PyTuple_GET_ITEM(name, 1), args, kwargs));
    return name;
}

/* 0 once there are too many, or with an exception. */
static unsigned number_for(struct cump_py_caller *caller, PyObject *name)
{
    PyObject *number = NULL;
    CUMP_LOCK_OBJECT(caller);
    Py_ssize_t count = PyDict_Size(caller->method_names);
    number = PyDict_GetItem(caller->method_names, name);
    PyObject *next = !number && count < MOST_NAMES ? PyLong_FromSsize_t(count + 1) : NULL;
    number = next ? PyDict_SetDefault(caller->method_names, name, next) : number;
    Py_XDECREF(next);
    CUMP_UNLOCK_OBJECT();
    return number ? (unsigned)PyLong_AsLong(number) : 0;
}

/* submit_call(function, args, kwargs, flags[, index]) -> future */
static PyObject *submit_call(PyObject *self, PyObject *arguments)
{
    struct cump_py_caller *caller = caller_of(self);
    struct cump_route route = {0};
    PyObject *function = NULL;
    PyObject *args = NULL;
    PyObject *kwargs = NULL;
    if (!PyArg_ParseTuple(arguments, "OOOI|O", &function, &args, &kwargs, &route.flags, &route.index))
        return NULL;
    PyObject *name = cump_py_task_name(caller->base.state, function);
    route.method = name && route.flags & CUMP_TASK_FUTURE ? number_for(caller, name) : 0;
    PyObject *call = PyErr_Occurred() ? NULL : shorten(caller, function, args, kwargs);
    PyObject *future = call ? cump_caller_submit(caller, name, call, route) : NULL;
    Py_XDECREF(call);
    Py_XDECREF(name);
    return future;
}

/* apply(function, args, kwargs). A call that Ctrl-C ends before its task has started never starts it. */
static PyObject *apply(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    struct cump_py_caller *caller = caller_of(self);
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "apply takes a function, args and kwargs");
    PyObject *name = cump_py_task_name(caller->base.state, args[0]);
    PyObject *call = name ? shorten(caller, args[0], args[1], args[2]) : NULL;
    PyObject *task = call ? send_task(caller, call, (struct cump_route){0}) : NULL;
    PyObject *result = task ? cump_py_result_of(task, name, Py_None) : NULL;
    if (!task)
        explain_refusal(caller);
    else if (!result)
        cump_py_command_to_tidy(task, CUMP_DO_CALL_OFF);
    Py_XDECREF(task);
    Py_XDECREF(call);
    Py_XDECREF(name);
    return result;
}

/* send(call, flags, index) -> task */
static PyObject *send_method(PyObject *self, PyObject *args)
{
    struct cump_route route = {0};
    PyObject *call = NULL;
    if (!PyArg_ParseTuple(args, "OIO", &call, &route.flags, &route.index))
        return NULL;
    PyObject *task = send_task(caller_of(self), call, route);
    if (!task)
        explain_refusal(caller_of(self));
    return task;
}

/* submit(name, call, method, flags, index[, stream]) -> future */
static PyObject *submit(PyObject *self, PyObject *args)
{
    struct cump_route route = {0};
    PyObject *name = NULL;
    PyObject *call = NULL;
    if (!PyArg_ParseTuple(args, "UOIIO|O", &name, &call, &route.method, &route.flags, &route.index,
                          &route.stream))
        return NULL;
    return cump_caller_submit(caller_of(self), name, call, route);
}

/* failed(name, error) -> future */
static PyObject *failed(PyObject *self, PyObject *args)
{
    struct cump_py_caller *caller = caller_of(self);
    PyObject *name = NULL;
    PyObject *error = NULL;
    if (!PyArg_ParseTuple(args, "UO!", &name, PyExc_BaseException, &error))
        return NULL;
    return cump_future_new_failed((PyTypeObject *)caller->future_type, name, caller->notifier,
                                  Py_NewRef(error));
}

/* -> how many futures are unfinished, and the names of the first ones' methods */
static PyObject *list_unfinished(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct cump_pool pool = {0};
    uint32_t methods[MOST_NAMES];
    int count = cump_py_pool_read(caller_of(self)->pool, &pool, methods, MOST_NAMES);
    PyObject *known = count < 0 ? NULL : PyDict_Keys(caller_of(self)->method_names);
    PyObject *names = known ? PySet_New(NULL) : NULL;
    for (int i = 0; names && i < count; i++) {
        bool is_known = methods[i] > 0 && methods[i] <= PyList_GET_SIZE(known);
        PyObject *name =
            is_known ? PySequence_GetItem(known, methods[i] - 1) : PyUnicode_FromString("a call");
        if (!name || PySet_Add(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    Py_XDECREF(known);
    return names ? Py_BuildValue("(KN)", pool.unfinished_futures, names) : NULL;
}

static PyObject *check_open_method(PyObject *self, PyObject *unused)
{
    (void)unused;
    return check_open(caller_of(self)) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"send", send_method, METH_VARARGS, NULL},
    {"submit", submit, METH_VARARGS, NULL},
    {"submit_call", submit_call, METH_VARARGS, NULL},
    {"apply", CUMP_FAST(apply), NULL},
    {"failed", failed, METH_VARARGS, NULL},
    {"list_unfinished", list_unfinished, METH_NOARGS, NULL},
    {"check_open", check_open_method, METH_NOARGS, NULL},
    {0},
};

#define MEMBER(name, type, flags) {#name, (type), offsetof(struct cump_py_caller, name), (flags), NULL}

/* Those that can be set are set before the first task. */
static PyMemberDef members[] = {
    MEMBER(pool, T_OBJECT, READONLY),
    MEMBER(mailboxes, T_OBJECT, READONLY),
    MEMBER(on_host, T_OBJECT, READONLY),
    MEMBER(notifier, T_OBJECT, READONLY),
    MEMBER(method_names, T_OBJECT, READONLY),
    MEMBER(pid, T_INT, READONLY),
    MEMBER(pickler, T_OBJECT, 0),
    MEMBER(share, T_OBJECT, 0),
    MEMBER(keeps_order, T_BOOL, 0),
    MEMBER(is_joining, T_BOOL, 0),
    {0},
};

static PyType_Slot slots[] = {
    CUMP_BASE_SLOTS, {Py_tp_new, new_caller}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0},
};

PyType_Spec cump_caller_spec = {
    .name = "cump._core.Caller",
    .basicsize = sizeof(struct cump_py_caller),
    .flags = CUMP_BASE_FLAGS,
    .slots = slots,
};
