#include "await.h"

#define BUSY_TICK (1 * CUMP_MS)
#define THOROUGH_TICK (20 * CUMP_MS)
#define LENDING_TICK (250 * CUMP_MS) /* nobody wakes a lender when its loan ends */
#define SUSPECT_AFTER (50 * CUMP_MS) /* a flight this old has its GPU checked */

/* A drain holds up this process's launches, so parked leases wait for one until they come to this. */
#define DRAIN_AFTER (250 * CUMP_MS)
#define DRAIN_AT_BYTES (32ULL << 20)

struct fifo {
    struct cump_lease *first, *last;
};

static struct release {
    /* Stacks that any thread pushes to, and that are taken whole. */
    struct cump_lease *incoming, *due, *returned;

    pthread_mutex_t lock; /* of the next two */
    struct fifo waiting[CUMP_LEASE_STATES];
    uint32_t loans_seen;

    /* Atomics. */
    uint32_t counts[CUMP_LEASE_STATES]; /* incoming or waiting */
    uint32_t calls;
    uint32_t has_janitor, janitor_is_idle, is_sweeper_dismissed;
    struct cump_condition keepalives;
} release = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void push(struct cump_lease **stack, struct cump_lease *lease)
{
    lease->next = CUMP_LOAD(*stack);
    while (!__atomic_compare_exchange_n(stack, &lease->next, lease, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        continue;
}

/* Oldest first. */
static struct cump_lease *take_all(struct cump_lease **stack)
{
    struct cump_lease *reversed = NULL;
    for (struct cump_lease *lease = CUMP_LOAD(*stack) ? CUMP_EXCHANGE(*stack, NULL) : NULL; lease;) {
        struct cump_lease *next = lease->next;
        lease->next = reversed;
        reversed = lease;
        lease = next;
    }
    return reversed;
}

static void count(const struct cump_lease *lease, int step)
{
    CUMP_ADD(release.counts[lease->state], step);
    bool awaits_fence = lease->state == CUMP_LEASE_FENCED || lease->state == CUMP_LEASE_PARKED;
    if (awaits_fence && lease->memory != &cump_host_memory &&
        cump_ref_kind((cump_ref)lease->object) != CUMP_LOAN)
        CUMP_ADD(CUMP_MEMBER_AT(cump_self)->fencing_bytes, step * lease->size);
}

static void make_due(struct cump_lease *lease)
{
    if (lease->finish)
        lease->finish(lease);
    push(&release.due, lease);
}

/* The push comes before the look at `janitor_is_idle`, and the janitor sets that before it looks for work. */
void cump_release_begin(struct cump_lease *lease)
{
    if (lease->state == CUMP_LEASE_IN_USE) {
        make_due(lease);
    } else {
        count(lease, 1);
        push(&release.incoming, lease);
    }
    if (!CUMP_LOAD(release.has_janitor))
        cump_janitor_start();
    else if (__atomic_load_n(&release.janitor_is_idle, __ATOMIC_SEQ_CST) &&
             CUMP_EXCHANGE(release.janitor_is_idle, false))
        cump_condition_notify(&CUMP_MEMBER_AT(cump_self)->condition);
}

static void enqueue(struct cump_lease *lease)
{
    struct fifo *fifo = &release.waiting[lease->state];
    lease->next = NULL;
    *(fifo->last ? &fifo->last->next : &fifo->first) = lease;
    fifo->last = lease;
}

static bool has_waited(struct cump_lease *lease, bool is_quick)
{
    switch (lease->state) {
    case CUMP_LEASE_FENCED:
        return lease->fenced_by->has_passed_fence(lease);
    case CUMP_LEASE_IN_FLIGHT:
        return cump_signal_has_landed(&lease->signal, cump_self) ||
               (!is_quick && cump_now() - lease->since > SUSPECT_AFTER &&
                cump_signal_is_doomed(&lease->signal));
    default:
        return !cump_record_is_live(lease->object);
    }
}

static void advance(enum cump_lease_state state, bool past_the_first)
{
    struct fifo *fifo = &release.waiting[state];
    struct cump_lease *previous = NULL;
    for (struct cump_lease *lease = fifo->first; lease; lease = previous ? previous->next : fifo->first) {
        if (!has_waited(lease, !past_the_first)) {
            if (!past_the_first)
                return;
            previous = lease;
            continue;
        }
        *(previous ? &previous->next : &fifo->first) = lease->next;
        if (fifo->last == lease)
            fifo->last = previous;
        count(lease, -1);
        make_due(lease);
    }
}

static void collect(bool is_thorough)
{
    if (is_thorough)
        pthread_mutex_lock(&release.lock);
    else if (pthread_mutex_trylock(&release.lock) != 0)
        return;
    uint32_t loans_ended = CUMP_LOAD(CUMP_MEMBER_AT(cump_self)->loans_ended);
    for (struct cump_lease *lease = take_all(&release.incoming), *next; lease; lease = next) {
        next = lease->next;
        enqueue(lease);
    }
    advance(CUMP_LEASE_FENCED, is_thorough);
    advance(CUMP_LEASE_IN_FLIGHT, is_thorough);
    if (is_thorough || loans_ended != release.loans_seen)
        advance(CUMP_LEASE_LENT, true);
    release.loans_seen = loans_ended;
    pthread_mutex_unlock(&release.lock);
}

static void unpark(struct cump_lease *lease)
{
    count(lease, -1);
    lease->state = CUMP_LEASE_FENCED;
    cump_release_begin(lease);
}

/* For the janitor: fences the parked leases if it now can, and otherwise drains their GPUs once that pays. */
static void see_to_parked(void)
{
    struct fifo *fifo = &release.waiting[CUMP_LEASE_PARKED];
    pthread_mutex_lock(&release.lock);
    struct cump_lease *parked = fifo->first;
    *fifo = (struct fifo){0};
    pthread_mutex_unlock(&release.lock);

    uint64_t bytes = 0;
    int64_t oldest = CUMP_FOREVER;
    bool may_fence = true;
    for (struct cump_lease **link = &parked, *lease; (lease = *link);) {
        if (may_fence && !lease->needs_drain && (may_fence = lease->fenced_by->fence(lease))) {
            *link = lease->next;
            unpark(lease);
        } else {
            bytes += lease->size;
            oldest = CUMP_MIN(oldest, lease->since);
            link = &lease->next;
        }
    }
    bool is_drained = parked && (bytes >= DRAIN_AT_BYTES || cump_now() - oldest >= DRAIN_AFTER) &&
                      parked->fenced_by->drain(parked);
    pthread_mutex_lock(&release.lock);
    for (struct cump_lease *next; parked; parked = next) {
        next = parked->next;
        (is_drained ? unpark : enqueue)(parked);
    }
    pthread_mutex_unlock(&release.lock);
}

bool cump_release_awaits_device(void)
{
    return CUMP_LOAD(release.counts[CUMP_LEASE_FENCED]) || CUMP_LOAD(release.counts[CUMP_LEASE_IN_FLIGHT]);
}

static bool is_anything_waiting(void)
{
    return cump_release_awaits_device() || CUMP_LOAD(release.counts[CUMP_LEASE_LENT]);
}

void cump_release_collect(enum cump_effort effort)
{
    CUMP_STORE(release.calls, CUMP_LOAD(release.calls) + 1);
    if (is_anything_waiting())
        collect(effort == CUMP_THOROUGH);
}

int cump_release_lock(struct cump_wait *wait)
{
    int status = cump_graph_lock(wait);
    if (status < 0)
        return status;
    for (struct cump_lease *lease = take_all(&release.due), *next; lease; lease = next) {
        next = lease->next;
        if (lease->hold) {
            cump_hold_drop(lease->hold);
            cump_graph_settle();
        }
        if (lease->keepalive)
            push(&release.returned, lease);
        else
            cump_lease_free(lease);
    }
    return CUMP_OK;
}

static int drop_due_holds(struct cump_wait *wait)
{
    int status = cump_release_lock(wait);
    if (status == CUMP_OK)
        cump_graph_unlock();
    return status;
}

void cump_release_promptly(void)
{
    struct cump_wait briefly = {.grace = CUMP_MS};
    char detail[CUMP_DETAIL_BYTES];
    cump_status_save(detail);
    drop_due_holds(&briefly);
    cump_status_explain("%s", detail);
}

int cump_release_flush(struct cump_wait *wait)
{
    /* Twice: a dropped hold may end a loan. */
    int status = CUMP_OK;
    for (int round = 0; round < 2 && status == CUMP_OK; round++) {
        cump_release_collect(CUMP_THOROUGH);
        status = drop_due_holds(wait);
    }
    return status;
}

int cump_release_await_flights(struct cump_wait *wait)
{
    int64_t since = cump_now();
    for (;;) {
        cump_release_collect(CUMP_THOROUGH);
        if (!CUMP_LOAD(release.counts[CUMP_LEASE_IN_FLIGHT]))
            return CUMP_OK;
        if (cump_wait_is_interrupted(wait))
            return CUMP_INTERRUPTED;
        cump_sleep(CUMP_MIN((cump_now() - since) / 4, THOROUGH_TICK));
    }
}

void cump_release_take_keepalives(void (*drop)(void *keepalive))
{
    for (struct cump_lease *lease = take_all(&release.returned), *next; lease; lease = next) {
        next = lease->next;
        drop(lease->keepalive);
        cump_lease_free(lease);
    }
}

bool cump_release_await_keepalives(void)
{
    for (;;) {
        uint32_t seen = CUMP_LOAD(release.keepalives.changes);
        if (CUMP_LOAD(release.is_sweeper_dismissed) || CUMP_LOAD(release.returned))
            return !CUMP_LOAD(release.is_sweeper_dismissed);
        cump_condition_sleep(&release.keepalives, seen, 3600 * CUMP_SECOND);
    }
}

void cump_release_dismiss_sweeper(void)
{
    CUMP_STORE(release.is_sweeper_dismissed, true);
    cump_condition_notify(&release.keepalives);
}

static bool has_work(void)
{
    return cump_release_awaits_device() || __atomic_load_n(&release.due, __ATOMIC_SEQ_CST) ||
           __atomic_load_n(&release.incoming, __ATOMIC_SEQ_CST) || CUMP_LOAD(release.returned) ||
           CUMP_LOAD(release.counts[CUMP_LEASE_PARKED]);
}

/* Keeps this member's descriptors readable just when they should be, where no other process can. Returns how
 * long that can be left alone. */
static int64_t tend_wait_sets(int64_t *since, struct cump_wait *wait)
{
    const struct cump_member *self = CUMP_MEMBER_AT(cump_self);
    bool has_lost_keeper = cump_member_has_lost_keeper();
    bool is_needed =
        CUMP_LOAD(self->untended_sets.first) || (has_lost_keeper && CUMP_LOAD(self->quiet_sets.first));
    if (is_needed && cump_graph_lock(wait) == CUMP_OK) {
        cump_rules[CUMP_WAIT_SET]->tend(has_lost_keeper);
        cump_graph_unlock();
    }
    if (!CUMP_LOAD(self->untended_sets.first)) {
        *since = 0;
        return CUMP_LOAD(self->quiet_sets.first) ? LENDING_TICK : CUMP_FOREVER;
    }
    *since = *since ? *since : cump_now();
    return cump_poll_interval(cump_now() - *since);
}

/* Does for an idle or blocked process what its next call would, and stays out of a busy one's way. */
static void *run_janitor(void *unused)
{
    (void)unused;
    struct cump_member *self = CUMP_MEMBER_AT(cump_self);
    struct cump_wait wait = {.deadline = CUMP_FOREVER};
    CUMP_STORE(self->has_janitor, true);
    uint32_t calls_seen = 0;
    int64_t last_call = 0;
    int64_t next_thorough = 0;
    int64_t tending_since = 0;
    for (;;) {
        uint32_t changes = CUMP_LOAD(self->condition.changes);
        int64_t now = cump_now();
        bool is_busy = CUMP_LOAD(release.calls) != calls_seen;
        bool is_thorough = now >= next_thorough;
        calls_seen = CUMP_LOAD(release.calls);
        if (is_busy)
            last_call = now;
        if (is_thorough) {
            next_thorough = now + THOROUGH_TICK;
            cump_member_check_keeper();
        }
        bool has_parked = CUMP_LOAD(release.counts[CUMP_LEASE_PARKED]) > 0;
        if (is_thorough || !is_busy || has_parked) {
            collect(is_thorough);
            if (has_parked)
                see_to_parked();
            if (CUMP_LOAD(release.due))
                drop_due_holds(&wait);
            if (CUMP_LOAD(release.returned))
                cump_condition_notify(&release.keepalives);
        }
        if (CUMP_LOAD(cump_ledger->has_spent_segment))
            cump_member_nudge_keeper();
        cump_mappings_sweep();
        bool is_tidying = cump_devices.tidy(false);

        int64_t tick = CUMP_MIN(BUSY_TICK + (now - last_call) / 8, THOROUGH_TICK);
        CUMP_EXCHANGE(release.janitor_is_idle, !is_busy);
        if (!is_busy && !is_tidying && !has_work())
            tick = CUMP_LOAD(release.counts[CUMP_LEASE_LENT]) ? LENDING_TICK : CUMP_IDLE_RECHECK;
        else
            CUMP_STORE(release.janitor_is_idle, false);
        int64_t untended_for = tend_wait_sets(&tending_since, &wait);
        cump_condition_sleep(&self->condition, changes, CUMP_MIN(tick, untended_for));
    }
    return NULL;
}

int cump_janitor_start(void)
{
    if (CUMP_LOAD(release.has_janitor) || CUMP_EXCHANGE(release.has_janitor, true))
        return CUMP_OK;
    pthread_t thread;
    int status = cump_thread_start(&thread, run_janitor, NULL);
    if (status < 0) {
        CUMP_STORE(release.has_janitor, false);
        return status;
    }
    pthread_setname_np(thread, "cump-janitor");
    pthread_detach(thread);
    return CUMP_OK;
}

/* What was on its way out is the parent's to finish. */
void cump_release_resume_child(void)
{
    release = (struct release){.lock = PTHREAD_MUTEX_INITIALIZER};
}
