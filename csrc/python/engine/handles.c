/* The handles of the engine: Pool, Mailbox, Worker and Task. */
#include "engine.h"

#define MOST_NAMES 100

static PyObject *handle_or_raise(struct cump_state *state, int status, struct cump_lease *lease)
{
    return status < 0 ? cump_raise(state, status, NULL) : cump_py_handle_new(state, lease);
}

/* A limit of 0 is none. */
static PyObject *new_pool(PyObject *module, PyObject *args, PyObject *keywords)
{
    static char *names[] = {
        "size", "label", "retries", "max_pending", "timeout", "retries_overruns", "outlasts_failed_starts",
        NULL};
    struct cump_call call = CUMP_CALL_FOREVER;
    struct cump_pool_options options = {0};
    struct cump_lease *lease = NULL;
    unsigned long long max_pending = 0;
    double seconds = 0;
    const char *label = NULL;
    int retries_overruns = 0;
    int outlasts_failed_starts = 0;
    int status;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "IyIKdpp", names, &options.size, &label,
                                     &options.retries, &max_pending, &seconds, &retries_overruns,
                                     &outlasts_failed_starts))
        return NULL;
    options.max_pending = max_pending;
    options.timeout = seconds > 0 ? (int64_t)CUMP_MAX(CUMP_MIN(seconds, 1e9) * CUMP_SECOND, 1) : 0;
    options.retries_overruns = retries_overruns;
    options.outlasts_failed_starts = outlasts_failed_starts;
    (void)snprintf(options.label, sizeof options.label, "%s", label);
    CUMP_RUN(&call, status, cump_pool_new(&options, &lease, &call.wait));
    return handle_or_raise(PyModule_GetState(module), status, lease);
}

static PyObject *text_of(const char *name)
{
    return PyUnicode_DecodeUTF8(name, (Py_ssize_t)strlen(name), "ignore");
}

static PyObject *describe_worker(const struct cump_worker_report *worker)
{
    const char *state = worker->running ? "busy" : "idle";
    if (worker->flags & CUMP_WORKER_RETIRING || !(worker->flags & CUMP_WORKER_READY))
        state = worker->flags & CUMP_WORKER_RETIRING ? "retiring" : "starting";
    return Py_BuildValue("{sKsIsisssIsNsd}", "pool", worker->pool, "index", worker->index, "pid", worker->pid,
                         "state", state, "running", worker->running, "task",
                         worker->running ? text_of(worker->task) : Py_NewRef(Py_None), "seconds",
                         (double)worker->span / CUMP_SECOND);
}

static PyObject *report_workers(PyObject *module, PyObject *unused)
{
    (void)unused;
    struct cump_call call = {.wait.deadline = CUMP_FOREVER, .skips_chores = true};
    struct cump_worker_report *workers = NULL;
    int count;
    CUMP_RUN(&call, count, cump_workers_report(&workers, &call.wait));
    PyObject *rows = count < 0 ? cump_raise(PyModule_GetState(module), count, NULL) : PyList_New(count);
    for (int i = 0; rows && workers && i < count; i++) {
        PyList_SET_ITEM(rows, i, describe_worker(&workers[i]));
        if (!PyList_GET_ITEM(rows, i))
            Py_CLEAR(rows);
    }
    free(workers);
    return rows;
}

PyMethodDef cump_pool_functions[] = {
    {"new_pool", CUMP_KEYWORDS(new_pool), NULL}, {"report_workers", report_workers, METH_NOARGS, NULL}, {0}};

static PyObject *command(PyObject *self, PyObject *argument)
{
    struct cump_state *state = cump_state_of(self);
    struct cump_call call = CUMP_CALL_FOREVER;
    long which = PyLong_AsLong(argument);
    struct cump_lease *lease = PyErr_Occurred() ? NULL : cump_py_lease(state, self);
    int status;
    if (!lease)
        return NULL;
    CUMP_RUN(&call, status, cump_pool_command(lease, (enum cump_pool_command)which, &call.wait));
    return cump_none_or_raise(state, status);
}

