/* The ledger: everything that the processes of one domain share, apart from payloads.
 *
 * The ledger is a graph of *objects* joined by *holds*. A hold says "this owner keeps that target
 * alive", and sits in its owner's list:
 *
 *     member --> queue --> message --> block, loan, queue, flag
 *        \-------------------^-----------^
 *
 * So a queue's list is its FIFO, a message's list is what it carries, and a member's list is exactly what
 * must be given back when that process dies. A field marked "counted" keeps its object alive as a hold does,
 * and takes no record. An object is freed when the last of both has gone.
 *
 * Unless a field says otherwise it is written under `lock`, through CUMP_SET, which first saves the old
 * value in `undo`. Whoever finds the lock's owner dead plays the log backwards, so a transaction is whole
 * or absent. Records link by 32-bit *refs* (kind and index); an *id* adds the record's generation, and is
 * the form that may be kept without a hold.
 */
#ifndef CUMP_LAYOUT_H
#define CUMP_LAYOUT_H

#include <assert.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "descriptor.h"

#define CUMP_MAGIC 0x706d7563U /* "cump" */
#define CUMP_LAYOUT_VERSION 3U

/* Only address space is set aside for these; memory is taken as the tables fill. */
#ifndef CUMP_MAX_PROCESSES
#define CUMP_MAX_PROCESSES 4095U
#endif
#define CUMP_MAX_MEMBERS \
    (2 * CUMP_MAX_PROCESSES) /* the domain, the processes, and their children's stand-ins */
#ifndef CUMP_MAX_QUEUES
#define CUMP_MAX_QUEUES (1U << 16)
#endif
#ifndef CUMP_MAX_BLOCKS
#define CUMP_MAX_BLOCKS (1U << 23)
#endif
#ifndef CUMP_MAX_HOLDS
#define CUMP_MAX_HOLDS (1U << 24)
#endif
#ifndef CUMP_MAX_MESSAGES
#define CUMP_MAX_MESSAGES (1U << 22)
#endif
#ifndef CUMP_MAX_SEGMENTS
#define CUMP_MAX_SEGMENTS (1U << 16)
#endif
#ifndef CUMP_MAX_TASKS
#define CUMP_MAX_TASKS (1U << 22)
#endif
#define CUMP_MAX_POOLS (1U << 14)
#define CUMP_MAX_MAILBOXES (1U << 18)
#define CUMP_MAX_WORKERS (1U << 16)
#define CUMP_MAX_PLACES (1U << 17)
#define CUMP_MAX_WAIT_SETS (1U << 17)
#define CUMP_MAX_WATCHES (1U << 21)
#define CUMP_NAME_BUCKETS (1U << 14)
#define CUMP_MAX_LOANS (1U << 18)
#define CUMP_MAX_FLAGS (1U << 18)
#define CUMP_MAX_SUBSCRIPTIONS 1024U /* of one broadcast: all are served in one transaction */
#define CUMP_MAX_ARENAS 64U          /* the host and 63 GPUs: a set of arenas is one word */
#define CUMP_MAX_STREAMS 16U         /* that one message can wait for */
#define CUMP_READY_WORDS 1024U       /* of one member: the copies that it can have in flight */
#define CUMP_UNDO_ENTRIES (64U * CUMP_MAX_SUBSCRIPTIONS)

#define CUMP_UUID_BYTES 16
#define CUMP_IPC_HANDLE_BYTES 64
#define CUMP_DIGEST_BYTES 32
#define CUMP_LABEL_BYTES 64
#define CUMP_SUMMARY_BYTES 192
#define CUMP_TASK_NAME_BYTES 48
#define CUMP_TIME_BINS 128U

typedef uint32_t cump_ref; /* kind << 28 | index; 0 is none */
typedef uint64_t cump_id;  /* generation << 32 | ref */

enum cump_kind {
    CUMP_HOLD = 1,
    CUMP_MEMBER,
    CUMP_QUEUE,
    CUMP_MESSAGE,
    CUMP_BLOCK,
    CUMP_LOAN,
    CUMP_FLAG,
    CUMP_PLACE,
    CUMP_WATCH,
    CUMP_WAIT_SET,
    CUMP_POOL,
    CUMP_MAILBOX,
    CUMP_WORKER,
    CUMP_TASK,
    CUMP_KINDS
};

