#include "scenarios.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "channel/report.h"
#include "faults.h"

#define MAXSIZE 4U
#define LARGE (300 * KIB) /* needs a segment that no small block shares */
#define SHARED_SERIAL 1000
#define TIMEOUT CUMP_MS
#define SCHEDULING (5 * CUMP_SECOND) /* that a busy machine may add to a call */

enum { BLOCK, FLAG, LOAN, OTHER_QUEUE, ATTACHMENTS };

static struct scene {
    struct cump_lease *queue;
    struct cump_lease *readers[2]; /* the queue itself, or two subscriptions */
    unsigned reader_count;
    struct cump_lease *attachments[ATTACHMENTS];
    cump_id ticketed, ticket;
} scene;

static struct cump_lease *pin; /* keeps the small blocks' segment */

/* What each process has been told, in memory that outlives the victim. */
static struct account {
    uint64_t serials, sent, received[2], last_serial[2];
    bool is_putting, is_getting, is_redeeming, may_be_lost;
} *account;

static int send_letter(struct letter letter)
{
    letter.serial = ++account->serials;
    account->is_putting = true;
    account->may_be_lost = letter.is_late;
    int status = put(scene.queue, letter, PATIENTLY);
    account->sent += status == CUMP_OK;
    account->is_putting = account->may_be_lost = false;
    return status;
}

static int send_plain(void)
{
    return send_letter((struct letter){0});
}

static int send_laden(void)
{
    return send_letter((struct letter){.attachments = scene.attachments, .attachment_count = ATTACHMENTS});
}

/* Serial numbers that only rise rule out a second delivery too. */
static void note_delivery(unsigned reader, uint64_t serial)
{
    CHECK(account->last_serial[reader] < serial && serial <= account->serials);
    account->last_serial[reader] = serial;
    account->received[reader]++;
}

static int take_on_account(struct cump_receipt *receipt)
{
    uint64_t serial = 0;
    account->is_getting = true;
    int status = take(receipt, &serial, PATIENTLY);
    if (status == CUMP_OK)
        note_delivery(0, serial);
    account->is_getting = false;
    return status;
}

/* The holds are dropped before this returns, so the steps of release are swept with those of get. */
static int receive(void)
{
    struct cump_receipt receipt = {.queue = scene.readers[0]};
    TRY(take_on_account(&receipt));
    cump_receipt_close(&receipt);
    return cump_release_flush(PATIENTLY);
}

static int act_put(void)
{
    TRY(send_plain());
    return send_laden();
}

static int act_put_late(void)
{
    TRY(send_letter((struct letter){.is_late = true}));
    return cump_release_flush(PATIENTLY);
}

static int act_abandon(void)
{
    struct cump_payload head = {.memory = &cump_host_memory, .bytes = KIB};
    struct cump_outgoing outgoing = {
        .queue = scene.queue, .payload = &head, .payload_count = 1, .bytes = KIB};
    TRY(cump_send_reserve(&outgoing, PATIENTLY));
    cump_send_abandon(&outgoing);
    return CUMP_OK;
}

static void queue_laden(void)
{
    MUST(send_laden());
    MUST(send_plain());
}

static int act_put_back(void)
{
    struct cump_receipt receipt = {.queue = scene.queue, .will_move = true};
    uint64_t serial = 0;
    account->is_getting = true;
    int status = take(&receipt, &serial, PATIENTLY);
    if (status == CUMP_OK) {
        TRY(cump_receipt_put_back(&receipt, PATIENTLY));
        cump_receipt_close(&receipt);
    }
    account->is_getting = false;
    return status;
}

static int act_forward(void)
{
    struct cump_receipt receipt = {.queue = scene.queue};
    TRY(take_on_account(&receipt));
    int status = send_letter((struct letter){.attachments = receipt.slots, .attachment_count = 1});
    cump_receipt_close(&receipt);
    return status;
}

static void trim(void)
{
    MUST(cump_supply_trim(true, PATIENTLY));
}

static int act_grow(void)
{
    return send_letter((struct letter){.bytes = LARGE});
}

/* From another process, so that the victim inherits no mapping of it. */
static void queue_unmapped(void)
{
    trim();
    pid_t sender = fork_child();
    if (sender == 0)
        _exit(cump_member_enter(PATIENTLY) < 0 || act_grow() < 0);
    CHECK(await_child(sender) == 0);
    AWAIT(count_members() == 1);
}

