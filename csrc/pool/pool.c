#include "pool.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "channel/watch.h"

int cump_pool_new(const struct cump_pool_options *options, struct cump_lease **pool, struct cump_wait *wait)
{
    cump_ref hold = 0;
    int status = cump_lease_begin(pool, wait);
    if (status < 0)
        return status;
    status = cump_object_create(CUMP_POOL, cump_self, &hold);
    if (status == CUMP_OK) {
        struct cump_pool *record = CUMP_POOL_AT(CUMP_HOLD_AT(hold)->target);
        record->options = *options;
        record->owner = getpid();
        cump_hold_change_flags(hold, CUMP_HOLD_MAIN, 0);
    }
    return cump_lease_finish(status, hold, pool, wait);
}

int cump_mailbox_new(struct cump_lease *pool, enum cump_mailbox_use use, struct cump_lease **mailbox,
                     struct cump_wait *wait)
{
    struct cump_pool *owner = CUMP_POOL_AT(cump_lease_ref(pool));
    cump_ref hold = 0;
    int status = cump_lease_begin(mailbox, wait);
    if (status < 0)
        return status;
    if (use == CUMP_FOR_FEEDER && owner->flags)
        status = CUMP_FAIL(CUMP_SHUT_DOWN, "the pool takes no more tasks");
    else
        status = cump_object_create(CUMP_MAILBOX, cump_self, &hold);
    if (status == CUMP_OK) {
        struct cump_mailbox *record = CUMP_MAILBOX_AT(CUMP_HOLD_AT(hold)->target);
        cump_object_link(&record->pool, cump_lease_ref(pool));
        record->is_feeder = use == CUMP_FOR_FEEDER;
        CUMP_SET(owner->feeders, owner->feeders + record->is_feeder);
        record->is_token = use == CUMP_FOR_TOKEN;
        cump_hold_change_flags(hold, use == CUMP_FOR_CALLER || record->is_feeder ? CUMP_HOLD_MAIN : 0, 0);
    }
    return cump_lease_finish(status, hold, mailbox, wait);
}

/* Those that `worker` has under way, or all if that is 0. */
static void cut_streams(const struct cump_pool *pool, cump_ref worker)
{
    for (cump_ref task = pool->tasks.first, next; task; task = next) {
        struct cump_task *record = CUMP_TASK_AT(task);
        next = record->in_pool.next;
        if (record->stream && (!worker || (record->state == CUMP_TASK_RUNNING && record->worker == worker))) {
            CUMP_SET(record->flags, record->flags | CUMP_TASK_CUT_OFF);
            cump_task_cancel(task, true);
            cump_ledger_commit();
        }
    }
}

static void command_pool(cump_ref pool, enum cump_pool_command command)
{
    if (command == CUMP_DO_CUT_STREAMS)
        cut_streams(CUMP_POOL_AT(pool), 0);
    else if (command == CUMP_DO_END)
        cump_pool_end(pool, 0, false);
    else
        cump_pool_close(pool, command == CUMP_DO_ABANDON ? CUMP_POOL_ABANDONED : 0);
}

static void command_mailbox(cump_ref mailbox, enum cump_pool_command command)
{
    struct cump_mailbox *record = CUMP_MAILBOX_AT(mailbox);
    if (command == CUMP_DO_STOP_FEEDING) {
        cump_mailbox_stop_feeding(mailbox);
    } else {
        CUMP_SET(record->wants_successor,
                 command == CUMP_DO_REPLACE ? CUMP_SUCCESSOR_BESIDE : CUMP_SUCCESSOR_AFTER);
        CUMP_SET(CUMP_POOL_AT(record->pool)->has_news, true);
        cump_watches_stir(record->pool);
    }
}

static void command_task(cump_ref task, enum cump_pool_command command)
{
    struct cump_task *record = CUMP_TASK_AT(task);
    if (command == CUMP_DO_CANCEL || command == CUMP_DO_CALL_OFF) {
        cump_task_cancel(task, command == CUMP_DO_CALL_OFF);
    } else if (record->state == CUMP_TASK_RUNNING) {
        int64_t now = cump_worker_hear(record->worker);
        CUMP_SET(record->started_at, command == CUMP_DO_RESET_CLOCK ? now : 0);
    }
}

static void command_worker(cump_ref worker, enum cump_pool_command command)
{
    struct cump_worker *record = CUMP_WORKER_AT(worker);
    if (command == CUMP_DO_SHOW_LIFE) {
        record->heard_at = cump_now();
    } else if (command == CUMP_DO_CUT_STREAMS) {
        cut_streams(CUMP_POOL_AT(record->pool), worker);
    } else {
        CUMP_SET(record->member, cump_record_id(cump_self));
        CUMP_SET(record->pid, getpid());
        cump_worker_become_ready(worker);
    }
}

int cump_pool_command(struct cump_lease *lease, enum cump_pool_command command, struct cump_wait *wait)
{
    cump_ref ref = cump_lease_ref(lease);
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    if (cump_ref_kind(ref) == CUMP_POOL)
        command_pool(ref, command);
    else if (cump_ref_kind(ref) == CUMP_MAILBOX)
        command_mailbox(ref, command);
    else if (cump_ref_kind(ref) == CUMP_TASK)
        command_task(ref, command);
    else if (cump_ref_kind(ref) == CUMP_WORKER)
        command_worker(ref, command);
    return cump_graph_finish(CUMP_OK);
}