/* Starts every record of every table. */
struct cump_record {
    uint32_t generation; /* odd while in use */
    cump_ref next;       /* the free list; in use, a hold's successor, or the dying or the due objects */
};

struct cump_object {
    struct cump_record record;
    uint32_t refs; /* holds on it, and counted fields */
    cump_ref first_hold, last_hold;
};

/* A list of records, each of which has a link for it. It keeps nothing alive. */
struct cump_list {
    cump_ref first, last;
};

struct cump_link {
    cump_ref previous, next;
};

/* Starts every object that a wait set can watch. */
#define CUMP_WATCHABLE         \
    struct cump_object object; \
    struct cump_list watches

struct cump_watchable {
    CUMP_WATCHABLE;
};

enum {
    CUMP_HOLD_SENDING = 1,    /* a sender's hold on its message, from reservation until the copy has run */
    CUMP_HOLD_PRODUCER = 2,   /* counted in the target queue's `producers` */
    CUMP_HOLD_TICKET = 4,     /* keeps the target alive while its pickled handle travels */
    CUMP_HOLD_READER = 8,     /* the target subscription ends with this hold */
    CUMP_HOLD_HAS_PUT = 16,   /* of a producer, which until then is only presumed to be one */
    CUMP_HOLD_REPLACES = 32,  /* of a producer that is counted in its queue's `deaths.replaced` */
    CUMP_HOLD_BYSTANDER = 64, /* of a subscription, by a process that is not expected to read it */
    CUMP_HOLD_HAS_READ = 128, /* of a queue */
    CUMP_HOLD_MAIN = 256,     /* of a pool's or a worker's owner, or a stream's or a mailbox's caller */
    CUMP_HOLD_LENDER = 512,   /* of a loan, until its lender has seen that it has no other */
    CUMP_HOLD_CLAIM = 1024,   /* of a named queue, by the one process that may put its single message */
};

struct cump_hold {
    struct cump_record record;
    cump_ref previous, owner, target;
    uint32_t flags;
};

/* Something to wait on. Atomics outside the lock and the undo log: a condition is only ever a hint. */
struct cump_condition {
    uint32_t changes;   /* the futex word */
    uint32_t sleepers;  /* too high after a sleeper is killed, which costs a system call per notice */
    int64_t spin_until; /* ns; until then one waiter is awake and watching `changes` */
};

enum cump_end { CUMP_END_OPEN, CUMP_END_CLEAN, CUMP_END_FAILED };

/* A process, or a stand-in that owns the tickets of a child that has yet to join. The keeper alone takes
 * and frees these records, with no lock. Member 0 is the domain itself, and owns all other tickets. */
struct cump_member {
    struct cump_object object;
    int32_t pid;          /* keeper, atomic; 0 while unknown */
    uint32_t end;         /* atomic: the member, its parent, or the keeper once it is dead */
    uint32_t is_worker;   /* keeper: cump started it, so any end but a clean exit is a failure */
    uint32_t has_janitor; /* member, atomic */
    uint32_t swept_epoch; /* member, atomic: the last `retire_epoch` that it has acted on */
    uint64_t
        role; /* atomic: it or its parent. Stands for the function that it was started with; 0 if unknown */
    uint64_t fencing_bytes;          /* member, atomic hint: GPU memory released but for its fence */
    struct cump_condition condition; /* wakes its janitor */
    struct cump_list quiet_sets,
        untended_sets;            /* its wait sets with sockets; the janitor sees to the second */
    struct cump_list ended_loans; /* its own, which nobody else holds any more */
};

