/* Sends this test's own keeper truncated, oversized and senseless requests. */
#include "harness.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CONNECTIONS 12U /* of one fuzzing process */
#define REQUESTS 40U    /* of one connection, at most */
#define MOST_DESCRIPTORS 12U

struct fuzzer {
    uint64_t random;
    int socket, file;
    pid_t dead_pid;      /* the only process that a request ever names */
    uint64_t last_value; /* from a reply: a real id */
};

struct request {
    union {
        struct cump_packet packet;
        unsigned char bytes[2 * sizeof(struct cump_packet)];
    };
    size_t length;
    unsigned descriptors;
};

static struct {
    uint64_t accepted, refused, hung_up;
} *outcomes;

static uint64_t below(struct fuzzer *fuzzer, uint64_t bound)
{
    return random_below(&fuzzer->random, bound);
}

static uint64_t odd_value(struct fuzzer *fuzzer)
{
    uint64_t power = 1ULL << below(fuzzer, 64);
    uint64_t id = cump_id_make((uint32_t)below(fuzzer, 4), (uint32_t)below(fuzzer, 4));
    uint64_t noise = below(fuzzer, UINT64_MAX);
    uint64_t small = below(fuzzer, 5);
    const uint64_t values[] = {0, 0, small, power, power - 1, UINT64_MAX, id, noise, fuzzer->last_value};
    return values[below(fuzzer, COUNT_OF(values))];
}

static void damage(struct fuzzer *fuzzer, struct request *request)
{
    switch (below(fuzzer, 4)) {
    case 0:
        request->length = below(fuzzer, sizeof request->bytes);
        break;
    case 1:
        request->bytes[below(fuzzer, offsetof(struct cump_packet, detail))] ^= 1U << below(fuzzer, 8);
        break;
    case 2:
        request->descriptors = (unsigned)below(fuzzer, MOST_DESCRIPTORS + 1);
        break;
    default:
        for (size_t at = below(fuzzer, 48); at < sizeof request->bytes; at++)
            request->bytes[at] = (unsigned char)(1 + below(fuzzer, 255));
    }
}

static struct request invent(struct fuzzer *fuzzer, bool is_first)
{
    struct request request = {.packet = {CUMP_MAGIC, CUMP_LAYOUT_VERSION}, .length = sizeof request.packet};
    struct cump_packet *packet = &request.packet;
    packet->serial = (uint32_t)below(fuzzer, UINT32_MAX);
    if (is_first && below(fuzzer, 8) > 0) {
        packet->code = CUMP_JOIN;
        packet->values[0] = below(fuzzer, CUMP_ROLE_OBSERVER + 2);
        packet->values[2] = cump_ledger_abi();
    } else {
        packet->code = (int32_t)(below(fuzzer, 16) ? 2 + below(fuzzer, CUMP_NUDGE - 1) : odd_value(fuzzer));
        for (size_t i = 0; i < COUNT_OF(packet->values); i++)
            packet->values[i] = odd_value(fuzzer);
        request.descriptors = below(fuzzer, 4) < (packet->code == CUMP_ADD_SEGMENT ? 3 : 1);
    }
    if (below(fuzzer, 6) == 0)
        damage(fuzzer, &request);
    uint64_t *pid = &packet->values[packet->code == CUMP_BIND_STAND_IN];
    bool takes_pid =
        packet->code == CUMP_CLAIM_FORK || packet->code == CUMP_BIND_STAND_IN || packet->code == CUMP_NUDGE;
    if (takes_pid && *pid && *pid <= INT32_MAX)
        *pid = (uint64_t)fuzzer->dead_pid;
    return request;
}

static bool send_request(const struct fuzzer *fuzzer, struct request *request)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(MOST_DESCRIPTORS * sizeof(int))];
    } control;
    memset(&control, 0, sizeof control);
    struct iovec data = {request->bytes, request->length};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (request->descriptors) {
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(request->descriptors * sizeof(int));
        control.header.cmsg_len = CMSG_LEN(request->descriptors * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        for (unsigned i = 0; i < request->descriptors; i++)
            memcpy(control.space + CMSG_LEN(i * sizeof(int)), &fuzzer->file, sizeof(int));
    }
    return sendmsg(fuzzer->socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
}

/* Every request but a nudge gets a proper reply or a hang-up, and a malformed one only the latter. */
static bool is_answered(struct fuzzer *fuzzer, const struct request *request)
{
    struct cump_packet reply;
    ssize_t length = recv(fuzzer->socket, &reply, sizeof reply, 0);
    if (length <= 0) {
        CHECK(length == 0 || errno == ECONNRESET);
        outcomes->hung_up++;
        return false;
    }
    CHECK(request->length == sizeof reply && request->packet.magic == CUMP_MAGIC);
    CHECK(length == sizeof reply && reply.magic == CUMP_MAGIC && reply.serial == request->packet.serial);
    CHECK(reply.code <= 0 && (reply.code < 0) == (reply.detail[0] != 0));
    CHECK(memchr(reply.detail, 0, sizeof reply.detail));
    *(reply.code < 0 ? &outcomes->refused : &outcomes->accepted) += 1;
    if (reply.code == CUMP_OK)
        fuzzer->last_value = reply.values[0];
    return true;
}

static void converse(struct fuzzer *fuzzer)
{
    bool is_listening = below(fuzzer, 8) > 0;
    fuzzer->socket = dial_keeper();
    for (uint64_t i = 0, count = below(fuzzer, REQUESTS); i < count; i++) {
        struct request request = invent(fuzzer, i == 0);
        if (!send_request(fuzzer, &request))
            break;
        if (is_listening && request.packet.code != CUMP_NUDGE && !is_answered(fuzzer, &request))
            break;
    }
    if (below(fuzzer, 2))
        close(fuzzer->socket);
}

static pid_t start_and_end_a_process(void)
{
    pid_t pid = fork_child();
    if (pid == 0)
        _exit(0);
    return pid; /* not reaped, so its number stays its own */
}

/* SEED PROCESSES. Prints how many requests were accepted, refused and hung up on. */
void test_fuzz(char **arguments)
{
    struct fuzzer fuzzer = {.dead_pid = start_and_end_a_process(), .file = memfd_create("fuzz", MFD_CLOEXEC)};
    uint64_t seed = strtoull(arguments[0], NULL, 10);
    struct cump_lease *block = NULL;
    outcomes = shared_zeroes(sizeof *outcomes);
    join();
    MUST(new_block(1, KIB, &block));
    MUST(cump_supply_trim(
        true, PATIENTLY)); /* once it answers this, the keeper has closed what it had in passing */
    int descriptors = count_descriptors(cump_ledger->keeper_pid);
    for (uint64_t round = 0; round < strtoull(arguments[1], NULL, 10); round++) {
        describe("round %lu of seed %lu", round, seed);
        fuzzer.random = seed << 32 | round;
        pid_t child = fork_child();
        if (child == 0) {
            for (unsigned i = 0; i < CONNECTIONS; i++)
                converse(&fuzzer);
            _exit(0);
        }
        CHECK(await_child(child) == 0);
        AWAIT(count_members() == 1);
        MUST(cump_member_check_keeper());
        check_round_trip();
        check_ledger_is_empty(block);
    }
    AWAIT(count_descriptors(cump_ledger->keeper_pid) == descriptors);
    CHECK(check_whole(block->base) == 1 && await_child(fuzzer.dead_pid) == 0);
    printf("%lu %lu %lu\n", outcomes->accepted, outcomes->refused, outcomes->hung_up);
}
