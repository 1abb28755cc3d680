/* Callers and workers of one pool, as threads of one member. Meant for ThreadSanitizer. Half of each wait on
 * their own conditions, and half on a socket. */
#include "harness.h"

#include <poll.h>
#include <stdlib.h>

#define EACH_ROLE 4U
#define WINDOW 4U /* tasks that a caller has under way */

static struct cump_lease *pool, *mailboxes[EACH_ROLE];
static uint64_t rounds; /* of each caller */
static uint8_t *runs;
static uint32_t callers_started, workers_started;

static uint64_t await_keys(const struct listener *listener)
{
    struct pollfd watched = {.fd = cump_descriptor_get(&listener->socket), .events = POLLIN};
    CHECK(poll(&watched, 1, PATIENCE / CUMP_MS) == 1);
    return ready_keys(listener);
}

static void *work(void *unused)
{
    uint32_t index = CUMP_ADD(workers_started, 1) - 1;
    struct cump_lease *worker = new_ready_worker(mailboxes[index]);
    struct listener listener = index % 2 ? listen_to(worker, 0) : (struct listener){0};
    for (;;) {
        struct cump_wait wait = {.deadline = listener.set ? 0 : CUMP_FOREVER, .grace = PATIENCE};
        struct cump_lease *task = NULL;
        uint64_t serial = 0;
        int status = cump_task_take(worker, 0, &task, &wait);
        if (status == CUMP_SHUT_DOWN)
            break;
        if (status == CUMP_TIMED_OUT)
            await_keys(&listener);
        else
            CHECK(status == CUMP_OK && answer(task, &serial) == CUMP_OK && CUMP_ADD(runs[serial], 1) == 1);
    }
    listener_close(&listener);
    cump_lease_release(worker);
    return unused;
}

static void call_a_round(struct cump_lease *caller, struct listener *listener, uint64_t first,
                         uint64_t *random)
{
    struct cump_lease *tasks[WINDOW];
    for (unsigned i = 0; i < WINDOW; i++) {
        struct call call = {{first + i, .attachments = tasks, .is_late = random_below(random, 4) == 0}};
        call.letter.attachment_count = random_below(random, 3) ? 0 : i;
        call.mailbox = random_below(random, 4) ? NULL : mailboxes[random_below(random, EACH_ROLE)];
        tasks[i] = submitted(caller, call);
        if (listener->set)
            MUST(listener_add(listener, tasks[i], CUMP_WATCH_ONCE, i));
    }
    uint64_t cancelled = random_below(random, WINDOW);
    command(tasks[cancelled], CUMP_DO_CANCEL);
    for (uint64_t finished = 0; listener->set && finished != (1U << WINDOW) - 1;)
        finished |= await_keys(listener);
    for (unsigned i = 0; i < WINDOW; i++) {
        int state = cump_task_await(tasks[i], listener->set ? AT_ONCE : PATIENTLY);
        if (state == CUMP_TASK_CANCELLED)
            CHECK(i == cancelled && CUMP_ADD(runs[first + i], 1) == 1);
        else
            CHECK(state == CUMP_TASK_RETURNED && outcome_of(tasks[i]) == first + i + ANSWERED);
    }
    release_all(tasks, WINDOW);
}

static void *call(void *unused)
{
    uint64_t index = CUMP_ADD(callers_started, 1) - 1;
    uint64_t random = index;
    struct cump_lease *caller = new_mailbox(pool, CUMP_FOR_CALLER);
    struct listener listener = {0};
    if (index % 2)
        MUST(listener_open(&listener));
    for (uint64_t round = 0; round < rounds; round++)
        call_a_round(caller, &listener, (index * rounds + round) * WINDOW, &random);
    listener_close(&listener);
    cump_lease_release(caller);
    return unused;
}

/* ROUNDS */
void test_pool_threads(char **arguments)
{
    pthread_t callers[EACH_ROLE];
    pthread_t workers[EACH_ROLE];
    rounds = strtoull(arguments[0], NULL, 10);
    runs = calloc(rounds * EACH_ROLE, WINDOW);
    CHECK(runs);
    join();
    pool = new_pool((struct cump_pool_options){.size = EACH_ROLE});
    for (unsigned i = 0; i < EACH_ROLE; i++)
        mailboxes[i] = new_mailbox(pool, CUMP_FOR_WORKER);
    for (unsigned i = 0; i < EACH_ROLE; i++) {
        MUST(cump_thread_start(&workers[i], work, NULL));
        MUST(cump_thread_start(&callers[i], call, NULL));
    }
    for (unsigned i = 0; i < EACH_ROLE; i++) {
        check_ledger();
        CHECK(pthread_join(callers[i], NULL) == 0);
    }
    command(pool, CUMP_DO_CLOSE);
    for (unsigned i = 0; i < EACH_ROLE; i++)
        CHECK(pthread_join(workers[i], NULL) == 0);
    for (uint64_t serial = 0; serial < rounds * EACH_ROLE * WINDOW; serial++)
        CHECK(runs[serial] == 1);
    release_all(mailboxes, EACH_ROLE);
    RELEASE(pool);
    check_ledger_is_empty(NULL);
    free(runs);
}
