#include "lease.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "flight.h"
#include "index.h"
#include "ledger/allocator.h"

static struct {
    pthread_mutex_t lock; /* taken before the ledger's, and with it only for a fork */
    struct cump_lease *first;
    cump_ref child; /* the member that a fork is making */
} leases = {.lock = PTHREAD_MUTEX_INITIALIZER};

struct cump_lease *cump_lease_new(void)
{
    struct cump_lease *lease = malloc(sizeof *lease);
    if (lease)
        *lease = (struct cump_lease){.users = 1};
    else
        cump_status_explain("malloc failed");
    return lease;
}

static void free_lists(struct cump_lease *lease)
{
    cump_ranges_clear(&lease->shared);
    free(lease->streams);
    free(lease->fences);
}

void cump_lease_free(struct cump_lease *lease)
{
    if (lease)
        free_lists(lease);
    free(lease);
}

static bool has_passed_fence(struct cump_release *release, bool is_thorough)
{
    (void)is_thorough;
    struct cump_lease *lease = (struct cump_lease *)release;
    return lease->fenced_by->has_passed_fence(lease);
}

static void finish(struct cump_release *release)
{
    struct cump_lease *lease = (struct cump_lease *)release;
    if (lease->finish)
        lease->finish(lease);
    free_lists(lease);
}

static bool fence(struct cump_release *release)
{
    struct cump_lease *lease = (struct cump_lease *)release;
    bool is_set = lease->fenced_by->fence(lease);
    release->needs_drain = CUMP_LOAD(lease->needs_drain);
    return is_set;
}

static bool drain(const struct cump_release *list)
{
    return ((const struct cump_lease *)list)->fenced_by->drain(list);
}

static const struct cump_release_ops lease_ops = {has_passed_fence, finish, fence, drain};

void cump_lease_discard(struct cump_lease *lease)
{
    lease->release.ops = &lease_ops;
    lease->release.hold = lease->hold;
    cump_release_begin(&lease->release);
}

void cump_lease_bind(struct cump_lease *lease, cump_ref hold)
{
    lease->hold = hold;
    cump_ref target = CUMP_HOLD_AT(hold)->target;
    lease->object = cump_record_id(target);
    if (cump_ref_kind(target) == CUMP_FLAG)
        lease->is_private = CUMP_FLAG_AT(target)->is_private;
}

int cump_lease_take(cump_ref target, struct cump_lease **lease)
{
    cump_ref hold = 0;
    *lease = cump_lease_new();
    int status = *lease ? cump_hold_take(cump_self, target, 0, &hold) : CUMP_NO_MEMORY;
    if (status < 0) {
        cump_lease_free(*lease);
        *lease = NULL;
        return status;
    }
    cump_lease_bind(*lease, hold);
    cump_ledger_commit();
    return CUMP_OK;
}

int cump_lease_begin(struct cump_lease **lease, struct cump_wait *wait)
{
    *lease = cump_lease_new();
    int status = *lease ? cump_release_lock(wait) : CUMP_NO_MEMORY;
    if (status < 0) {
        cump_lease_free(*lease);
        *lease = NULL;
    }
    return status;
}

int cump_lease_finish(int status, cump_ref hold, struct cump_lease **lease, struct cump_wait *wait)
{
    if (status == CUMP_OK)
        cump_lease_bind(*lease, hold);
    if (cump_graph_finish(status) == CUMP_OK)
        return cump_lease_activate(lease, wait);
    cump_lease_free(*lease);
    *lease = NULL;
    return status;
}

/* Fails for a lease whose last user has just gone. */
static bool try_retain(struct cump_lease *lease)
{
    uint32_t users = CUMP_LOAD(lease->users);
    while (users > 0)
        if (__atomic_compare_exchange_n(&lease->users, &users, users + 1, true, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST))
            return true;
    return false;
}

/* A held block's place never changes, so it is read with no lock. */
static int locate_block(struct cump_lease *lease, struct cump_wait *wait)
{
    const struct cump_block *block = CUMP_BLOCK_AT((cump_ref)lease->object);
    cump_id segment = cump_segment_id(block->segment);
    int status = cump_mapping_open(segment, wait);
    if (status < 0)
        return status;
    lease->mapping = cump_mapping_find(segment);
    lease->memory = lease->mapping->memory;
    lease->base = lease->mapping->base + block->offset;
    lease->size = block->size;
    return CUMP_OK;
}

/* Returns the lease to use, which may be an earlier one. */
static struct cump_lease *enter(struct cump_lease *lease)
{
    struct cump_lease *other = lease->base ? cump_index_find(lease->base, lease->size) : NULL;
    if (other && other->object == lease->object && try_retain(other))
        return other;
    /* In the way is a dying lease of the same memory, or another loan of it, which serves as well. */
    if (other && CUMP_LOAD(other->users) == 0)
        cump_index_remove(other);
    if (lease->base && (!other || !cump_index_find(lease->base, lease->size)))
        cump_index_add(lease);
    lease->next = leases.first;
    if (lease->next)
        lease->next->previous = lease;
    leases.first = lease;
    return lease;
}

