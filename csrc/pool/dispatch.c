#include "dispatch.h"

#include "channel/producers.h"
#include "channel/queue.h"
#include "channel/watch.h"
#include "ledger/list.h"

#define TASK_IN_POOL offsetof(struct cump_task, in_pool)
#define IN_LINE offsetof(struct cump_task, in_line)
#define WORKER_IN_POOL offsetof(struct cump_worker, in_pool)
#define IN_WAITERS offsetof(struct cump_worker, in_waiters)
#define IN_AWAITED offsetof(struct cump_mailbox, in_awaited)

#define LOOK_AHEAD 64 /* tasks that a worker passes over, to find one that it can start */

/* Waking workers */

void cump_worker_wait(cump_ref worker, uint32_t waits_as)
{
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    uint32_t former = record->flags & (CUMP_WORKER_IDLE | CUMP_WORKER_CHOOSY);
    if (former == waits_as)
        return;
    if (former)
        cump_list_remove(former == CUMP_WORKER_IDLE ? &pool->idle : &pool->choosy, worker, IN_WAITERS);
    if (waits_as)
        cump_list_prepend(waits_as == CUMP_WORKER_IDLE ? &pool->idle : &pool->choosy, worker, IN_WAITERS);
    CUMP_SET(record->flags, (record->flags & ~former) | waits_as);
}

static void wake(cump_ref worker)
{
    if (!worker)
        return;
    cump_worker_wait(worker, 0);
    cump_ledger_notify(&CUMP_WORKER_AT(worker)->condition, CUMP_EVERYONE);
    cump_watches_stir(worker);
}

static void wake_all(const struct cump_list *waiters)
{
    while (waiters->first) {
        wake(waiters->first);
        cump_ledger_commit();
    }
}

/* For each task that comes, and again whenever the worker that was woken for one may not take it. */
static void offer_shared_task(cump_ref pool)
{
    const struct cump_pool *record = CUMP_POOL_AT(pool);
    if (!record->waiting.first)
        return;
    wake(record->idle.first);
    if (record->choosy.first)
        cump_object_schedule(pool);
}

/* Tasks */

static struct cump_list *line_of(const struct cump_task *task)
{
    if (task->state == CUMP_TASK_HELD)
        return &CUMP_MAILBOX_AT(task->caller)->waiting;
    if (task->state == CUMP_TASK_RUNNING)
        return &CUMP_WORKER_AT(task->worker)->running;
    return task->mailbox ? &CUMP_MAILBOX_AT(task->mailbox)->waiting : &CUMP_POOL_AT(task->pool)->waiting;
}

static void leave_line(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    cump_list_remove(line_of(record), task, IN_LINE);
    if (record->state == CUMP_TASK_RUNNING)
        CUMP_SET(pool->running, pool->running - 1);
    else if (record->state == CUMP_TASK_HELD)
        cump_object_schedule(record->caller);
}

static void offer(const struct cump_task *task)
{
    if (task->mailbox)
        wake(CUMP_MAILBOX_AT(task->mailbox)->worker);
    else
        offer_shared_task(task->pool);
}

/* A task that has waited before goes first. */
static void enqueue(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    CUMP_SET(record->state, CUMP_TASK_WAITING);
    if (record->serial) {
        cump_list_prepend(line_of(record), task, IN_LINE);
    } else {
        CUMP_SET(pool->serial, pool->serial + 1);
        CUMP_SET(record->serial, pool->serial);
        cump_list_append(line_of(record), task, IN_LINE);
    }
    offer(record);
}

static void count_task(const struct cump_task *task, int step)
{
    struct cump_pool *pool = CUMP_POOL_AT(task->pool);
    CUMP_SET(pool->unfinished, pool->unfinished + step);
    if (task->flags & CUMP_TASK_FUTURE) {
        CUMP_SET(pool->unfinished_futures, pool->unfinished_futures + step);
        if (pool->unfinished_futures == 0)
            cump_ledger_notify(&pool->condition, CUMP_EVERYONE);
    }
    if (cump_pool_is_done(pool))
        cump_pool_announce(task->pool);
}

/* The tasks that a call holds are those whose results it needs. */
static cump_ref find_unfinished_input(struct cump_task *task)
{
    for (cump_ref hold = task->next_input; hold; hold = CUMP_HOLD_AT(hold)->record.next) {
        cump_ref input = CUMP_HOLD_AT(hold)->target;
        if (cump_ref_kind(input) == CUMP_TASK && !cump_task_is_finished(CUMP_TASK_AT(input))) {
            CUMP_SET(task->next_input, hold);
            return input;
        }
    }
    return 0;
}