enum {
    CUMP_QUEUE_DROP_OLDEST = 1,
    CUMP_QUEUE_BROADCAST = 2, /* its own list keeps only the newest message, for late subscribers */
    CUMP_QUEUE_NAMED = 4,     /* outlives its last handle while it has messages */
    CUMP_QUEUE_SHUT_DOWN = 16,
    CUMP_QUEUE_SUBSCRIPTION = 32,
    CUMP_QUEUE_ENDED = 64, /* a subscription that has left its broadcast */
    CUMP_QUEUE_OFFERED =
        128,                /* a subscription that several were given, for the first of them that reads it */
    CUMP_QUEUE_TAKEN = 256, /* and one has */
    CUMP_QUEUE_ACTOR = 512, /* its message is an actor's handle, and goes when the claim does */
    CUMP_QUEUE_RESIDENT = 1024, /* its message is a resident model */
    CUMP_QUEUE_KEPT = 2048,     /* a subscription that outlives its reader, for that one's replacement */
    CUMP_QUEUE_DATASET = 4096,  /* its message describes a dataset, and goes with the last handle */
    CUMP_QUEUE_STORE = 8192,    /* its messages keep a dataset's memory */
};

struct cump_queue_options {
    uint64_t maxsize, max_bytes; /* 0 is no limit */
    uint64_t reserve;            /* bytes of segments that are kept for it */
    uint32_t flags;
    uint8_t name_digest[CUMP_DIGEST_BYTES];
    char summary[CUMP_SUMMARY_BYTES]; /* all who open one name must agree on this text */
    char label[CUMP_LABEL_BYTES];     /* the start of the name, for display */
};

struct cump_death {
    int32_t pid;
    uint32_t had_put;
};

/* The producers of a queue that were killed or failed. One that had not put may have been a reader, so the
 * readers of its own role are not told of it. */
struct cump_deaths {
    uint32_t count, replaced;
    uint32_t run; /* how many of the latest had not put, and were all of `run_role` */
    uint64_t run_role;
    struct cump_death last, before_run;
};

enum { CUMP_LENGTH, CUMP_ENTRIES, CUMP_HITS, CUMP_MISSES, CUMP_TALLIES };

struct cump_queue {
    CUMP_WATCHABLE;
    struct cump_list line; /* the places of the senders that wait for room */
    cump_ref next_named;   /* in its name's bucket */
    cump_ref sole_sender;  /* of every message since it was last empty, or 0 */
    int32_t last_failed;   /* the pid of the last process to fail after reading or feeding it */
    uint32_t producers;    /* of a subscription, this and `deaths` are its broadcast's */
    struct cump_deaths deaths;
    uint32_t bystanders;               /* holds on a subscription that have CUMP_HOLD_BYSTANDER */
    int64_t let_go_at;                 /* ns; when one of its other holds last went */
    uint32_t claims;                   /* holds that have CUMP_HOLD_CLAIM: 0 or 1 */
    uint32_t unreported_losses;        /* the next reader warns of these */
    uint64_t count, bytes;             /* published and undelivered */
    uint64_t reserved, reserved_bytes; /* admitted, and still being written */
    uint64_t kept_bytes;               /* of the segments that are kept for it */
    uint64_t puts, gets, dropped;
    uint64_t unfinished; /* puts, less drops and task_done calls */
    cump_ref broadcast;  /* counted */
    cump_ref first_subscription, next_subscription;
    uint32_t subscriptions;
    struct cump_queue_options options; /* fixed, but for two flags */
    uint64_t tallies[CUMP_TALLIES];    /* of a store: anyone, atomic */
    _Alignas(64) struct cump_condition readable;
    _Alignas(64) struct cump_condition finished;
};

/* A sender's place in the line for a full queue. */
struct cump_place {
    CUMP_WATCHABLE;
    cump_ref queue; /* counted */
    struct cump_link link;
    uint64_t bytes;
    int64_t since, offered_at; /* ns; the second is 0 unless it is first, and its message fits */
    struct cump_condition condition;
};

/* What a sender's GPU streams write when they reach the end of a message's copies. A member's serial
 * numbers only grow, and it reuses a word only after the last one landed, so "word >= serial" stays true. */
struct cump_signal {
    uint64_t serial; /* 0: nothing to wait for */
    uint32_t count;
    uint16_t words[CUMP_MAX_STREAMS];
};

/* Holds its head block first, then its other blocks and whatever it carries by reference. Its sender
 * fills it in while nobody else can reach it. */
