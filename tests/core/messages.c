/* put and get as the extension module makes them, with payloads that can be checked anywhere. */
#include "harness.h"

#include <stdlib.h>

#include "memory/loan.h"

#define WORDS_CHECKED 512U /* of a large payload, evenly spread */

static uint64_t word_at(uint64_t serial, uint64_t index)
{
    return (serial << 32 | index) * 0x9e3779b97f4a7c15ULL;
}

void fill(char *base, uint64_t serial, uint64_t bytes)
{
    uint64_t *words = (uint64_t *)base;
    words[0] = serial;
    words[1] = bytes / sizeof *words;
    for (uint64_t i = 2; i < words[1]; i += 1 + words[1] / WORDS_CHECKED)
        words[i] = word_at(serial, i);
}

uint64_t check_whole(const char *base)
{
    const uint64_t *words = (const uint64_t *)base;
    CHECK(words[1] > 2);
    for (uint64_t i = 2; i < words[1]; i += 1 + words[1] / WORDS_CHECKED)
        CHECK(words[i] == word_at(words[0], i));
    return words[0];
}

static bool is_never_broken(struct cump_memory *memory)
{
    (void)memory;
    return false;
}

static const struct cump_memory_ops late_writer_ops = {.is_broken = is_never_broken};
static struct cump_memory late_writer = {.ops = &late_writer_ops};

int put(struct cump_lease *queue, struct letter letter, struct cump_wait *wait)
{
    return send_to(&(struct cump_outgoing){.queue = queue}, letter, wait);
}

int send_to(struct cump_outgoing *outgoing, struct letter letter, struct cump_wait *wait)
{
    struct cump_payload head = {.memory = &cump_host_memory, .bytes = letter.bytes ? letter.bytes : KIB};
    outgoing->payload_count = 1;
    outgoing->attachments = letter.attachments;
    outgoing->attachment_count = letter.attachment_count;
    outgoing->bytes = head.bytes;
    outgoing->payload = &head;
    int status = cump_send_reserve(outgoing, wait);
    outgoing->payload = NULL;
    if (status < 0)
        return status;
    if (!letter.is_late) {
        fill(head.base, letter.serial, head.bytes);
        return cump_send_publish(outgoing, wait);
    }
    ((uint64_t *)head.base)[1] = 0; /* whatever the block held before is no longer whole */
    MUST(cump_signal_take(&outgoing->flight->signal, (struct cump_memory *[]){&late_writer}, 1, wait));
    struct cump_signal signal = outgoing->flight->signal;
    status = cump_send_publish(outgoing, wait);
    CUMP_STEP();
    if (letter.meanwhile)
        letter.meanwhile();
    fill(head.base, letter.serial, head.bytes);
    cump_signal_land(&signal, 0);
    CUMP_STEP();
    return status;
}

uint64_t check_receipt(const struct cump_receipt *receipt)
{
    CHECK(receipt->slot_count > 0);
    for (uint32_t i = 1; i < receipt->slot_count; i++)
        if (receipt->slots[i]->base)
            check_whole(receipt->slots[i]->base);
    return check_whole(receipt->slots[0]->base);
}

int take(struct cump_receipt *receipt, uint64_t *serial, struct cump_wait *wait)
{
    int status;
    do {
        receipt->losses = 0;
        status = cump_receive(receipt, wait);
    } while (status == CUMP_OK && receipt->losses);
    if (status < 0)
        return status;
    *serial = check_receipt(receipt);
    return CUMP_OK;
}

int get(struct cump_lease *queue, uint64_t *serial, struct cump_wait *wait)
{
    struct cump_receipt receipt = {.queue = queue};
    int status = take(&receipt, serial, wait);
    if (status == CUMP_OK)
        cump_receipt_close(&receipt);
    return status;
}

struct cump_lease *new_queue(uint64_t maxsize, uint32_t flags)
{
    struct cump_lease *queue = NULL;
    MUST(cump_handle_new_queue(&(struct cump_queue_options){.maxsize = maxsize, .flags = flags}, &queue,
                               PATIENTLY));
    return queue;
}

int new_block(uint64_t serial, uint64_t bytes, struct cump_lease **lease)
{
    int status = cump_supply_lease(&cump_host_memory, bytes, lease, PATIENTLY);
    if (status == CUMP_OK)
        fill((*lease)->base, serial, bytes);
    return status;
}

int new_loan(struct cump_lease **lease, void *keepalive)
{
    struct cump_loan_terms terms = {.lender = cump_record_id(cump_self)};
    struct cump_release *release = malloc(sizeof *release);
    cump_ref hold = 0;
    if (!release)
        return cump_status_of_errno("malloc");
    int status = cump_lease_begin(lease, PATIENTLY);
    if (status == CUMP_OK) {
        status = cump_loan_create(&terms, release, &hold);
        status = cump_lease_finish(status, hold, lease, PATIENTLY);
    }
    if (status < 0) {
        free(release);
        return status;
    }
    release->keepalive = keepalive;
    cump_release_begin(release);
    return CUMP_OK;
}

void check_round_trip(void)
{
    struct cump_lease *queue = new_queue(1, 0);
    uint64_t sent = (uint32_t)cump_now();
    uint64_t serial = 0;
    MUST(put(queue, (struct letter){.serial = sent}, PATIENTLY));
    MUST(get(queue, &serial, PATIENTLY));
    CHECK(serial == sent);
    cump_lease_release(queue);
}
