/* Runner(handle, is_on_host, pickler): a worker's own side. It runs tasks, and replies to them. */
#include "engine.h"

#include <unistd.h>

struct runner {
    struct cump_py_base base;
    PyObject *handle, *pickler;
    PyObject *device; /* where it wants tensors: the host's number, or None for where they were */
    PyObject *poison; /* the name of the error that has ruined its CUDA context, once one has */
};

static PyObject *new_runner(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    struct runner *runner = cump_py_base_new(type, sizeof *runner);
    PyObject *handle = NULL;
    PyObject *pickler = NULL;
    int is_on_host = 0;
    if (!runner ||
        !PyArg_ParseTuple(args, "O!pO", runner->base.state->worker_type, &handle, &is_on_host, &pickler)) {
        Py_XDECREF(runner);
        return NULL;
    }
    runner->handle = Py_NewRef(handle);
    runner->pickler = Py_NewRef(pickler);
    runner->device = is_on_host ? PyLong_FromLong(CUMP_HOST) : Py_NewRef(Py_None);
    return (PyObject *)runner;
}

static PyObject *reduce(PyObject *self, PyObject *unused)
{
    (void)unused;
    const struct runner *runner = (struct runner *)self;
    return Py_BuildValue("O(OiO)", Py_TYPE(self), runner->handle, runner->device != Py_None, runner->pickler);
}

static int flush_output(const struct runner *runner)
{
    return cump_py_discard(PyObject_CallNoArgs(runner->base.state->flush_output));
}

