#include "supervisor.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "channel/wait_set.h"
#include "channel/watch.h"
#include "member/process.h"

#define STARTS 3 /* a worker that is killed this many times in a row before it is ready never will be */
#define SHORTAGE_LASTS (60 * CUMP_SECOND)
#define TIME_TO_EXIT CUMP_SECOND /* from a sentinel's firing */

/* A worker that runs, or one that is to be started. */
struct seat {
    struct cump_child child;
    bool is_successor, must_be_killed;
    uint32_t attempt;
    int64_t wanted_since, start_at;
};

struct cump_supervisor {
    struct cump_lease *pool, *set;
    struct cump_lease *const *mailboxes;
    const struct cump_supervisor_ops *ops;
    void *context;
    struct cump_descriptor socket;
    struct seat *seats;
    size_t count, capacity;
    struct pollfd *watched; /* one for each seat, and the socket */
};

static struct cump_pool *pool_of(const struct cump_supervisor *supervisor)
{
    return CUMP_POOL_AT(cump_lease_ref(supervisor->pool));
}

static struct cump_mailbox *mailbox_at(const struct cump_supervisor *supervisor, uint32_t index)
{
    return CUMP_MAILBOX_AT(cump_lease_ref(supervisor->mailboxes[index]));
}

static struct cump_worker *worker_of(const struct seat *seat)
{
    return CUMP_WORKER_AT(cump_lease_ref(seat->child.worker));
}

static int add_seat(struct cump_supervisor *supervisor, uint32_t index, bool is_successor)
{
    if (supervisor->count == supervisor->capacity) {
        size_t capacity = 2 * supervisor->capacity + 1;
        struct seat *seats = realloc(supervisor->seats, capacity * sizeof *seats);
        supervisor->seats = seats ? seats : supervisor->seats;
        struct pollfd *watched = realloc(supervisor->watched, (capacity + 1) * sizeof *watched);
        supervisor->watched = watched ? watched : supervisor->watched;
        if (!seats || !watched)
            return CUMP_FAIL(CUMP_NO_MEMORY, "malloc failed");
        supervisor->capacity = capacity;
    }
    supervisor->seats[supervisor->count++] =
        (struct seat){.child.index = index, .is_successor = is_successor, .attempt = 1};
    return CUMP_OK;
}

static int make_worker(const struct cump_supervisor *supervisor, struct seat *seat, struct cump_wait *wait)
{
    cump_ref hold = 0;
    int status = cump_lease_begin(&seat->child.worker, wait);
    if (status < 0)
        return status;
    cump_ref ref = cump_lease_ref(supervisor->mailboxes[seat->child.index]);
    const struct cump_mailbox *mailbox = CUMP_MAILBOX_AT(ref);
    /* A successor has taken over since the last worker here ended. */
    bool is_superfluous = !seat->is_successor && mailbox->worker;
    status = is_superfluous ? CUMP_GONE : cump_worker_create(ref, seat->is_successor, &hold);
    seat->child.version = mailbox->version + seat->is_successor;
    return cump_lease_finish(status, hold, &seat->child.worker, wait);
}

static int start(struct cump_supervisor *supervisor, struct seat *seat, struct cump_wait *wait)
{
    int status = seat->child.worker ? CUMP_OK : make_worker(supervisor, seat, wait);
    if (status < 0)
        return status;
    int64_t now = cump_now();
    seat->wanted_since = seat->wanted_since ? seat->wanted_since : now;
    seat->child.is_last_try |= now - seat->wanted_since >= SHORTAGE_LASTS;
    status = supervisor->ops->start(supervisor->context, &seat->child);
    if (status != CUMP_LIMIT || seat->child.is_last_try)
        return status;
    seat->start_at = cump_now() + CUMP_MIN(20 * CUMP_MS + (now - seat->wanted_since) / 4, CUMP_SECOND);
    return CUMP_OK;
}

struct cump_supervisor *cump_supervisor_new(struct cump_lease *pool, struct cump_lease *const *mailboxes,
                                            const struct cump_supervisor_ops *ops, void *context)
{
    struct cump_supervisor *supervisor = malloc(sizeof *supervisor);
    if (supervisor)
        *supervisor =
            (struct cump_supervisor){.pool = pool, .mailboxes = mailboxes, .ops = ops, .context = context};
    return supervisor;
}

int cump_supervisor_start(struct cump_supervisor *supervisor, struct cump_wait *wait)
{
    cump_id watch = 0;
    int status = cump_wait_set_new(&supervisor->set, wait);
    if (status == CUMP_OK)
        status = cump_wait_set_add(supervisor->set, supervisor->pool, CUMP_WATCH_NEWS, 0, &watch, wait);
    if (status == CUMP_OK)
        status = cump_wait_set_descriptor(supervisor->set, &supervisor->socket, wait);
    for (uint32_t index = 0; status >= 0 && index < pool_of(supervisor)->options.size; index++) {
        status = add_seat(supervisor, index, false);
        if (status == CUMP_OK) {
            supervisor->seats[index].child.is_last_try = true;
            status = start(supervisor, &supervisor->seats[index], wait);
        }
    }
    return CUMP_MIN(status, CUMP_OK);
}

