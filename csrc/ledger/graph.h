/* Objects and the holds that keep them alive. Everything but cump_graph_lock needs the ledger's lock. */
#ifndef CUMP_GRAPH_H
#define CUMP_GRAPH_H

#include "ledger.h"

#define CUMP_EACH_HOLD(hold, owner) \
    for (cump_ref hold = cump_object_at(owner)->first_hold; hold; (hold) = CUMP_HOLD_AT(hold)->record.next)

/* Both ends free whatever has lost its last hold, so a lock's new owner never meets a dying object. */
int cump_graph_lock(struct cump_wait *wait);
void cump_graph_unlock(void);

/* Commits, then frees the dying objects in small transactions that any process can continue. */
void cump_graph_settle(void);

/* Unlocks after one transaction, which is undone if `status` is an error. Returns `status`. */
int cump_graph_finish(int status);

struct cump_object *cump_object_at(cump_ref ref);
void cump_object_retain(cump_ref ref);
void cump_object_release(cump_ref ref);

/* Makes a zeroed object and `owner`'s hold on it. */
int cump_object_create(enum cump_kind kind, cump_ref owner, cump_ref *hold);

/* Appends a hold to `owner`'s list. `hold` may be NULL. */
int cump_hold_take(cump_ref owner, cump_ref target, uint32_t flags, cump_ref *hold);
void cump_hold_drop(cump_ref hold);
void cump_hold_change_flags(cump_ref hold, uint32_t added, uint32_t removed);
void cump_hold_move_to_front(cump_ref hold);

#endif
