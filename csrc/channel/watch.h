/* Wait sets as the ledger sees them. Nothing here waits, and all of it needs the ledger's lock.
 *
 * A *watch* joins a set to an object. Whatever changes the object stirs it; its step then probes it for each
 * watch, and the set's step wakes the set's process. A set's socket is readable while a watch is ready.
 */
#ifndef CUMP_WATCH_H
#define CUMP_WATCH_H

#include "ledger/graph.h"

extern const struct cump_rules cump_watch_rules, cump_wait_set_rules;

static inline struct cump_list *cump_watches_of(cump_ref ref)
{
    return &((struct cump_watchable *)cump_record_at(ref))->watches;
}

/* For any change that can alter what the object's probe says. */
static inline void cump_watches_stir(cump_ref ref)
{
    if (cump_watches_of(ref)->first)
        cump_object_schedule(ref);
}

/* The step of an object that can be watched, or the end of it. */
void cump_watches_review(cump_ref ref);

/* `like` gives the flags, the key and what has been seen. */
int cump_watch_add(cump_ref set, cump_ref target, const struct cump_watch *like, cump_ref *watch);

/* Probes a watch's object again. */
enum cump_readiness cump_watch_review(cump_ref watch);

/* Writes the keys of up to `most` ready watches, and returns their number. It commits. */
size_t cump_watches_report(cump_ref set, uint64_t *keys, size_t most);

/* Takes `socket`, which has the set's name. */
void cump_watches_use_socket(cump_ref set, int socket);

#endif
