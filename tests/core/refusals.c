/* What a domain turns away: more than its limits, and processes that cannot safely share its lock. */
#include "harness.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ledger/allocator.h"

#define NOBODY 65534

static struct cump_lease *subject;

static int make_queue(struct cump_lease **lease)
{
    return cump_handle_new_queue(&(struct cump_queue_options){0}, lease, PATIENTLY);
}

static int make_flag(struct cump_lease **lease)
{
    return cump_handle_new_flag(lease, PATIENTLY);
}

static int make_loan(struct cump_lease **lease)
{
    return new_loan(lease, NULL);
}

static int make_pool(struct cump_lease **lease)
{
    return cump_pool_new(&(struct cump_pool_options){0}, lease, PATIENTLY);
}

static int make_set(struct cump_lease **lease)
{
    return cump_wait_set_new(lease, PATIENTLY);
}

/* A finished task needs neither its pool nor its caller. */
static int make_task(struct cump_lease **lease)
{
    struct cump_lease *pool = new_pool((struct cump_pool_options){0});
    struct cump_lease *caller = new_mailbox(pool, CUMP_FOR_CALLER);
    int status = submit(caller, (struct call){0}, lease);
    RELEASE(pool, caller);
    return status;
}

static int make_block(struct cump_lease **lease)
{
    return new_block(1, CUMP_ALIGNMENT, lease);
}

static int make_handle(struct cump_lease **lease)
{
    return cump_handle_redeem(subject->object, 0, lease, PATIENTLY);
}

static int make_subscription(struct cump_lease **lease)
{
    return cump_handle_subscribe(subject, lease, PATIENTLY);
}

static int make_segment(struct cump_lease **lease)
{
    int fd = memfd_create("segment", MFD_CLOEXEC);
    MUST(ftruncate(fd, 4 * KIB));
    MUST(cump_supply_trim(true, PATIENTLY));
    int status = cump_supply_foreign(fd, 4 * KIB, CUMP_CLASS_FOREIGN, lease, PATIENTLY);
    close(fd);
    return status;
}

static void check_limit_is_named(int status, unsigned limit, const char *what)
{
    char words[128];
    (void)snprintf(words, sizeof words, "limit of %u %s", limit, what);
    CHECK(status == CUMP_LIMIT && was_explained_by(words));
}

/* The largest transactions there are: a message goes to every subscription, or to none. */
static void publish_to_all(struct cump_lease **subscriptions, unsigned count)
{
    uint64_t serial = 0;
    MUST(put(subject, (struct letter){.serial = 5, .is_late = true}, AT_ONCE));
    for (unsigned i = 0; i < count; i++)
        CHECK(get(subscriptions[i], &serial, AT_ONCE) == CUMP_OK && serial == 5);
}

/* As holds come free one by one, a put fails at each of its stages in turn, and leaves nothing. */
static void put_with_few_holds(struct cump_lease **handles, unsigned count)
{
    struct cump_lease *queue = handles[0];
    const struct cump_queue *record = CUMP_QUEUE_AT((cump_ref)queue->object);
    int status;
    while ((status = put(queue, (struct letter){0}, PATIENTLY)) < 0) {
        check_limit_is_named(status, CUMP_MAX_HOLDS, "references");
        MUST(cump_release_flush(PATIENTLY));
        check_ledger();
        CHECK(record->reserved == 0 && record->puts == 0);
        cump_lease_release(handles[--count]);
        handles[count] = NULL;
    }
}

/* Each is found by its first and last byte for as long as it is held, whichever others have gone. */
static void find_by_address(struct cump_lease **blocks, unsigned count)
{
    uint64_t random = 1;
    for (unsigned round = 0; round < 2 * count; round++) {
        struct cump_lease **block = &blocks[random_below(&random, count)];
        if (!*block)
            continue;
        const char *address = (*block)->base + random_below(&random, 2) * ((*block)->size - 1);
        CHECK(cump_lease_find(address) == *block);
        cump_lease_release(*block);
        cump_lease_release(*block);
        *block = NULL;
        CHECK(!cump_lease_find(address));
    }
}