static PyObject *become_ready(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct runner *runner = (struct runner *)self;
    CUMP_STORE(runner->base.state->wants_inputs_on_host, runner->device != Py_None);
    if (flush_output(runner) < 0 || cump_py_command(runner->handle, CUMP_DO_BECOME_READY) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* Waits for the GPU: a faulty kernel shows only once it has run, and must be blamed on this task and not on
 * the next. Returns 1 if the context is ruined. */
static int find_poison(struct runner *runner)
{
    if (runner->poison || runner->device != Py_None)
        return runner->poison != NULL;
    PyObject *poison = PyObject_CallNoArgs(runner->base.state->await_poison);
    if (!poison || poison == Py_None)
        return cump_py_discard(poison);
    runner->poison = poison;
    return 1;
}

/* It runs once the result's copy is queued, so that one wait serves both. */
static PyObject *check_gpu(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct runner *runner = (struct runner *)self;
    int is_ruined = find_poison(runner);
    if (is_ruined <= 0)
        return is_ruined < 0 ? NULL : Py_NewRef(Py_None);
    return PyErr_Format(runner->base.state->DeviceError,
                        "the task ruined its worker's CUDA context (%S); the worker is replaced",
                        runner->poison);
}

static int send_error(struct runner *runner, PyObject *task, PyObject *error, const char *note)
{
    struct cump_state *state = runner->base.state;
    if (find_poison(runner) < 0)
        return -1;
    PyObject *packed = PyObject_CallFunction(state->pack_error, "Os", error, note);
    return cump_py_discard(cump_py_with_room(
        task, state->send, Py_BuildValue("(NiO)", packed, CUMP_TASK_RAISED, runner->pickler)));
}

static int send_value(struct runner *runner, PyObject *task, PyObject *value, bool checks_gpu)
{
    static PyMethodDef check = {"check_gpu", check_gpu, METH_NOARGS, NULL};
    PyObject *arguments = checks_gpu ? Py_BuildValue("(OiON)", value, CUMP_TASK_RETURNED, runner->pickler,
                                                     PyCFunction_New(&check, (PyObject *)runner))
                                     : Py_BuildValue("(OiO)", value, CUMP_TASK_RETURNED, runner->pickler);
    return cump_py_discard(cump_py_with_room(task, runner->base.state->send, arguments));
}

/* Takes the Exception that is set. Anything else, such as SystemExit, stays set and ends the worker. */
static PyObject *catch_exception(void)
{
    return PyErr_ExceptionMatches(PyExc_Exception) ? cump_py_take_error() : NULL;
}

/* In place of a reply that could not be sent. A ruined context is the likelier cause of a value's failure. */
static int send_why_not(struct runner *runner, PyObject *task, bool was_value)
{
    PyObject *error = catch_exception();
    if (error && was_value && cump_py_discard(check_gpu((PyObject *)runner, NULL)) < 0)
        Py_SETREF(error, catch_exception());
    int status = error ? send_error(runner, task, error, "") : -1;
    Py_XDECREF(error);
    return status;
}

/* Finishes tasks that ran together, each with its value or all with the error. */
static int reply(struct runner *runner, PyObject *const *tasks, PyObject *const *values, Py_ssize_t count,
                 PyObject *error, const char *note)
{
    if (flush_output(runner) < 0)
        return -1;
    PyObject *may_have_kernels = PyObject_CallNoArgs(runner->base.state->may_have_kernels);
    bool checks_gpu = may_have_kernels == Py_True && runner->device == Py_None;
    int status = cump_py_discard(may_have_kernels);
    for (Py_ssize_t i = 0; i < count && status == 0; i++) {
        status = error ? send_error(runner, tasks[i], error, note)
                       : send_value(runner, tasks[i], values[i], checks_gpu && (i == 0 || runner->poison));
        if (status < 0)
            status = send_why_not(runner, tasks[i], !error);
    }
    if (status == 0 && runner->poison)
        _exit(1); /* the frameworks' own clean-up would abort */
    return status;
}

/* reply(tasks, values, error[, note]) */
static PyObject *reply_method(PyObject *self, PyObject *args)
{
    struct runner *runner = (struct runner *)self;
    PyObject *tasks = NULL;
    PyObject *values = NULL;
    PyObject *error = NULL;
    const char *note = "";
    if (!PyArg_ParseTuple(args, "O!O!O|s", &PyList_Type, &tasks, &PyList_Type, &values, &error, &note))
        return NULL;
    if (error == Py_None && PyList_GET_SIZE(values) != PyList_GET_SIZE(tasks))
        return PyErr_Format(PyExc_ValueError, "%zd result(s) came for %zd call(s)", PyList_GET_SIZE(values),
                            PyList_GET_SIZE(tasks));
    int status = reply(runner, PySequence_Fast_ITEMS(tasks), PySequence_Fast_ITEMS(values),
                       PyList_GET_SIZE(tasks), error == Py_None ? NULL : error, note);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *find_function(PyObject *module_name, PyObject *name)
{
    PyObject *module = PyImport_GetModule(module_name);
    if (!module && !PyErr_Occurred())
        module = PyImport_Import(module_name);
    PyObject *function = module ? PyObject_GetAttr(module, name) : NULL;
    Py_XDECREF(module);
    return function;
}

/* A call is (function, args, kwargs), or has a module and a name in the function's place. Takes it. */
static PyObject *run_call(PyObject *call)
{
    if (!call)
        return NULL;
    PyObject *const *items = PySequence_Fast_ITEMS(call);
    Py_ssize_t count = PyTuple_GET_SIZE(call);
    PyObject *function = count == 3 ? Py_NewRef(items[0]) : find_function(items[0], items[1]);
    PyObject *kwargs = function ? PyDict_New() : NULL;
    if (kwargs && PyDict_Update(kwargs, items[count - 1]) < 0) {
        if (PyErr_ExceptionMatches(PyExc_AttributeError))
            PyErr_Format(PyExc_TypeError, "kwds must be a mapping, not %s",
                         Py_TYPE(items[count - 1])->tp_name);
        Py_CLEAR(kwargs);
    }
    PyObject *value = kwargs ? PyObject_Call(function, items[count - 2], kwargs) : NULL;
    Py_XDECREF(kwargs);
    Py_XDECREF(function);
    Py_DECREF(call);
    return value;
}

static int run_one(struct runner *runner)
{
    PyObject *task = cump_py_task_take(runner->handle, 0, CUMP_FOREVER);
    if (!task)
        return -1;
    PyObject *value = run_call(cump_py_open(task, runner->device, cump_task_open_call));
    PyObject *error = value ? NULL : catch_exception();
    int status = value || error ? reply(runner, &task, &value, 1, error, "") : -1;
    Py_XDECREF(error);
    Py_XDECREF(value);
    Py_DECREF(task);
    return status;
}

/* run(most): runs a pool's tasks, for ever if that is None. Raises ShutDown once the worker is dismissed. */
static PyObject *run(PyObject *self, PyObject *most)
{
    Py_ssize_t left = most == Py_None ? PY_SSIZE_T_MAX : PyNumber_AsSsize_t(most, NULL);
    while (left-- > 0 && PyErr_CheckSignals() == 0 && run_one((struct runner *)self) == 0)
        continue;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"become_ready", become_ready, METH_NOARGS, NULL},
    {"reply", reply_method, METH_VARARGS, NULL},
    {"run", run, METH_O, NULL},
    {"__reduce__", reduce, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"handle", T_OBJECT, offsetof(struct runner, handle), READONLY, NULL},
    {"device", T_OBJECT, offsetof(struct runner, device), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    CUMP_BASE_SLOTS, {Py_tp_new, new_runner}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0},
};

PyType_Spec cump_runner_spec = {
    .name = "cump._core.Runner",
    .basicsize = sizeof(struct runner),
    .flags = CUMP_BASE_FLAGS,
    .slots = slots,
};
