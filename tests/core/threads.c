/* Many threads of one member, and its janitor, in everything at once. Meant for ThreadSanitizer.
 *
 *     senders --> work --> forwarders --> news (a broadcast, by reference) --> subscribers
 */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

#include "channel/report.h"

#define EACH_ROLE 3U

static struct cump_lease *work, *news, *shared_block;
static uint64_t messages; /* of each sender */
static uint8_t *deliveries;
static uint32_t senders_started, is_over;

static void *send_messages(void *unused)
{
    uint64_t sender = CUMP_ADD(senders_started, 1) - 1;
    uint64_t random = sender;
    for (uint64_t i = 0; i < messages; i++) {
        struct letter letter = {.serial = sender * messages + i,
                                .bytes =
                                    64 + random_below(&random, random_below(&random, 50) ? 8 * KIB : MIB),
                                .attachments = &shared_block,
                                .attachment_count = random_below(&random, 2),
                                .is_late = random_below(&random, 4) == 0};
        MUST(put(work, letter, PATIENTLY));
    }
    return unused;
}

static void *forward_messages(void *unused)
{
    for (;;) {
        struct cump_receipt receipt = {.queue = work};
        uint64_t serial = 0;
        int status = take(&receipt, &serial, PATIENTLY);
        if (status == CUMP_SHUT_DOWN)
            return unused;
        CHECK(status == CUMP_OK && CUMP_ADD(deliveries[serial], 1) == 1);
        struct cump_lease *found = cump_lease_find(receipt.slots[0]->base + 1);
        CHECK(found == receipt.slots[0]);
        MUST(cump_lease_mark_shared(found, found->base, 8));
        cump_receipt_close(&receipt);
        MUST(put(news, (struct letter){.serial = serial, .attachments = &found, .attachment_count = 1},
                 PATIENTLY));
        cump_lease_release(found);
    }
}

static void *read_news(void *subscription)
{
    uint64_t count = 0;
    uint64_t serial = 0;
    int status;
    while ((status = get(subscription, &serial, PATIENTLY)) == CUMP_OK)
        count++;
    CHECK(status == CUMP_SHUT_DOWN && count == EACH_ROLE * messages);
    cump_lease_release(subscription);
    return NULL;
}

static void *meddle(void *unused)
{
    while (!CUMP_LOAD(is_over)) {
        struct cump_report report;
        struct cump_lease *handle = NULL;
        cump_id ticket = 0;
        MUST(cump_report_make(&report, PATIENTLY));
        cump_report_free(&report);
        MUST(cump_handle_issue_ticket(shared_block, 0, &ticket, PATIENTLY));
        MUST(cump_handle_redeem(shared_block->object, ticket, &handle, PATIENTLY));
        cump_lease_release(handle);
        MUST(cump_handle_subscribe(news, &handle, PATIENTLY));
        cump_lease_release(handle);
        MUST(cump_supply_trim(true, PATIENTLY));
        cump_sleep(CUMP_MS);
    }
    return unused;
}

static void check_parallel_copy(void)
{
    const size_t sizes[] = {3 * MIB + 1, 0, 5, 2 * MIB - 7};
    const size_t total = 5 * MIB;
    struct cump_extent extents[COUNT_OF(sizes)];
    char *from = malloc(total);
    char *to = calloc(total, 1);
    CHECK(from && to);
    for (size_t at = 0; at < total; at += KIB)
        memset(from + at, (int)(1 + at / KIB % 251), KIB);
    size_t copied = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); copied += sizes[i++])
        extents[i] = (struct cump_extent){to + copied, from + copied, sizes[i]};
    cump_host_copy(extents, COUNT_OF(extents), false);
    CHECK(memcmp(to, from, copied) == 0 && to[copied] == 0);
    free(from);
    free(to);
}

static void join_all(const pthread_t threads[EACH_ROLE])
{
    for (unsigned i = 0; i < EACH_ROLE; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

/* MESSAGES */
void test_threads(char **arguments)
{
    pthread_t senders[EACH_ROLE];
    pthread_t forwarders[EACH_ROLE];
    pthread_t subscribers[EACH_ROLE];
    pthread_t meddler;
    messages = strtoull(arguments[0], NULL, 10);
    deliveries = calloc(EACH_ROLE, messages);
    join();
    work = new_queue(4, 0);
    news = new_queue(4, CUMP_QUEUE_BROADCAST);
    MUST(new_block(0, KIB, &shared_block));
    for (unsigned i = 0; i < EACH_ROLE; i++) {
        struct cump_lease *subscription = NULL;
        MUST(cump_handle_subscribe(news, &subscription, PATIENTLY));
        MUST(cump_thread_start(&subscribers[i], read_news, subscription));
    }
    for (unsigned i = 0; i < EACH_ROLE; i++) {
        MUST(cump_thread_start(&senders[i], send_messages, NULL));
        MUST(cump_thread_start(&forwarders[i], forward_messages, NULL));
    }
    MUST(cump_thread_start(&meddler, meddle, NULL));
    check_parallel_copy();

    join_all(senders);
    MUST(cump_handle_command(work, CUMP_DO_SHUT_DOWN, PATIENTLY));
    join_all(forwarders);
    MUST(cump_handle_command(news, CUMP_DO_SHUT_DOWN, PATIENTLY));
    join_all(subscribers);
    CUMP_STORE(is_over, true);
    CHECK(pthread_join(meddler, NULL) == 0);
    cump_lease_release(work);
    cump_lease_release(news);
    check_ledger_is_empty(shared_block);
    free(deliveries);
}
