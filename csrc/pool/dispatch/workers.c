/* Workers, from their start to their burial, and the tasks that they take. */
#include "moves.h"

#define IN_POOL offsetof(struct cump_worker, in_pool)

#define LOOK_AHEAD 1024 /* tasks that a worker passes over, to find one that it can start */
#define MOST_HELD_UP 64 /* and those among them that hold up their callers' later ones */

static void add_flags(struct cump_worker *worker, uint32_t added, uint32_t removed)
{
    CUMP_SET(worker->flags, (worker->flags | added) & ~removed);
}

/* The ready workers that count are those that have their mailbox. */
static void give_up_mailbox(cump_ref worker)
{
    const struct cump_worker *record = CUMP_WORKER_AT(worker);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    if (CUMP_MAILBOX_AT(record->mailbox)->worker != worker)
        return;
    CUMP_SET(CUMP_MAILBOX_AT(record->mailbox)->worker, 0);
    CUMP_SET(pool->ready_workers, pool->ready_workers - !!(record->flags & CUMP_WORKER_READY));
    cump_worker_wake(worker);
    cump_pool_offer_task(record->pool);
}

void cump_worker_retire(cump_ref worker)
{
    add_flags(CUMP_WORKER_AT(worker), CUMP_WORKER_RETIRING, 0);
    give_up_mailbox(worker);
}

static void take_mailbox(cump_ref worker)
{
    struct cump_mailbox *mailbox = CUMP_MAILBOX_AT(CUMP_WORKER_AT(worker)->mailbox);
    if (mailbox->worker)
        cump_worker_retire(mailbox->worker);
    CUMP_SET(mailbox->worker, worker);
    cump_worker_wake(worker);
}

int cump_worker_create(cump_ref mailbox, bool is_successor, cump_ref *hold)
{
    int status = cump_object_create(CUMP_WORKER, cump_self, hold);
    if (status < 0)
        return status;
    cump_ref worker = CUMP_HOLD_AT(*hold)->target;
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    record->flags = is_successor ? CUMP_WORKER_SUCCESSOR : 0;
    cump_object_link(&record->pool, CUMP_MAILBOX_AT(mailbox)->pool);
    cump_object_link(&record->mailbox, mailbox);
    cump_list_append(&CUMP_POOL_AT(record->pool)->workers, worker, IN_POOL);
    if (!is_successor)
        take_mailbox(worker);
    cump_hold_change_flags(*hold, CUMP_HOLD_MAIN, 0);
    return CUMP_OK;
}

void cump_worker_become_ready(cump_ref worker)
{
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    struct cump_mailbox *mailbox = CUMP_MAILBOX_AT(record->mailbox);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    if (record->flags & (CUMP_WORKER_READY | CUMP_WORKER_BURIED))
        return;
    if (record->flags & CUMP_WORKER_SUCCESSOR) {
        take_mailbox(worker);
        CUMP_SET(mailbox->version, mailbox->version + 1);
        CUMP_SET(mailbox->wants_successor, CUMP_NO_SUCCESSOR);
    }
    add_flags(record, CUMP_WORKER_READY, CUMP_WORKER_SUCCESSOR);
    CUMP_SET(mailbox->has_been_ready, true);
    CUMP_SET(pool->ready_workers, pool->ready_workers + (mailbox->worker == worker));
    cump_ledger_notify(&pool->condition, CUMP_EVERYONE);
}

bool cump_worker_is_dismissed(const struct cump_worker *worker)
{
    return worker->flags & (CUMP_WORKER_RETIRING | CUMP_WORKER_BURIED) ||
           cump_pool_is_done(CUMP_POOL_AT(worker->pool));
}

static bool contains(const cump_ref *refs, size_t count, cump_ref ref)
{
    for (size_t i = 0; i < count; i++)
        if (refs[i] == ref)
            return true;
    return false;
}

static bool has_free_worker(const struct cump_pool *pool)
{
    for (cump_ref worker = pool->workers.first; worker; worker = CUMP_WORKER_AT(worker)->in_pool.next) {
        const struct cump_worker *record = CUMP_WORKER_AT(worker);
        uint32_t standing =
            record->flags & (CUMP_WORKER_READY | CUMP_WORKER_RETIRING | CUMP_WORKER_CONDEMNED);
        if (standing == CUMP_WORKER_READY && !record->running.first)
            return true;
    }
    return false;
}

/* Goes through its own tasks and the shared ones as they came. One that it passes over holds up the same
 * caller's later ones, unless it is for another method's batch. While its GPU is at work on earlier tasks, it
 * leaves the shared ones to a free worker.
 */
cump_ref cump_worker_find_task(cump_ref worker, uint32_t method, bool *is_pending)
{
    const struct cump_worker *record = CUMP_WORKER_AT(worker);
    cump_ref own = CUMP_MAILBOX_AT(record->mailbox)->waiting.first;
    cump_ref shared = CUMP_POOL_AT(record->pool)->waiting.first;
    cump_ref passed[MOST_HELD_UP];
    size_t held_up = 0;
    *is_pending =
        shared && !method && CUMP_LOAD(record->unlanded) && has_free_worker(CUMP_POOL_AT(record->pool));
    shared = *is_pending ? 0 : shared;
    if (record->flags & CUMP_WORKER_CONDEMNED || CUMP_MAILBOX_AT(record->mailbox)->worker != worker)
        return 0;
    for (size_t count = 0; count < LOOK_AHEAD && held_up < MOST_HELD_UP && (own || shared); count++) {
        bool is_own = own && (!shared || CUMP_TASK_AT(own)->serial < CUMP_TASK_AT(shared)->serial);
        cump_ref *next = is_own ? &own : &shared;
        const struct cump_task *task = CUMP_TASK_AT(*next);
        const struct cump_message *call = CUMP_MESSAGE_AT(task->call);
        bool is_wanted = !method || task->method == method;
        if (is_wanted && !contains(passed, held_up, task->caller)) {
            if (cump_signal_has_landed(&call->signal, call->sender))
                return *next;
            *is_pending = true;
        }
        if (is_wanted || !(task->flags & CUMP_TASK_BATCHED))
            passed[held_up++] = task->caller;
        *next = task->in_line.next;
    }
    return 0;
}

