#include "queue.h"

#include <string.h>

#define ORPHAN_GRACE (500 * CUMP_MS) /* for a forked child to begin reading what its parent has closed */

/* Visits a queue and then, if it is a broadcast, each subscription. */
#define EACH_LIST(list, queue) for (cump_ref list = (queue); list; (list) = next_list(list, queue))

static bool has_flag(const struct cump_queue *queue, uint32_t flag)
{
    return (queue->options.flags & flag) != 0;
}

static cump_ref next_list(cump_ref list, cump_ref queue)
{
    return list == queue ? CUMP_QUEUE_AT(queue)->first_subscription : CUMP_QUEUE_AT(list)->next_subscription;
}

static struct cump_message *message_of(cump_ref entry)
{
    return CUMP_MESSAGE_AT(CUMP_HOLD_AT(entry)->target);
}

/* The stream writes a word after its copies, with a system-wide fence; this load acquires them. */
bool cump_signal_has_landed(const struct cump_signal *signal, cump_ref sender)
{
    const uint64_t *words = cump_ledger->ready_words[cump_ref_index(sender)];
    for (uint32_t i = 0; signal->serial && i < signal->count; i++)
        if (CUMP_LOAD(words[signal->words[i]]) < signal->serial)
            return false;
    return true;
}

static bool is_ready(const struct cump_message *message)
{
    return cump_signal_has_landed(&message->signal, message->sender);
}

static cump_ref find_by_name(const uint8_t digest[CUMP_DIGEST_BYTES])
{
    for (uint32_t index = 0; index < cump_ledger->tables[CUMP_QUEUE].used; index++) {
        const struct cump_queue *queue = &cump_ledger->queues[index];
        if (queue->object.record.generation % 2 && has_flag(queue, CUMP_QUEUE_NAMED) &&
            memcmp(queue->options.name_digest, digest, CUMP_DIGEST_BYTES) == 0)
            return cump_ref_make(CUMP_QUEUE, index);
    }
    return 0;
}

int cump_queue_open(const struct cump_queue_options *options, cump_ref member, cump_ref *hold)
{
    cump_ref named = options->flags & CUMP_QUEUE_NAMED ? find_by_name(options->name_digest) : 0;
    if (named)
        return cump_hold_take(member, named, 0, hold);
    int status = cump_object_create(CUMP_QUEUE, member, hold);
    if (status == CUMP_OK)
        CUMP_QUEUE_AT(CUMP_HOLD_AT(*hold)->target)->options = *options;
    return status;
}

struct cump_queue *cump_queue_source(cump_ref queue)
{
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    return record->broadcast ? CUMP_QUEUE_AT(record->broadcast) : record;
}

static int append(cump_ref queue, cump_ref message, cump_ref *entry)
{
    int status = cump_hold_take(queue, message, 0, entry);
    if (status < 0)
        return status;
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    CUMP_SET(record->count, record->count + 1);
    CUMP_SET(record->bytes, record->bytes + CUMP_MESSAGE_AT(message)->bytes);
    if (CUMP_MESSAGE_AT(message)->lane)
        cump_ledger_notify(&record->readable, CUMP_EVERYONE);
    else
        cump_ledger_notify(&record->readable, record->count == 1 ? CUMP_ONE_WAITER : CUMP_ONE_SLEEPER);
    return CUMP_OK;
}

static void announce_room(struct cump_queue *source)
{
    /* Under these rules the sender that is woken may not be one that fits, or several may. */
    bool is_uneven = source->options.max_bytes || has_flag(source, CUMP_QUEUE_BROADCAST);
    bool is_last_place = source->count + source->reserved + 1 == source->options.maxsize;
    if (is_uneven)
        cump_ledger_notify(&source->writable, CUMP_EVERYONE);
    else if (source->options.maxsize)
        cump_ledger_notify(&source->writable, is_last_place ? CUMP_ONE_WAITER : CUMP_ONE_SLEEPER);
}

static void remove_entry(cump_ref entry)
{
    cump_ref queue = CUMP_HOLD_AT(entry)->owner;
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    struct cump_queue *source = cump_queue_source(queue);
    CUMP_SET(record->count, record->count - 1);
    CUMP_SET(record->bytes, record->bytes - message_of(entry)->bytes);
    cump_hold_drop(entry);
    announce_room(source);
    /* One reader was woken for what is left, perhaps the caller; or all must learn that nothing is. */
    if (record->count > 0)
        cump_ledger_notify(&record->readable, CUMP_ONE_SLEEPER);
    else if (has_flag(source, CUMP_QUEUE_SHUT_DOWN) || source->deaths.count)
        cump_ledger_notify(&record->readable, CUMP_EVERYONE);
}