static int act_share(void)
{
    struct cump_lease *block = NULL;
    TRY(new_block(SHARED_SERIAL, 3 * KIB, &block));
    int status = cump_lease_mark_shared(block, block->base, KIB);
    if (status == CUMP_OK)
        status = send_letter((struct letter){.attachments = &block, .attachment_count = 1});
    cump_lease_release(block);
    TRY(status);
    return cump_release_flush(PATIENTLY);
}

static int act_lend(void)
{
    struct cump_lease *loan = NULL;
    TRY(new_loan(&loan, NULL));
    int status = send_letter((struct letter){.attachments = &loan, .attachment_count = 1});
    cump_lease_release(loan);
    TRY(status);
    TRY(receive());
    return receive();
}

static int foreign_file = -1;

static void make_foreign_file(void)
{
    if (foreign_file >= 0)
        return;
    char page[4 * KIB] __attribute__((aligned(8))) = {0};
    fill(page, SHARED_SERIAL, sizeof page);
    foreign_file = memfd_create("foreign", MFD_CLOEXEC);
    CHECK(write(foreign_file, page, sizeof page) == sizeof page);
}

static int act_share_foreign(void)
{
    struct cump_lease *block = NULL;
    TRY(cump_supply_foreign(foreign_file, 4 * KIB, CUMP_CLASS_FOREIGN, &block, PATIENTLY));
    int status = send_letter((struct letter){.attachments = &block, .attachment_count = 1});
    cump_lease_release(block);
    return status;
}

/* The last handle of a queue goes, and everything in it follows. */
static int act_drop_queue(void)
{
    struct cump_lease *queue = NULL;
    TRY(cump_handle_new_queue(&(struct cump_queue_options){0}, &queue, PATIENTLY));
    int status =
        put(queue, (struct letter){.attachments = scene.attachments, .attachment_count = 1}, AT_ONCE);
    if (status == CUMP_OK)
        status = put(queue, (struct letter){0}, AT_ONCE);
    cump_lease_release(queue);
    TRY(status);
    return cump_release_flush(PATIENTLY);
}

static int act_subscribe(void)
{
    struct cump_lease *subscription = NULL;
    uint64_t serial = 0;
    TRY(cump_handle_subscribe(scene.queue, &subscription, PATIENTLY));
    int status = get(subscription, &serial, AT_ONCE);
    CHECK(status < 0 || serial == account->serials);
    if (status == CUMP_OK)
        status = send_plain();
    if (status == CUMP_OK)
        status = cump_handle_command(subscription, CUMP_DO_UNSUBSCRIBE, PATIENTLY);
    cump_lease_release(subscription);
    TRY(status);
    return cump_release_flush(PATIENTLY);
}

static int act_command(void)
{
    struct cump_lease *queue = NULL;
    struct cump_report report;
    TRY(cump_handle_command(scene.attachments[FLAG], CUMP_DO_SET, PATIENTLY));
    TRY(cump_handle_command(scene.queue, CUMP_DO_TASK_DONE, PATIENTLY));
    TRY(cump_handle_command(scene.attachments[OTHER_QUEUE], CUMP_DO_SHUT_DOWN, PATIENTLY));
    TRY(cump_handle_new_queue(&(struct cump_queue_options){.flags = CUMP_QUEUE_NAMED}, &queue, PATIENTLY));
    CHECK(queue->object == scene.queue->object);
    cump_lease_release(queue);
    int status = cump_report_make(&report, PATIENTLY);
    cump_report_free(&report);
    return status;
}

/* Only the ticket keeps this block. */
static void issue_ticket(void)
{
    struct cump_lease *block = NULL;
    MUST(new_block(SHARED_SERIAL, KIB, &block));
    MUST(cump_handle_issue_ticket(block, 0, &scene.ticket, PATIENTLY));
    scene.ticketed = block->object;
    cump_lease_release(block);
}

static int redeem_block(void)
{
    struct cump_lease *block = NULL;
    TRY(cump_handle_redeem(scene.ticketed, scene.ticket, &block, PATIENTLY));
    CHECK(check_whole(block->base) == SHARED_SERIAL);
    cump_lease_release(block);
    return CUMP_OK;
}

static void redeem_what_is_left(void)
{
    int status = redeem_block();
    CHECK(status == CUMP_OK || (status == CUMP_GONE && account->is_redeeming));
}