struct cump_message {
    struct cump_object object;
    cump_ref sender;      /* a live member while `signal.serial` is set */
    cump_ref reserved_in; /* counted: the queue, from admission until publication */
    uint32_t slots;       /* the length of its list of holds */
    uint32_t is_lost;     /* its copy will never run */
    uint32_t has_loan;    /* a reader holds the message until it has opened that, so that the lender knows */
    cump_id queue;        /* 0 for a task's call or reply */
    uint64_t bytes;
    uint64_t gpus; /* the arenas that its tensors arrive in */
    struct cump_signal signal;
};

struct cump_block {
    struct cump_object object;
    uint16_t segment;
    uint16_t is_snapshot; /* on the host: see cump_view. Its first holder sets it, unlogged */
    uint64_t offset, size;
    cump_ref before, after;            /* neighbours in the segment */
    cump_ref previous_free, next_free; /* neighbours in the bin */
    uint32_t is_free;
    uint32_t age; /* of a free one: the keeper's looks at it, not logged; or one of these two */
};

/* Its pages have gone back to the system, and come again as they are touched. */
#define CUMP_HOLLOW UINT32_MAX
/* The keeper is giving its pages back, and meanwhile it is neither free nor held. */
#define CUMP_SET_ASIDE (UINT32_MAX - 1)

/* GPU memory that stays in its lender's own allocation. If the lender exits first, it holds a block
 * with a copy. */
struct cump_loan {
    struct cump_object object;
    uint32_t carriers;  /* holds by messages and tickets: readers still to come */
    uint32_t borrowers; /* all holds but its lender's */
    cump_ref lender;    /* while that has its hold */
    struct cump_link in_ended;
    struct cump_release *release; /* fixed; for its lender alone to follow */
    struct cump_loan_terms {
        cump_id lender;
        uint64_t allocation, allocation_size; /* the address is the lender's */
        uint64_t offset, size;
        uint32_t arena;
        uint8_t handle[CUMP_IPC_HANDLE_BYTES];
    } terms; /* fixed */
};

/* An Event. */
struct cump_flag {
    CUMP_WATCHABLE;
    uint32_t sets, is_set;
    uint32_t holds;      /* its refs, but for those of watches */
    uint32_t is_private; /* no forked child inherits it, from any process that holds it */
    struct cump_condition condition;
};

enum cump_readiness {
    CUMP_NOT_READY,
    CUMP_PENDING, /* will be ready once a GPU has got to it, which nobody announces */
    CUMP_READY,
};

enum {
    CUMP_WATCH_ONCE = 1,   /* ends as it is reported */
    CUMP_WATCH_DEATHS = 2, /* of a queue: also ready when its producers have died */
    CUMP_WATCH_NEWS = 4,   /* also ready when a task is called off, or a pool has news for its supervisor */
    CUMP_WATCH_ALWAYS = 8, /* ready for a reason that only its own process knows */
    CUMP_WATCH_END = 16,   /* also ready when nothing holds a flag, or nobody claims a queue */
};

/* Held by its wait set. */
struct cump_watch {
    struct cump_object object;
    cump_ref set, hold;
    cump_ref target; /* counted */
    struct cump_link in_target, in_set;
    uint32_t flags, readiness;
    uint32_t seen; /* what its process knows of already: a queue's deaths, or a flag's sets */
    uint64_t key;
};

struct cump_wait_set {
    struct cump_object object;
    cump_ref member;
    struct cump_list ready, pending;
    struct cump_link in_member;
    uint32_t has_socket, is_untended;
    uint32_t is_readable;          /* not logged, since it follows the socket */
    struct cump_descriptor socket; /* the member's own, and not logged */
    struct cump_condition condition;
};

enum {
    CUMP_POOL_CLOSED = 1, /* only feeders may add tasks, and it ends with the last one */
    CUMP_POOL_ENDED = 2,
    CUMP_POOL_FAILED = 4,    /* it ended without being asked to */
    CUMP_POOL_ABANDONED = 8, /* it is closed, and its end will not wait for its workers to leave */
};

