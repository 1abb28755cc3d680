/* The state of a future. Python adds what concurrent.futures and asyncio need of it. */
#include "engine.h"

#include <unistd.h>

static struct cump_py_future *future_of(PyObject *self)
{
    return (struct cump_py_future *)self;
}

PyObject *cump_future_new(PyTypeObject *type, PyObject *name, PyObject *notifier, PyObject *task)
{
    struct cump_py_future *future =
        task ? cump_py_base_new(type, offsetof(struct cump_py_future, order)) : NULL;
    if (!future) {
        Py_XDECREF(task);
        return NULL;
    }
    future->task = task;
    future->name = Py_NewRef(name);
    future->notifier = Py_NewRef(notifier);
    future->owner = getpid();
    future->opening = PyObject_CallNoArgs(future->base.state->RLock);
    if (!future->opening)
        Py_CLEAR(future);
    return (PyObject *)future;
}

PyObject *cump_future_new_failed(PyTypeObject *type, PyObject *name, PyObject *notifier, PyObject *error)
{
    struct cump_py_future *future = future_of(cump_future_new(type, name, notifier, error));
    if (future) {
        future->error = future->task;
        future->task = NULL;
        future->end = CUMP_TASK_RAISED;
    }
    return (PyObject *)future;
}

/* A new reference, or NULL with no exception. */
static PyObject *task_of(struct cump_py_future *future)
{
    PyObject *task = NULL;
    CUMP_LOCK_OBJECT(future);
    task = Py_XNewRef(future->task);
    CUMP_UNLOCK_OBJECT();
    return task;
}

static PyObject *unfinished_task_of(struct cump_py_future *future)
{
    return CUMP_LOAD(future->end) ? NULL : task_of(future);
}

/* The first outcome stands. Takes `value` and `error`. */
static void settle(struct cump_py_future *future, PyObject *value, PyObject *error)
{
    PyObject *task = NULL;
    CUMP_LOCK_OBJECT(future);
    task = future->task;
    if (task) {
        future->value = Py_XNewRef(value);
        future->error = Py_XNewRef(error);
        if (!future->end)
            CUMP_STORE(future->end, CUMP_TASK_RAISED);
        future->task = NULL;
    }
    CUMP_UNLOCK_OBJECT();
    Py_XDECREF(task);
    Py_XDECREF(value);
    Py_XDECREF(error);
}

/* Makes the exception that is set the outcome, if it is the end of the domain. */
static int absorb_domain_error(struct cump_py_future *future)
{
    if (!PyErr_ExceptionMatches(future->base.state->DomainError))
        return -1;
    if (CUMP_LOAD(future->end))
        PyErr_Clear();
    else
        settle(future, NULL, cump_py_take_error());
    return 0;
}

static void note_end(struct cump_py_future *future, PyObject *task, int state)
{
    uint64_t order = CUMP_LOAD(CUMP_TASK_AT(cump_lease_ref(((struct cump_py_handle *)task)->lease))->serial);
    CUMP_LOCK_OBJECT(future);
    if (!future->end) {
        future->order = order;
        CUMP_STORE(future->end, state);
    }
    CUMP_UNLOCK_OBJECT();
}

int cump_future_await(struct cump_py_future *future, int64_t deadline)
{
    PyObject *task = unfinished_task_of(future);
    if (!task)
        return CUMP_LOAD(future->end);
    int state = cump_py_task_await(task, deadline);
    if (state > CUMP_TASK_RUNNING)
        note_end(future, task, state);
    Py_DECREF(task);
    if (state < 0 && absorb_domain_error(future) < 0)
        return -1;
    return CUMP_LOAD(future->end) ? CUMP_LOAD(future->end) : state;
}

/* Its value, or else NULL and either `error` or an exception. What its worker printed is shown first. */
static PyObject *open_task(PyObject *task, int end, PyObject *name, PyObject *method, PyObject *device,
                           PyObject **error)
{
    struct cump_state *state = cump_state_of(task);
    if (cump_py_discard(PyObject_CallNoArgs(state->drain_output)) < 0)
        return NULL;
    if (end == CUMP_TASK_RETURNED)
        return cump_py_with_room(task, method, PyTuple_Pack(1, device));
    *error = PyObject_CallFunction(state->failure_of, "OiO", task, end, name);
    return NULL;
}

PyObject *cump_py_result_of(PyObject *task, PyObject *name, PyObject *device)
{
    PyObject *error = NULL;
    int end = cump_py_task_await(task, CUMP_FOREVER);
    PyObject *value = end < 0 ? NULL : open_task(task, end, name, cump_state_of(task)->open, device, &error);
    return value ? value : cump_py_raise(error);
}

