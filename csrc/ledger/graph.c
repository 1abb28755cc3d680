#include "graph.h"

#include "allocator.h"

struct cump_object *cump_object_at(cump_ref ref)
{
    return (struct cump_object *)cump_record_at(ref);
}

void cump_object_retain(cump_ref ref)
{
    struct cump_object *object = cump_object_at(ref);
    CUMP_SET(object->refs, object->refs + 1);
}

static const struct cump_rules *rules_of(cump_ref ref)
{
    return cump_rules[cump_ref_kind(ref)];
}

void cump_object_release(cump_ref ref)
{
    struct cump_object *object = cump_object_at(ref);
    CUMP_SET(object->refs, object->refs - 1);
    if (object->refs > 0 || (rules_of(ref)->lingers && rules_of(ref)->lingers(ref)))
        return;
    CUMP_SET(object->record.next, cump_ledger->first_dying);
    CUMP_SET(cump_ledger->first_dying, ref);
}

void cump_object_link(cump_ref *field, cump_ref target)
{
    cump_ref former = *field;
    if (former == target)
        return;
    CUMP_SET(*field, target);
    if (target)
        cump_object_retain(target);
    if (former)
        cump_object_release(former);
}

void cump_object_schedule(cump_ref ref)
{
    struct cump_list *due = &cump_ledger->due;
    const struct cump_object *object = cump_object_at(ref);
    if (object->refs == 0 || object->record.next || due->last == ref)
        return;
    cump_object_retain(ref);
    CUMP_SET(*(due->last ? &cump_record_at(due->last)->next : &due->first), ref);
    CUMP_SET(due->last, ref);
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

static void count_hold(const struct cump_hold *hold, int step)
{
    if (rules_of(hold->target)->count)
        rules_of(hold->target)->count(hold, step);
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
    if (record->flags && rules_of(target)->drop)
        rules_of(target)->drop(record);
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

static void take_apart(cump_ref ref)
{
    const struct cump_object *object = cump_object_at(ref);
    if (object->first_hold) {
        cump_hold_drop(object->first_hold);
        return;
    }
    CUMP_SET(cump_ledger->first_dying, object->record.next);
    if (cump_ref_kind(ref) == CUMP_BLOCK)
        cump_block_free(ref);
    else
        cump_record_free(ref);
    if (rules_of(ref)->dispose)
        rules_of(ref)->dispose(ref);
}

/* It stays first in the list until its step is over. */
static void step(cump_ref ref)
{
    struct cump_record *record = cump_record_at(ref);
    rules_of(ref)->step(ref);
    CUMP_SET(cump_ledger->due.first, record->next);
    CUMP_SET(*(record->next ? &record->next : &cump_ledger->due.last), 0);
    cump_object_release(ref);
}

void cump_graph_settle(void)
{
    cump_ledger_commit();
    while (cump_ledger->first_dying || cump_ledger->due.first) {
        if (cump_ledger->first_dying)
            take_apart(cump_ledger->first_dying);
        else
            step(cump_ledger->due.first);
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
