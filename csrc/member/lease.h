/* A *lease* is this process's side of one hold: it counts the local users, and knows where the memory is.
 *
 *     last user goes --> host ------------------------------------+
 *                    \-> device --> (parked) --> fence passes ----+--> hold dropped --> keepalive returned
 *     message published ------------> its copies land ------------+
 *
 * The first step runs anywhere, with no GIL and no ledger lock. The others are taken by this process's
 * next call, or by its janitor thread.
 */
#ifndef CUMP_LEASE_H
#define CUMP_LEASE_H

#include "mapping.h"

enum cump_lease_state {
    CUMP_LEASE_IN_USE,
    CUMP_LEASE_PARKED, /* dropped where no fence could be set */
    CUMP_LEASE_FENCED,
    CUMP_LEASE_IN_FLIGHT, /* a sender's hold on a message whose copies are queued */
    CUMP_LEASE_LENT,      /* no hold: keeps its keepalive until the loan `object` is freed */
    CUMP_LEASE_VOID,      /* inherited by a fork, with nothing behind it */
    CUMP_LEASE_STATES
};

struct cump_range {
    const char *start, *end;
};

struct cump_stream {
    int ordinal;
    void *handle;
};

struct cump_fence {
    struct cump_memory *device;
    void *event;
};

struct cump_lease {
    uint32_t users; /* atomic */
    enum cump_lease_state state;
    cump_ref hold;
    cump_ref child_hold; /* during a fork */
    cump_id object;
    struct cump_lease *previous, *next; /* in use, the list of all; afterwards, `next` serves the queues */

    /* Of a block or an opened loan. */
    struct cump_memory *memory;
    struct cump_mapping *mapping;
    char *base;
    uint64_t size;
    bool is_indexed;
    struct cump_lease *lower, *higher; /* in the index */
    bool is_shared;                    /* all of it is passed on by reference */
    struct cump_range *shared;         /* or these parts are; under the leases' lock, as is `streams` */
    uint32_t shared_count;

    /* Of memory that a device may be reading. */
    bool is_handed_out;                      /* atomic: the user has had a tensor in it */
    const struct cump_memory_ops *fenced_by; /* set at its release */
    bool needs_drain;                        /* atomic: no event can cover it */
    struct cump_stream *streams;             /* that the stream fence must cover */
    struct cump_fence *fences;
    uint32_t stream_count, fence_count;
    void (*finish)(struct cump_lease *lease); /* optional: runs once the memory is out of use */
    void *backing;                            /* for `finish` */

    /* Of a queue; under the ledger's lock. */
    bool is_given; /* atomic: to the child of the next fork */
    uint32_t deaths_reported;

    /* Of a message in flight. */
    struct cump_signal signal;
    int64_t since;   /* also of a parked lease */
    void *keepalive; /* what the caller keeps alive meanwhile */
};

/* lease.c: leases in use */

/* Zeroed, with one user, and so far in no list. NULL if memory is out. */
struct cump_lease *cump_lease_new(void);
void cump_lease_free(struct cump_lease *lease);

/* Points a new lease at a hold of this member. Needs the ledger's lock. */
void cump_lease_bind(struct cump_lease *lease, cump_ref hold);

/* Makes a bound lease with a new hold on `target`. Needs the ledger's lock, and commits. */
int cump_lease_take(cump_ref target, struct cump_lease **lease);

/* Around a transaction that takes one hold for this member. The first makes a lease and takes the ledger's
 * lock. The second unlocks, and puts the lease to use, or undoes everything if `status` is an error. */
int cump_lease_begin(struct cump_lease **lease, struct cump_wait *wait);
int cump_lease_finish(int status, cump_ref hold, struct cump_lease **lease, struct cump_wait *wait);

static inline cump_ref cump_lease_ref(const struct cump_lease *lease)
{
    return (cump_ref)lease->object;
}

/* Puts a bound lease to use, mapping its block if need be. If the process has one for the same memory
 * already, `*lease` becomes that one. On failure it is released. */
int cump_lease_activate(struct cump_lease **lease, struct cump_wait *wait);

/* The same for one whose memory, if it has any, is not to be touched here. */
void cump_lease_list(struct cump_lease *lease);

void cump_lease_retain(struct cump_lease *lease);
void cump_lease_release(struct cump_lease *lease);

/* The lease that an address lies in, retained; or NULL. */
struct cump_lease *cump_lease_find(const void *address);

bool cump_lease_is_shared(struct cump_lease *lease, const void *address);
int cump_lease_mark_shared(struct cump_lease *lease, const char *start, uint64_t bytes);
int cump_lease_add_stream(struct cump_lease *lease, int ordinal, void *stream);

/* Makes a forked child the holder of the host memory and handles that it inherits. Call once. */
int cump_leases_guard_forks(void);

/* Says what the child of this thread's next fork is started with. */
void cump_leases_set_fork_role(uint64_t role);

/* release.c: leases on their way out */

/* Hands over a lease that has no users and is in no list. Its state says what it still waits for. */
void cump_release_begin(struct cump_lease *lease);

/* Moves on whatever has stopped waiting. A quick look tries the oldest of each kind only. */
enum cump_effort { CUMP_QUICK, CUMP_THOROUGH };
void cump_release_collect(enum cump_effort effort);

/* Whether a fence or a copy of this process has yet to be seen to pass. */
bool cump_release_awaits_device(void);

/* Takes the ledger's lock, and drops the holds that are due. Unlock with cump_graph_unlock. */
int cump_release_lock(struct cump_wait *wait);

/* Drops the holds that are due if the lock comes at once, and keeps the last error's explanation. */
void cump_release_promptly(void);

/* All of the above, now. */
int cump_release_flush(struct cump_wait *wait);

/* Waits until no message of this process is in flight. */
int cump_release_await_flights(struct cump_wait *wait);

/* Passes each returned keepalive to `drop`. */
void cump_release_take_keepalives(void (*drop)(void *keepalive));

/* For the sweeper, a thread that takes the keepalives which no call comes for. False once it is dismissed. */
bool cump_release_await_keepalives(void);
void cump_release_dismiss_sweeper(void);

int cump_janitor_start(void);
void cump_release_resume_child(void);

/* ready.c: this member's ready words */

/* Takes `count` words and a serial number. Word i is for a stream of `devices[i]` to write. */
int cump_signal_take(struct cump_signal *signal, struct cump_memory *const *devices, uint32_t count,
                     struct cump_wait *wait);

/* Writes word i from the CPU, for a stream that has nothing left to run. */
void cump_signal_land(const struct cump_signal *signal, uint32_t i);
bool cump_signal_is_doomed(const struct cump_signal *signal);
void cump_signals_resume_child(void);

#endif