/* Runs `work` with `opening` held. */
static int exclusively(struct cump_py_future *future, int (*work)(struct cump_py_future *future))
{
    struct cump_state *state = future->base.state;
    if (cump_py_discard(PyObject_CallMethodNoArgs(future->opening, state->acquire)) < 0)
        return -1;
    PyObject *error = work(future) < 0 ? cump_py_take_error() : NULL;
    int status = cump_py_discard(PyObject_CallMethodNoArgs(future->opening, state->release));
    if (error)
        cump_py_raise_again(error);
    return error ? -1 : status;
}

static int open_unless_open(struct cump_py_future *future)
{
    struct cump_state *state = future->base.state;
    PyObject *task = task_of(future);
    if (!task)
        return 0;
    PyObject *error = NULL;
    PyObject *method = future->is_input ? state->open_copy : state->open;
    PyObject *value = open_task(task, CUMP_LOAD(future->end), future->name, method, Py_None, &error);
    Py_DECREF(task);
    if (!value && !error)
        error = cump_py_take_failure(state);
    if (!value && !error)
        return -1;
    settle(future, value, error);
    return 0;
}

int cump_future_open(struct cump_py_future *future, int64_t deadline)
{
    int end = cump_future_await(future, deadline);
    if (end > CUMP_TASK_RUNNING && end != CUMP_TASK_CANCELLED)
        return exclusively(future, open_unless_open);
    if (end >= 0)
        PyErr_SetNone(end == CUMP_TASK_CANCELLED ? future->base.state->CancelledError
                                                 : future->base.state->FutureTimeout);
    return -1;
}

/* Bound to a pair of the future and its function. */
static PyObject *conclude(PyObject *pair, PyObject *unused)
{
    (void)unused;
    struct cump_py_future *future = future_of(PyTuple_GET_ITEM(pair, 0));
    if (cump_future_await(future, CUMP_FOREVER) < 0 ||
        cump_py_discard(PyObject_CallNoArgs(future->base.state->drain_output)) < 0)
        return NULL;
    return PyObject_CallNoArgs(PyTuple_GET_ITEM(pair, 1));
}

int cump_future_when_done(struct cump_py_future *future, PyObject *function)
{
    static PyMethodDef definition = {"conclude", conclude, METH_NOARGS, NULL};
    PyObject *pair = Py_BuildValue("(ON)", future, function);
    PyObject *callback = pair ? PyCFunction_New(&definition, pair) : NULL;
    Py_XDECREF(pair);
    if (!callback)
        return -1;
    PyObject *task = task_of(future);
    int status =
        cump_py_discard(PyObject_CallMethod(future->notifier, "add", "OO", task ? task : Py_None, callback));
    if (status < 0 && absorb_domain_error(future) == 0)
        status = cump_py_discard(PyObject_CallNoArgs(callback));
    Py_XDECREF(task);
    Py_DECREF(callback);
    return status;
}

