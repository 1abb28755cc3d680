/* Places, watches and wait sets: each is in the lists that its fields name, and none has been overlooked. */
#include "invariants.h"

#include "channel/watch.h"

#define IN_LINE offsetof(struct cump_place, link)
#define IN_TARGET offsetof(struct cump_watch, in_target)
#define IN_SET offsetof(struct cump_watch, in_set)
#define IN_MEMBER offsetof(struct cump_wait_set, in_member)

/* Returns the line's length. An offer may outlast the room, but room never goes without one. */
static uint32_t check_line(cump_ref ref)
{
    const struct cump_queue *queue = CUMP_QUEUE_AT(ref);
    uint32_t length = check_list(&queue->line, CUMP_PLACE, IN_LINE);
    EACH_LISTED (waiting, &queue->line, IN_LINE) {
        const struct cump_place *place = CUMP_PLACE_AT(waiting);
        CHECK(place->queue == ref);
        tally_link(CUMP_QUEUE, ref);
        if (waiting != queue->line.first)
            CHECK(!place->offered_at);
        else if (queue->options.flags & CUMP_QUEUE_SHUT_DOWN || cump_queue_admits(ref, place->bytes))
            CHECK(place->offered_at);
    }
    return length;
}

/* A worker's probe has effects, so what it would say is checked with the pools. */
static void check_readiness(struct cump_watch *watch)
{
    enum cump_kind kind = cump_ref_kind(watch->target);
    if (watch->flags & CUMP_WATCH_ALWAYS)
        CHECK(watch->readiness == CUMP_READY);
    else if (kind != CUMP_WORKER && watch->readiness != CUMP_PENDING)
        CHECK(watch->readiness == cump_rules[kind]->probe(watch->target, watch));
}

static uint32_t check_watches_of(cump_ref target)
{
    uint32_t length = check_list(cump_watches_of(target), CUMP_WATCH, IN_TARGET);
    EACH_LISTED (ref, cump_watches_of(target), IN_TARGET) {
        struct cump_watch *watch = CUMP_WATCH_AT(ref);
        CHECK(watch->target == target && is_a(CUMP_HOLD, watch->hold) && watch->object.refs == 1);
        CHECK(CUMP_HOLD_AT(watch->hold)->owner == watch->set && CUMP_HOLD_AT(watch->hold)->target == ref);
        tally_link(cump_ref_kind(target), target);
        check_readiness(watch);
    }
    return length;
}

static void check_watches_in(cump_ref set, const struct cump_list *list, enum cump_readiness readiness)
{
    uint32_t expected = 0;
    CUMP_EACH_HOLD (hold, set)
        expected += CUMP_WATCH_AT(CUMP_HOLD_AT(hold)->target)->readiness == readiness;
    CHECK(check_list(list, CUMP_WATCH, IN_SET) == expected);
    EACH_LISTED (watch, list, IN_SET)
        CHECK(CUMP_WATCH_AT(watch)->set == set && CUMP_WATCH_AT(watch)->readiness == readiness);
}

/* A socket that is not as it should be is on its janitor's list. */
static uint32_t check_sockets_of(cump_ref member, const struct cump_list *list, bool is_untended)
{
    uint32_t length = check_list(list, CUMP_WAIT_SET, IN_MEMBER);
    EACH_LISTED (ref, list, IN_MEMBER) {
        const struct cump_wait_set *set = CUMP_WAIT_SET_AT(ref);
        CHECK(set->member == member && set->has_socket && set->is_untended == is_untended);
        CHECK(is_untended || (!set->pending.first && (set->is_readable || !set->ready.first)));
    }
    return length;
}

void check_waiters(void)
{
    uint32_t places = 0;
    uint32_t watches = 0;
    uint32_t sockets = 0;
    EACH_LIVE (queue, CUMP_QUEUE)
        places += check_line(queue);
    for (enum cump_kind kind = CUMP_QUEUE; kind < CUMP_KINDS; kind++) {
        if (!cump_rules[kind]->probe)
            continue;
        EACH_LIVE (target, kind)
            watches += check_watches_of(target);
    }
    EACH_LIVE (member, CUMP_MEMBER) {
        sockets += check_sockets_of(member, &CUMP_MEMBER_AT(member)->quiet_sets, false);
        sockets += check_sockets_of(member, &CUMP_MEMBER_AT(member)->untended_sets, true);
    }
    EACH_LIVE (ref, CUMP_WAIT_SET) {
        const struct cump_wait_set *set = CUMP_WAIT_SET_AT(ref);
        CHECK(is_a(CUMP_MEMBER, set->member));
        check_watches_in(ref, &set->ready, CUMP_READY);
        check_watches_in(ref, &set->pending, CUMP_PENDING);
        sockets -= set->has_socket;
    }
    CHECK(places == count_live(CUMP_PLACE) && watches == count_live(CUMP_WATCH) && sockets == 0);
}
