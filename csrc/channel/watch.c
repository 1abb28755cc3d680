#include "watch.h"

#include "ledger/datagram.h"
#include "ledger/list.h"

#define IN_TARGET offsetof(struct cump_watch, in_target)
#define IN_SET offsetof(struct cump_watch, in_set)
#define IN_MEMBER offsetof(struct cump_wait_set, in_member)

static void set_readiness(cump_ref ref, enum cump_readiness readiness)
{
    struct cump_watch *watch = CUMP_WATCH_AT(ref);
    struct cump_wait_set *set = CUMP_WAIT_SET_AT(watch->set);
    struct cump_list *lists[] = {[CUMP_PENDING] = &set->pending, [CUMP_READY] = &set->ready};
    if (watch->readiness == readiness)
        return;
    if (lists[watch->readiness])
        cump_list_remove(lists[watch->readiness], ref, IN_SET);
    if (lists[readiness])
        cump_list_append(lists[readiness], ref, IN_SET);
    CUMP_SET(watch->readiness, readiness);
    cump_object_schedule(watch->set);
}

enum cump_readiness cump_watch_review(cump_ref watch)
{
    struct cump_watch *record = CUMP_WATCH_AT(watch);
    enum cump_readiness readiness =
        record->flags & CUMP_WATCH_ALWAYS
            ? CUMP_READY
            : cump_rules[cump_ref_kind(record->target)]->probe(record->target, record);
    set_readiness(watch, readiness);
    return readiness;
}

void cump_watches_review(cump_ref ref)
{
    for (cump_ref watch = cump_watches_of(ref)->first; watch; watch = CUMP_WATCH_AT(watch)->in_target.next) {
        cump_watch_review(watch);
        cump_ledger_commit();
    }
}

int cump_watch_add(cump_ref set, cump_ref target, const struct cump_watch *like, cump_ref *watch)
{
    cump_ref hold = 0;
    int status = cump_object_create(CUMP_WATCH, set, &hold);
    if (status < 0)
        return status;
    *watch = CUMP_HOLD_AT(hold)->target;
    struct cump_watch *record = CUMP_WATCH_AT(*watch);
    record->set = set;
    record->hold = hold;
    record->flags = like->flags;
    record->seen = like->seen;
    record->key = like->key;
    cump_object_link(&record->target, target);
    cump_list_append(cump_watches_of(target), *watch, IN_TARGET);
    cump_watch_review(*watch);
    return CUMP_OK;
}

static void dispose_of_watch(cump_ref ref)
{
    struct cump_watch *watch = CUMP_WATCH_AT(ref);
    set_readiness(ref, CUMP_NOT_READY);
    cump_list_remove(cump_watches_of(watch->target), ref, IN_TARGET);
    cump_object_release(watch->target);
}

const struct cump_rules cump_watch_rules = {.dispose = dispose_of_watch};

static void review_pending(const struct cump_wait_set *set)
{
    for (cump_ref watch = set->pending.first, next; watch; watch = next) {
        next = CUMP_WATCH_AT(watch)->in_set.next;
        cump_watch_review(watch);
        cump_ledger_commit();
    }
}

size_t cump_watches_report(cump_ref set, uint64_t *keys, size_t most)
{
    struct cump_wait_set *record = CUMP_WAIT_SET_AT(set);
    size_t count = 0;
    review_pending(record);
    for (cump_ref watch = record->ready.first, next; watch && count < most; watch = next) {
        next = CUMP_WATCH_AT(watch)->in_set.next;
        if (cump_watch_review(watch) == CUMP_READY) {
            keys[count++] = CUMP_WATCH_AT(watch)->key;
            if (CUMP_WATCH_AT(watch)->flags & CUMP_WATCH_ONCE)
                cump_hold_drop(CUMP_WATCH_AT(watch)->hold);
        }
        cump_ledger_commit();
    }
    /* A process that died before its commit may have left a datagram that nothing stands behind. */
    if (count == 0 && record->has_socket) {
        record->is_readable = true;
        cump_object_schedule(set);
    }
    return count;
}

static struct cump_list *list_in_member(const struct cump_wait_set *set)
{
    struct cump_member *member = CUMP_MEMBER_AT(set->member);
    return set->is_untended ? &member->untended_sets : &member->quiet_sets;
}

void cump_watches_use_socket(cump_ref set, int socket)
{
    struct cump_wait_set *record = CUMP_WAIT_SET_AT(set);
    cump_descriptor_keep(&record->socket, socket);
    record->is_readable = false;
    if (!record->has_socket)
        cump_list_append(list_in_member(record), set, IN_MEMBER);
    CUMP_SET(record->has_socket, true);
    cump_object_schedule(set);
}

/* Anyone can make the socket readable, but only its own process can undo that, or poll a GPU for it. */
static void update_socket(cump_ref ref)
{
    struct cump_wait_set *set = CUMP_WAIT_SET_AT(ref);
    bool is_ready = set->ready.first != 0;
    if (is_ready && !set->is_readable) {
        set->is_readable = cump_datagram_send(cump_record_id(ref));
        CUMP_STEP();
    } else if (!is_ready && set->is_readable && set->member == cump_self) {
        set->is_readable = false;
        cump_datagram_drain(cump_descriptor_get(&set->socket));
    }
    bool is_untended = is_ready != set->is_readable || set->pending.first;
    if (is_untended == set->is_untended)
        return;
    cump_list_remove(list_in_member(set), ref, IN_MEMBER);
    CUMP_SET(set->is_untended, is_untended);
    cump_list_append(list_in_member(set), ref, IN_MEMBER);
    if (is_untended)
        cump_ledger_notify(&CUMP_MEMBER_AT(set->member)->condition, CUMP_EVERYONE);
}

static void step_set(cump_ref ref)
{
    struct cump_wait_set *set = CUMP_WAIT_SET_AT(ref);
    if (set->ready.first || set->pending.first)
        cump_ledger_notify(&set->condition, CUMP_EVERYONE);
    if (set->has_socket)
        update_socket(ref);
}

static void dispose_of_set(cump_ref ref)
{
    struct cump_wait_set *set = CUMP_WAIT_SET_AT(ref);
    if (set->has_socket)
        cump_list_remove(list_in_member(set), ref, IN_MEMBER);
}

/* With no keeper every call raises at once, so whoever waits on a socket is sent to make one. */
static void tend_sets(bool has_lost_keeper)
{
    const struct cump_member *self = CUMP_MEMBER_AT(cump_self);
    for (cump_ref set = self->untended_sets.first; set; set = CUMP_WAIT_SET_AT(set)->in_member.next) {
        review_pending(CUMP_WAIT_SET_AT(set));
        cump_object_schedule(set);
        cump_ledger_commit();
    }
    for (cump_ref set = self->quiet_sets.first; set && has_lost_keeper;
         set = CUMP_WAIT_SET_AT(set)->in_member.next)
        if (!CUMP_WAIT_SET_AT(set)->is_readable)
            CUMP_WAIT_SET_AT(set)->is_readable = cump_datagram_send(cump_record_id(set));
}

const struct cump_rules cump_wait_set_rules = {
    .step = step_set, .dispose = dispose_of_set, .tend = tend_sets, .is_private = true};
