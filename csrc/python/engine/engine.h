/* The engine as Python sees it: its handles, and the callers, futures and results that are built on them.
 *
 * A signal's handler runs only where these wait or call Python, and each leaves its object whole there. */
#ifndef CUMP_PY_ENGINE_H
#define CUMP_PY_ENGINE_H

#include "pool/pool.h"
#include "python/module.h"

extern PyType_Spec cump_pool_spec, cump_mailbox_spec, cump_worker_spec, cump_task_spec, cump_supervisor_spec,
    cump_caller_spec, cump_future_spec, cump_result_spec, cump_feed_spec, cump_runner_spec;
extern PyMethodDef cump_pool_functions[], cump_future_functions[];

/* handles.c. Those that return an int return -1 with an exception. */

/* A task's state, which is an unfinished one if the deadline passes. */
int cump_py_task_await(PyObject *task, int64_t deadline);

/* A worker's next task of `method`, or of any if that is 0. None if the deadline passes. */
PyObject *cump_py_task_take(PyObject *worker, uint32_t method, int64_t deadline);

int cump_py_command(PyObject *handle, enum cump_pool_command command);
int cump_py_pool_flags(PyObject *handle);
PyObject *cump_py_mailbox_new(PyObject *pool, enum cump_mailbox_use use);

/* See cump_pool_read. */
int cump_py_pool_read(PyObject *handle, struct cump_pool *pool, uint32_t *methods, size_t most);

/* A command that can follow an exception, which stays set, and that the domain's end makes needless. */
int cump_py_command_to_tidy(PyObject *handle, enum cump_pool_command command);

/* base.c: what the objects below begin with. Their references come next, up to the first other field. */
struct cump_py_base {
    PyObject_HEAD
    struct cump_state *state;
    size_t references;
};

void *cump_py_base_new(PyTypeObject *type, size_t first_other_field);
int cump_py_base_traverse(PyObject *self, visitproc visit, void *arg);
int cump_py_base_clear(PyObject *self);
void cump_py_base_dealloc(PyObject *self);

#define CUMP_BASE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE)
#define CUMP_BASE_SLOTS                                                         \
    {Py_tp_traverse, cump_py_base_traverse}, {Py_tp_clear, cump_py_base_clear}, \
    {                                                                           \
        Py_tp_dealloc, cump_py_base_dealloc                                     \
    }
#define CUMP_KEYWORDS(function) (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS

/* Drops the result of a call. Returns 0, or -1 if that has failed. */
int cump_py_discard(PyObject *result);

/* Raises an exception object, unless it is NULL because another is set. Takes it, and returns NULL. */
PyObject *cump_py_raise(PyObject *error);

/* Clears and returns the exception that is set. One that no future may hide, being a signal handler's or no
 * Exception, stays set. */
PyObject *cump_py_take_failure(struct cump_state *state);

/* handle.method(*arguments), and again with room made if it runs out of memory. Takes `arguments`. */
PyObject *cump_py_with_room(PyObject *handle, PyObject *method, PyObject *arguments);

/* Converts None or seconds, for PyArg_ParseTuple. */
int cump_py_to_deadline(PyObject *timeout, void *deadline);

/* Reads a method's only argument, `timeout=None`. */
int cump_py_read_deadline(PyObject *args, PyObject *keywords, int64_t *deadline);

/* Sleeps for at most CUMP_RECHECK on a condition of this process. Fails if a signal's handler raises. */
int cump_py_sleep(struct cump_condition *condition, uint32_t seen, int64_t deadline);

/* future.c: a task's outcome, which stays unopened in the ledger until somebody asks for it. */
struct cump_py_future {
    struct cump_py_base base;
    PyObject *task;          /* NULL once the outcome stands; under the object's lock */
    PyObject *value, *error; /* one of them is that outcome */
    PyObject *name, *notifier;
    PyObject *opening; /* a reentrant lock */
    uint64_t order;    /* among its pool's tasks, by when they finished */
    int end;           /* the task's final state, once that is known */
    pid_t owner;
    bool is_input; /* of a call, which may still be on its way to the ledger */
};

/* These two take their last argument, which may be NULL with an exception. */
PyObject *cump_future_new(PyTypeObject *type, PyObject *name, PyObject *notifier, PyObject *task);
PyObject *cump_future_new_failed(PyTypeObject *type, PyObject *name, PyObject *notifier, PyObject *error);

/* As cump_py_task_await. The end of the domain is an outcome like another. */
int cump_future_await(struct cump_py_future *future, int64_t deadline);

/* Makes `value` or `error` stand. Fails if the deadline passes or the task was cancelled. */
int cump_future_open(struct cump_py_future *future, int64_t deadline);

/* Calls `function` on the pool's thread for callbacks, even if the task is done already. Takes it. */
int cump_future_when_done(struct cump_py_future *future, PyObject *function);

/* Waits for a task, and returns its value or raises its error. */
PyObject *cump_py_result_of(PyObject *task, PyObject *name, PyObject *device);

/* caller.c: one process's way of sending tasks to a pool. */
struct cump_py_caller {
    struct cump_py_base base;
    PyObject *pool, *mailboxes, *on_host, *notifier, *future_type, *pickler, *share, *refusal;
    PyObject *method_names; /* dict: each one's number, counting from 1, for naming the futures at an exit */
    PyObject *own;          /* its mailbox */
    PyObject *unordered;    /* one in which no task waits for a future; under the object's lock */
    uint64_t inputs_seen;   /* the state's inputs_sent when that was made */
    int device;             /* for a task that any worker may take */
    pid_t pid;
    char keeps_order; /* whether a call that waits for a future holds up later ones */
    char is_joining;
};

/* Where a task goes. */
struct cump_route {
    unsigned method, flags;
    PyObject *index, *feeder, *stream; /* each is optional */
};

/* Makes a future. It raises only if the pool takes no task; any other error is the future's. */
PyObject *cump_caller_submit(struct cump_py_caller *caller, PyObject *name, PyObject *call,
                             struct cump_route route);

/* A mailbox that keeps a closed pool open until it is told to stop feeding. */
PyObject *cump_caller_new_feeder(struct cump_py_caller *caller);

/* What errors call a task of this function. */
PyObject *cump_py_task_name(struct cump_state *state, PyObject *function);

#endif
