/* The ledger: everything that the processes of one domain share, apart from payloads.
 *
 * The ledger is a graph of *objects* joined by *holds*. A hold says "this owner keeps that target
 * alive", and sits in its owner's list:
 *
 *     member --> queue --> message --> block, loan, queue, flag
 *        \-------------------^-----------^
 *
 * So a queue's list is its FIFO, a message's list is what it carries, and a member's list is exactly what
 * must be given back when that process dies. An object is freed when its last hold goes.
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

#define CUMP_MAGIC 0x706d7563U /* "cump" */
#define CUMP_LAYOUT_VERSION 2U

/* Only address space is set aside for these; memory is taken as the tables fill. */
#ifndef CUMP_MAX_MEMBERS
#define CUMP_MAX_MEMBERS 4096U
#endif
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
    CUMP_KINDS
};

/* Starts every record of every table. */
struct cump_record {
    uint32_t generation; /* odd while in use */
    cump_ref next;       /* the free list; in use, a hold's successor or the list of dying objects */
};

struct cump_object {
    struct cump_record record;
    uint32_t refs; /* holds on it, and the two counted links: `reserved_in` and `broadcast` */
    cump_ref first_hold, last_hold;
};

enum {
    CUMP_HOLD_SENDING = 1,    /* a sender's hold on its message, from reservation until the copy has run */
    CUMP_HOLD_PRODUCER = 2,   /* counted in the target queue's `producers` */
    CUMP_HOLD_TICKET = 4,     /* keeps the target alive while its pickled handle travels */
    CUMP_HOLD_READER = 8,     /* the target subscription ends with this hold */
    CUMP_HOLD_HAS_PUT = 16,   /* of a producer, which until then is only presumed to be one */
    CUMP_HOLD_REPLACES = 32,  /* of a producer that is counted in its queue's `deaths.replaced` */
    CUMP_HOLD_BYSTANDER = 64, /* of a subscription, by a process that is not expected to read it */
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
    uint32_t loans_ended; /* atomic hint that one of its loans was freed */
    uint32_t has_janitor; /* member, atomic */
    uint32_t swept_epoch; /* member, atomic: the last `retire_epoch` that it has acted on */
    uint64_t
        role; /* atomic: it or its parent. Stands for the function that it was started with; 0 if unknown */
    uint64_t fencing_bytes;          /* member, atomic hint: GPU memory released but for its fence */
    struct cump_condition condition; /* wakes its janitor */
};

enum {
    CUMP_QUEUE_DROP_OLDEST = 1,
    CUMP_QUEUE_BROADCAST = 2,  /* its own list keeps only the newest message, for late subscribers */
    CUMP_QUEUE_NAMED = 4,      /* outlives its last handle while it has messages */
    CUMP_QUEUE_TOMBSTONES = 8, /* a lost message is delivered, empty, so that its tag is seen */
    CUMP_QUEUE_SHUT_DOWN = 16,
    CUMP_QUEUE_SUBSCRIPTION = 32,
    CUMP_QUEUE_ENDED = 64, /* a subscription that has left its broadcast */
    CUMP_QUEUE_OFFERED =
        128,                /* a subscription that several were given, for the first of them that reads it */
    CUMP_QUEUE_TAKEN = 256, /* and one has */
};