void cump_worker_start_task(cump_ref worker, cump_ref task)
{
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    struct cump_task *started = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    cump_task_leave_line(task);
    CUMP_SET(started->state, CUMP_TASK_RUNNING);
    CUMP_SET(started->worker, worker);
    int64_t now = cump_worker_hear(worker);
    cump_times_add(&pool->waiting_times, now - started->came_at);
    CUMP_SET(started->taken_at, now);
    if (pool->options.timeout)
        CUMP_SET(started->started_at, now);
    cump_list_append(&record->running, task, CUMP_IN_LINE);
    CUMP_SET(pool->running, pool->running + 1);
    CUMP_SET(pool->started, pool->started + 1);
    cump_worker_wait(worker, 0);
    cump_watches_stir(worker); /* a watch that is not ready puts it back among the waiters */
    if (!(record->flags & CUMP_WORKER_HAS_RUN))
        add_flags(record, CUMP_WORKER_HAS_RUN, 0);
    cump_pool_offer_task(record->pool);
}

void cump_worker_bury(cump_ref worker, cump_ref report)
{
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    struct cump_mailbox *mailbox = CUMP_MAILBOX_AT(record->mailbox);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    if (record->flags & CUMP_WORKER_BURIED)
        return;
    add_flags(record, CUMP_WORKER_BURIED, 0);
    cump_object_link(&record->report, report);
    give_up_mailbox(worker);
    cump_worker_wait(worker, 0);
    cump_list_remove(&pool->workers, worker, IN_POOL);
    if (record->flags & CUMP_WORKER_SUCCESSOR) {
        CUMP_SET(mailbox->wants_successor, CUMP_NO_SUCCESSOR);
        cump_ledger_notify(&pool->condition, CUMP_EVERYONE);
    }
    cump_object_schedule(worker);
}

/* Nobody wants a task that was called off, and a stream cannot begin again once it has given something. */
static bool may_be_retried(const struct cump_task *task)
{
    uint32_t overrun = CUMP_POOL_AT(task->pool)->options.retries_overruns ? 0 : CUMP_TASK_OVERRUN;
    return task->retries_left > 0 && !(task->flags & (CUMP_TASK_CALLED_OFF | overrun)) &&
           (!task->stream || CUMP_QUEUE_AT(task->stream)->puts == 0);
}

static void step_worker(cump_ref worker)
{
    const struct cump_worker *record = CUMP_WORKER_AT(worker);
    for (; record->flags & CUMP_WORKER_BURIED && record->running.last; cump_ledger_commit()) {
        cump_ref task = record->running.last;
        struct cump_task *orphan = CUMP_TASK_AT(task);
        if (may_be_retried(orphan)) {
            CUMP_SET(orphan->retries_left, orphan->retries_left - 1);
            CUMP_SET(orphan->flags, orphan->flags & ~(uint32_t)CUMP_TASK_OVERRUN);
            cump_task_leave_line(task);
            cump_task_enqueue(task);
        } else {
            CUMP_SET(orphan->blamed, record->pid);
            cump_task_finish(task, orphan->flags & CUMP_TASK_OVERRUN ? CUMP_TASK_TIMED_OUT : CUMP_TASK_DIED,
                             record->report);
        }
    }
    cump_watches_review(worker);
}

static enum cump_readiness probe_worker(cump_ref worker, struct cump_watch *watch)
{
    (void)watch;
    bool is_pending = false;
    if (cump_worker_is_dismissed(CUMP_WORKER_AT(worker)) || cump_worker_find_task(worker, 0, &is_pending))
        return CUMP_READY;
    const struct cump_worker *record = CUMP_WORKER_AT(worker);
    bool is_free = !record->running.first && !(record->flags & CUMP_WORKER_CONDEMNED) &&
                   CUMP_MAILBOX_AT(record->mailbox)->worker == worker;
    cump_worker_wait(worker, is_free ? CUMP_WORKER_IDLE : CUMP_WORKER_CHOOSY);
    return is_pending ? CUMP_PENDING : CUMP_NOT_READY;
}

/* The owner's hold. A worker is buried before it can be freed, so that none of its tasks is left running. If
 * the owner has died, its pool ends first: that is what happened to those tasks. */
static void drop_worker(const struct cump_hold *hold)
{
    if (!(hold->flags & CUMP_HOLD_MAIN))
        return;
    if (hold->owner != cump_self)
        cump_pool_end(CUMP_WORKER_AT(hold->target)->pool, 0, true);
    cump_worker_bury(hold->target, 0);
}

static void dispose_of_worker(cump_ref worker)
{
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    cump_object_link(&record->report, 0);
    cump_object_link(&record->mailbox, 0);
    cump_object_link(&record->pool, 0);
}

const struct cump_rules cump_worker_rules = {
    .drop = drop_worker, .dispose = dispose_of_worker, .step = step_worker, .probe = probe_worker};