struct cump_pool_options {
    uint32_t size, retries;
    uint64_t max_pending; /* 0 is no limit, here and below */
    int64_t timeout;      /* ns */
    bool retries_overruns;
    bool outlasts_failed_starts; /* of replacements, while some other worker is ready */
    char label[CUMP_LABEL_BYTES];
};

/* How long the last few thousand tasks took, in four bins to each doubling of microseconds. Not logged. */
struct cump_times {
    uint16_t count, bins[CUMP_TIME_BINS];
};

struct cump_pool {
    CUMP_WATCHABLE;
    uint32_t flags;
    uint32_t has_news;        /* its supervisor has something to do */
    int32_t owner;            /* a pid */
    cump_ref failure;         /* counted: a message that says why it ended, or 0 */
    struct cump_list tasks;   /* all that are unfinished, each counted */
    struct cump_list waiting; /* those that any worker may take */
    struct cump_list idle;    /* workers, the latest first; one is woken for each task */
    struct cump_list choosy;  /* workers that may not take it, so all are woken */
    struct cump_list workers;
    uint32_t ready_workers, feeders;
    uint64_t unfinished, unfinished_futures, running;
    uint64_t serial, finished, started, batches, restarts, errors;
    struct cump_times waiting_times, running_times;
    struct cump_pool_options options; /* fixed */
    struct cump_condition condition;
};

enum cump_succession { CUMP_NO_SUCCESSOR, CUMP_SUCCESSOR_BESIDE, CUMP_SUCCESSOR_AFTER };

/* Tasks in order. A worker's mailbox has those for one index, and outlives each worker of that index. A
 * caller's has the ordered ones that wait for another task's result, and those that it has sent since. */
struct cump_mailbox {
    CUMP_WATCHABLE;
    cump_ref pool; /* counted */
    struct cump_list waiting;

    cump_ref worker;
    uint32_t version; /* how many times a successor has taken over */
    uint32_t wants_successor;
    uint32_t has_been_ready;

    uint32_t unfinished; /* of its caller's tasks */
    cump_ref last_hold;  /* its caller's, from the end of the lease until those have finished */
    uint32_t is_feeder, is_dead;
    uint32_t is_token; /* it has no tasks, and its pool is abandoned as it is freed */
};

enum {
    CUMP_WORKER_READY = 1,
    CUMP_WORKER_SUCCESSOR = 2, /* takes over its mailbox once it is ready */
    CUMP_WORKER_RETIRING = 4,  /* one has taken over from it */
    CUMP_WORKER_CONDEMNED = 8, /* it is about to be killed */
    CUMP_WORKER_HAS_RUN = 32,
    CUMP_WORKER_BURIED = 64,
    CUMP_WORKER_IDLE = 128, /* these two say which list `in_waiters` is for */
    CUMP_WORKER_CHOOSY = 256,
};

struct cump_worker {
    CUMP_WATCHABLE;
    cump_ref pool, mailbox; /* counted */
    cump_ref report;        /* counted: a message that says how it died, or 0 */
    uint32_t flags, index;
    int32_t pid;
    char ruin[CUMP_LABEL_BYTES]; /* its own, as it exits: the driver's error that has ruined its context */
    cump_id member;              /* once it is ready */
    struct cump_list running;
    struct cump_link in_pool, in_waiters;
    uint32_t unlanded;  /* its own, atomic and not logged: its replies that wait for a GPU */
    int64_t alerted_at; /* ns; a hint, not logged: when a task came that only waits for another's result */
    int64_t heard_at;   /* ns; not logged: the last sign of life from its event loop, or 0 if it gives none */
    _Alignas(64) struct cump_condition condition;
};

enum cump_task_state {
    CUMP_TASK_HELD, /* for another task's result, or behind an ordered task that is */
    CUMP_TASK_WAITING,
    CUMP_TASK_RUNNING,
    CUMP_TASK_RETURNED, /* from here on it is finished */
    CUMP_TASK_RAISED,
    CUMP_TASK_CANCELLED,
    CUMP_TASK_DIED, /* for this and the next, `reply` is its worker's report */
    CUMP_TASK_TIMED_OUT,
    CUMP_TASK_ENDED, /* `reply` is its pool's failure */
};

