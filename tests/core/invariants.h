/* What the checks of the ledger share. All of it needs the ledger's lock. */
#ifndef INVARIANTS_H
#define INVARIANTS_H

#include "harness.h"

#define EACH_LIVE(ref, kind)                                                                       \
    for (cump_ref ref = cump_ref_make(kind, 0); cump_ref_index(ref) < records_used(kind); (ref)++) \
        if (is_live(ref))

#define EACH_LISTED(ref, list, link) for (cump_ref ref = (list)->first; ref; (ref) = link_at(ref, link)->next)

static inline const struct cump_link *link_at(cump_ref ref, size_t link)
{
    return (const struct cump_link *)((const char *)cump_record_at(ref) + link);
}

uint32_t records_used(enum cump_kind kind);
bool is_live(cump_ref ref);
bool is_a(enum cump_kind kind, cump_ref ref);
uint32_t count_live(enum cump_kind kind);

/* Counts a field that keeps its target alive, unless it is 0. */
void tally_link(enum cump_kind kind, cump_ref target);

/* Returns the list's length. */
uint32_t check_list(const struct cump_list *list, enum cump_kind kind, size_t link);

/* Each tallies the counted fields of its records too. */
void check_waiters(void);
void check_pools(void);

#endif