void cump_task_admit(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    struct cump_list *held = &CUMP_MAILBOX_AT(record->caller)->waiting;
    cump_object_retain(task);
    cump_list_append(&CUMP_POOL_AT(record->pool)->tasks, task, TASK_IN_POOL);
    count_task(record, 1);
    record->next_input = cump_object_at(record->call)->first_hold;
    if (!held->first && !find_unfinished_input(record)) {
        enqueue(task);
        return;
    }
    cump_list_append(held, task, IN_LINE);
    cump_object_schedule(record->caller);
}

void cump_task_finish(cump_ref task, enum cump_task_state state, cump_ref reply)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    leave_line(task);
    cump_list_remove(&pool->tasks, task, TASK_IN_POOL);
    CUMP_SET(pool->finished, pool->finished + 1);
    CUMP_SET(record->serial, pool->finished);
    count_task(record, -1);
    CUMP_SET(record->state, state);
    cump_object_link(&record->reply, reply);
    if (record->stream)
        cump_queue_shut_down(record->stream);
    cump_ledger_notify(&record->condition, CUMP_EVERYONE);
    if (record->call || record->object.first_hold || record->dependents.first || record->watches.first)
        cump_object_schedule(task);
    cump_object_link(&record->stream, 0);
    cump_object_link(&record->mailbox, 0);
    cump_object_link(&record->caller, 0);
    cump_object_link(&record->pool, 0);
    cump_object_release(task);
}

void cump_task_cancel(cump_ref task, bool calls_off)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    if (record->state < CUMP_TASK_RUNNING) {
        if (record->state == CUMP_TASK_WAITING)
            offer(record); /* it may have held up its caller's later ones */
        cump_task_finish(task, CUMP_TASK_CANCELLED, 0);
    } else if (record->state == CUMP_TASK_RUNNING && calls_off) {
        CUMP_SET(record->flags, record->flags | CUMP_TASK_CALLED_OFF);
        if (record->stream)
            cump_queue_shut_down(record->stream);
        cump_watches_stir(task);
    }
}

static void stop_awaiting(cump_ref mailbox)
{
    struct cump_mailbox *record = CUMP_MAILBOX_AT(mailbox);
    if (!record->awaited)
        return;
    cump_list_remove(&CUMP_TASK_AT(record->awaited)->dependents, mailbox, IN_AWAITED);
    CUMP_SET(record->awaited, 0);
}

static void blame_for_queues(cump_ref owner, int32_t pid)
{
    CUMP_EACH_HOLD (hold, owner) {
        if (cump_queue_takes_puts(CUMP_HOLD_AT(hold)->target))
            cump_producer_blame(CUMP_HOLD_AT(hold)->target, pid);
        cump_ledger_commit();
    }
}

static void step_task(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    if (cump_task_is_finished(record)) {
        if (record->blamed)
            blame_for_queues(record->call ? record->call : task, record->blamed);
        CUMP_SET(record->blamed, 0);
        cump_object_link(&record->call, 0);
        for (; record->object.first_hold; cump_ledger_commit())
            cump_hold_drop(record->object.first_hold);
        for (; record->dependents.first; cump_ledger_commit()) {
            cump_object_schedule(record->dependents.first);
            stop_awaiting(record->dependents.first);
        }
    }
    cump_watches_review(task);
}

static enum cump_readiness probe_task(cump_ref task, struct cump_watch *watch)
{
    const struct cump_task *record = CUMP_TASK_AT(task);
    bool has_news = watch->flags & CUMP_WATCH_NEWS && record->flags & CUMP_TASK_CALLED_OFF;
    return cump_task_is_finished(record) || has_news ? CUMP_READY : CUMP_NOT_READY;
}

/* A call goes on when its future is dropped, but nobody could read a stream. */
static void drop_task(const struct cump_hold *hold)
{
    if (hold->flags & CUMP_HOLD_MAIN && CUMP_TASK_AT(hold->target)->stream)
        cump_task_cancel(hold->target, true);
}

static void dispose_of_task(cump_ref task)
{
    cump_object_link(&CUMP_TASK_AT(task)->reply, 0);
}

const struct cump_rules cump_task_rules = {
    .drop = drop_task, .dispose = dispose_of_task, .step = step_task, .probe = probe_task};

/* Mailboxes */