static int act_tickets(void)
{
    struct cump_packet packet = {.code = CUMP_ADD_STAND_IN};
    struct cump_lease *queue = NULL;
    cump_id ticket = 0;
    account->is_redeeming = true;
    TRY(redeem_block());
    TRY(cump_member_ask(&packet, -1, NULL, PATIENTLY));
    TRY(cump_handle_issue_ticket(scene.attachments[LOAN], packet.values[0], &ticket, PATIENTLY));
    TRY(cump_handle_issue_ticket(scene.queue, packet.values[0], &ticket, PATIENTLY));
    TRY(cump_handle_redeem(scene.queue->object, ticket, &queue, PATIENTLY));
    cump_lease_release(queue);
    return cump_release_flush(PATIENTLY);
}

/* Looks at its inheritance once the parent has died, or has dropped it and asked for more memory. */
static _Noreturn void be_heir(const struct cump_lease *block, const int pipe_ends[2])
{
    char nothing = 0;
    faults_signal_at(0, 0);
    close(pipe_ends[1]);
    CHECK(read(pipe_ends[0], &nothing, 1) == 0);
    CHECK(check_whole(block->base) == SHARED_SERIAL);
    _exit(0);
}

static int act_fork(void)
{
    struct cump_lease *block = NULL;
    int pipe_ends[2];
    TRY(new_block(SHARED_SERIAL, KIB, &block));
    MUST(pipe(pipe_ends));
    pid_t heir = fork_child();
    if (heir == 0)
        be_heir(block, pipe_ends);
    cump_lease_release(block);
    int status = new_block(SHARED_SERIAL + 1, KIB, &block);
    cump_lease_release(block);
    close(pipe_ends[0]);
    close(pipe_ends[1]);
    CHECK(await_child(heir) == 0);
    return status;
}

#define LATEST (CUMP_QUEUE_BROADCAST | CUMP_QUEUE_DROP_OLDEST)

static const struct scenario scenarios[] = {
    {"put", act_put, .messages = 1},
    {"put-late", act_put_late, .messages = 1},
    {"abandon", act_abandon, .messages = 1},
    {"evict", send_plain, .queue_flags = CUMP_QUEUE_DROP_OLDEST, .messages = MAXSIZE},
    {"get", receive, .prepare = queue_laden},
    {"put-back", act_put_back, .messages = 2},
    {"forward", act_forward, .messages = 2},
    {"grow", act_grow, .prepare = trim, .needs_keeper = true},
    {"map", receive, .prepare = queue_unmapped, .needs_keeper = true},
    {"share", act_share, .messages = 1},
    {"share-foreign", act_share_foreign, .prepare = make_foreign_file, .needs_keeper = true},
    {"drop-queue", act_drop_queue, .messages = 1},
    {"publish", send_laden, .queue_flags = CUMP_QUEUE_BROADCAST, .messages = 1},
    {"publish-late", act_put_late, .queue_flags = CUMP_QUEUE_BROADCAST, .messages = 1},
    {"publish-evict", send_plain, .queue_flags = LATEST, .messages = MAXSIZE},
    {"subscribe", act_subscribe, .queue_flags = LATEST, .messages = 2},
    {"command", act_command, .queue_flags = CUMP_QUEUE_NAMED, .messages = 1},
    {"tickets", act_tickets, .prepare = issue_ticket, .check = redeem_what_is_left, .needs_keeper = true},
    {"fork", act_fork, .messages = 1, .needs_keeper = true},
    {"lend", act_lend, .messages = 1},
    {0},
};

const struct scenario *scenario_open(const char *name)
{
    account = shared_zeroes(sizeof *account);
    join();
    MUST(new_block(0, KIB, &pin));
    const struct scenario *tables[] = {scenarios, scenarios_of_waiters, scenarios_of_pools,
                                       scenarios_of_weights};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        for (const struct scenario *scenario = tables[i]; scenario->name; scenario++)
            if (strcmp(scenario->name, name) == 0)
                return scenario;
    fail(__FILE__, __LINE__, "there is such a scenario");
}