static PyObject *when_done(PyObject *self, PyObject *function)
{
    return cump_future_when_done(future_of(self), Py_NewRef(function)) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *await_state(PyObject *self, PyObject *timeout)
{
    int64_t deadline = 0;
    int state = cump_py_to_deadline(timeout, &deadline) ? cump_future_await(future_of(self), deadline) : -1;
    return state < 0 ? NULL : PyLong_FromLong(state);
}

static PyObject *result(PyObject *self, PyObject *args, PyObject *keywords)
{
    struct cump_py_future *future = future_of(self);
    int64_t deadline = 0;
    if (cump_py_read_deadline(args, keywords, &deadline) < 0 || cump_future_open(future, deadline) < 0)
        return NULL;
    return future->error ? cump_py_raise(Py_NewRef(future->error)) : Py_NewRef(future->value);
}

static PyObject *exception(PyObject *self, PyObject *args, PyObject *keywords)
{
    struct cump_py_future *future = future_of(self);
    int64_t deadline = 0;
    if (cump_py_read_deadline(args, keywords, &deadline) < 0 || cump_future_open(future, deadline) < 0)
        return NULL;
    return Py_NewRef(future->error ? future->error : Py_None);
}

static PyObject *is_within(PyObject *self, int first, int last)
{
    int state = cump_future_await(future_of(self), 0);
    return state < 0 ? NULL : PyBool_FromLong(state >= first && state <= last);
}

static PyObject *done(PyObject *self, PyObject *unused)
{
    (void)unused;
    return is_within(self, CUMP_TASK_RUNNING + 1, INT_MAX);
}

static PyObject *running(PyObject *self, PyObject *unused)
{
    (void)unused;
    return is_within(self, CUMP_TASK_RUNNING, CUMP_TASK_RUNNING);
}

static PyObject *cancelled(PyObject *self, PyObject *unused)
{
    (void)unused;
    return is_within(self, CUMP_TASK_CANCELLED, CUMP_TASK_CANCELLED);
}

/* Says whether the task is cancelled. A forked child leaves its parent's tasks alone. */
static PyObject *withdraw(PyObject *self, enum cump_pool_command command)
{
    struct cump_py_future *future = future_of(self);
    PyObject *task = future->owner == getpid() ? unfinished_task_of(future) : NULL;
    if (!task)
        return cancelled(self, NULL);
    int status = cump_py_command(task, command);
    Py_DECREF(task);
    if (status < 0 && absorb_domain_error(future) < 0)
        return NULL;
    PyObject *is_cancelled = cancelled(self, NULL);
    if (is_cancelled == Py_True && cump_py_discard(PyObject_CallMethod(self, "_finish", NULL)) < 0)
        Py_CLEAR(is_cancelled);
    return is_cancelled;
}

static PyObject *cancel(PyObject *self, PyObject *unused)
{
    (void)unused;
    return withdraw(self, CUMP_DO_CANCEL);
}

static PyObject *call_off(PyObject *self, PyObject *unused)
{
    (void)unused;
    return withdraw(self, CUMP_DO_CALL_OFF);
}

static PyObject *has_raised(PyObject *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(CUMP_LOAD(future_of(self)->end) != CUMP_TASK_RETURNED);
}

static PyObject *watch_as(PyObject *self, PyObject *unused)
{
    (void)unused;
    PyObject *task = unfinished_task_of(future_of(self));
    return task ? Py_BuildValue("(Ni)", task, 0) : Py_NewRef(Py_None);
}

static int mark_as_input(struct cump_py_future *future)
{
    future->is_input = true;
    return 0;
}

/* -> (task, name, value, error), with no task once the outcome stands */
static PyObject *become_input(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct cump_py_future *future = future_of(self);
    if (exclusively(future, mark_as_input) < 0)
        return NULL;
    if (!CUMP_LOAD(future->end))
        CUMP_ADD(future->base.state->inputs_sent, 1);
    PyObject *task = task_of(future);
    if (task)
        return Py_BuildValue("(NOOO)", task, future->name, Py_None, Py_None);
    return PyTuple_Pack(4, Py_None, future->name, future->value ? future->value : Py_None,
                        future->error ? future->error : Py_None);
}

/* open_input(task, name, value, error): what became an input, for the worker that needs it. */
static PyObject *open_input(PyObject *module, PyObject *args)
{
    struct cump_state *state = PyModule_GetState(module);
    PyObject *task = NULL;
    PyObject *name = NULL;
    PyObject *value = NULL;
    PyObject *error = NULL;
    if (!PyArg_UnpackTuple(args, "open_input", 4, 4, &task, &name, &value, &error))
        return NULL;
    if (!Py_IS_TYPE(task, state->task_type))
        return error == Py_None ? Py_NewRef(value) : cump_py_raise(Py_NewRef(error));
    PyObject *device =
        CUMP_LOAD(state->wants_inputs_on_host) ? PyLong_FromLong(CUMP_HOST) : Py_NewRef(Py_None);
    value = device ? cump_py_result_of(task, name, device) : NULL;
    Py_XDECREF(device);
    return value;
}

PyMethodDef cump_future_functions[] = {{"open_input", open_input, METH_VARARGS, NULL}, {0}};

static PyObject *get_task(PyObject *self, void *closure)
{
    (void)closure;
    PyObject *task = task_of(future_of(self));
    return task ? task : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"result", CUMP_KEYWORDS(result), "result($self, /, timeout=None)\n--\n\nWait, and return or raise."},
    {"exception", CUMP_KEYWORDS(exception),
     "exception($self, /, timeout=None)\n--\n\nWait, and return the task's error or None."},
    {"done", done, METH_NOARGS, "done($self, /)\n--\n\n"},
    {"running", running, METH_NOARGS, "running($self, /)\n--\n\n"},
    {"cancelled", cancelled, METH_NOARGS, "cancelled($self, /)\n--\n\n"},
    {"cancel", cancel, METH_NOARGS,
     "cancel($self, /)\n--\n\nCancel the task unless it has started, and say whether it is cancelled."},
    {"_call_off", call_off, METH_NOARGS, NULL},
    {"_await", await_state, METH_O, NULL},
    {"_when_done", when_done, METH_O, NULL},
    {"_has_raised", has_raised, METH_NOARGS, NULL},
    {"_watch_as", watch_as, METH_NOARGS, NULL},
    {"_become_input", become_input, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {{"_name", T_OBJECT, offsetof(struct cump_py_future, name), READONLY, NULL},
                                {0}};
static PyGetSetDef properties[] = {{.name = "_task", .get = get_task}, {0}};

static PyType_Slot slots[] = {
    CUMP_BASE_SLOTS, {Py_tp_methods, methods}, {Py_tp_members, members}, {Py_tp_getset, properties}, {0},
};

PyType_Spec cump_future_spec = {
    .name = "cump._core.Future",
    .basicsize = sizeof(struct cump_py_future),
    .flags = CUMP_BASE_FLAGS | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
