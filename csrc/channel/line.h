/* The line of senders that wait for room in a queue, which they get in order. All this needs the ledger's
 * lock. */
#ifndef CUMP_LINE_H
#define CUMP_LINE_H

#include "ledger/graph.h"

extern const struct cump_rules cump_place_rules;

/* Whether a message of `bytes` may go in now. `place` is its sender's, or 0. It commits. */
bool cump_line_admits(cump_ref queue, uint64_t bytes, cump_ref place);

/* Takes the last place. Dropping `hold` leaves the line. */
int cump_line_join(cump_ref queue, cump_ref member, uint64_t bytes, cump_ref *hold);

/* Wakes the first sender if its message now fits. */
void cump_line_offer(cump_ref queue);

#endif
