/* Who feeds a queue, and when its readers are told that nobody does any more. All this needs the ledger's
 * lock.
 *
 * A producer is a process that has put, or a child that was given the queue and has not read from it. */
#ifndef CUMP_PRODUCERS_H
#define CUMP_PRODUCERS_H

#include "ledger/graph.h"

/* Counts the hold of a child that is starting, which makes up for one earlier death. Does nothing to a hold
 * on anything that takes no puts. */
void cump_producer_presume(cump_ref hold);

/* For a hold whose owner reads: it was no producer, unless it has put. */
void cump_producer_acquit(cump_ref hold);

/* For a hold that is going, and is no longer counted. */
void cump_producer_leave(const struct cump_hold *hold);

/* Counts the death of a process whose task was given the queue, unless it had read or fed it. */
void cump_producer_blame(cump_ref queue, int32_t pid);

/* Whether a reader of `role`, who has been told of `told` deaths, is to learn of more; and the error for it.
 */
bool cump_producers_have_died(const struct cump_queue *queue, uint64_t role, uint32_t told);
int cump_producers_explain(const struct cump_queue *queue, uint64_t role);

#endif
