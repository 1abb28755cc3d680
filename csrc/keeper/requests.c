/* Answers one request. Nothing in a packet is trusted. */
#include "keeper.h"

#include <stdio.h>
#include <unistd.h>

static bool is_pid(uint64_t value)
{
    return value > 0 && value <= INT32_MAX;
}

static int join(struct cump_client *client, struct cump_packet *packet)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    uint32_t role = (uint32_t)packet->values[0];
    uint32_t our_namespace = cump_pid_namespace();
    uint32_t their_namespace = (uint32_t)packet->values[1];
    if (getsockopt(client->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return cump_status_of_errno("the keeper's getsockopt");
    if (peer.uid != geteuid())
        return CUMP_FAIL(CUMP_DOMAIN, "the domain belongs to another user (uid %u)", geteuid());
    if (packet->version != CUMP_LAYOUT_VERSION || packet->values[2] != cump_ledger_abi())
        return CUMP_FAIL(CUMP_DOMAIN,
                         "the domain has another layout version or C library (versions %u and %u); "
                         "use one build of cump in all its processes",
                         CUMP_LAYOUT_VERSION, packet->version);
    if (peer.pid == getpid()) /* older gVisor names whoever asks, so the member's word must do */
        peer.pid = (pid_t)(packet->values[1] >> 32);
    if (peer.pid <= 0 || (our_namespace && their_namespace && their_namespace != our_namespace))
        return CUMP_FAIL(CUMP_DOMAIN,
                         "the domain is in another PID namespace, across which its lock is "
                         "unsafe; run all its processes in one container, or share the namespace");
    if (role == CUMP_ROLE_RETURNING)
        return cump_client_resume(client, (cump_ref)(packet->values[0] >> 32), peer.pid);
    if (role > CUMP_ROLE_OBSERVER)
        return CUMP_FAIL(CUMP_INVALID, "the keeper was asked for an unknown role");

    int status = cump_client_enrol(client);
    if (status == CUMP_OK && role != CUMP_ROLE_FORK)
        status = cump_client_watch(client, peer.pid);
    if (status < 0)
        return status;
    if (role != CUMP_ROLE_FORK)
        cump_clients_end_former_selves(client);
    client->is_observer = role == CUMP_ROLE_OBSERVER;
    packet->values[0] = cump_record_id(client->member);
    return CUMP_OK;
}

static int add_stand_in(const struct cump_client *client, struct cump_packet *packet)
{
    struct cump_client *stand_in = cump_client_add(-1);
    if (!stand_in)
        return CUMP_FAIL(CUMP_LIMIT, "the keeper has reached its limit of connections");
    stand_in->is_stand_in = true;
    int status = cump_client_enrol(stand_in);
    stand_in->has_ended = status < 0;
    if (status < 0)
        return status;
    stand_in->parent = client->member;
    CUMP_STORE(CUMP_MEMBER_AT(stand_in->member)->role, packet->values[0]);
    packet->values[0] = cump_record_id(stand_in->member);
    return CUMP_OK;
}

static int bind_stand_in(const struct cump_client *client, const struct cump_packet *packet)
{
    for (size_t i = 0; i < cump_client_count; i++) {
        struct cump_client *stand_in = &cump_clients[i];
        if (stand_in->parent != client->member || cump_record_id(stand_in->member) != packet->values[0])
            continue;
        CUMP_STORE(CUMP_MEMBER_AT(stand_in->member)->is_worker, packet->values[2] != 0);
        if (is_pid(packet->values[1]))
            return cump_client_watch(stand_in, (pid_t)packet->values[1]);
        stand_in->has_ended = true;
        return CUMP_OK;
    }
    return CUMP_FAIL(CUMP_GONE, "the keeper has no such stand-in");
}

static int trim(struct cump_packet *packet)
{
    int status = cump_segments_retire(0, !packet->values[0]);
    cump_segments_hollow(true);
    cump_tables_shrink(true);
    packet->values[0] = CUMP_LOAD(cump_ledger->retire_epoch);
    return status;
}

/* Returns a status, or a descriptor to send along. Takes `fd` by setting it to -1. */
static int answer(struct cump_client *client, struct cump_packet *packet, int *fd)
{
    const uint64_t *values = packet->values;
    int status = CUMP_OK;
    switch (packet->code) {
    case CUMP_CLAIM_FORK:
        if (client->pid != 0 || !is_pid(values[0]))
            break;
        return cump_client_watch(client, (pid_t)values[0]);
    case CUMP_ADD_STAND_IN:
        return add_stand_in(client, packet);
    case CUMP_BIND_STAND_IN:
        return bind_stand_in(client, packet);
    case CUMP_ADD_SEGMENT:
        status = cump_segments_add(*fd, values[0], values[1], values[2], &packet->values[0]);
        if (status == CUMP_OK)
            *fd = -1;
        return status;
    case CUMP_GET_SEGMENT:
        return cump_segments_find(values[0]);
    case CUMP_TRIM:
        return trim(packet);
    default:
        break;
    }
    return CUMP_FAIL(CUMP_INVALID, "the keeper was sent a malformed request");
}

void cump_client_serve(struct cump_client *client, int ledger_fd)
{
    struct cump_packet packet = {0};
    int fd = -1;
    int result = cump_packet_receive(client->socket, &packet, &fd);
    if (result == CUMP_TIMED_OUT)
        return;
    bool is_joining = !client->member;
    if (result == CUMP_GONE || result == CUMP_INVALID || is_joining != (packet.code == CUMP_JOIN)) {
        cump_client_hang_up(client);
    } else if (packet.code == CUMP_NUDGE) {
        client->sender = is_pid(packet.values[0]) ? (pid_t)packet.values[0] : 0;
    } else {
        if (result == CUMP_LIMIT)
            cump_status_explain("the keeper has too many open files; raise the hard limit, `ulimit -Hn`");
        else if (result == CUMP_OK)
            result = is_joining ? join(client, &packet) : answer(client, &packet, &fd);
        if (is_joining && result == CUMP_OK)
            result = ledger_fd;
        packet.code = CUMP_MIN(result, CUMP_OK);
        (void)snprintf(packet.detail, sizeof packet.detail, "%s", result < 0 ? cump_status_detail() : "");
        /* Descriptors 0 to 2 are /dev/null here, so a result of 0 is never one to send. */
        int sent = cump_packet_send(client->socket, &packet, result > 0 ? result : -1);
        if (sent < 0 || (is_joining && result < 0))
            cump_client_hang_up(client);
    }
    if (fd >= 0)
        close(fd);
}
