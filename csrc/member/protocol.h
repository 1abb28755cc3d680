/* What members and their keeper say to each other: fixed-size packets over an abstract Unix socket. */
#ifndef CUMP_PROTOCOL_H
#define CUMP_PROTOCOL_H

#include <sys/socket.h>
#include <sys/un.h>

#include "ledger/layout.h"

#define CUMP_ADDRESS_BYTES 96
#define CUMP_KEEPER_LISTEN_FD 3

enum cump_request {
    CUMP_JOIN = 1,      /* role, pid and PID namespace, ABI -> member id, and the ledger's descriptor */
    CUMP_CLAIM_FORK,    /* pid: the forked child that has this socket -> nothing */
    CUMP_ADD_STAND_IN,  /* the child's role -> the id of a member that owns a coming child's tickets */
    CUMP_BIND_STAND_IN, /* member id, the child's pid (0 if it never started), is a worker -> nothing */
    CUMP_ADD_SEGMENT,   /* size, arena, size_class, and its descriptor -> segment id */
    CUMP_GET_SEGMENT,   /* segment id -> its descriptor */
    CUMP_TRIM,          /* whether reserves go too -> the epoch at which every idle segment is retired */
    CUMP_NUDGE,         /* the sender's pid; no reply: look at the segments now */
};

enum cump_role {
    CUMP_ROLE_PROCESS,   /* lasts as long as the connecting process */
    CUMP_ROLE_FORK,      /* lasts as long as the socket, until a process claims it */
    CUMP_ROLE_OBSERVER,  /* a process that does not keep the domain alive */
    CUMP_ROLE_RETURNING, /* a member whose program closed its socket. Its ref is in the role's upper half */
};

/* The first four fields and `detail` are the same in every version, so that a mismatch can be named. */
struct cump_packet {
    uint32_t magic, version;
    uint32_t serial; /* echoed in the reply, which may come after its caller gave up */
    int32_t code;    /* a request, or a reply's status */
    uint64_t values[3];
    char detail[216]; /* of a failure */
};

static_assert(sizeof(struct cump_packet) == 256, "the packet's size is the same in every version");

/* Returns the length of the socket address, or an error. */
int cump_socket_address(const char *address, struct sockaddr_un *result);

/* The inode of this process's PID namespace; 0 if /proc does not say. */
uint32_t cump_pid_namespace(void);

/* Neither blocks. Each returns CUMP_TIMED_OUT if it would, and CUMP_GONE if the peer has hung up. `fd` is -1
 * for none. A packet whose descriptor found no room here is filled in, and gives CUMP_LIMIT. */
int cump_packet_send(int socket, struct cump_packet *packet, int fd);
int cump_packet_receive(int socket, struct cump_packet *packet, int *fd);

#endif
