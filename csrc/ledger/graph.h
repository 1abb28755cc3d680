/* Objects and the holds that keep them alive. Everything but cump_graph_lock needs the ledger's lock. */
#ifndef CUMP_GRAPH_H
#define CUMP_GRAPH_H

#include "ledger.h"

#define CUMP_EACH_HOLD(hold, owner) \
    for (cump_ref hold = cump_object_at(owner)->first_hold; hold; (hold) = CUMP_HOLD_AT(hold)->record.next)

/* What the layers above make of one kind of object. Any process may have to act on these, since it settles
 * what a dead one left. All are optional. */
struct cump_rules {
    void (*count)(const struct cump_hold *hold, int step); /* a hold on it comes, goes, or changes flags */
    void (*drop)(const struct cump_hold *hold);            /* a hold on it has left its owner's list */
    bool (*lingers)(cump_ref ref);                         /* it stays although nothing keeps it */
    void (*dispose)(cump_ref ref);                         /* it has been freed, and its fields still stand */

    /* Catches up with whatever made it due. It may commit, and runs again if its process dies half-way. */
    void (*step)(cump_ref ref);
    enum cump_readiness (*probe)(cump_ref ref, struct cump_watch *watch);

    /* Takes a forked child's hold. `is_given` says that the child was started with the object. */
    int (*inherit)(cump_ref child, cump_ref ref, bool is_given, cump_ref *hold);
    bool is_private; /* no forked child inherits it */

    /* For a janitor whose member has untended objects of this kind. */
    void (*tend)(bool has_lost_keeper);
};

/* Defined by the top layer. */
extern const struct cump_rules *const cump_rules[CUMP_KINDS];

/* Both ends settle, so a lock's new owner never meets an object that is dying or due. */
int cump_graph_lock(struct cump_wait *wait);
void cump_graph_unlock(void);

/* Commits, then frees the dying objects and steps the due ones, in small transactions that any process can
 * continue. */
void cump_graph_settle(void);

/* Unlocks after one transaction, which is undone if `status` is an error. Returns `status`. */
int cump_graph_finish(int status);

struct cump_object *cump_object_at(cump_ref ref);
void cump_object_retain(cump_ref ref);
void cump_object_release(cump_ref ref);

/* Points a counted field at another object, or at none. */
void cump_object_link(cump_ref *field, cump_ref target);

/* Has the object take a step before the lock is next free. That is how one transaction sets off any amount
 * of work. */
void cump_object_schedule(cump_ref ref);

/* Makes a zeroed object and `owner`'s hold on it. */
int cump_object_create(enum cump_kind kind, cump_ref owner, cump_ref *hold);

/* Appends a hold to `owner`'s list. `hold` may be NULL. */
int cump_hold_take(cump_ref owner, cump_ref target, uint32_t flags, cump_ref *hold);
void cump_hold_drop(cump_ref hold);
void cump_hold_change_flags(cump_ref hold, uint32_t added, uint32_t removed);
void cump_hold_move_to_front(cump_ref hold);

#endif
