/* The keeper: one small process for each domain, off the path of a warm put or get.
 *
 * It owns a descriptor of every segment, which is why memory outlives its maker, and it gives back the
 * holds of members that have died. It never waits long for the ledger's lock: work that needs the lock is
 * put off while a stopped member has it, and requests are answered meanwhile.
 */
#ifndef CUMP_KEEPER_H
#define CUMP_KEEPER_H

#include <poll.h>
#include <sys/types.h>

#include "ledger/graph.h"
#include "member/protocol.h"

/* A connection, a member, or both. */
struct cump_client {
    int socket;      /* -1 for a stand-in, and once closed */
    int pidfd;       /* -1 unless its process is watched through one */
    pid_t pid;       /* the process whose end is this member's; 0 if the socket's closing is */
    pid_t sender;    /* who last said that it has the socket */
    cump_ref member; /* 0 until it joins */
    cump_ref parent; /* of a stand-in with no pid yet: the member that it ends with */
    int64_t since;   /* ns; when it connected or, once it has, hung up. 0 for a stand-in */
    bool is_stand_in, is_observer;
    bool has_request; /* in this round */
    bool has_ended;   /* and waits to be reaped */
};

#define CUMP_MAX_CLIENTS (CUMP_MAX_MEMBERS + CUMP_MAX_PROCESSES)

extern struct cump_client cump_clients[CUMP_MAX_CLIENTS];
extern size_t cump_client_count;

/* members.c */
struct cump_client *cump_client_add(int socket);
int cump_client_enrol(struct cump_client *client);
int cump_client_watch(struct cump_client *client, pid_t pid);
int cump_client_resume(struct cump_client *client, cump_ref member, pid_t pid);
void cump_clients_end_former_selves(const struct cump_client *client);
void cump_client_hang_up(struct cump_client *client);
void cump_client_check(struct cump_client *client, bool pidfd_fired);
bool cump_clients_reap(void); /* false if some must wait for the lock */

/* segments.c */
int cump_segments_add(int fd, uint64_t size, uint64_t arena, uint64_t size_class, cump_id *segment);
int cump_segments_find(cump_id segment); /* a borrowed descriptor */
int cump_segments_retire(int64_t idle_for, bool spares_reserves);

/* Gives back the free pages of the host's segments that are still in use. Each call is one look, and pages go
 * once they have been free at a dozen in a row. */
void cump_segments_hollow(bool at_once);

/* tables.c: likewise for the ledger's own. */
void cump_tables_shrink(bool at_once);

/* requests.c */
void cump_client_serve(struct cump_client *client, int ledger_fd);

/* Takes the ledger's lock if it comes soon. */
int cump_keeper_lock(void);

#endif
