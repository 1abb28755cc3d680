/* One wait on any number of queues, events, tasks and workers, with a descriptor if one is wanted. */
#ifndef CUMP_WAIT_SET_H
#define CUMP_WAIT_SET_H

#include "member/lease.h"

int cump_wait_set_new(struct cump_lease **set, struct cump_wait *wait);

/* Watches the object of `target`, as a process that means to read it. `watch` is for removing it. */
int cump_wait_set_add(struct cump_lease *set, struct cump_lease *target, uint32_t flags, uint64_t key,
                      cump_id *watch, struct cump_wait *wait);

/* Counts a reason, known only to this process, for which a queue is ready for all its wait sets. */
int cump_wait_sets_force(struct cump_lease *queue, int step, struct cump_wait *wait);

/* Does nothing if the watch has ended. */
int cump_wait_set_remove(struct cump_lease *set, cump_id watch, struct cump_wait *wait);

/* Waits until a watch is ready, writes the keys of up to `most`, and returns their number. */
int cump_wait_set_poll(struct cump_lease *set, uint64_t *keys, size_t most, struct cump_wait *wait);

/* Returns a descriptor that is readable while a watch is ready. `socket` keeps it, and starts zeroed; its
 * caller closes that after releasing the set. */
int cump_wait_set_descriptor(struct cump_lease *set, struct cump_descriptor *socket, struct cump_wait *wait);

#endif