static bool has_successor(const struct cump_supervisor *supervisor, uint32_t index)
{
    for (const struct seat *seat = supervisor->seats; seat < supervisor->seats + supervisor->count; seat++)
        if (seat->child.index == index &&
            (seat->child.worker ? worker_of(seat)->flags & CUMP_WORKER_SUCCESSOR : seat->is_successor))
            return true;
    return false;
}

static int take_news(struct cump_supervisor *supervisor)
{
    struct cump_pool *pool = pool_of(supervisor);
    int status = CUMP_OK;
    for (uint32_t index = 0; index < pool->options.size && status == CUMP_OK; index++)
        if (mailbox_at(supervisor, index)->wants_successor && !has_successor(supervisor, index))
            status = add_seat(supervisor, index, true);
    CUMP_SET(pool->has_news, false);
    cump_watches_stir(cump_lease_ref(supervisor->pool));
    return status;
}

/* A condemned worker is given no other task, so the kill that follows can hit no innocent one that way.
 * Returns when to look again. */
static int64_t condemn_if_overrun(struct seat *seat, int64_t limit, int64_t now)
{
    struct cump_worker *worker = worker_of(seat);
    int64_t left = limit;
    for (cump_ref ref = worker->running.first; ref; ref = CUMP_TASK_AT(ref)->in_line.next) {
        struct cump_task *task = CUMP_TASK_AT(ref);
        if (!task->started_at || task->flags & CUMP_TASK_OVERRUN)
            continue;
        if (now - task->started_at < limit) {
            left = CUMP_MIN(left, limit - (now - task->started_at));
            continue;
        }
        CUMP_SET(task->flags, task->flags | CUMP_TASK_OVERRUN);
        CUMP_SET(worker->flags, worker->flags | CUMP_WORKER_CONDEMNED);
        cump_ledger_commit();
        seat->must_be_killed = true;
    }
    return now + CUMP_MIN(left, CUMP_IDLE_RECHECK);
}

/* What the ledger asks of the supervisor. CUMP_SHUT_DOWN once the pool has ended. */
static int look(struct cump_supervisor *supervisor, bool *is_done, int64_t *next, struct cump_wait *wait)
{
    const struct cump_pool *pool = pool_of(supervisor);
    int status = cump_member_enter(wait);
    if (status == CUMP_OK)
        status = cump_release_lock(wait);
    if (status < 0)
        return status;
    int64_t now = cump_now();
    *next = now + CUMP_IDLE_RECHECK;
    *is_done = cump_pool_is_done(pool);
    if (pool->flags & CUMP_POOL_ENDED)
        return cump_graph_finish(CUMP_SHUT_DOWN);
    for (size_t i = 0; i < supervisor->count && pool->options.timeout; i++) {
        if (supervisor->seats[i].child.process) {
            int64_t due = condemn_if_overrun(&supervisor->seats[i], pool->options.timeout, now);
            *next = CUMP_MIN(*next, due);
        }
    }
    return cump_graph_finish(pool->has_news ? take_news(supervisor) : CUMP_OK);
}

static void vacate(struct cump_supervisor *supervisor, size_t i)
{
    cump_lease_release(supervisor->seats[i].child.worker);
    supervisor->seats[i] = supervisor->seats[--supervisor->count];
}

/* Kills the condemned, and starts the workers that are missing. */
static int act(struct cump_supervisor *supervisor, bool is_done, int64_t *next, struct cump_wait *wait)
{
    for (size_t i = supervisor->count; i-- > 0;) {
        struct seat *seat = &supervisor->seats[i];
        int status = CUMP_OK;
        if (seat->must_be_killed)
            cump_process_kill_tree(seat->child.pid);
        seat->must_be_killed = false;
        if (!seat->child.process && (is_done || cump_now() >= seat->start_at))
            status = is_done ? CUMP_GONE : start(supervisor, seat, wait);
        if (status == CUMP_GONE)
            vacate(supervisor, i);
        else if (status < 0)
            return status;
        else if (!seat->child.process)
            *next = CUMP_MIN(*next, seat->start_at);
        else if (seat->child.sentinel < 0)
            *next = CUMP_MIN(*next, cump_now() + CUMP_RECHECK);
    }
    return CUMP_OK;
}

static bool has_left_domain(const struct cump_worker *worker)
{
    return CUMP_LOAD(worker->member) && !cump_record_is_live(CUMP_LOAD(worker->member));
}

static enum cump_verdict judge(const struct seat *seat, const struct cump_worker *worker)
{
    if (worker->flags & CUMP_WORKER_SUCCESSOR)
        return CUMP_REJECTED;
    if (worker->flags & (CUMP_WORKER_HAS_RUN | CUMP_WORKER_RETIRING))
        return CUMP_ROUTINE;
    bool was_ready = worker->flags & CUMP_WORKER_READY;
    bool is_hopeless =
        seat->child.has_error || (!was_ready && (seat->child.exit_code >= 0 || seat->attempt == STARTS));
    return is_hopeless ? CUMP_HOPELESS : CUMP_ROUTINE;
}