int cump_lease_activate(struct cump_lease **lease, struct cump_wait *wait)
{
    struct cump_lease *fresh = *lease;
    int status = cump_is_mappable(cump_lease_ref(fresh)) ? locate_block(fresh, wait) : CUMP_OK;
    *lease = NULL;
    if (status == CUMP_OK) {
        pthread_mutex_lock(&leases.lock);
        *lease = enter(fresh);
        pthread_mutex_unlock(&leases.lock);
    }
    if (*lease != fresh)
        cump_lease_discard(fresh); /* nobody has seen its memory, so there is nothing to fence */
    return status;
}

void cump_lease_list(struct cump_lease *lease)
{
    pthread_mutex_lock(&leases.lock);
    enter(lease);
    pthread_mutex_unlock(&leases.lock);
}

void cump_lease_retain(struct cump_lease *lease)
{
    CUMP_ADD(lease->users, 1);
}

/* A GPU reads page-locked host memory late too: a non-blocking upload from it returns at once. */
static const struct cump_memory_ops *find_fence(const struct cump_lease *lease)
{
    if (!lease->memory || !CUMP_LOAD(lease->is_handed_out))
        return NULL;
    if (lease->memory->ops->fence)
        return lease->memory->ops;
    struct cump_memory *pinned_by = lease->mapping ? CUMP_LOAD(lease->mapping->pinned_by) : NULL;
    return pinned_by ? pinned_by->ops : NULL;
}

static bool is_copy_on_write(const struct cump_lease *lease)
{
    return lease->memory == &cump_host_memory && lease->mapping && lease->mapping->is_sealed;
}

void cump_lease_release(struct cump_lease *lease)
{
    if (!lease || CUMP_ADD(lease->users, -1) > 0)
        return;
    pthread_mutex_lock(&leases.lock);
    /* A process that attaches again is to find the original, and not its own writes. */
    if (lease->is_indexed && is_copy_on_write(lease))
        madvise(lease->base, lease->size, MADV_DONTNEED);
    cump_index_remove(lease);
    *(lease->previous ? &lease->previous->next : &leases.first) = lease->next;
    if (lease->next)
        lease->next->previous = lease->previous;
    pthread_mutex_unlock(&leases.lock);

    if (lease->is_void) {
        cump_lease_free(lease);
        return;
    }
    lease->fenced_by = find_fence(lease);
    if (lease->fenced_by) {
        struct cump_release *release = &lease->release;
        release->stage = lease->fenced_by->fence(lease) ? CUMP_RELEASE_FENCED : CUMP_RELEASE_PARKED;
        release->since = release->stage == CUMP_RELEASE_PARKED ? cump_now() : 0;
        release->bytes = lease->size;
        release->needs_drain = CUMP_LOAD(lease->needs_drain);
        release->is_in_gpu_arena =
            lease->memory != &cump_host_memory && cump_ref_kind(cump_lease_ref(lease)) != CUMP_LOAN;
    }
    cump_lease_discard(lease);
}

struct cump_lease *cump_lease_find(const void *address)
{
    pthread_mutex_lock(&leases.lock);
    struct cump_lease *lease = cump_index_find(address, 1);
    /* Another process would not see this one's writes to a sealed block, so that counts as private memory. */
    if (lease && (is_copy_on_write(lease) || !try_retain(lease)))
        lease = NULL;
    pthread_mutex_unlock(&leases.lock);
    return lease;
}

bool cump_lease_is_shared(struct cump_lease *lease, const void *address)
{
    pthread_mutex_lock(&leases.lock);
    bool is_shared = lease->is_shared || cump_ranges_contain(&lease->shared, address);
    pthread_mutex_unlock(&leases.lock);
    return is_shared;
}

int cump_lease_mark_shared(struct cump_lease *lease, const char *start, uint64_t bytes)
{
    int status = CUMP_OK;
    pthread_mutex_lock(&leases.lock);
    if (start == lease->base && bytes == lease->size)
        lease->is_shared = true;
    if (!lease->is_shared)
        status = cump_ranges_add(&lease->shared, start, start + bytes);
    pthread_mutex_unlock(&leases.lock);
    return status;
}

int cump_lease_add_stream(struct cump_lease *lease, int ordinal, void *stream)
{
    int status = CUMP_OK;
    pthread_mutex_lock(&leases.lock);
    uint32_t i = 0;
    while (i < lease->stream_count &&
           (lease->streams[i].ordinal != ordinal || lease->streams[i].handle != stream))
        i++;
    if (i == lease->stream_count) {
        struct cump_stream *streams = realloc(lease->streams, (i + 1) * sizeof *streams);
        if (streams) {
            streams[lease->stream_count++] = (struct cump_stream){ordinal, stream};
            lease->streams = streams;
        } else {
            status = cump_status_of_errno("realloc");
        }
    }
    pthread_mutex_unlock(&leases.lock);
    return status;
}