static const struct limit {
    const char *what;
    unsigned limit;
    int (*make)(struct cump_lease **lease);
    void (*at_the_limit)(struct cump_lease **leases, unsigned count); /* optional */
} limits[] = {
    {"queues", CUMP_MAX_QUEUES, make_queue, NULL},
    {"events", CUMP_MAX_FLAGS, make_flag, NULL},
    {"blocks", CUMP_MAX_BLOCKS, make_block, find_by_address},
    {"references", CUMP_MAX_HOLDS, make_handle, put_with_few_holds},
    {"subscriptions", CUMP_MAX_SUBSCRIPTIONS, make_subscription, publish_to_all},
    {"segments", CUMP_MAX_SEGMENTS, make_segment, NULL},
    {"lent tensors", CUMP_MAX_LOANS, make_loan, NULL},
    {"pools", CUMP_MAX_POOLS, make_pool, NULL},
    {"event loops", CUMP_MAX_WAIT_SETS, make_set, NULL},
    {"tasks", CUMP_MAX_TASKS, make_task, NULL},
};

static void reach_limit(const struct limit *limit)
{
    struct cump_lease **leases = (struct cump_lease **)calloc(limit->limit + 1, sizeof(struct cump_lease *));
    unsigned count = 0;
    int status;
    CHECK(leases);
    subject = new_queue(0, CUMP_QUEUE_BROADCAST | CUMP_QUEUE_DROP_OLDEST);
    while ((status = limit->make(&leases[count])) == CUMP_OK)
        CHECK(++count <= limit->limit);
    check_limit_is_named(status, limit->limit, limit->what);
    CHECK(count + 1 >= limit->limit); /* the subject, or a segment's free rest, is one more */
    check_ledger();

    cump_lease_release(leases[1]);
    MUST(limit->make(&leases[1]));
    if (limit->at_the_limit)
        limit->at_the_limit(leases, count);
    while (count > 0)
        cump_lease_release(leases[--count]);
    free((void *)leases);
    cump_lease_release(subject);
    MUST(cump_supply_trim(true, PATIENTLY)); /* an idle segment counts until it is retired */
}

static void reach_limit_of_messages(void)
{
    struct cump_lease *queue = new_queue(0, 0);
    uint64_t serial = 0;
    for (uint64_t sent = 0; sent < CUMP_MAX_MESSAGES; sent++)
        MUST(put(queue, (struct letter){.serial = sent}, PATIENTLY));
    check_limit_is_named(put(queue, (struct letter){0}, PATIENTLY), CUMP_MAX_MESSAGES,
                         "undelivered messages");
    check_ledger();
    for (uint64_t sent = 0; sent < CUMP_MAX_MESSAGES; sent++)
        CHECK(get(queue, &serial, AT_ONCE) == CUMP_OK && serial == sent);
    cump_lease_release(queue);
}

static void reach_limit_of_gpus(void)
{
    uint32_t arena = 0;
    MUST(cump_graph_lock(PATIENTLY));
    for (uint8_t gpu = 1; gpu < CUMP_MAX_ARENAS; gpu++)
        CHECK(cump_arena_open((uint8_t[CUMP_UUID_BYTES]){gpu}, &arena) == CUMP_OK && arena == gpu);
    int status = cump_arena_open((uint8_t[CUMP_UUID_BYTES]){CUMP_MAX_ARENAS}, &arena);
    check_limit_is_named(status, CUMP_MAX_ARENAS - 1, "GPUs");
    CHECK(cump_arena_open((uint8_t[CUMP_UUID_BYTES]){1}, &arena) == CUMP_OK && arena == 1);
    cump_graph_unlock();
}

static int ask(enum cump_request request, uint64_t *value, uint64_t pid)
{
    struct cump_packet packet = {.code = request, .values = {*value, pid}};
    int status = cump_member_ask(&packet, -1, NULL, PATIENTLY);
    *value = packet.values[0];
    return status;
}

/* Returns a child that has tried to join, and has then stopped. */
static pid_t start_child(bool has_room)
{
    pid_t child = fork_child();
    if (child == 0) {
        int status = cump_member_enter(PATIENTLY);
        CHECK(has_room ? status == CUMP_OK : status == CUMP_DOMAIN && was_explained_by("at a limit"));
        (void)raise(SIGSTOP);
        _exit(0);
    }
    CHECK(await_child(child) == SIGSTOP);
    return child;
}

static void end_child(pid_t child)
{
    kill(child, SIGCONT);
    CHECK(await_child(child) == 0);
}