static bool has_reached(const struct cump_pool *pool, cump_ref ref, enum cump_milestone milestone)
{
    switch (milestone) {
    case CUMP_ALL_READY:
        return pool->ready_workers == pool->options.size;
    case CUMP_FUTURES_FINISHED:
        return pool->unfinished_futures == 0;
    case CUMP_ALL_FINISHED:
        return cump_pool_is_done(pool);
    case CUMP_SUCCESSION_OVER:
        return cump_ref_kind(ref) != CUMP_MAILBOX || !CUMP_MAILBOX_AT(ref)->wants_successor;
    default:
        return false;
    }
}

int cump_pool_await(struct cump_lease *lease, enum cump_milestone milestone, struct cump_wait *wait)
{
    cump_ref ref = cump_lease_ref(lease);
    struct cump_pool *pool = CUMP_POOL_AT(cump_ref_kind(ref) == CUMP_POOL ? ref : CUMP_MAILBOX_AT(ref)->pool);
    int64_t since = 0;
    int status = cump_release_lock(wait);
    while (status == CUMP_OK && !(pool->flags & CUMP_POOL_ENDED) && !has_reached(pool, ref, milestone))
        status = cump_await_condition(&pool->condition, false, &since, wait);
    return status < 0 ? status : cump_graph_finish(CUMP_OK);
}

int cump_pool_read(struct cump_lease *pool, struct cump_pool *copy, char (*names)[CUMP_TASK_NAME_BYTES],
                   size_t most, struct cump_wait *wait)
{
    size_t count = 0;
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    *copy = *CUMP_POOL_AT(cump_lease_ref(pool));
    for (cump_ref task = copy->tasks.first; task && count < most; task = CUMP_TASK_AT(task)->in_pool.next)
        if (CUMP_TASK_AT(task)->flags & CUMP_TASK_FUTURE)
            memcpy(names[count++], CUMP_TASK_AT(task)->name, sizeof *names);
    return cump_graph_finish((int)count);
}

static void report_on(const struct cump_worker *worker, struct cump_worker_report *report)
{
    *report = (struct cump_worker_report){.pool = cump_record_id(worker->pool),
                                          .index = worker->index,
                                          .flags = worker->flags,
                                          .pid = worker->pid};
    for (cump_ref task = worker->running.first; task; task = CUMP_TASK_AT(task)->in_line.next)
        report->running++;
    if (report->running) {
        report->span = cump_now() - CUMP_TASK_AT(worker->running.first)->taken_at;
        memcpy(report->task, CUMP_TASK_AT(worker->running.first)->name, sizeof report->task);
    }
}

int cump_workers_report(struct cump_worker_report **reports, struct cump_wait *wait)
{
    int count = 0;
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    *reports = calloc(cump_ledger->tables[CUMP_WORKER].used + 1, sizeof **reports);
    if (!*reports)
        return cump_graph_finish(CUMP_FAIL(CUMP_NO_MEMORY, "malloc failed"));
    for (uint32_t index = 0; index < cump_ledger->tables[CUMP_WORKER].used; index++) {
        const struct cump_worker *worker = &cump_ledger->workers[index];
        if (cump_record_is_live(cump_record_id(cump_ref_make(CUMP_WORKER, index))) &&
            !(worker->flags & CUMP_WORKER_BURIED) && !(CUMP_POOL_AT(worker->pool)->flags & CUMP_POOL_ENDED))
            report_on(worker, &(*reports)[count++]);
    }
    return cump_graph_finish(count);
}

int cump_pool_attach(void *addressee, cump_ref message)
{
    const struct cump_addressee *to = addressee;
    cump_ref ref = cump_lease_ref(to->lease);
    if (cump_ref_kind(ref) == CUMP_POOL)
        cump_pool_end(ref, message, to->how);
    else if (cump_ref_kind(ref) == CUMP_WORKER)
        cump_worker_bury(ref, message);
    else if (cump_ref_kind(ref) == CUMP_TASK)
        cump_reply_attach(ref, to->how, message);
    return CUMP_OK;
}

/* A reply stays with its task. Whoever has the only hold on that can use it in place; others need copies. */
int cump_pool_open(struct cump_lease *lease, struct cump_receipt *receipt, struct cump_wait *wait)
{
    cump_ref ref = cump_lease_ref(lease);
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    cump_ref message =
        cump_ref_kind(ref) == CUMP_POOL ? CUMP_POOL_AT(ref)->failure : CUMP_TASK_AT(ref)->reply;
    uint32_t watches = 0;
    for (cump_ref watch = cump_watches_of(ref)->first; watch; watch = CUMP_WATCH_AT(watch)->in_target.next)
        watches++;
    receipt->has_other_readers = cump_object_at(ref)->refs > 1 + watches;
    if (message)
        status = cump_receipt_take(receipt, message);
    return cump_receipt_activate(receipt, cump_graph_finish(status), wait);
}
