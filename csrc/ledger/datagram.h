/* Makes a descriptor of another process readable. It is a datagram socket, whose name is made from a record's
 * id, so any process of the domain can reach it and nothing has to be passed around. */
#ifndef CUMP_DATAGRAM_H
#define CUMP_DATAGRAM_H

#include "ledger.h"

/* Opens the socket that this process sends from, ahead of a time when descriptors may have run out. */
void cump_datagram_prepare(void);

/* Returns a new socket with the name of `id`. */
int cump_datagram_bind(cump_id id);

/* Never blocks, and says whether the socket is now readable, or gone. Needs the ledger's lock. */
bool cump_datagram_send(cump_id id);
void cump_datagram_drain(int socket);

#endif
