#include "wait_set.h"

#include "ledger/datagram.h"
#include "member/await.h"
#include "producers.h"
#include "queue.h"
#include "watch.h"

int cump_wait_set_new(struct cump_lease **set, struct cump_wait *wait)
{
    cump_ref hold = 0;
    int status = cump_lease_begin(set, wait);
    if (status < 0)
        return status;
    status = cump_object_create(CUMP_WAIT_SET, cump_self, &hold);
    if (status == CUMP_OK)
        CUMP_WAIT_SET_AT(CUMP_HOLD_AT(hold)->target)->member = cump_self;
    return cump_lease_finish(status, hold, set, wait);
}

int cump_wait_set_add(struct cump_lease *set, struct cump_lease *target, uint32_t flags, uint64_t key,
                      cump_id *watch, struct cump_wait *wait)
{
    struct cump_watch like = {.flags = flags, .key = key};
    cump_ref ref = cump_lease_ref(target);
    cump_ref added = 0;
    if (!cump_rules[cump_ref_kind(ref)]->probe)
        return CUMP_FAIL(CUMP_INVALID, "this kind of handle cannot be waited for");
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    if (cump_ref_kind(ref) == CUMP_QUEUE) {
        like.seen = target->deaths_reported;
        like.flags |= target->forced > 0 ? CUMP_WATCH_ALWAYS : 0;
        cump_producer_acquit(target->hold);
        if (cump_queue_take_subscription(target->hold) < 0)
            like.flags |= CUMP_WATCH_ALWAYS; /* a get says why */
    } else if (cump_ref_kind(ref) == CUMP_FLAG) {
        like.seen = CUMP_FLAG_AT(ref)->sets;
    }
    status = cump_watch_add(cump_lease_ref(set), ref, &like, &added);
    if (status == CUMP_OK)
        *watch = cump_record_id(added);
    return cump_graph_finish(status);
}

int cump_wait_sets_force(struct cump_lease *queue, int step, struct cump_wait *wait)
{
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    queue->forced += step;
    for (cump_ref ref = cump_watches_of(cump_lease_ref(queue))->first; ref;
         ref = CUMP_WATCH_AT(ref)->in_target.next) {
        struct cump_watch *watch = CUMP_WATCH_AT(ref);
        if (CUMP_WAIT_SET_AT(watch->set)->member == cump_self) {
            CUMP_SET(watch->flags,
                     (watch->flags & ~CUMP_WATCH_ALWAYS) | (queue->forced > 0 ? CUMP_WATCH_ALWAYS : 0));
            cump_watch_review(ref);
            cump_ledger_commit();
        }
    }
    return cump_graph_finish(CUMP_OK);
}

int cump_wait_set_remove(struct cump_lease *set, cump_id watch, struct cump_wait *wait)
{
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    cump_ref ref = (cump_ref)watch;
    if (cump_ref_kind(ref) == CUMP_WATCH && cump_record_is_live(watch) &&
        CUMP_WATCH_AT(ref)->set == cump_lease_ref(set))
        cump_hold_drop(CUMP_WATCH_AT(ref)->hold);
    return cump_graph_finish(CUMP_OK);
}

int cump_wait_set_poll(struct cump_lease *set, uint64_t *keys, size_t most, struct cump_wait *wait)
{
    struct cump_wait_set *record = CUMP_WAIT_SET_AT(cump_lease_ref(set));
    int64_t since = 0;
    bool was_pending = false;
    cump_release_collect(CUMP_QUICK);
    int status = cump_release_lock(wait);
    while (status == CUMP_OK) {
        size_t count = cump_watches_report(cump_lease_ref(set), keys, most);
        if (count > 0)
            return cump_graph_finish((int)count);
        cump_graph_settle(); /* the set's own step is no news */
        bool is_pending = record->pending.first != 0;
        if (is_pending && !was_pending)
            since = 0;
        was_pending = is_pending;
        status = cump_await_condition(&record->condition, is_pending, &since, wait);
    }
    return status;
}

int cump_wait_set_descriptor(struct cump_lease *set, struct cump_descriptor *socket, struct cump_wait *wait)
{
    int fd = cump_descriptor_get(socket);
    if (fd >= 0)
        return fd;
    int status = cump_release_lock(wait);
    if (status < 0)
        return status;
    fd = cump_descriptor_get(socket); /* another thread may have been quicker */
    if (fd >= 0)
        return cump_graph_finish(fd);
    fd = cump_datagram_bind(set->object);
    if (fd >= 0) {
        cump_descriptor_keep(socket, fd);
        cump_watches_use_socket(cump_lease_ref(set), fd);
    }
    return cump_graph_finish(fd);
}