/* Each child has a stand-in, as one that cump starts does. One too many is refused before any has joined. */
static void reach_limit_of_processes(void)
{
    static cump_id stand_ins[CUMP_MAX_PROCESSES];
    static pid_t children[CUMP_MAX_PROCESSES];
    for (unsigned i = 1; i < CUMP_MAX_PROCESSES; i++)
        MUST(ask(CUMP_ADD_STAND_IN, &stand_ins[i], 0));
    check_limit_is_named(ask(CUMP_ADD_STAND_IN, &stand_ins[0], 0), CUMP_MAX_PROCESSES, "processes");
    for (unsigned i = 1; i < CUMP_MAX_PROCESSES; i++) {
        children[i] = start_child(true);
        MUST(ask(CUMP_BIND_STAND_IN, &stand_ins[i], (uint64_t)children[i]));
    }
    end_child(start_child(false));
    end_child(children[1]);
    AWAIT(count_members() == 2 * CUMP_MAX_PROCESSES - 3);
    children[1] = start_child(true);
    check_limit_is_named(ask(CUMP_ADD_STAND_IN, &stand_ins[0], 0), CUMP_MAX_PROCESSES, "processes");
    for (unsigned i = 1; i < CUMP_MAX_PROCESSES; i++)
        end_child(children[i]);
    AWAIT(count_members() == 1);
}

/* WHAT */
void test_limit(char **arguments)
{
    join();
    size_t index = 0;
    while (index < COUNT_OF(limits) && strcmp(limits[index].what, arguments[0]) != 0)
        index++;
    if (index < COUNT_OF(limits)) {
        reach_limit(&limits[index]);
    } else if (strcmp(arguments[0], "messages") == 0) {
        reach_limit_of_messages();
    } else if (strcmp(arguments[0], "GPUs") == 0) {
        reach_limit_of_gpus();
    } else {
        CHECK(strcmp(arguments[0], "processes") == 0);
        reach_limit_of_processes();
    }
    check_round_trip();
    check_ledger_is_empty(NULL);
}

static void check_join_is_refused(const char *words)
{
    CHECK(try_to_join() == CUMP_DOMAIN && was_explained_by(words) && !cump_self && !cump_ledger);
}

/* The keeper's own check, which a member's might otherwise hide. */
static void check_keeper_refuses(uint32_t version, const char *words)
{
    struct cump_packet packet = {CUMP_MAGIC, version, .code = CUMP_JOIN, .values = {0, 0, cump_ledger_abi()}};
    int socket = dial_keeper();
    int fd = -1;
    CHECK(send(socket, &packet, sizeof packet, 0) == sizeof packet);
    AWAIT(cump_packet_receive(socket, &packet, &fd) == CUMP_OK);
    CHECK(packet.code == CUMP_DOMAIN && strstr(packet.detail, words) && fd < 0);
}

static void be_stranger(const char *kind)
{
    if (strcmp(kind, "version") == 0) {
        check_keeper_refuses(CUMP_LAYOUT_VERSION + 1, "another layout version");
    } else if (strcmp(kind, "user") == 0) {
        if (geteuid() == NOBODY || setuid(NOBODY) < 0)
            skip("this user cannot become another");
        check_join_is_refused("another user");
        check_keeper_refuses(CUMP_LAYOUT_VERSION, "another user");
    } else {
        CHECK(strcmp(kind, "namespace") == 0);
        if (unshare(CLONE_NEWPID) < 0)
            skip("this user cannot make a PID namespace");
        pid_t inside = fork_child();
        if (inside == 0)
            check_join_is_refused("another PID namespace");
        else
            CHECK(await_child(inside) == 0);
    }
}

/* KIND, which is "build" when the keeper is that of a build with other limits. */
void test_stranger(char **arguments)
{
    if (strcmp(arguments[0], "build") == 0) {
        check_join_is_refused("another layout version");
        return;
    }
    pid_t stranger = fork_child();
    if (stranger == 0) {
        (void)raise(SIGSTOP);
        be_stranger(arguments[0]);
        _exit(0);
    }
    CHECK(await_child(stranger) == SIGSTOP);
    join();
    kill(stranger, SIGCONT);
    CHECK(await_child(stranger) == 0);
    check_round_trip();
    CHECK(count_members() == 1);
}