/* Ends a pool or buries a worker, with a message that says why. */
static PyObject *end_with(PyObject *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"reason", "policy", "has_failed", NULL};
    struct cump_state *state = cump_state_of(self);
    struct cump_call call = CUMP_CALL_FOREVER;
    struct cump_py_packing packing = {.share = Py_None, .device = Py_None};
    PyObject *reason = NULL;
    int has_failed = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO|p", names, &reason, &packing.policy, &has_failed))
        return NULL;
    struct cump_addressee addressee = {.lease = cump_py_lease(state, self), .how = (uint32_t)has_failed};
    struct cump_outgoing address = {.attach = cump_pool_attach, .context = &addressee, .must_land = true};
    if (!addressee.lease || cump_py_send(state, reason, packing, &address, &call) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *open_message(PyObject *self, PyObject *device)
{
    return cump_py_open(self, device, cump_pool_open);
}

static int open_as_one_of_many(struct cump_lease *lease, struct cump_receipt *receipt, struct cump_wait *wait)
{
    int status = cump_pool_open(lease, receipt, wait);
    receipt->has_other_readers = true;
    return status;
}

/* Leaves the reply as it is, for a reader that the ledger may not know of yet. */
static PyObject *open_copy(PyObject *self, PyObject *device)
{
    return cump_py_open(self, device, open_as_one_of_many);
}

static PyObject *open_call(PyObject *self, PyObject *device)
{
    return cump_py_open(self, device, cump_task_open_call);
}

static PyObject *await_milestone(PyObject *self, PyObject *args)
{
    struct cump_state *state = cump_state_of(self);
    struct cump_lease *lease = cump_py_lease(state, self);
    struct cump_call call;
    PyObject *timeout = NULL;
    int milestone = 0;
    int status;
    if (!lease || !PyArg_ParseTuple(args, "iO", &milestone, &timeout) ||
        cump_call_prepare(&call, timeout) < 0)
        return NULL;
    CUMP_RUN(&call, status, cump_pool_await(lease, (enum cump_milestone)milestone, &call.wait));
    return cump_py_false_if_timed_out(state, status);
}

static PyObject *new_mailbox(PyObject *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"use", "is_private", NULL};
    struct cump_state *state = cump_state_of(self);
    struct cump_call call = CUMP_CALL_FOREVER;
    struct cump_lease *lease = cump_py_lease(state, self);
    struct cump_lease *mailbox = NULL;
    int use = 0;
    int is_private = 0;
    int status;
    if (!lease || !PyArg_ParseTupleAndKeywords(args, keywords, "i|p", names, &use, &is_private))
        return NULL;
    CUMP_RUN(&call, status, cump_mailbox_new(lease, (enum cump_mailbox_use)use, &mailbox, &call.wait));
    if (mailbox)
        mailbox->is_private = is_private;
    return handle_or_raise(state, status, mailbox);
}

/* As cump_pool_read, but -1 with an exception. */
static int read_pool(PyObject *self, struct cump_pool *pool, char (*names)[CUMP_TASK_NAME_BYTES], size_t most)
{
    struct cump_state *state = cump_state_of(self);
    struct cump_lease *lease = cump_py_lease(state, self);
    struct cump_call call = CUMP_CALL_FOREVER;
    int count;
    if (!lease)
        return -1;
    CUMP_RUN(&call, count, cump_pool_read(lease, pool, names, most, &call.wait));
    if (count < 0)
        cump_raise(state, count, NULL);
    return CUMP_MAX(count, -1);
}

static PyObject *has_flag(PyObject *self, void *mask)
{
    struct cump_pool pool = {0};
    return read_pool(self, &pool, NULL, 0) < 0 ? NULL : PyBool_FromLong(pool.flags & (long)mask);
}

static PyObject *is_idle(PyObject *self, void *closure)
{
    (void)closure;
    struct cump_pool pool = {0};
    return read_pool(self, &pool, NULL, 0) < 0 ? NULL : PyBool_FromLong(!pool.unfinished && !pool.feeders);
}

static PyObject *list_unfinished(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct cump_pool pool = {0};
    char names[MOST_NAMES][CUMP_TASK_NAME_BYTES] = {0};
    int count = read_pool(self, &pool, names, MOST_NAMES);
    PyObject *list = count < 0 ? NULL : PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyList_SET_ITEM(list, i, text_of(names[i]));
        if (!PyList_GET_ITEM(list, i))
            Py_CLEAR(list);
    }
    return list ? Py_BuildValue("(KN)", pool.unfinished_futures, list) : NULL;
}

static PyObject *open_stream(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct cump_state *state = cump_state_of(self);
    struct cump_lease *task = cump_py_lease(state, self);
    struct cump_call call = CUMP_CALL_FOREVER;
    struct cump_lease *stream = NULL;
    int status;
    if (!task)
        return NULL;
    CUMP_RUN(&call, status, cump_task_open_stream(task, &stream, &call.wait));
    return handle_or_raise(state, status, stream);
}

/* NULL, with an exception, for a handle that a fork has left behind. */
static const char *record_of(PyObject *self)
{
    struct cump_lease *lease = cump_py_lease(cump_state_of(self), self);
    return lease ? (const char *)cump_record_at(cump_lease_ref(lease)) : NULL;
}

static PyObject *get_word(PyObject *self, void *offset)
{
    const char *record = record_of(self);
    return record ? PyLong_FromUnsignedLong(CUMP_LOAD(*(const uint32_t *)(record + (size_t)offset))) : NULL;
}

static PyObject *get_serial(PyObject *self, void *closure)
{
    (void)closure;
    const struct cump_task *task = (const struct cump_task *)record_of(self);
    return task ? PyLong_FromUnsignedLongLong(CUMP_LOAD(task->serial)) : NULL;
}

static PyObject *get_age(PyObject *self, void *closure)
{
    (void)closure;
    const struct cump_task *task = (const struct cump_task *)record_of(self);
    return task ? PyFloat_FromDouble((double)(cump_now() - CUMP_LOAD(task->came_at)) / CUMP_SECOND) : NULL;
}

