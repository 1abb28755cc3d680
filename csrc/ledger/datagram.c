#include "datagram.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static struct cump_descriptor sender;

static int open_socket(void)
{
    return cump_descriptor_lift(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

static socklen_t name_for(cump_id id, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "cump-wait-%" PRIx64 "-%" PRIx64,
                          cump_ledger->nonce, id);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

void cump_datagram_prepare(void)
{
    cump_descriptor_close(&sender);
    int fd = open_socket();
    if (fd >= 0)
        cump_descriptor_keep(&sender, fd);
}

int cump_datagram_bind(cump_id id)
{
    struct sockaddr_un name;
    socklen_t length = name_for(id, &name);
    int fd = open_socket();
    if (fd < 0)
        return cump_status_of_errno("socket");
    if (bind(fd, (struct sockaddr *)&name, length) == 0)
        return fd;
    int status = cump_status_of_errno("bind");
    close(fd);
    return status;
}

static bool try_to_send(cump_id id)
{
    struct sockaddr_un name;
    socklen_t length = name_for(id, &name);
    int fd = cump_descriptor_get(&sender);
    return fd >= 0 &&
           (sendto(fd, "", 1, MSG_NOSIGNAL, (struct sockaddr *)&name, length) == 1 || errno == ECONNREFUSED);
}

/* Unread datagrams count against the socket that sent them, so a few hundred of them call for a new one. */
bool cump_datagram_send(cump_id id)
{
    if (try_to_send(id))
        return true;
    cump_datagram_prepare();
    return try_to_send(id);
}

void cump_datagram_drain(int socket)
{
    struct mmsghdr messages[8] = {0};
    while (recvmmsg(socket, messages, 8, MSG_DONTWAIT, NULL) == 8)
        continue;
}
