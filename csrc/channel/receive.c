#include "transport.h"

#include <stdlib.h>

#include "ledger/allocator.h"
#include "producers.h"
#include "queue.h"

#define ALERT (1500 * CUMP_US)

/* What must be done, with no lock, before a message can be taken. */
struct prerequisite {
    uint32_t arena;
    cump_id segment;
};

static bool find_prerequisite(const struct cump_receipt *receipt, cump_ref message,
                              struct prerequisite *prerequisite)
{
    *prerequisite = (struct prerequisite){0};
    if (CUMP_MESSAGE_AT(message)->is_lost)
        return false;
    uint64_t unopened = receipt->will_move ? 0 : CUMP_MESSAGE_AT(message)->gpus & ~cump_arenas_opened();
    if (unopened) {
        prerequisite->arena = (uint32_t)__builtin_ctzll(unopened);
        return true;
    }
    CUMP_EACH_HOLD (hold, message) {
        cump_ref target = CUMP_HOLD_AT(hold)->target;
        if (cump_ref_kind(target) != CUMP_BLOCK)
            continue;
        prerequisite->segment = cump_segment_id(CUMP_BLOCK_AT(target)->segment);
        if (!cump_mapping_find(prerequisite->segment))
            return true;
    }
    return false;
}

static int run_prerequisite(const struct prerequisite *prerequisite, struct cump_wait *wait)
{
    if (prerequisite->segment) {
        int status = cump_mapping_open(prerequisite->segment, wait);
        return status == CUMP_GONE ? CUMP_OK : status; /* another reader took the message */
    }
    return cump_arena_open_here(prerequisite->arena);
}

static int take_slots(struct cump_receipt *receipt, cump_ref message)
{
    const struct cump_message *record = CUMP_MESSAGE_AT(message);
    if (record->slots > CUMP_INLINE_SLOTS)
        receipt->slots = (struct cump_lease **)calloc(record->slots, sizeof(struct cump_lease *));
    if (!receipt->slots)
        return CUMP_FAIL(CUMP_NO_MEMORY, "malloc failed");
    CUMP_EACH_HOLD (hold, message) {
        int status = cump_lease_take(CUMP_HOLD_AT(hold)->target, &receipt->slots[receipt->slot_count]);
        if (status < 0)
            return status;
        receipt->slot_count++;
    }
    receipt->sender = record->sender;
    receipt->bytes = record->bytes;
    receipt->gpus = record->gpus;
    return record->has_loan ? cump_lease_take(message, &receipt->message) : CUMP_OK;
}

static void consume(struct cump_receipt *receipt, cump_ref entry)
{
    receipt->tag = CUMP_MESSAGE_AT(CUMP_HOLD_AT(entry)->target)->tag;
    if (receipt->desk) {
        struct cump_flag *desk = CUMP_FLAG_AT((cump_ref)receipt->desk->object);
        CUMP_SET(desk->value, receipt->tag);
        CUMP_SET(desk->since, cump_now());
    }
    cump_queue_deliver(entry);
}

/* The reader takes its own holds first, so a failure or a death up to the last commit leaves the message
 * in the queue, and a death after it loses only what was this reader's. Returns unlocked. */
static int claim(struct cump_receipt *receipt, cump_ref entry, struct cump_wait *wait)
{
    cump_ref message = CUMP_HOLD_AT(entry)->target;
    int status = CUMP_MESSAGE_AT(message)->is_lost ? CUMP_OK : take_slots(receipt, message);
    if (status == CUMP_OK)
        consume(receipt, entry);
    cump_graph_finish(status);

    if (receipt->message)
        cump_lease_list(receipt->message);
    for (uint32_t i = 0; i < receipt->slot_count; i++) {
        int activated = cump_lease_activate(&receipt->slots[i], wait);
        status = status < 0 ? status : activated;
    }
    if (status < 0)
        cump_receipt_close(receipt);
    return status;
}

/* Why no message will come, if so. */
static int verdict_on_empty(const struct cump_receipt *receipt)
{
    cump_ref queue = (cump_ref)receipt->queue->object;
    const struct cump_queue *source = cump_queue_source(queue);
    if (source->options.flags & CUMP_QUEUE_SHUT_DOWN)
        return CUMP_FAIL(CUMP_SHUT_DOWN, "the queue has been shut down, and every message has been read");
    uint32_t told = receipt->queue->deaths_reported;
    uint64_t role = CUMP_LOAD(CUMP_MEMBER_AT(cump_self)->role);
    int status = receipt->reports_deaths ? cump_producers_check(source, role, &told) : CUMP_OK;
    if (!receipt->is_peek)
        receipt->queue->deaths_reported = told;
    return status;
}

/* Leaves the message, and the wake that it caused, to another reader. */
static void pass_on(struct cump_queue *queue)
{
    cump_ledger_notify(&queue->readable, CUMP_ONE_SLEEPER);
    cump_graph_unlock();
}