static PyObject *get_ruin(PyObject *self, void *closure)
{
    (void)closure;
    const struct cump_worker *worker = (const struct cump_worker *)record_of(self);
    return worker ? text_of(worker->ruin) : NULL;
}

static PyObject *is_busy(PyObject *self, void *closure)
{
    (void)closure;
    const struct cump_worker *worker = (const struct cump_worker *)record_of(self);
    return worker ? PyBool_FromLong(CUMP_LOAD(worker->running.first)) : NULL;
}

static PyObject *is_abandoned(PyObject *self, void *closure)
{
    (void)closure;
    const struct cump_worker *worker = (const struct cump_worker *)record_of(self);
    return worker ? PyBool_FromLong(CUMP_LOAD(CUMP_POOL_AT(worker->pool)->flags) & CUMP_POOL_ABANDONED)
                  : NULL;
}

static PyObject *exit_ruined(PyObject *self, PyObject *unused)
{
    (void)unused;
    cump_worker_exit_ruined(cump_lease_ref(((struct cump_py_handle *)self)->lease));
}

#define WORD(name, record, field) {(name), get_word, NULL, NULL, (void *)offsetof(struct record, field)}
#define FLAG(name, mask) {(name), has_flag, NULL, NULL, (void *)(mask)}
#define ID {.name = "id", .get = cump_py_lease_id}
#define COMMON_METHODS                                     \
    {"command", command, METH_O, NULL},                    \
    {                                                      \
        "issue_ticket", cump_py_issue_ticket, METH_O, NULL \
    }

#define HANDLE_TYPE(kind, title)                                                                       \
    static PyType_Slot kind##_slots[] = {{Py_tp_dealloc, cump_py_handle_dealloc},                      \
                                         {Py_tp_methods, kind##_methods},                              \
                                         {Py_tp_getset, kind##_properties},                            \
                                         {Py_tp_members, cump_handle_members},                         \
                                         {0}};                                                         \
    PyType_Spec cump_##kind##_spec = {.name = "cump._core." title,                                     \
                                      .basicsize = sizeof(struct cump_py_handle),                      \
                                      .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, \
                                      .slots = kind##_slots}

static PyMethodDef pool_methods[] = {COMMON_METHODS,
                                     {"end", CUMP_KEYWORDS(end_with), NULL},
                                     {"open", open_message, METH_O, NULL},
                                     {"wait", await_milestone, METH_VARARGS, NULL},
                                     {"new_mailbox", CUMP_KEYWORDS(new_mailbox), NULL},
                                     {"list_unfinished", list_unfinished, METH_NOARGS, NULL},
                                     {0}};
static PyGetSetDef pool_properties[] = {ID,
                                        FLAG("is_closed", CUMP_POOL_CLOSED | CUMP_POOL_ENDED),
                                        FLAG("is_abandoned", CUMP_POOL_ABANDONED),
                                        FLAG("has_ended", CUMP_POOL_ENDED),
                                        FLAG("has_failed", CUMP_POOL_FAILED),
                                        {.name = "is_idle", .get = is_idle},
                                        {0}};
HANDLE_TYPE(pool, "Pool");

static PyMethodDef mailbox_methods[] = {COMMON_METHODS,
                                        {"submit", CUMP_FAST(cump_py_submit), NULL},
                                        {"wait", await_milestone, METH_VARARGS, NULL},
                                        {0}};
static PyGetSetDef mailbox_properties[] = {ID, WORD("version", cump_mailbox, version), {0}};
HANDLE_TYPE(mailbox, "Mailbox");

static PyMethodDef worker_methods[] = {COMMON_METHODS,
                                       {"take", CUMP_FAST(cump_py_take), NULL},
                                       {"put_item", CUMP_KEYWORDS(cump_py_put_item), NULL},
                                       {"bury", CUMP_KEYWORDS(end_with), NULL},
                                       {"exit_ruined", exit_ruined, METH_NOARGS, NULL},
                                       {0}};
static PyGetSetDef worker_properties[] = {ID,
                                          WORD("flags", cump_worker, flags),
                                          WORD("unlanded", cump_worker, unlanded),
                                          {.name = "ruin", .get = get_ruin},
                                          {.name = "is_busy", .get = is_busy},
                                          {.name = "is_abandoned", .get = is_abandoned},
                                          {0}};
HANDLE_TYPE(worker, "Worker");

static PyMethodDef task_methods[] = {COMMON_METHODS,
                                     {"reply", CUMP_FAST(cump_py_reply), NULL},
                                     {"open", open_message, METH_O, NULL},
                                     {"open_copy", open_copy, METH_O, NULL},
                                     {"open_call", open_call, METH_O, NULL},
                                     {"open_stream", open_stream, METH_NOARGS, NULL},
                                     {"wait", cump_py_await_task, METH_O, NULL},
                                     {0}};
static PyGetSetDef task_properties[] = {ID,
                                        WORD("method", cump_task, method),
                                        WORD("flags", cump_task, flags),
                                        {.name = "serial", .get = get_serial},
                                        {.name = "age", .get = get_age},
                                        {0}};
HANDLE_TYPE(task, "Task");
