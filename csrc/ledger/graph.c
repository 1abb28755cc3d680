#include "graph.h"

#include "allocator.h"
#include "channel/producers.h"
#include "channel/queue.h"

struct cump_object *cump_object_at(cump_ref ref)
{
    return (struct cump_object *)cump_record_at(ref);
}

void cump_object_retain(cump_ref ref)
{
    struct cump_object *object = cump_object_at(ref);
    CUMP_SET(object->refs, object->refs + 1);
}

static bool waits_under_its_name(cump_ref ref)
{
    return cump_ref_kind(ref) == CUMP_QUEUE && CUMP_QUEUE_AT(ref)->options.flags & CUMP_QUEUE_NAMED &&
           CUMP_QUEUE_AT(ref)->count > 0;
}

void cump_object_release(cump_ref ref)
{
    struct cump_object *object = cump_object_at(ref);
    CUMP_SET(object->refs, object->refs - 1);
    if (object->refs > 0 || waits_under_its_name(ref))
        return;
    CUMP_SET(object->record.next, cump_ledger->first_dying);
    CUMP_SET(cump_ledger->first_dying, ref);
}

int cump_object_create(enum cump_kind kind, cump_ref owner, cump_ref *hold)
{
    cump_ref ref = 0;
    int status = cump_record_take(kind, &ref);
    return status < 0 ? status : cump_hold_take(owner, ref, 0, hold);
}

static void link_hold(cump_ref ref, cump_ref previous, cump_ref next)
{
    struct cump_hold *hold = CUMP_HOLD_AT(ref);
    struct cump_object *owner = cump_object_at(hold->owner);
    CUMP_SET(hold->previous, previous);
    CUMP_SET(hold->record.next, next);
    CUMP_SET(*(previous ? &CUMP_HOLD_AT(previous)->record.next : &owner->first_hold), ref);
    CUMP_SET(*(next ? &CUMP_HOLD_AT(next)->previous : &owner->last_hold), ref);
}

static void unlink_hold(const struct cump_hold *hold)
{
    struct cump_object *owner = cump_object_at(hold->owner);
    cump_ref previous = hold->previous;
    cump_ref next = hold->record.next;
    CUMP_SET(*(previous ? &CUMP_HOLD_AT(previous)->record.next : &owner->first_hold), next);
    CUMP_SET(*(next ? &CUMP_HOLD_AT(next)->previous : &owner->last_hold), previous);
}

/* Keeps the counts that summarise a target's holds. */
static void count_hold(const struct cump_hold *hold, int step)
{
    if (hold->flags & CUMP_HOLD_PRODUCER) {
        struct cump_queue *queue = CUMP_QUEUE_AT(hold->target);
        CUMP_SET(queue->producers, queue->producers + step);
    }
    if (hold->flags & CUMP_HOLD_BYSTANDER) {
        struct cump_queue *queue = CUMP_QUEUE_AT(hold->target);
        CUMP_SET(queue->bystanders, queue->bystanders + step);
    } else if (step < 0 && cump_ref_kind(hold->target) == CUMP_QUEUE &&
               CUMP_QUEUE_AT(hold->target)->broadcast) {
        CUMP_SET(CUMP_QUEUE_AT(hold->target)->let_go_at, cump_now());
    }
    bool is_carrier = cump_ref_kind(hold->owner) == CUMP_MESSAGE || hold->flags & CUMP_HOLD_TICKET;
    if (cump_ref_kind(hold->target) == CUMP_LOAN && is_carrier) {
        struct cump_loan *loan = CUMP_LOAN_AT(hold->target);
        CUMP_SET(loan->carriers, loan->carriers + step);
    }
}

int cump_hold_take(cump_ref owner, cump_ref target, uint32_t flags, cump_ref *hold)
{
    cump_ref ref = 0;
    int status = cump_record_take(CUMP_HOLD, &ref);
    if (status < 0)
        return status;
    struct cump_hold *record = CUMP_HOLD_AT(ref);
    CUMP_SET(record->owner, owner);
    CUMP_SET(record->target, target);
    CUMP_SET(record->flags, flags);
    link_hold(ref, cump_object_at(owner)->last_hold, 0);
    count_hold(record, 1);
    cump_object_retain(target);
    if (hold)
        *hold = ref;
    return CUMP_OK;
}

void cump_hold_drop(cump_ref hold)
{
    const struct cump_hold *record = CUMP_HOLD_AT(hold);
    cump_ref target = record->target;
    unlink_hold(record);
    count_hold(record, -1);
    if (record->flags & CUMP_HOLD_SENDING)
        cump_queue_end_send(target);
    if (record->flags & CUMP_HOLD_PRODUCER)
        cump_producer_leave(record);
    if (record->flags & CUMP_HOLD_READER)
        cump_queue_unsubscribe(target);
    cump_record_free(hold);
    cump_object_release(target);
}

void cump_hold_change_flags(cump_ref hold, uint32_t added, uint32_t removed)
{
    struct cump_hold *record = CUMP_HOLD_AT(hold);
    uint32_t flags = (record->flags | added) & ~removed;
    if (flags == record->flags)
        return;
    count_hold(record, -1);
    CUMP_SET(record->flags, flags);
    count_hold(record, 1);
}

void cump_hold_move_to_front(cump_ref hold)
{
    const struct cump_hold *record = CUMP_HOLD_AT(hold);
    unlink_hold(record);
    link_hold(hold, 0, cump_object_at(record->owner)->first_hold);
}

static void dispose(cump_ref ref)
{
    switch (cump_ref_kind(ref)) {
    case CUMP_BLOCK:
        cump_block_free(ref);
        return;
    case CUMP_QUEUE:
        cump_queue_unsubscribe(ref);
        break;
    case CUMP_LOAN:
        cump_record_free(ref);
        CUMP_ADD(CUMP_MEMBER_AT((cump_ref)CUMP_LOAN_AT(ref)->terms.lender)->loans_ended, 1);
        return;
    default:
        break;
    }
    cump_record_free(ref);
}

void cump_graph_settle(void)
{
    cump_ledger_commit();
    while (cump_ledger->first_dying) {
        cump_ref ref = cump_ledger->first_dying;
        const struct cump_object *object = cump_object_at(ref);
        if (object->first_hold) {
            cump_hold_drop(object->first_hold);
        } else {
            CUMP_SET(cump_ledger->first_dying, object->record.next);
            dispose(ref);
        }
        cump_ledger_commit();
    }
}

int cump_graph_lock(struct cump_wait *wait)
{
    int status = cump_ledger_lock(wait);
    if (status == CUMP_OK)
        cump_graph_settle();
    return status;
}

void cump_graph_unlock(void)
{
    cump_graph_settle();
    cump_ledger_unlock();
}

int cump_graph_finish(int status)
{
    if (status < 0)
        cump_ledger_roll_back();
    cump_graph_unlock();
    return status;
}