static void count_drop(cump_ref queue)
{
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    if (has_flag(record, CUMP_QUEUE_BROADCAST))
        return; /* nobody reads a broadcast's own list */
    CUMP_SET(record->dropped, record->dropped + 1);
    if (record->broadcast)
        CUMP_SET(cump_queue_source(queue)->dropped, cump_queue_source(queue)->dropped + 1);
    if (record->unfinished > 0)
        CUMP_SET(record->unfinished, record->unfinished - 1);
    if (record->unfinished == 0)
        cump_ledger_notify(&record->finished, CUMP_EVERYONE);
}

void cump_queue_count_loss(cump_ref queue)
{
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    count_drop(queue);
    CUMP_SET(record->unreported_losses, record->unreported_losses + 1);
}

int cump_queue_subscribe(cump_ref broadcast, cump_ref member, cump_ref *hold)
{
    struct cump_queue *source = CUMP_QUEUE_AT(broadcast);
    if (source->subscriptions == CUMP_MAX_SUBSCRIPTIONS)
        return CUMP_FAIL(CUMP_LIMIT, "this broadcast has reached its limit of %u subscriptions; close some",
                         CUMP_MAX_SUBSCRIPTIONS);
    struct cump_queue_options options = {
        .maxsize = source->options.maxsize,
        .max_bytes = source->options.max_bytes,
        .flags = CUMP_QUEUE_SUBSCRIPTION | (source->options.flags & CUMP_QUEUE_DROP_OLDEST),
    };
    memcpy(options.label, source->options.label, sizeof options.label);
    int status = cump_queue_open(&options, member, hold);
    if (status < 0)
        return status;

    cump_ref queue = CUMP_HOLD_AT(*hold)->target;
    CUMP_QUEUE_AT(queue)->broadcast = broadcast;
    CUMP_QUEUE_AT(queue)->next_subscription = source->first_subscription;
    CUMP_SET(source->first_subscription, queue);
    CUMP_SET(source->subscriptions, source->subscriptions + 1);
    cump_object_retain(broadcast);
    cump_ref newest = source->object.last_hold;
    return newest ? append(queue, CUMP_HOLD_AT(newest)->target, NULL) : CUMP_OK;
}

/* As many as fit one transaction. Any more go with the subscription's last handle. */
static void discard_entries(cump_ref queue)
{
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    for (unsigned budget = CUMP_MAX_SUBSCRIPTIONS; budget > 0 && record->object.first_hold; budget--)
        remove_entry(record->object.first_hold);
}

void cump_queue_unsubscribe(cump_ref queue)
{
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    cump_ref broadcast = record->broadcast;
    if (!broadcast)
        return;
    discard_entries(queue);
    struct cump_queue *source = CUMP_QUEUE_AT(broadcast);
    cump_ref *link = &source->first_subscription;
    while (*link != queue)
        link = &CUMP_QUEUE_AT(*link)->next_subscription;
    CUMP_SET(*link, record->next_subscription);
    CUMP_SET(source->subscriptions, source->subscriptions - 1);
    CUMP_SET(record->broadcast, 0);
    CUMP_SET(record->options.flags, record->options.flags | CUMP_QUEUE_ENDED);
    cump_ledger_notify(&source->writable, CUMP_EVERYONE);
    cump_ledger_notify(&record->readable, CUMP_EVERYONE);
    cump_object_release(broadcast);
}

void cump_queue_wake_readers(cump_ref queue)
{
    EACH_LIST (list, queue)
        cump_ledger_notify(&CUMP_QUEUE_AT(list)->readable, CUMP_EVERYONE);
}

void cump_queue_shut_down(cump_ref queue)
{
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    CUMP_SET(record->options.flags, record->options.flags | CUMP_QUEUE_SHUT_DOWN);
    cump_ledger_notify(&record->writable, CUMP_EVERYONE);
    cump_queue_wake_readers(queue);
}

bool cump_queue_takes_puts(cump_ref ref)
{
    return cump_ref_kind(ref) == CUMP_QUEUE && !has_flag(CUMP_QUEUE_AT(ref), CUMP_QUEUE_SUBSCRIPTION);
}

/* The other subscriptions that this member was offered with that one are for its fellows. */
static void stand_by(cump_ref member, cump_ref broadcast)
{
    CUMP_EACH_HOLD (hold, member) {
        cump_ref target = CUMP_HOLD_AT(hold)->target;
        if (cump_ref_kind(target) == CUMP_QUEUE && CUMP_QUEUE_AT(target)->broadcast == broadcast &&
            has_flag(CUMP_QUEUE_AT(target), CUMP_QUEUE_OFFERED) &&
            !(CUMP_HOLD_AT(hold)->flags & CUMP_HOLD_READER))
            cump_hold_change_flags(hold, CUMP_HOLD_BYSTANDER, 0);
    }
}

