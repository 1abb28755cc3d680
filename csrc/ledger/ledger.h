/* The mapped ledger: its lock, its undo log and its tables. A process maps at most one. */
#ifndef CUMP_LEDGER_H
#define CUMP_LEDGER_H

#include "layout.h"
#include "status.h"
#include "wait.h"

/* Marks a point where shared state is about to change. A test build counts these, and dies at one. */
#ifdef CUMP_TESTING
void cump_test_step(void);
#define CUMP_STEP() cump_test_step()
#else
#define CUMP_STEP() ((void)0)
#endif

extern struct cump_ledger *cump_ledger;

/* This process's member, or 0 until it has joined, and in the keeper. */
extern cump_ref cump_self;

uint64_t cump_ledger_abi(void);

/* Makes and maps a ledger, and returns its descriptor. */
int cump_ledger_create(void);

/* Maps a ledger, and keeps `fd` if it succeeds. A ledger is never unmapped. */
int cump_ledger_attach(int fd);

/* Puts memory behind part of the ledger, so that touching it cannot raise SIGBUS. */
int cump_ledger_back(const void *start, size_t bytes);

/* Takes the lock, and undoes the open transaction of an owner that died. Use cump_graph_lock. */
int cump_ledger_lock(struct cump_wait *wait);
void cump_ledger_unlock(void);

/* A death before the commit undoes every CUMP_SET since the last one; a death after it undoes none. */
void cump_ledger_commit(void);
void cump_ledger_roll_back(void);

void cump_ledger_set(void *field, uint32_t width, uint64_t value);
#define CUMP_SET(field, value) cump_ledger_set(&(field), sizeof(field), (uint64_t)(value))

/* Notifies a condition now and wakes its sleepers after the unlock. */
enum cump_audience {
    CUMP_EVERYONE,
    CUMP_ONE_SLEEPER,
    CUMP_ONE_WAITER, /* a spinning one will do */
};
void cump_ledger_notify(struct cump_condition *condition, enum cump_audience audience);

#define CUMP_INDEX_BITS 28

static inline enum cump_kind cump_ref_kind(cump_ref ref)
{
    return (enum cump_kind)(ref >> CUMP_INDEX_BITS);
}

static inline uint32_t cump_ref_index(cump_ref ref)
{
    return ref & ((1U << CUMP_INDEX_BITS) - 1);
}

static inline cump_ref cump_ref_make(enum cump_kind kind, uint32_t index)
{
    return (uint32_t)kind << CUMP_INDEX_BITS | index;
}

static inline cump_id cump_id_make(uint32_t generation, uint32_t ref)
{
    return (uint64_t)generation << 32 | ref;
}

#define CUMP_DOMAIN_MEMBER cump_ref_make(CUMP_MEMBER, 0)

#define CUMP_HOLD_AT(ref) (&cump_ledger->holds[cump_ref_index(ref)])
#define CUMP_MEMBER_AT(ref) (&cump_ledger->members[cump_ref_index(ref)])
#define CUMP_QUEUE_AT(ref) (&cump_ledger->queues[cump_ref_index(ref)])
#define CUMP_MESSAGE_AT(ref) (&cump_ledger->messages[cump_ref_index(ref)])
#define CUMP_BLOCK_AT(ref) (&cump_ledger->blocks[cump_ref_index(ref)])
#define CUMP_LOAN_AT(ref) (&cump_ledger->loans[cump_ref_index(ref)])
#define CUMP_FLAG_AT(ref) (&cump_ledger->flags[cump_ref_index(ref)])
#define CUMP_PLACE_AT(ref) (&cump_ledger->places[cump_ref_index(ref)])
#define CUMP_WATCH_AT(ref) (&cump_ledger->watches[cump_ref_index(ref)])
#define CUMP_WAIT_SET_AT(ref) (&cump_ledger->wait_sets[cump_ref_index(ref)])
#define CUMP_POOL_AT(ref) (&cump_ledger->pools[cump_ref_index(ref)])
#define CUMP_MAILBOX_AT(ref) (&cump_ledger->mailboxes[cump_ref_index(ref)])
#define CUMP_WORKER_AT(ref) (&cump_ledger->workers[cump_ref_index(ref)])
#define CUMP_TASK_AT(ref) (&cump_ledger->tasks[cump_ref_index(ref)])

/* Whether a sender's GPUs have run a message's copies. Needs no lock. */
bool cump_signal_has_landed(const struct cump_signal *signal, cump_ref sender);

struct cump_record *cump_record_at(cump_ref ref);
cump_id cump_record_id(cump_ref ref);

/* Safe for any value, and without the lock. */
bool cump_record_is_live(cump_id id);

/* An object comes zeroed. That is not logged, so objects are freed only in transactions that take none. */
int cump_record_take(enum cump_kind kind, cump_ref *ref);
void cump_record_free(cump_ref ref);

uint32_t cump_table_limit(enum cump_kind kind);

/* Gives back the memory of pages whose records nobody can take. */
void cump_table_unback(enum cump_kind kind, uint32_t first_page, uint32_t pages);

#endif