static void cancel_calls_of(cump_ref mailbox)
{
    const struct cump_pool *pool = CUMP_POOL_AT(CUMP_MAILBOX_AT(mailbox)->pool);
    for (cump_ref task = pool->tasks.first, next; task; task = next) {
        next = CUMP_TASK_AT(task)->in_pool.next;
        if (CUMP_TASK_AT(task)->caller == mailbox)
            cump_task_cancel(task, true);
        cump_ledger_commit();
    }
}

static void step_mailbox(cump_ref mailbox)
{
    struct cump_mailbox *record = CUMP_MAILBOX_AT(mailbox);
    stop_awaiting(mailbox);
    if (record->is_dead)
        cancel_calls_of(mailbox);
    for (cump_ref task; (task = record->waiting.first); cump_ledger_commit()) {
        cump_ref input = find_unfinished_input(CUMP_TASK_AT(task));
        if (input) {
            CUMP_SET(record->awaited, input);
            cump_list_append(&CUMP_TASK_AT(input)->dependents, mailbox, IN_AWAITED);
            return;
        }
        leave_line(task);
        enqueue(task);
    }
}

void cump_mailbox_stop_feeding(cump_ref mailbox)
{
    struct cump_mailbox *record = CUMP_MAILBOX_AT(mailbox);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    if (!record->is_feeder)
        return;
    CUMP_SET(record->is_feeder, false);
    CUMP_SET(pool->feeders, pool->feeders - 1);
    if (cump_pool_is_done(pool))
        cump_pool_announce(record->pool);
}

static void drop_mailbox(const struct cump_hold *hold)
{
    if (!(hold->flags & CUMP_HOLD_MAIN))
        return;
    cump_mailbox_stop_feeding(hold->target);
    if (CUMP_LOAD(CUMP_MEMBER_AT(hold->owner)->end) == CUMP_END_FAILED) {
        CUMP_SET(CUMP_MAILBOX_AT(hold->target)->is_dead, true);
        cump_object_schedule(hold->target);
    }
}

static void dispose_of_mailbox(cump_ref mailbox)
{
    stop_awaiting(mailbox);
    cump_object_link(&CUMP_MAILBOX_AT(mailbox)->pool, 0);
}

const struct cump_rules cump_mailbox_rules = {
    .drop = drop_mailbox, .dispose = dispose_of_mailbox, .step = step_mailbox};

/* Workers */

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
    wake(worker);
    offer_shared_task(record->pool);
}

static void take_mailbox(cump_ref worker)
{
    struct cump_mailbox *mailbox = CUMP_MAILBOX_AT(CUMP_WORKER_AT(worker)->mailbox);
    if (mailbox->worker) {
        add_flags(CUMP_WORKER_AT(mailbox->worker), CUMP_WORKER_RETIRING, 0);
        give_up_mailbox(mailbox->worker);
    }
    CUMP_SET(mailbox->worker, worker);
    wake(worker);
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
    cump_list_append(&CUMP_POOL_AT(record->pool)->workers, worker, WORKER_IN_POOL);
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
        CUMP_SET(mailbox->wants_successor, false);
    }
    add_flags(record, CUMP_WORKER_READY, CUMP_WORKER_SUCCESSOR);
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

/* Goes through its own tasks and the shared ones as they came. One that it passes over holds up the same
 * caller's later ones. */
cump_ref cump_worker_find_task(cump_ref worker, uint32_t method, bool *is_pending)
{
    const struct cump_worker *record = CUMP_WORKER_AT(worker);
    cump_ref own = CUMP_MAILBOX_AT(record->mailbox)->waiting.first;
    cump_ref shared = CUMP_POOL_AT(record->pool)->waiting.first;
    cump_ref passed[LOOK_AHEAD];
    *is_pending = false;
    if (record->flags & CUMP_WORKER_CONDEMNED || CUMP_MAILBOX_AT(record->mailbox)->worker != worker)
        return 0;
    for (size_t count = 0; count < LOOK_AHEAD && (own || shared); count++) {
        bool is_own = own && (!shared || CUMP_TASK_AT(own)->serial < CUMP_TASK_AT(shared)->serial);
        cump_ref *next = is_own ? &own : &shared;
        const struct cump_task *task = CUMP_TASK_AT(*next);
        const struct cump_message *call = CUMP_MESSAGE_AT(task->call);
        if ((!method || task->method == method) && !contains(passed, count, task->caller)) {
            if (cump_signal_has_landed(&call->signal, call->sender))
                return *next;
            *is_pending = true;
        }
        passed[count] = task->caller;
        *next = task->in_line.next;
    }
    return 0;
}

