/* Tasks, and the mailboxes that keep them in order. */
#include "moves.h"

#include "channel/producers.h"
#include "channel/queue.h"

#define IN_POOL offsetof(struct cump_task, in_pool)
#define IN_AWAITED offsetof(struct cump_task, in_awaited)

static struct cump_list *line_of(const struct cump_task *task)
{
    if (task->state == CUMP_TASK_HELD)
        return &CUMP_MAILBOX_AT(task->caller)->waiting;
    if (task->state == CUMP_TASK_RUNNING)
        return &CUMP_WORKER_AT(task->worker)->running;
    return task->mailbox ? &CUMP_MAILBOX_AT(task->mailbox)->waiting : &CUMP_POOL_AT(task->pool)->waiting;
}

static void stop_awaiting(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    if (!record->awaited)
        return;
    cump_list_remove(&CUMP_TASK_AT(record->awaited)->dependents, task, IN_AWAITED);
    CUMP_SET(record->awaited, 0);
}

void cump_task_leave_line(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    struct cump_list *line = line_of(record);
    stop_awaiting(task);
    if (record->state == CUMP_TASK_HELD && !(record->flags & CUMP_TASK_ORDERED))
        return;
    cump_list_remove(line, task, CUMP_IN_LINE);
    if (record->state == CUMP_TASK_RUNNING)
        CUMP_SET(pool->running, pool->running - 1);
    else if (record->state == CUMP_TASK_HELD && line->first)
        cump_object_schedule(line->first);
}

static void offer(const struct cump_task *task)
{
    if (task->mailbox)
        cump_worker_wake(CUMP_MAILBOX_AT(task->mailbox)->worker);
    else
        cump_pool_offer_task(task->pool);
}

void cump_task_enqueue(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    CUMP_SET(record->state, CUMP_TASK_WAITING);
    CUMP_SET(record->came_at, cump_now());
    if (record->serial) {
        cump_list_prepend(line_of(record), task, CUMP_IN_LINE);
    } else {
        CUMP_SET(pool->serial, pool->serial + 1);
        CUMP_SET(record->serial, pool->serial);
        cump_list_append(line_of(record), task, CUMP_IN_LINE);
    }
    offer(record);
}

static void count_task(const struct cump_task *task, int step)
{
    struct cump_pool *pool = CUMP_POOL_AT(task->pool);
    struct cump_mailbox *caller = CUMP_MAILBOX_AT(task->caller);
    CUMP_SET(caller->unfinished, caller->unfinished + step);
    if (caller->unfinished == 0 && caller->last_hold)
        cump_hold_drop(caller->last_hold);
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
    cump_list_append(&CUMP_POOL_AT(record->pool)->tasks, task, IN_POOL);
    count_task(record, 1);
    record->next_input = cump_object_at(record->call)->first_hold;
    bool is_behind = record->flags & CUMP_TASK_ORDERED && held->first;
    if (!is_behind && !find_unfinished_input(record)) {
        cump_task_enqueue(task);
        return;
    }
    if (!is_behind)
        cump_worker_alert(record->mailbox ? CUMP_MAILBOX_AT(record->mailbox)->worker
                                          : CUMP_POOL_AT(record->pool)->idle.first);
    if (record->flags & CUMP_TASK_ORDERED)
        cump_list_append(held, task, CUMP_IN_LINE);
    cump_object_schedule(task);
}

static void release_if_due(cump_ref task)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    stop_awaiting(task);
    cump_ref input = find_unfinished_input(record);
    if (input) {
        CUMP_SET(record->awaited, input);
        cump_list_append(&CUMP_TASK_AT(input)->dependents, task, IN_AWAITED);
    } else if (!(record->flags & CUMP_TASK_ORDERED) || line_of(record)->first == task) {
        cump_task_leave_line(task);
        cump_task_enqueue(task);
    }
}

void cump_task_finish(cump_ref task, enum cump_task_state state, cump_ref reply)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    struct cump_pool *pool = CUMP_POOL_AT(record->pool);
    cump_task_leave_line(task);
    cump_list_remove(&pool->tasks, task, IN_POOL);
    if (record->state == CUMP_TASK_RUNNING)
        cump_times_add(&pool->running_times, cump_worker_hear(record->worker) - record->taken_at);
    if (state != CUMP_TASK_RETURNED && state != CUMP_TASK_CANCELLED &&
        !(record->flags & CUMP_TASK_CALLED_OFF))
        CUMP_SET(pool->errors, pool->errors + 1);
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
    if (record->state == CUMP_TASK_HELD) {
        release_if_due(task);
    } else if (cump_task_is_finished(record)) {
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

/* A caller that lets go of its mailbox is given another hold on it, by which its death would be known. */
static void drop_mailbox(const struct cump_hold *hold)
{
    struct cump_mailbox *record = CUMP_MAILBOX_AT(hold->target);
    uint32_t end = CUMP_LOAD(CUMP_MEMBER_AT(hold->owner)->end);
    cump_ref last_hold = 0;
    if (!(hold->flags & CUMP_HOLD_MAIN))
        return;
    cump_mailbox_stop_feeding(hold->target);
    if (end == CUMP_END_FAILED) {
        CUMP_SET(record->is_dead, true);
        cump_object_schedule(hold->target);
    } else if (end == CUMP_END_OPEN && record->unfinished > 0 && !record->last_hold) {
        cump_hold_take(hold->owner, hold->target, CUMP_HOLD_MAIN, &last_hold);
    }
    CUMP_SET(record->last_hold, last_hold);
}

static void dispose_of_mailbox(cump_ref mailbox)
{
    struct cump_mailbox *record = CUMP_MAILBOX_AT(mailbox);
    if (record->is_token)
        cump_pool_close(record->pool, CUMP_POOL_ABANDONED);
    cump_object_link(&record->pool, 0);
}

const struct cump_rules cump_mailbox_rules = {
    .drop = drop_mailbox, .dispose = dispose_of_mailbox, .step = cancel_calls_of};