static bool is_inherited(const struct cump_lease *lease)
{
    bool is_on_device = lease->memory && lease->memory != &cump_host_memory;
    return lease->hold && !lease->is_void && !lease->is_private && !is_on_device &&
           !cump_rules[cump_ref_kind((cump_ref)lease->object)]->is_private;
}

static _Thread_local uint64_t fork_role;

void cump_leases_set_fork_role(uint64_t role)
{
    fork_role = role;
}

/* Between a fork that is given a role and its claim, which the keeper needs in order to tell terminate() from
 * a kill. SIGTERM is held back meanwhile, so a child that ends without a claim has failed. */
static _Thread_local struct {
    bool is_due, has_blocked;
} claim;

/* Says whether it was blocked before. */
static bool mask_termination(int how)
{
    sigset_t signals;
    sigset_t former;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    return pthread_sigmask(how, &signals, &former) == 0 && sigismember(&former, SIGTERM);
}

static void expect_claim(void)
{
    struct sigaction action;
    bool is_fatal = sigaction(SIGTERM, NULL, &action) == 0 && action.sa_handler == SIG_DFL;
    claim.has_blocked = is_fatal && !mask_termination(SIG_BLOCK);
    claim.is_due = true;
}

static void allow_termination(void)
{
    if (claim.has_blocked)
        mask_termination(SIG_UNBLOCK);
    claim.is_due = claim.has_blocked = false;
}

void cump_leases_claim_fork(void)
{
    struct cump_wait wait = {.deadline = CUMP_FOREVER};
    if (claim.is_due)
        cump_member_enter(&wait); /* its first call meets any error again */
    allow_termination();
}

static int take_child_hold(cump_ref child, struct cump_lease *lease)
{
    cump_ref target = (cump_ref)lease->object;
    bool is_given = fork_role && CUMP_EXCHANGE(lease->is_given, false);
    const struct cump_rules *rules = cump_rules[cump_ref_kind(target)];
    return rules->inherit ? rules->inherit(child, target, is_given, &lease->child_hold)
                          : cump_hold_take(child, target, 0, &lease->child_hold);
}

static int take_child_holds(cump_ref child)
{
    struct cump_wait wait = {.deadline = CUMP_FOREVER};
    int status = cump_graph_lock(&wait);
    if (status < 0)
        return status;
    CUMP_STORE(CUMP_MEMBER_AT(child)->role, fork_role);
    for (struct cump_lease *lease = leases.first; lease && status == CUMP_OK; lease = lease->next) {
        if (is_inherited(lease))
            status = take_child_hold(child, lease);
        if (status == CUMP_OK)
            cump_ledger_commit();
    }
    return cump_graph_finish(status);
}

/* The child's holds are taken before it exists, because the parent may drop its own at once afterwards. */
static void prepare_fork(void)
{
    leases.child = cump_member_prepare_fork();
    pthread_mutex_lock(&leases.lock);
    if (leases.child && take_child_holds(leases.child) < 0)
        leases.child = 0;
    /* Failing that, the parent keeps for good the memory that the child can see. */
    for (struct cump_lease *lease = leases.first; lease && !leases.child; lease = lease->next)
        if (is_inherited(lease) && lease->base)
            try_retain(lease);
    if (leases.child && fork_role)
        expect_claim();
    fork_role = 0;
    /* Nothing else tells `resume_parent` whether the fork has failed. Another library's handler could leave
     * the same error, and then a child that is killed before its claim goes unreported. */
    errno = 0;
}

static void resume_parent(void)
{
    if (claim.is_due && (errno == EAGAIN || errno == ENOMEM)) /* a child that never was has not failed */
        CUMP_STORE(CUMP_MEMBER_AT(leases.child)->role, 0);
    pthread_mutex_unlock(&leases.lock);
    cump_member_resume_parent();
    allow_termination();
}

static void resume_child(void)
{
    pthread_mutex_init(&leases.lock, NULL);
    cump_member_resume_child(leases.child);
    cump_devices.resume_child();
    if (!cump_self)
        return;
    for (struct cump_lease *lease = leases.first; lease; lease = lease->next) {
        if (leases.child && is_inherited(lease)) {
            lease->hold = lease->child_hold;
        } else {
            lease->is_void = true;
            cump_index_remove(lease);
        }
    }
    cump_mappings_resume_child();
    cump_release_resume_child();
    cump_signals_resume_child();
}

int cump_leases_guard_forks(void)
{
    errno = pthread_atfork(prepare_fork, resume_parent, resume_child);
    return errno == 0 ? CUMP_OK : cump_status_of_errno("pthread_atfork");
}
