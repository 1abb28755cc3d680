#include "transport.h"

#include "ledger/allocator.h"
#include "memory/supply.h"
#include "queue.h"

static int refuse_if_shut_down(cump_ref queue)
{
    if (CUMP_QUEUE_AT(queue)->options.flags & CUMP_QUEUE_SHUT_DOWN)
        return CUMP_FAIL(CUMP_SHUT_DOWN, "the queue has been shut down, so it takes no more messages");
    return CUMP_OK;
}

/* Returns with the ledger's lock if it succeeds. */
static int lock_with_room(cump_ref queue, uint64_t bytes, struct cump_wait *wait)
{
    int64_t since = 0;
    cump_release_collect(CUMP_QUICK);
    int status = cump_release_lock(wait);
    while (status == CUMP_OK) {
        status = refuse_if_shut_down(queue);
        if (status < 0)
            return cump_graph_finish(status);
        if (cump_queue_admits(queue, bytes))
            break;
        cump_queue_end_orphans(queue, bytes);
        if (cump_queue_admits(queue, bytes))
            break;
        status = cump_await_condition(&CUMP_QUEUE_AT(queue)->writable, false, &since, wait);
    }
    return status;
}

int cump_send_await_room(struct cump_lease *queue, uint64_t bytes, struct cump_wait *wait)
{
    int status = lock_with_room((cump_ref)queue->object, bytes, wait);
    if (status < 0)
        return status;
    cump_ledger_notify(&CUMP_QUEUE_AT((cump_ref)queue->object)->writable, CUMP_ONE_SLEEPER); /* pass it on */
    return cump_graph_finish(CUMP_OK);
}

/* Returns unlocked. */
static int load(struct cump_outgoing *outgoing, cump_ref message, struct cump_wait *wait)
{
    for (uint32_t i = 0; i < outgoing->payload_count; i++) {
        cump_ref hold = 0;
        int status =
            cump_supply_block(outgoing->payload[i].memory, outgoing->payload[i].bytes, message, &hold, wait);
        if (status < 0)
            return status;
        outgoing->payload[i].block = CUMP_HOLD_AT(hold)->target;
    }
    for (uint32_t i = 0; i < outgoing->attachment_count; i++) {
        int status = cump_hold_take(message, (cump_ref)outgoing->attachments[i]->object, 0, NULL);
        if (status < 0)
            return cump_graph_finish(status);
        cump_ledger_commit();
    }
    return cump_graph_finish(CUMP_OK);
}

static int locate(struct cump_payload *payload, struct cump_wait *wait)
{
    const struct cump_block *block = CUMP_BLOCK_AT(payload->block);
    cump_id segment = cump_segment_id(block->segment);
    int status = cump_mapping_open(segment, wait);
    if (status < 0)
        return status;
    payload->mapping = cump_mapping_find(segment);
    payload->base = payload->mapping->base + block->offset;
    return CUMP_OK;
}

int cump_send_reserve(struct cump_outgoing *outgoing, struct cump_wait *wait)
{
    cump_ref queue = (cump_ref)outgoing->queue->object;
    cump_ref hold = 0;
    struct cump_lease *flight = cump_lease_new();
    int status = flight ? lock_with_room(queue, outgoing->bytes, wait) : CUMP_NO_MEMORY;
    if (status == CUMP_OK) {
        cump_hold_change_flags(outgoing->queue->hold, CUMP_HOLD_PRODUCER | CUMP_HOLD_HAS_PUT, 0);
        status = cump_queue_reserve(queue, cump_self, outgoing->bytes, &hold);
        if (status < 0)
            cump_graph_finish(status);
    }
    if (status < 0) {
        cump_lease_free(flight);
        return status;
    }
    /* A death from here on finds the message among this member's holds, and gives its room back. */
    cump_ledger_commit();
    cump_lease_bind(flight, hold);
    outgoing->flight = flight;

    status = load(outgoing, (cump_ref)flight->object, wait);
    for (uint32_t i = 0; i < outgoing->payload_count && status == CUMP_OK; i++)
        status = locate(&outgoing->payload[i], wait);
    if (status < 0) {
        cump_send_abandon(outgoing);
        return status;
    }
    CUMP_STEP();
    return CUMP_OK;
}

static void let_fly(struct cump_outgoing *outgoing)
{
    struct cump_lease *flight = outgoing->flight;
    outgoing->flight = NULL;
    if (flight->signal.serial) {
        flight->state = CUMP_LEASE_IN_FLIGHT;
        flight->since = cump_now();
    }
    cump_release_begin(flight);
}

void cump_send_abandon(struct cump_outgoing *outgoing)
{
    let_fly(outgoing);
    /* So that the room is back when put raises. If the lock is slow in coming, the janitor sees to it. */
    struct cump_wait briefly = {.grace = CUMP_MS};
    char detail[CUMP_DETAIL_BYTES];
    cump_status_save(detail);
    if (cump_release_lock(&briefly) == CUMP_OK)
        cump_graph_unlock();
    cump_status_explain("%s", detail);
}

int cump_send_publish(struct cump_outgoing *outgoing, struct cump_wait *wait)
{
    struct cump_lease *flight = outgoing->flight;
    cump_ref queue = (cump_ref)outgoing->queue->object;
    struct cump_message *message = CUMP_MESSAGE_AT((cump_ref)flight->object);
    message->slots = outgoing->payload_count + outgoing->attachment_count;
    message->gpus = outgoing->gpus;
    message->lane = outgoing->lane;
    message->tag = outgoing->tag;
    message->has_loan = outgoing->has_loan;
    message->signal = flight->signal;

    int status = cump_release_lock(wait);
    if (status == CUMP_OK) {
        status = refuse_if_shut_down(queue);
        if (status == CUMP_OK)
            status = cump_queue_publish((cump_ref)flight->object);
        if (status < 0)
            cump_graph_finish(status);
    }
    if (status < 0) {
        cump_send_abandon(outgoing);
        return status;
    }
    if (outgoing->desk)
        CUMP_SET(CUMP_FLAG_AT((cump_ref)outgoing->desk->object)->value, 0);
    /* Before this commit a death leaves no message; after it, a whole one, or one that waits for its
     * signal and is dropped if that never lands. */
    cump_ledger_commit();
    bool is_done = !flight->signal.serial && !flight->keepalive;
    if (is_done)
        cump_hold_drop(flight->hold);
    cump_queue_evict(queue);
    cump_graph_unlock();
    if (is_done)
        cump_lease_free(flight);
    else
        let_fly(outgoing);
    outgoing->flight = NULL;
    return CUMP_OK;
}
