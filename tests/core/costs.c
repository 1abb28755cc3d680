/* What one operation costs beside many things of its kind, in basic blocks. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

#include "faults.h"

#define ROUNDS 20U

static struct cump_lease *queue, *pool, *mailbox, *caller, *worker, *block, *broadcast;
static struct listener listener;
static uint64_t state = 1;

static void lend(void)
{
    struct cump_lease *loan = NULL;
    MUST(new_loan(&loan, NULL));
}

static void end_a_loan(void)
{
    struct cump_lease *loan = NULL;
    MUST(new_loan(&loan, NULL));
    RELEASE(loan);
}

static void share_a_part(void)
{
    char *start = block->base + 2 * random_below(&state, block->size / 2);
    MUST(cump_lease_mark_shared(block, start, 1));
    CHECK(cump_lease_is_shared(block, start) && !cump_lease_is_shared(block, start + 1));
}

static void hold_a_queue(void)
{
    new_queue(0, 0);
}

static void take_a_subscription(void)
{
    struct cump_lease *subscription = NULL;
    MUST(cump_handle_subscribe(broadcast, &subscription, PATIENTLY));
    MUST(cump_handle_command(subscription, CUMP_DO_OFFER, PATIENTLY));
    MUST(cump_handle_command(subscription, CUMP_DO_BECOME_READER, PATIENTLY));
    RELEASE(subscription);
}

static void watch_a_queue(void)
{
    MUST(listener_add(&listener, new_queue(0, 0), 0, 0));
}

static void pass_a_watched_message(void)
{
    uint64_t serial = 0;
    MUST(listener_add(&listener, queue, CUMP_WATCH_ONCE, 1));
    MUST(put(queue, (struct letter){0}, AT_ONCE));
    CHECK(ready_keys(&listener) == 1U << 1);
    MUST(get(queue, &serial, AT_ONCE));
}

static void watch_a_task(void)
{
    MUST(listener_add(&listener, submitted(caller, (struct call){0}), CUMP_WATCH_ONCE, 0));
}

static void run_a_task(void)
{
    struct cump_lease *task = NULL;
    uint64_t serial = 0;
    watch_a_task();
    MUST(cump_task_take(worker, 0, &task, AT_ONCE));
    MUST(answer(task, &serial));
    CHECK(ready_keys(&listener) == 1);
    task = submitted(caller, (struct call){0});
    command(task, CUMP_DO_CANCEL);
    RELEASE(task);
}

static void join_the_line(void)
{
    struct cump_outgoing sender = {.queue = queue, .keeps_place = true};
    int status = send_to(&sender, (struct letter){0}, AT_ONCE);
    CHECK(status == CUMP_TIMED_OUT || status == CUMP_OK);
}

static const struct {
    const char *name;
    void (*add)(void), (*operate)(void);
} costs[] = {
    {"loans", lend, end_a_loan},
    {"shared parts", share_a_part, share_a_part},
    {"handles", hold_a_queue, take_a_subscription},
    {"watches", watch_a_queue, pass_a_watched_message},
    {"tasks", watch_a_task, run_a_task},
    {"senders", join_the_line, join_the_line},
};

/* WHAT COUNT. Prints the cost. What it has made goes with the process. */
void test_cost(char **arguments)
{
    size_t index = 0;
    while (index < COUNT_OF(costs) && strcmp(costs[index].name, arguments[0]) != 0)
        index++;
    CHECK(index < COUNT_OF(costs));
    join();
    queue = new_queue(1, 0);
    broadcast = new_queue(0, CUMP_QUEUE_BROADCAST);
    pool = new_pool((struct cump_pool_options){.size = 1});
    mailbox = new_mailbox(pool, CUMP_FOR_WORKER);
    caller = new_mailbox(pool, CUMP_FOR_CALLER);
    worker = new_ready_worker(mailbox);
    MUST(listener_open(&listener));
    MUST(new_block(0, MIB, &block));
    for (uint64_t count = strtoull(arguments[1], NULL, 10); count > 0; count--)
        costs[index].add();
    costs[index].operate();
    uint64_t before = blocks_run;
    for (unsigned round = 0; round < ROUNDS; round++)
        costs[index].operate();
    printf("%lu\n", (blocks_run - before) / ROUNDS);
}
