/* Finds leases by address. The links are in the leases, so that entering one cannot fail: by then its
 * message has left the queue. A device's addresses and the host's never overlap. The caller locks. */
#ifndef CUMP_INDEX_H
#define CUMP_INDEX_H

#include "lease.h"

/* A lease that overlaps the range, or NULL. */
struct cump_lease *cump_index_find(const char *start, uint64_t bytes);

/* The lease must overlap none that is entered. */
void cump_index_add(struct cump_lease *lease);

/* Does nothing to a lease that is not entered. */
void cump_index_remove(struct cump_lease *lease);

#endif