enum {
    CUMP_TASK_FUTURE = 1, /* counted in its pool's `unfinished_futures` */
    CUMP_TASK_CALLED_OFF = 2,
    CUMP_TASK_OVERRUN = 4,
    CUMP_TASK_PRIVATE = 8,  /* its caller's forked children have no use for its reply */
    CUMP_TASK_CUT_OFF = 16, /* a stream that was called off by its pool's owner, and not by its reader */
    CUMP_TASK_ORDERED = 32, /* it is not offered to a worker before its caller's earlier ordered ones */
    CUMP_TASK_BATCHED = 64, /* a batch of another method may pass it */
};

/* While it is unfinished it holds the queues that it was given, whose readers are told if it dies. */
struct cump_task {
    CUMP_WATCHABLE;
    uint32_t state, flags, method, retries_left;
    cump_ref pool, caller, mailbox; /* counted until it finishes; the last is 0 if any worker may take it */
    cump_ref call, reply;           /* counted messages */
    cump_ref stream;                /* counted: a queue for the replies before the last, or 0 */
    cump_ref worker;
    int32_t blamed;              /* the pid whose death ended it, or 0 */
    cump_ref next_input;         /* the first of its call's holds that may be on an unfinished task */
    cump_ref awaited;            /* the input that it is held for */
    struct cump_list dependents; /* the tasks that are held for it */
    struct cump_link in_pool, in_awaited, in_line; /* the last, in the list that its state names */
    uint64_t serial;    /* its place in the order of coming, and at last in the order of finishing */
    int64_t came_at;    /* ns; when it began to wait */
    int64_t taken_at;   /* ns */
    int64_t started_at; /* ns; 0 while its time does not count */
    char name[CUMP_TASK_NAME_BYTES]; /* fixed */
    struct cump_condition condition;
};

/* Sizes are kept apart so that a small, long-lived block never pins a huge segment. */
enum cump_size_class {
    CUMP_CLASS_SMALL,
    CUMP_CLASS_MEDIUM,
    CUMP_CLASS_HUGE, /* one block to a segment */
    CUMP_SIZE_CLASSES,
    CUMP_CLASS_FOREIGN = CUMP_SIZE_CLASSES, /* another library's shared file: one block, never reused */
    CUMP_CLASS_SEALED,     /* likewise; its maker fills it, and after that nobody's writes reach it */
    CUMP_CLASS_DESCRIPTOR, /* likewise, but a pipe or the like, which is never mapped */
};

/* The keeper alone takes and frees these. It writes the first four fields, `generation` last, before it
 * tells anyone the id; it frees one under the lock. */
struct cump_segment {
    uint32_t generation; /* odd while in use */
    uint32_t arena, size_class;
    uint64_t size;
    cump_ref first_block; /* 0 until its maker installs it */
    int64_t idle_since;   /* ns; meaningful while it has no block in use */
    cump_id kept_for;     /* the queue whose `reserve` keeps it, for as long as that lives */
    uint32_t paging;      /* atomic: one of the below */
};

/* A GPU goes on using the pages that it has locked, so those must never be given back from under it. */
enum { CUMP_PAGEABLE, CUMP_BEING_HOLLOWED, CUMP_PAGE_LOCKED };

#define CUMP_BIN_LEVELS 48U
#define CUMP_BINS_PER_LEVEL 32U

/* Two-level segregated fit: a level for each power of two, cut into equal bins. */
struct cump_bins {
    uint64_t level_map;
    uint32_t bin_map[CUMP_BIN_LEVELS];
    cump_ref first[CUMP_BIN_LEVELS][CUMP_BINS_PER_LEVEL];
    uint64_t bytes; /* of this size class's segments */
};

#define CUMP_HOST_ARENA 0U

struct cump_arena {
    uint8_t uuid[CUMP_UUID_BYTES]; /* fixed; zero for the host */
    uint64_t segments, bytes, used_blocks, used_bytes;
    struct cump_condition freed;
    struct cump_bins classes[CUMP_SIZE_CLASSES];
};

/* A table takes memory, and gives it back, a *page* of records at a time. */
#define CUMP_PAGE_RECORDS 512U
#define CUMP_MAX_PAGES (1U << 15)