struct cump_queue_options {
    uint64_t maxsize, max_bytes; /* 0 is no limit */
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

struct cump_queue {
    struct cump_object object;
    uint32_t producers; /* of a subscription, this and `deaths` are its broadcast's */
    struct cump_deaths deaths;
    uint32_t bystanders;               /* holds on a subscription that have CUMP_HOLD_BYSTANDER */
    int64_t let_go_at;                 /* ns; when one of its other holds last went */
    uint32_t unreported_losses;        /* the next reader warns of these */
    uint64_t count, bytes;             /* published and undelivered */
    uint64_t reserved, reserved_bytes; /* admitted, and still being written */
    uint64_t puts, gets, dropped;
    uint64_t unfinished; /* puts, less drops and task_done calls */
    cump_ref broadcast, first_subscription, next_subscription;
    uint32_t subscriptions;
    struct cump_queue_options options; /* fixed, but for two flags */
    _Alignas(64) struct cump_condition readable;
    _Alignas(64) struct cump_condition writable;
    struct cump_condition finished;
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
    cump_ref reserved_in; /* the queue, from admission until publication */
    uint32_t slots;       /* the length of its list of holds */
    uint32_t is_lost;     /* its copy will never run */
    uint32_t has_loan;    /* a reader holds the message until it has opened that, so that the lender knows */
    cump_id queue;
    uint64_t bytes;
    uint64_t gpus; /* the arenas that its tensors arrive in */
    uint64_t lane; /* not 0: only for the reader of that lane */
    uint64_t tag;
    struct cump_signal signal;
};

struct cump_block {
    struct cump_object object;
    uint32_t segment;
    uint64_t offset, size;
    cump_ref before, after;            /* neighbours in the segment */
    cump_ref previous_free, next_free; /* neighbours in the bin */
    uint32_t is_free;
};

/* GPU memory that stays in its lender's own allocation. If the lender exits first, it holds a block
 * with a copy. */
struct cump_loan {
    struct cump_object object;
    uint32_t carriers; /* holds by messages and tickets: readers still to come */
    struct cump_loan_terms {
        cump_id lender;
        uint64_t allocation, allocation_size; /* the address is the lender's */
        uint64_t offset, size;
        uint32_t arena;
        uint8_t handle[CUMP_IPC_HANDLE_BYTES];
    } terms; /* fixed */
};

/* An Event, or a pool worker's desk: the tag of the task that it took, and when. */
struct cump_flag {
    struct cump_object object;
    uint32_t sets;
    uint64_t value;
    int64_t since;
    struct cump_condition condition;
};

/* Sizes are kept apart so that a small, long-lived block never pins a huge segment. */
enum cump_size_class {
    CUMP_CLASS_SMALL,
    CUMP_CLASS_MEDIUM,
    CUMP_CLASS_HUGE, /* one block to a segment */
    CUMP_SIZE_CLASSES,
    CUMP_CLASS_FOREIGN = CUMP_SIZE_CLASSES, /* another library's shared file: one block, never reused */
};

/* The keeper alone takes and frees these. It writes the first four fields, `generation` last, before it
 * tells anyone the id; it frees one under the lock. */
struct cump_segment {
    uint32_t generation; /* odd while in use */
    uint32_t arena, size_class;
    uint64_t size;
    cump_ref first_block; /* 0 until its maker installs it */
    int64_t idle_since;   /* ns; meaningful while it has no block in use */
};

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

struct cump_table {
    uint32_t used;   /* records ever taken */
    uint32_t backed; /* records with memory behind them; only grows, so it is not logged */
    cump_ref first_free;
};

struct cump_undo {
    uint32_t offset, width; /* bytes */
    uint64_t value;
};

struct cump_ledger {
    /* Fixed by the keeper before anyone attaches. */
    uint32_t magic, version;
    uint64_t abi;   /* the C library, whose mutex this holds, and the size of this struct */
    uint64_t nonce; /* tells this domain from an earlier one at the same address */
    int32_t keeper_pid;

    /* Atomics outside the lock. */
    uint32_t members_used, segments_used; /* keeper: bounds for scans */
    uint32_t retire_epoch;                /* keeper: moves when segments have been retired */
    uint32_t has_spent_segment;           /* anyone sets, the keeper clears */

    _Alignas(64) pthread_mutex_t lock; /* robust, process-shared */
    uint32_t undo_count;               /* storing 0 is the commit */
    cump_ref first_dying;              /* objects that lost their last hold; empty whenever unlocked */
    uint32_t arena_count;
    _Alignas(64) struct cump_table tables[CUMP_KINDS];
    struct cump_undo undo[CUMP_UNDO_ENTRIES];
    struct cump_arena arenas[CUMP_MAX_ARENAS];
    struct cump_segment segments[CUMP_MAX_SEGMENTS];
    struct cump_member members[CUMP_MAX_MEMBERS];

    _Alignas(4096) uint64_t ready_words[CUMP_MAX_MEMBERS][CUMP_READY_WORDS]; /* the member's GPUs write */
    struct cump_queue queues[CUMP_MAX_QUEUES];
    struct cump_flag flags[CUMP_MAX_FLAGS];
    struct cump_loan loans[CUMP_MAX_LOANS];
    struct cump_message messages[CUMP_MAX_MESSAGES];
    struct cump_block blocks[CUMP_MAX_BLOCKS];
    struct cump_hold holds[CUMP_MAX_HOLDS];
};

static_assert(sizeof(void *) == 8, "cump needs a 64-bit address space");
static_assert(sizeof(struct cump_hold) == 24, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(sizeof(struct cump_block) == 64, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(sizeof(struct cump_message) == 128, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(sizeof(struct cump_member) == 80, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(offsetof(struct cump_queue, options) == 168, "the layout changed: raise CUMP_LAYOUT_VERSION");
static_assert(sizeof(struct cump_ledger) <= UINT32_MAX, "undo offsets are 32 bits");

#endif
