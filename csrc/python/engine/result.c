/* Result(futures, is_map, callback, error_callback): multiprocessing's AsyncResult. A map's is ready once
 * every chunk has ended, with the error of the first that failed, if any. */
#include "engine.h"

struct result {
    struct cump_py_base base;
    PyObject *futures; /* tuple */
    PyObject *callback, *error_callback;
    PyObject *values;    /* a map's, once they have been asked for; under the object's lock */
    Py_ssize_t finished; /* the futures before this one are done */
    struct cump_condition called_back;
    bool is_map;
};

static bool has_callbacks(const struct result *result)
{
    return result->callback || result->error_callback;
}

static struct cump_py_future *future_at(const struct result *result, Py_ssize_t position)
{
    return (struct cump_py_future *)PyTuple_GET_ITEM(result->futures, position);
}

/* The position of the first future that is unfinished at the deadline, else their number. */
static Py_ssize_t await_futures(struct result *result, int64_t deadline)
{
    Py_ssize_t position = CUMP_LOAD(result->finished);
    for (; position < PyTuple_GET_SIZE(result->futures); position++) {
        int state = cump_future_await(future_at(result, position), deadline);
        if (state <= CUMP_TASK_RUNNING)
            return state < 0 ? -1 : position;
        CUMP_STORE(result->finished, position + 1);
    }
    return position;
}

static int await_ready(struct result *result, int64_t deadline)
{
    if (!has_callbacks(result)) {
        Py_ssize_t position = await_futures(result, deadline);
        return position < 0 ? -1 : position == PyTuple_GET_SIZE(result->futures);
    }
    while (!CUMP_LOAD(result->called_back.changes) && cump_now() < deadline)
        if (cump_py_sleep(&result->called_back, 0, deadline) < 0)
            return -1;
    return CUMP_LOAD(result->called_back.changes) > 0;
}

/* Opens every future. Sets `error`, which is borrowed, if any has one. */
static int find_error(const struct result *result, PyObject **error)
{
    const struct cump_py_future *first = NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(result->futures); i++) {
        struct cump_py_future *future = future_at(result, i);
        if (cump_future_open(future, CUMP_FOREVER) < 0 || PyErr_CheckSignals() < 0)
            return -1;
        if (future->error && (!first || future->order < first->order))
            first = future;
    }
    *error = first ? first->error : NULL;
    return 0;
}

/* Of futures that are open and have no error. A map gives the same list each time. */
static PyObject *find_value(struct result *result)
{
    if (!result->is_map)
        return Py_NewRef(future_at(result, 0)->value);
    if (CUMP_LOAD(result->values))
        return Py_NewRef(result->values);
    PyObject *values = PyList_New(0);
    for (Py_ssize_t i = 0; values && i < PyTuple_GET_SIZE(result->futures); i++)
        Py_SETREF(values, PySequence_InPlaceConcat(values, future_at(result, i)->value));
    if (!values)
        return NULL;
    CUMP_LOCK_OBJECT(result);
    if (!result->values)
        CUMP_STORE(result->values, Py_NewRef(values));
    CUMP_UNLOCK_OBJECT();
    Py_DECREF(values);
    return Py_NewRef(result->values);
}

static int run_callback(struct result *result)
{
    PyObject *error = NULL;
    if (find_error(result, &error) < 0)
        return -1;
    PyObject *callback = error ? result->error_callback : result->callback;
    if (!callback)
        return 0;
    PyObject *argument = error ? Py_NewRef(error) : find_value(result);
    int status = argument ? cump_py_discard(PyObject_CallOneArg(callback, argument)) : -1;
    Py_XDECREF(argument);
    return status;
}

static PyObject *call_back(PyObject *self, PyObject *unused);

static int call_back_after(struct result *result, Py_ssize_t position)
{
    static PyMethodDef definition = {"call_back", call_back, METH_NOARGS, NULL};
    return cump_future_when_done(future_at(result, position),
                                 PyCFunction_New(&definition, (PyObject *)result));
}