int cump_queue_take_subscription(cump_ref hold)
{
    struct cump_queue *record = CUMP_QUEUE_AT(CUMP_HOLD_AT(hold)->target);
    if (!record->broadcast || CUMP_HOLD_AT(hold)->flags & CUMP_HOLD_READER)
        return CUMP_OK;
    if (has_flag(record, CUMP_QUEUE_TAKEN))
        return CUMP_FAIL(CUMP_INVALID,
                         "another rank is reading this subscription; subscribe() for each reader, "
                         "and let each rank read its own");
    cump_hold_change_flags(hold, CUMP_HOLD_READER, CUMP_HOLD_BYSTANDER);
    if (has_flag(record, CUMP_QUEUE_OFFERED)) {
        CUMP_SET(record->options.flags, record->options.flags | CUMP_QUEUE_TAKEN);
        stand_by(CUMP_HOLD_AT(hold)->owner, record->broadcast);
    }
    return CUMP_OK;
}

uint64_t cump_queue_size(cump_ref queue)
{
    const struct cump_queue *record = CUMP_QUEUE_AT(queue);
    uint64_t size = 0;
    EACH_LIST (list, queue)
        if (!has_flag(CUMP_QUEUE_AT(list), CUMP_QUEUE_BROADCAST))
            size = CUMP_MAX(size, CUMP_QUEUE_AT(list)->count);
    bool is_capped = has_flag(record, CUMP_QUEUE_DROP_OLDEST) && record->options.maxsize;
    return is_capped ? CUMP_MIN(size, record->options.maxsize) : size;
}

/* One message is always within the limits, whatever its size. */
static bool is_within_limits(const struct cump_queue_options *options, uint64_t count, uint64_t bytes)
{
    return count <= 1 || ((!options->maxsize || count <= options->maxsize) &&
                          (!options->max_bytes || bytes <= options->max_bytes));
}

static bool list_has_room(cump_ref list, const struct cump_queue *source, uint64_t bytes)
{
    const struct cump_queue *record = CUMP_QUEUE_AT(list);
    return has_flag(record, CUMP_QUEUE_BROADCAST) ||
           is_within_limits(&source->options, record->count + source->reserved + 1,
                            record->bytes + source->reserved_bytes + bytes);
}

static bool has_room(cump_ref queue, uint64_t bytes)
{
    EACH_LIST (list, queue)
        if (!list_has_room(list, CUMP_QUEUE_AT(queue), bytes))
            return false;
    return true;
}

void cump_queue_end_orphans(cump_ref broadcast, uint64_t bytes)
{
    const struct cump_queue *source = CUMP_QUEUE_AT(broadcast);
    for (cump_ref list = source->first_subscription, next; list; list = next) {
        const struct cump_queue *record = CUMP_QUEUE_AT(list);
        next = record->next_subscription;
        if (record->bystanders == record->object.refs && !list_has_room(list, source, bytes) &&
            cump_now() - record->let_go_at > ORPHAN_GRACE) {
            cump_queue_unsubscribe(list);
            cump_ledger_commit();
        }
    }
}

bool cump_queue_admits(cump_ref queue, uint64_t bytes)
{
    return has_flag(CUMP_QUEUE_AT(queue), CUMP_QUEUE_DROP_OLDEST) || has_room(queue, bytes);
}

bool cump_queue_is_full(cump_ref queue)
{
    return !has_room(queue, 1);
}

int cump_queue_reserve(cump_ref queue, cump_ref sender, uint64_t bytes, cump_ref *hold)
{
    int status = cump_object_create(CUMP_MESSAGE, sender, hold);
    if (status < 0)
        return status;
    cump_hold_change_flags(*hold, CUMP_HOLD_SENDING, 0);
    struct cump_message *message = message_of(*hold);
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    message->sender = sender;
    message->queue = cump_record_id(queue);
    message->bytes = bytes;
    message->reserved_in = queue;
    cump_object_retain(queue);
    CUMP_SET(record->reserved, record->reserved + 1);
    CUMP_SET(record->reserved_bytes, record->reserved_bytes + bytes);
    return CUMP_OK;
}

static void end_reservation(struct cump_message *message)
{
    cump_ref queue = message->reserved_in;
    struct cump_queue *record = CUMP_QUEUE_AT(queue);
    CUMP_SET(record->reserved, record->reserved - 1);
    CUMP_SET(record->reserved_bytes, record->reserved_bytes - message->bytes);
    CUMP_SET(message->reserved_in, 0);
    cump_object_release(queue);
}

