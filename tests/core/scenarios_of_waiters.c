/* The victim changes what the test is waiting for, and waits itself. */
#include "scenarios.h"

static struct cump_lease *filled, *emptied, *flag;
static struct listener for_message, for_flag, for_emptied, for_room;
static struct cump_outgoing ahead;

static uint64_t size_of(struct cump_lease *lease)
{
    struct cump_handle_state state;
    MUST(cump_handle_read(lease, &state, PATIENTLY));
    return state.size;
}

/* Before the set is polled, since that would put its socket right. */
static void check_and_close(struct listener *listener, bool is_ready)
{
    AWAIT(is_readable(listener) == is_ready);
    CHECK(ready_keys(listener) == is_ready && is_readable(listener) == is_ready);
    listener_close(listener);
}

static void make_things_to_watch(void)
{
    filled = new_queue(0, 0);
    emptied = new_queue(0, 0);
    MUST(cump_handle_new_flag(&flag, PATIENTLY));
    MUST(put(emptied, (struct letter){0}, PATIENTLY));
    for_message = listen_to(filled, 0);
    for_emptied = listen_to(emptied, 0);
    for_flag = listen_to(flag, 0);
}

static int act_stir(void)
{
    uint64_t serial = 0;
    TRY(put(filled, (struct letter){.is_late = true}, PATIENTLY));
    TRY(cump_handle_command(flag, CUMP_DO_SET, PATIENTLY));
    return get(emptied, &serial, AT_ONCE);
}

static int use_set(struct listener *listener)
{
    cump_id watch = 0;
    TRY(listener_open(listener));
    TRY(listener_add(listener, flag, CUMP_WATCH_ONCE, 0));
    TRY(listener_add(listener, filled, 0, 1));
    TRY(cump_wait_set_add(listener->set, emptied, 0, 2, &watch, PATIENTLY));
    TRY(cump_handle_command(flag, CUMP_DO_SET, PATIENTLY));
    CHECK(ready_keys(listener) == (1U << 0 | 1U << 2));
    TRY(cump_wait_set_remove(listener->set, watch, PATIENTLY));
    CHECK(ready_keys(listener) == 0);
    return CUMP_OK;
}

static int act_watch(void)
{
    struct listener listener;
    int status = use_set(&listener);
    listener_close(&listener);
    TRY(status);
    return cump_release_flush(PATIENTLY);
}

static void check_watches(void)
{
    check_and_close(&for_message, size_of(filled));
    check_and_close(&for_emptied, size_of(emptied));
    check_and_close(&for_flag, size_of(flag));
    RELEASE(filled, emptied, flag);
}

/* The test waits for room in `emptied`, and leaves the line of `filled` to the victim. */
static void fill_two_queues(void)
{
    filled = new_queue(1, 0);
    emptied = new_queue(1, 0);
    MUST(put(filled, (struct letter){0}, PATIENTLY));
    MUST(put(emptied, (struct letter){0}, PATIENTLY));
    ahead = (struct cump_outgoing){.queue = emptied, .keeps_place = true};
    CHECK(send_to(&ahead, (struct letter){0}, AT_ONCE) == CUMP_TIMED_OUT);
    for_room = listen_to(ahead.place, 0);
}

static int get_in_line(struct cump_outgoing *outgoing)
{
    int status = send_to(outgoing, (struct letter){0}, AT_ONCE);
    CHECK(status < 0);
    return status == CUMP_TIMED_OUT ? CUMP_OK : status;
}

static int take_turns(struct cump_outgoing *first, struct cump_outgoing *second)
{
    uint64_t serial = 0;
    TRY(get_in_line(first));
    TRY(get_in_line(second));
    TRY(get(filled, &serial, AT_ONCE));
    TRY(send_to(first, (struct letter){0}, AT_ONCE));
    return get(emptied, &serial, AT_ONCE);
}

static int act_line(void)
{
    struct cump_outgoing first = {.queue = filled, .keeps_place = true};
    struct cump_outgoing second = first;
    int status = take_turns(&first, &second);
    cump_send_leave_line(&first);
    cump_send_leave_line(&second);
    return status;
}

static void check_lines(void)
{
    bool has_room = size_of(emptied) == 0;
    check_and_close(&for_room, has_room);
    CHECK(send_to(&ahead, (struct letter){0}, AT_ONCE) == (has_room ? CUMP_OK : CUMP_TIMED_OUT));
    cump_send_leave_line(&ahead);
    has_room = size_of(filled) == 0;
    CHECK(put(filled, (struct letter){0}, AT_ONCE) == (has_room ? CUMP_OK : CUMP_TIMED_OUT));
    RELEASE(filled, emptied);
}

const struct scenario scenarios_of_waiters[] = {
    {"stir", act_stir, make_things_to_watch, check_watches},
    {"watch", act_watch, make_things_to_watch, check_watches},
    {"line", act_line, fill_two_queues, check_lines},
    {0},
};
