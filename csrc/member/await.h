/* The one way in which a call waits for another process. */
#ifndef CUMP_AWAIT_H
#define CUMP_AWAIT_H

#include "lease.h"

/* One round of waiting, called with the ledger's lock, which it takes again unless it fails. `since` starts
 * at 0. `is_polling` is for what no notice will announce. */
int cump_await_condition(struct cump_condition *condition, bool is_polling, int64_t *since,
                         struct cump_wait *wait);

#endif