void cump_worker_start_task(cump_ref worker, cump_ref task)
{
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    struct cump_task *started = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    leave_line(task);
    CUMP_SET(started->state, CUMP_TASK_RUNNING);
    CUMP_SET(started->worker, worker);
    if (pool->options.timeout)
        CUMP_SET(started->started_at, cump_now());
    cump_list_append(&record->running, task, IN_LINE);
    CUMP_SET(pool->running, pool->running + 1);
    CUMP_SET(pool->started, pool->started + 1);
    cump_worker_wait(worker, 0);
    cump_watches_stir(worker); /* a watch that is not ready puts it back among the waiters */
    if (!(record->flags & CUMP_WORKER_HAS_RUN))
        add_flags(record, CUMP_WORKER_HAS_RUN, 0);
    offer_shared_task(record->pool);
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
    cump_list_remove(&pool->workers, worker, WORKER_IN_POOL);
    if (record->flags & CUMP_WORKER_SUCCESSOR) {
        CUMP_SET(mailbox->wants_successor, false);
        cump_ledger_notify(&pool->condition, CUMP_EVERYONE);
    }
    cump_object_schedule(worker);
}

/* Nobody wants a task that was called off, and a stream cannot begin again once it has given something. */
static bool may_be_retried(const struct cump_task *task)
{
    return task->retries_left > 0 && !(task->flags & (CUMP_TASK_CALLED_OFF | CUMP_TASK_OVERRUN)) &&
           (!task->stream || CUMP_QUEUE_AT(task->stream)->puts == 0);
}

static void step_worker(cump_ref worker)
{
    const struct cump_worker *record = CUMP_WORKER_AT(worker);
    for (cump_ref task; record->flags & CUMP_WORKER_BURIED && (task = record->running.last);
         cump_ledger_commit()) {
        struct cump_task *orphan = CUMP_TASK_AT(task);
        if (may_be_retried(orphan)) {
            CUMP_SET(orphan->retries_left, orphan->retries_left - 1);
            leave_line(task);
            enqueue(task);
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
    cump_worker_wait(worker, CUMP_WORKER_CHOOSY);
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

/* Pools */

bool cump_pool_is_done(const struct cump_pool *pool)
{
    return pool->flags & CUMP_POOL_CLOSED && pool->unfinished == 0 && pool->feeders == 0;
}

void cump_pool_announce(cump_ref pool)
{
    cump_ledger_notify(&CUMP_POOL_AT(pool)->condition, CUMP_EVERYONE);
    cump_object_schedule(pool);
}

void cump_pool_end(cump_ref pool, cump_ref failure, bool has_failed)
{
    struct cump_pool *record = CUMP_POOL_AT(pool);
    if (record->flags & CUMP_POOL_ENDED)
        return;
    CUMP_SET(record->flags, record->flags | CUMP_POOL_ENDED | (has_failed ? CUMP_POOL_FAILED : 0));
    cump_object_link(&record->failure, failure);
    cump_pool_announce(pool);
}

static void step_pool(cump_ref pool)
{
    const struct cump_pool *record = CUMP_POOL_AT(pool);
    for (cump_ref task; record->flags & CUMP_POOL_ENDED && (task = record->tasks.first);
         cump_ledger_commit()) {
        struct cump_task *ended = CUMP_TASK_AT(task);
        if (record->flags & CUMP_POOL_FAILED)
            CUMP_SET(ended->blamed, record->owner);
        cump_task_finish(task, CUMP_TASK_ENDED, record->failure);
    }
    if (cump_pool_is_done(record))
        wake_all(&record->idle);
    wake_all(&record->choosy);
    cump_watches_review(pool);
}

static enum cump_readiness probe_pool(cump_ref pool, struct cump_watch *watch)
{
    const struct cump_pool *record = CUMP_POOL_AT(pool);
    bool has_news = watch->flags & CUMP_WATCH_NEWS && record->has_news;
    return record->flags & CUMP_POOL_ENDED || has_news ? CUMP_READY : CUMP_NOT_READY;
}

static void drop_pool(const struct cump_hold *hold)
{
    if (hold->flags & CUMP_HOLD_MAIN)
        cump_pool_end(hold->target, 0, true);
}

static void dispose_of_pool(cump_ref pool)
{
    cump_object_link(&CUMP_POOL_AT(pool)->failure, 0);
}

const struct cump_rules cump_pool_rules = {
    .drop = drop_pool, .dispose = dispose_of_pool, .step = step_pool, .probe = probe_pool};