/* Settles what a worker that has ended leaves behind, and leaves its seat to a replacement. */
static int succeed(struct cump_supervisor *supervisor, size_t i, struct cump_wait *wait)
{
    struct seat *seat = &supervisor->seats[i];
    const struct cump_worker *worker = worker_of(seat);
    struct cump_pool *pool = pool_of(supervisor);
    struct cump_condition silence = {0};
    int64_t since = 0;
    /* The keeper first: by the time that a task fails, its memory is back and its queues know of the death.
     */
    int status = cump_release_lock(wait);
    while (status == CUMP_OK && worker->running.first && !has_left_domain(worker))
        status = cump_await_condition(&silence, true, &since, wait);
    if (status < 0)
        return status;
    enum cump_verdict verdict = judge(seat, worker);
    bool is_replaced = verdict == CUMP_ROUTINE && !(worker->flags & CUMP_WORKER_RETIRING);
    uint32_t attempt = worker->flags & CUMP_WORKER_READY ? 1 : seat->attempt + 1;
    if (is_replaced && (worker->running.first || seat->child.exit_code != 0))
        CUMP_SET(pool->restarts, pool->restarts + 1);
    cump_graph_unlock();

    uint32_t index = seat->child.index;
    status = supervisor->ops->bury(supervisor->context, &seat->child, verdict);
    if (status == CUMP_OK)
        status = cump_release_lock(wait);
    if (status == CUMP_OK) {
        cump_worker_bury(cump_lease_ref(seat->child.worker), 0);
        cump_graph_unlock();
    }
    vacate(supervisor, i);
    if (status < 0 || !is_replaced)
        return status;
    status = add_seat(supervisor, index, false);
    if (status == CUMP_OK)
        supervisor->seats[supervisor->count - 1].attempt = attempt;
    return status;
}

/* The program may have closed a sentinel, and its number may be another file's now. So the process itself is
 * asked, and the ledger can raise the question too. */
static int check_on(struct cump_supervisor *supervisor, size_t i, bool has_fired, struct cump_wait *wait)
{
    struct seat *seat = &supervisor->seats[i];
    if (!seat->child.process || !(has_fired || seat->child.sentinel < 0 || has_left_domain(worker_of(seat))))
        return CUMP_OK;
    int has_ended = supervisor->ops->reap(supervisor->context, &seat->child, has_fired ? TIME_TO_EXIT : 0);
    if (has_ended > 0)
        return succeed(supervisor, i, wait);
    if (has_fired)
        seat->child.sentinel = -1;
    return has_ended;
}

static int await_events(struct cump_supervisor *supervisor, int64_t until, struct cump_wait *wait)
{
    size_t count = supervisor->count;
    struct pollfd *watched = supervisor->watched;
    for (size_t i = 0; i < count; i++) {
        const struct cump_child *child = &supervisor->seats[i].child;
        watched[i] = (struct pollfd){.fd = child->process ? child->sentinel : -1, .events = POLLIN};
    }
    watched[count] = (struct pollfd){
        .fd = cump_wait_set_descriptor(supervisor->set, &supervisor->socket, wait), .events = POLLIN};
    int64_t left = CUMP_MAX(until - cump_now(), 0);
    struct timespec span = {.tv_sec = left / CUMP_SECOND, .tv_nsec = left % CUMP_SECOND};
    if (ppoll(watched, count + 1, &span, NULL) < 0 && errno != EINTR)
        cump_sleep(CUMP_RECHECK); /* as when the limit on descriptors has been lowered */

    uint64_t key = 0;
    struct cump_wait at_once = {0};
    if (watched[count].revents)
        cump_wait_set_poll(supervisor->set, &key, 1, &at_once); /* drains a stray datagram */
    int status = CUMP_OK;
    for (size_t i = count; i-- > 0 && status == CUMP_OK;)
        if (!(CUMP_LOAD(pool_of(supervisor)->flags) & CUMP_POOL_ENDED))
            status = check_on(supervisor, i, supervisor->watched[i].revents != 0, wait);
    return status;
}

int cump_supervisor_run(struct cump_supervisor *supervisor, struct cump_wait *wait)
{
    int status = CUMP_OK;
    while (status == CUMP_OK) {
        bool is_done = false;
        int64_t next = 0;
        status = look(supervisor, &is_done, &next, wait);
        if (status == CUMP_OK)
            status = act(supervisor, is_done, &next, wait);
        if (status == CUMP_OK)
            status = supervisor->count > 0 ? await_events(supervisor, next, wait) : CUMP_SHUT_DOWN;
    }
    return status == CUMP_SHUT_DOWN ? CUMP_OK : status;
}

void cump_supervisor_free(struct cump_supervisor *supervisor)
{
    while (supervisor->count > 0)
        vacate(supervisor, 0);
    cump_lease_release(supervisor->set);
    cump_descriptor_close(&supervisor->socket);
    free(supervisor->seats);
    free(supervisor->watched);
    free(supervisor);
}