/* Runs a prerequisite. Called with the lock, which it takes again unless it fails. */
static int prepare_for(struct cump_receipt *receipt, cump_ref entry, const struct prerequisite *prerequisite,
                       struct cump_wait *wait)
{
    cump_id entry_id = cump_record_id(entry);
    pass_on(CUMP_QUEUE_AT((cump_ref)receipt->queue->object));
    int outcome = run_prerequisite(prerequisite, wait);
    if (outcome < 0 && (!receipt->is_final || outcome == CUMP_INTERRUPTED || outcome == CUMP_TIMED_OUT))
        return outcome;
    int status = cump_release_lock(wait);
    if (status < 0 || outcome == CUMP_OK || !cump_record_is_live(entry_id))
        return status;
    consume(receipt, entry);
    cump_graph_unlock();
    return outcome;
}

int cump_receive(struct cump_receipt *receipt, struct cump_wait *wait)
{
    cump_ref queue = (cump_ref)receipt->queue->object;
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    int64_t since = 0;
    bool was_pending = false;
    /* Just after GPU work, a reader polls: a sender may be waiting for its fences, and a reply to its own
     * message takes a change of turns on the GPU, which outlasts the usual spin. */
    int64_t alert_until = cump_release_awaits_device() ? cump_now() + ALERT : 0;
    receipt->slots = receipt->inline_slots;
    cump_release_collect(CUMP_QUICK);
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    cump_producer_acquit(receipt->queue->hold);
    status = cump_queue_take_subscription(receipt->queue->hold);
    if (status < 0)
        return cump_graph_finish(status);
    cump_ledger_commit();
    while (status == CUMP_OK) {
        if (record->options.flags & CUMP_QUEUE_ENDED)
            return cump_graph_finish(
                CUMP_FAIL(CUMP_INVALID,
                          "this subscription was closed, or ended with the process that read it. A forked "
                          "child must start reading one before the process that subscribed lets go of it"));
        if (record->unreported_losses && !receipt->is_peek) {
            receipt->losses = record->unreported_losses;
            CUMP_SET(record->unreported_losses, 0);
            return cump_graph_finish(CUMP_OK);
        }
        receipt->is_subscription = record->broadcast != 0;
        cump_queue_evict(queue);
        cump_graph_settle();

        bool is_pending = false;
        struct prerequisite prerequisite;
        cump_ref entry = cump_queue_first_ready(queue, receipt->lane, &is_pending);
        if (entry && receipt->is_peek) {
            pass_on(record);
            return CUMP_OK;
        }
        if (entry && !find_prerequisite(receipt, CUMP_HOLD_AT(entry)->target, &prerequisite))
            return claim(receipt, entry, wait);
        if (entry) {
            status = prepare_for(receipt, entry, &prerequisite, wait);
            continue;
        }
        status = is_pending ? CUMP_OK : verdict_on_empty(receipt);
        if (status < 0)
            return cump_graph_finish(status);
        if (is_pending && !was_pending)
            since = 0; /* the copy has only now been queued, however long this reader has waited */
        was_pending = is_pending;
        status =
            cump_await_condition(&record->readable, is_pending || cump_now() < alert_until, &since, wait);
    }
    return status;
}

/* The message is made anew from its slots, which spares every other get a hold on the old one. Until the last
 * commit it is this member's alone, so a death loses it as it would any message that was taken. */
int cump_receipt_put_back(struct cump_receipt *receipt, struct cump_wait *wait)
{
    cump_ref hold = 0;
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    status = cump_object_create(CUMP_MESSAGE, cump_self, &hold);
    if (status < 0)
        return cump_graph_finish(status);
    cump_ref message = CUMP_HOLD_AT(hold)->target;
    struct cump_message *record = CUMP_MESSAGE_AT(message);
    record->sender = receipt->sender;
    record->bytes = receipt->bytes;
    record->gpus = receipt->gpus;
    record->has_loan = receipt->message != NULL;
    for (uint32_t i = 0; i < receipt->slot_count && status == CUMP_OK; i++) {
        status = cump_hold_take(message, (cump_ref)receipt->slots[i]->object, 0, NULL);
        CUMP_SET(record->slots, record->slots + (status == CUMP_OK));
        cump_ledger_commit();
    }
    if (status == CUMP_OK)
        status = cump_queue_put_back((cump_ref)receipt->queue->object, message);
    cump_hold_drop(hold);
    cump_graph_unlock();
    return status;
}

int cump_receipt_write_off(struct cump_receipt *receipt, struct cump_wait *wait)
{
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    cump_queue_count_loss((cump_ref)receipt->queue->object);
    return cump_graph_finish(CUMP_OK);
}

void cump_receipt_close(struct cump_receipt *receipt)
{
    for (uint32_t i = 0; i < receipt->slot_count; i++)
        cump_lease_release(receipt->slots[i]);
    cump_lease_release(receipt->message);
    if (receipt->slots != receipt->inline_slots)
        free((void *)receipt->slots);
    receipt->slots = receipt->inline_slots;
    receipt->slot_count = 0;
    receipt->message = NULL;
}