int cump_queue_publish(cump_ref message)
{
    cump_ref queue = CUMP_MESSAGE_AT(message)->reserved_in;
    EACH_LIST (list, queue) {
        struct cump_queue *record = CUMP_QUEUE_AT(list);
        CUMP_SET(record->puts, record->puts + 1);
        if (has_flag(record, CUMP_QUEUE_BROADCAST) && !has_flag(record, CUMP_QUEUE_DROP_OLDEST))
            continue;
        CUMP_SET(record->unfinished, record->unfinished + 1);
        int status = append(list, message, NULL);
        if (status < 0)
            return status;
    }
    end_reservation(CUMP_MESSAGE_AT(message));
    return CUMP_OK;
}

static void purge(cump_ref queue, cump_ref message)
{
    EACH_LIST (list, queue) {
        cump_ref entry = cump_object_at(list)->last_hold;
        while (entry && CUMP_HOLD_AT(entry)->target != message)
            entry = CUMP_HOLD_AT(entry)->previous;
        if (entry) {
            remove_entry(entry);
            cump_queue_count_loss(list);
        }
    }
}

void cump_queue_end_send(cump_ref message)
{
    struct cump_message *record = CUMP_MESSAGE_AT(message);
    if (record->reserved_in) {
        struct cump_queue *source = CUMP_QUEUE_AT(record->reserved_in);
        end_reservation(record);
        announce_room(source);
        return;
    }
    if (!record->signal.serial)
        return;
    bool is_lost = !is_ready(record);
    CUMP_SET(record->signal.serial, 0);
    if (!is_lost)
        return;
    CUMP_SET(record->is_lost, true);
    cump_ref queue = (cump_ref)record->queue;
    if (cump_record_is_live(record->queue) && !has_flag(CUMP_QUEUE_AT(queue), CUMP_QUEUE_TOMBSTONES))
        purge(queue, message);
}

/* The oldest message gives way only to one that can be read. Otherwise a sender that stays ahead of its
 * GPU would evict every message just before it became visible. */
static bool oldest_must_go(const struct cump_queue *queue)
{
    bool fits = has_flag(queue, CUMP_QUEUE_BROADCAST)
                    ? queue->count <= 1
                    : is_within_limits(&queue->options, queue->count, queue->bytes);
    if (fits)
        return false;
    cump_ref entry = CUMP_HOLD_AT(queue->object.first_hold)->record.next;
    while (entry && !is_ready(message_of(entry)))
        entry = CUMP_HOLD_AT(entry)->record.next;
    return entry != 0;
}

void cump_queue_evict(cump_ref queue)
{
    if (!has_flag(CUMP_QUEUE_AT(queue), CUMP_QUEUE_DROP_OLDEST))
        return;
    EACH_LIST (list, queue) {
        while (oldest_must_go(CUMP_QUEUE_AT(list))) {
            remove_entry(cump_object_at(list)->first_hold);
            count_drop(list);
            cump_ledger_commit();
        }
    }
}

cump_ref cump_queue_first_ready(cump_ref queue, uint64_t lane, bool *is_pending)
{
    uint64_t held_up[CUMP_MAX_MEMBERS / 64 + 1]; /* senders with an earlier message that is not ready */
    *is_pending = false;
    CUMP_EACH_HOLD (entry, queue) {
        const struct cump_message *message = message_of(entry);
        uint32_t sender = cump_ref_index(message->sender);
        if (message->lane && message->lane != lane)
            continue;
        if (*is_pending && held_up[sender / 64] >> (sender % 64) & 1)
            continue;
        if (is_ready(message))
            return entry;
        if (!*is_pending)
            memset(held_up, 0, sizeof held_up);
        *is_pending = true;
        held_up[sender / 64] |= 1ULL << (sender % 64);
    }
    return 0;
}

void cump_queue_deliver(cump_ref entry)
{
    struct cump_queue *record = CUMP_QUEUE_AT(CUMP_HOLD_AT(entry)->owner);
    CUMP_SET(record->gets, record->gets + 1);
    remove_entry(entry);
}

int cump_queue_put_back(cump_ref queue, cump_ref message)
{
    cump_ref entry = 0;
    int status = append(queue, message, &entry);
    if (status < 0)
        return status;
    cump_hold_move_to_front(entry);
    CUMP_SET(CUMP_QUEUE_AT(queue)->gets, CUMP_QUEUE_AT(queue)->gets - 1);
    return CUMP_OK;
}

/* From both ends, since tasks are cancelled in either order. */
bool cump_queue_withdraw(cump_ref queue, uint64_t tag)
{
    cump_ref front = cump_object_at(queue)->first_hold;
    cump_ref back = cump_object_at(queue)->last_hold;
    for (uint64_t left = (CUMP_QUEUE_AT(queue)->count + 1) / 2; left > 0; left--) {
        if (message_of(front)->tag == tag || message_of(back)->tag == tag) {
            remove_entry(message_of(front)->tag == tag ? front : back);
            return true;
        }
        front = CUMP_HOLD_AT(front)->record.next;
        back = CUMP_HOLD_AT(back)->previous;
    }
    return false;
}
