#include "harness.h"

#include <poll.h>

int listener_open(struct listener *listener)
{
    *listener = (struct listener){0};
    TRY(cump_wait_set_new(&listener->set, PATIENTLY));
    TRY(cump_wait_set_descriptor(listener->set, &listener->socket, PATIENTLY));
    return CUMP_OK;
}

int listener_add(struct listener *listener, struct cump_lease *target, uint32_t flags, uint64_t key)
{
    cump_id watch = 0;
    return cump_wait_set_add(listener->set, target, flags, key, &watch, PATIENTLY);
}

struct listener listen_to(struct cump_lease *target, uint32_t flags)
{
    struct listener listener;
    MUST(listener_open(&listener));
    MUST(listener_add(&listener, target, flags, 0));
    return listener;
}

bool is_readable(const struct listener *listener)
{
    struct pollfd watched = {.fd = cump_descriptor_get(&listener->socket), .events = POLLIN};
    CHECK(watched.fd >= 0);
    return poll(&watched, 1, 0) == 1;
}

uint64_t ready_keys(const struct listener *listener)
{
    uint64_t keys[64];
    uint64_t bits = 0;
    int count = cump_wait_set_poll(listener->set, keys, COUNT_OF(keys), AT_ONCE);
    CHECK(count > 0 || count == CUMP_TIMED_OUT);
    for (int i = 0; i < count; i++)
        bits |= 1ULL << keys[i];
    return bits;
}

void listener_close(struct listener *listener)
{
    cump_lease_release(listener->set);
    cump_descriptor_close(&listener->socket);
    listener->set = NULL;
}