static PyObject *call_back(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct result *result = (struct result *)self;
    Py_ssize_t position = await_futures(result, 0);
    if (position < PyTuple_GET_SIZE(result->futures))
        return position < 0 || call_back_after(result, position) < 0 ? NULL : Py_NewRef(Py_None);
    if (run_callback(result) < 0 && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyObject *error = cump_py_take_error();
        cump_py_discard(PyObject_CallOneArg(result->base.state->print_exception, error));
        Py_DECREF(error);
    }
    cump_condition_notify(&result->called_back);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int set_up(struct result *result, PyObject *args)
{
    PyObject *futures = NULL;
    PyObject *callbacks[2];
    int is_map = 0;
    if (!PyArg_ParseTuple(args, "OpOO", &futures, &is_map, &callbacks[0], &callbacks[1]))
        return -1;
    result->is_map = is_map;
    result->callback = PyObject_IsTrue(callbacks[0]) > 0 ? Py_NewRef(callbacks[0]) : NULL;
    result->error_callback =
        !PyErr_Occurred() && PyObject_IsTrue(callbacks[1]) > 0 ? Py_NewRef(callbacks[1]) : NULL;
    result->futures = PyErr_Occurred() ? NULL : PySequence_Tuple(futures);
    if (!result->futures || !has_callbacks(result))
        return result->futures ? 0 : -1;
    if (PyTuple_GET_SIZE(result->futures) == 0)
        return cump_py_discard(call_back((PyObject *)result, NULL));
    return call_back_after(result, 0); /* never on this thread, which may hold a lock that it takes */
}

static PyObject *new_result(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    struct result *result = cump_py_base_new(type, offsetof(struct result, finished));
    if (result && set_up(result, args) < 0)
        Py_CLEAR(result);
    return (PyObject *)result;
}

static PyObject *ready(PyObject *self, PyObject *unused)
{
    (void)unused;
    int is_ready = await_ready((struct result *)self, 0);
    return is_ready < 0 ? NULL : PyBool_FromLong(is_ready);
}

static PyObject *successful(PyObject *self, PyObject *unused)
{
    (void)unused;
    PyObject *error = NULL;
    int is_ready = await_ready((struct result *)self, 0);
    if (is_ready == 0)
        return PyErr_Format(PyExc_ValueError, "%R not ready", self);
    return is_ready < 0 || find_error((struct result *)self, &error) < 0 ? NULL : PyBool_FromLong(!error);
}

static PyObject *wait_method(PyObject *self, PyObject *args, PyObject *keywords)
{
    int64_t deadline = 0;
    if (cump_py_read_deadline(args, keywords, &deadline) < 0 ||
        await_ready((struct result *)self, deadline) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *get(PyObject *self, PyObject *args, PyObject *keywords)
{
    struct result *result = (struct result *)self;
    PyObject *error = NULL;
    int64_t deadline = 0;
    int is_ready = cump_py_read_deadline(args, keywords, &deadline) < 0 ? -1 : await_ready(result, deadline);
    if (is_ready == 0)
        PyErr_SetNone(result->base.state->PoolTimeout);
    if (is_ready <= 0 || find_error(result, &error) < 0)
        return NULL;
    return error ? cump_py_raise(Py_NewRef(error)) : find_value(result);
}

/* Programs read it from the standard library's, to show progress. */
static PyObject *get_number_left(PyObject *self, void *closure)
{
    (void)closure;
    struct result *result = (struct result *)self;
    Py_ssize_t left = 0;
    for (Py_ssize_t i = CUMP_LOAD(result->finished); i < PyTuple_GET_SIZE(result->futures); i++) {
        int state = cump_future_await(future_at(result, i), 0);
        if (state < 0)
            return NULL;
        left += state <= CUMP_TASK_RUNNING;
    }
    return PyLong_FromSsize_t(left);
}

static PyMethodDef methods[] = {
    {"ready", ready, METH_NOARGS, "ready($self, /)\n--\n\n"},
    {"successful", successful, METH_NOARGS, "successful($self, /)\n--\n\n"},
    {"wait", CUMP_KEYWORDS(wait_method), "wait($self, /, timeout=None)\n--\n\n"},
    {"get", CUMP_KEYWORDS(get), "get($self, /, timeout=None)\n--\n\n"},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyGetSetDef properties[] = {{.name = "_number_left", .get = get_number_left}, {0}};

static PyType_Slot slots[] = {
    CUMP_BASE_SLOTS, {Py_tp_new, new_result}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {0},
};

PyType_Spec cump_result_spec = {
    .name = "cump._core.Result",
    .basicsize = sizeof(struct result),
    .flags = CUMP_BASE_FLAGS,
    .slots = slots,
};