void scene_set(const struct scenario *scenario)
{
    *account = (struct account){0};
    scene = (struct scene){.queue = new_queue(MAXSIZE, scenario->queue_flags)};
    if (scenario->queue_flags & CUMP_QUEUE_BROADCAST) {
        while (scene.reader_count < COUNT_OF(scene.readers))
            MUST(cump_handle_subscribe(scene.queue, &scene.readers[scene.reader_count++], PATIENTLY));
    } else {
        cump_lease_retain(scene.queue);
        scene.readers[scene.reader_count++] = scene.queue;
    }
    MUST(new_block(SHARED_SERIAL, 2 * KIB, &scene.attachments[BLOCK]));
    MUST(cump_handle_new_flag(&scene.attachments[FLAG], PATIENTLY));
    MUST(new_loan(&scene.attachments[LOAN], NULL));
    scene.attachments[OTHER_QUEUE] = new_queue(0, 0);
    for (unsigned i = 0; i < scenario->messages; i++)
        MUST(send_plain());
    if (scenario->prepare)
        scenario->prepare();
    MUST(cump_release_flush(PATIENTLY));
}

static void drain(unsigned reader)
{
    uint64_t serial = 0;
    int status;
    while ((status = get(scene.readers[reader], &serial, AT_ONCE)) == CUMP_OK)
        note_delivery(reader, serial);
    CHECK(status == CUMP_TIMED_OUT);
}

/* A message is unaccounted for only if the victim died inside that very put or get. */
static void check_deliveries(const struct scenario *scenario, unsigned reader)
{
    const struct cump_queue *record = CUMP_QUEUE_AT((cump_ref)scene.readers[reader]->object);
    uint64_t received = account->received[reader];
    CHECK(record->puts == CUMP_QUEUE_AT((cump_ref)scene.queue->object)->puts);
    CHECK(account->sent <= record->puts && record->puts <= account->sent + account->is_putting);
    CHECK(received <= record->gets && record->gets <= received + account->is_getting);
    CHECK(record->count == 0 && record->gets + record->dropped == record->puts);
    if (scenario->queue_flags & CUMP_QUEUE_DROP_OLDEST)
        CHECK(received == CUMP_MIN(record->puts, MAXSIZE));
    else
        CHECK(record->dropped <= account->may_be_lost);
    CHECK(account->last_serial[reader] == account->last_serial[0]);
}

static void check_queue_has_all_its_room(void)
{
    for (unsigned i = 0; i < MAXSIZE; i++)
        MUST(put(scene.queue, (struct letter){.serial = ++account->serials}, AT_ONCE));
    for (unsigned reader = 0; reader < scene.reader_count; reader++) {
        uint64_t before = account->received[reader];
        drain(reader);
        CHECK(account->received[reader] == before + MAXSIZE);
    }
}

void scene_check(const struct scenario *scenario)
{
    check_ledger();
    AWAIT(count_members() == 1);
    for (int status = 0; waitpid(0, &status, 0) > 0;) /* an orphaned heir; the keeper has its own group */
        CHECK(status == 0);
    check_ledger();
    for (unsigned reader = 0; reader < scene.reader_count; reader++) {
        drain(reader);
        check_deliveries(scenario, reader);
    }
    check_queue_has_all_its_room();
    if (scenario->check)
        scenario->check();
    CHECK(check_whole(scene.attachments[BLOCK]->base) == SHARED_SERIAL);

    for (unsigned i = 0; i < ATTACHMENTS; i++)
        cump_lease_release(scene.attachments[i]);
    for (unsigned reader = 0; reader < scene.reader_count; reader++)
        cump_lease_release(scene.readers[reader]);
    cump_lease_release(scene.queue);
    check_ledger_is_empty(pin);
}

static int peek(struct cump_wait *wait)
{
    struct cump_receipt receipt = {.queue = scene.readers[0], .is_peek = true};
    TRY(cump_receive(&receipt, wait));
    cump_receipt_close(&receipt);
    return CUMP_OK;
}

enum probe { PUT, GET, PEEK, AWAIT_FLAG, CALLS };

static int make_call(enum probe call, struct cump_lease *side, struct cump_wait *wait)
{
    uint64_t serial = 0;
    switch (call) {
    case PUT:
        return put(side, (struct letter){0}, wait);
    case GET:
        return get(side, &serial, wait);
    case PEEK:
        return peek(wait);
    default:
        return cump_handle_await(scene.attachments[FLAG], wait);
    }
}

void scene_probe(int64_t grace)
{
    for (enum probe call = PUT; call < CALLS; call++) {
        struct cump_wait wait = {.deadline = cump_now() + TIMEOUT, .grace = grace};
        int status = make_call(call, scene.attachments[OTHER_QUEUE], &wait);
        CHECK(status == CUMP_OK || status == CUMP_TIMED_OUT || status == CUMP_SHUT_DOWN);
        CHECK(cump_now() < wait.deadline + SCHEDULING);
    }
}