struct cump_table {
    uint32_t used;   /* records ever taken */
    uint32_t backed; /* records with memory behind them; only grows, so it is not logged */
    cump_ref first_free;
    uint32_t free;       /* the length of that list */
    uint32_t set_aside;  /* free records that the keeper has taken off it to sort */
    uint32_t vacant;     /* pages with no memory, whose records are free but in no list */
    uint32_t generation; /* above any that a record of those has had */
};

struct cump_undo {
    uint32_t offset, width; /* bytes */
    uint64_t value;
};

struct cump_ledger {
    /* Fixed by the keeper before anyone attaches. */
    uint32_t magic, version;
    uint64_t abi;       /* the C library, whose mutex this holds, and the size of this struct */
    uint64_t nonce;     /* tells this domain from an earlier one at the same address */
    uint32_t secret[2]; /* what its datagrams say; unlike the nonce, it is in no socket's name */
    int32_t keeper_pid;

    /* Atomics outside the lock. */
    uint32_t members_used, segments_used; /* keeper: bounds for scans */
    uint32_t retire_epoch;                /* keeper: moves when segments have been retired */
    uint32_t has_spent_segment;           /* anyone sets, the keeper clears */
    uint32_t has_last_member;             /* the last to leave sets, and the keeper clears as another joins */

    _Alignas(64) pthread_mutex_t lock; /* robust, process-shared */
    uint32_t undo_count;               /* storing 0 is the commit */
    cump_ref first_dying;              /* objects that lost their last hold; empty whenever unlocked */
    struct cump_list due;              /* objects with a step to take, each counted; likewise */
    uint32_t arena_count;
    _Alignas(64) struct cump_table tables[CUMP_KINDS];
    struct cump_undo undo[CUMP_UNDO_ENTRIES];
    struct cump_arena arenas[CUMP_MAX_ARENAS];
    struct cump_bins hollow[CUMP_CLASS_HUGE]; /* the host's hollow blocks, which are used last */
    struct cump_segment segments[CUMP_MAX_SEGMENTS];
    struct cump_member members[CUMP_MAX_MEMBERS];
    cump_ref named[CUMP_NAME_BUCKETS];

    _Alignas(4096) uint64_t ready_words[CUMP_MAX_MEMBERS][CUMP_READY_WORDS]; /* the member's GPUs write */
    uint16_t vacant_pages[CUMP_KINDS][CUMP_MAX_PAGES];
    struct cump_queue queues[CUMP_MAX_QUEUES];
    struct cump_flag flags[CUMP_MAX_FLAGS];
    struct cump_place places[CUMP_MAX_PLACES];
    struct cump_watch watches[CUMP_MAX_WATCHES];
    struct cump_wait_set wait_sets[CUMP_MAX_WAIT_SETS];
    struct cump_pool pools[CUMP_MAX_POOLS];
    struct cump_mailbox mailboxes[CUMP_MAX_MAILBOXES];
    struct cump_worker workers[CUMP_MAX_WORKERS];
    struct cump_task tasks[CUMP_MAX_TASKS];
    struct cump_loan loans[CUMP_MAX_LOANS];
    struct cump_message messages[CUMP_MAX_MESSAGES];
    struct cump_block blocks[CUMP_MAX_BLOCKS];
    struct cump_hold holds[CUMP_MAX_HOLDS];
};

static_assert(sizeof(void *) == 8, "cump needs a 64-bit address space");
static_assert(sizeof(struct cump_hold) == 24, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(sizeof(struct cump_block) == 64, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(sizeof(struct cump_message) == 112, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(sizeof(struct cump_member) == 96, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(offsetof(struct cump_queue, options) == 208, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(CUMP_MAX_HOLDS <= CUMP_MAX_PAGES * CUMP_PAGE_RECORDS, "the largest table's pages have numbers");
static_assert(CUMP_MAX_SEGMENTS <= 1U << 16, "a block has 16 bits for its segment");
static_assert(CUMP_KINDS <= 16, "a ref has four bits for its kind");
static_assert(sizeof(struct cump_ledger) <= UINT32_MAX, "undo offsets are 32 bits");

#endif
