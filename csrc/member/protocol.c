#include "protocol.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/status.h"

#define FD_CAPACITY 8 /* one is expected; any others are closed */

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(FD_CAPACITY * sizeof(int))];
};

int cump_socket_address(const char *address, struct sockaddr_un *result)
{
    if (strlen(address) >= CUMP_ADDRESS_BYTES)
        return CUMP_FAIL(CUMP_DOMAIN, "'%.100s' is too long for a domain's address", address);
    *result = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(result->sun_path + 1, sizeof result->sun_path - 1, "cump/%s", address);
    return (int)offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

/* Older gVisor makes up a new inode at each look. */
uint32_t cump_pid_namespace(void)
{
    struct stat looks[2];
    for (int i = 0; i < 2; i++)
        if (stat("/proc/self/ns/pid", &looks[i]) < 0)
            return 0;
    return looks[0].st_ino == looks[1].st_ino ? (uint32_t)looks[0].st_ino : 0;
}

static int status_of_socket_error(const char *call)
{
    if (errno == EAGAIN || errno == EINTR)
        return CUMP_TIMED_OUT;
    if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN || errno == EBADF || errno == ENOTSOCK)
        return CUMP_GONE;
    return cump_status_of_errno(call);
}

int cump_packet_send(int socket, struct cump_packet *packet, int fd)
{
    packet->magic = CUMP_MAGIC;
    packet->version = CUMP_LAYOUT_VERSION;
    union control control;
    memset(&control, 0, sizeof control);
    struct iovec data = {.iov_base = packet, .iov_len = sizeof *packet};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (fd >= 0) {
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(sizeof fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        memcpy(control.space + CMSG_LEN(0), &fd, sizeof fd);
    }
    if (sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        return status_of_socket_error("sendmsg");
    return CUMP_OK;
}

static int first_descriptor(struct msghdr *message)
{
    int first = -1;
    for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header; header = CMSG_NXTHDR(message, header)) {
        if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; at + sizeof(int) <= header->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
            if (first < 0)
                first = fd;
            else
                close(fd);
        }
    }
    return first;
}

int cump_packet_receive(int socket, struct cump_packet *packet, int *fd)
{
    union control control;
    struct iovec data = {.iov_base = packet, .iov_len = sizeof *packet};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    *fd = -1;
    ssize_t length = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length < 0)
        return status_of_socket_error("recvmsg");
    int received = first_descriptor(&message);

    int status = CUMP_OK;
    if (length == 0)
        status = CUMP_GONE;
    else if (length != sizeof *packet || message.msg_flags & MSG_TRUNC || packet->magic != CUMP_MAGIC)
        status = CUMP_FAIL(CUMP_INVALID, "the peer on the domain's socket does not speak cump's protocol");
    else if (message.msg_flags & MSG_CTRUNC)
        status = CUMP_FAIL(CUMP_LIMIT, "too many open files to receive a descriptor; raise `ulimit -n`");
    if (status == CUMP_OK)
        *fd = received;
    else if (received >= 0)
        close(received);
    packet->detail[sizeof packet->detail - 1] = '\0';
    return status;
}
