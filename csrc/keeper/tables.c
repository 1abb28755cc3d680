/* Gives back the ledger's own memory, once a backlog that filled its tables has gone. */
#include "keeper.h"

#include <string.h>

#define WORTH_A_SWEEP (16 * CUMP_PAGE_RECORDS) /* free records */
#define FAR_FROM_LIMIT (1U << 18)
#define STEADY_LOOKS 8U

static struct {
    uint32_t looks;     /* in a row that have found records to spare */
    uint32_t left_over; /* free records that the last sweep could not give back */
} history[CUMP_KINDS];

struct chain {
    cump_ref first, last;
    uint32_t length;
};

static uint16_t free_in_page[CUMP_MAX_PAGES];

static bool is_vacant(cump_ref ref)
{
    return free_in_page[cump_ref_index(ref) / CUMP_PAGE_RECORDS] == CUMP_PAGE_RECORDS;
}

/* Leaves in the chain only the records whose page has one in use. Returns the highest generation. */
static uint32_t sift(struct chain *chain)
{
    uint32_t generation = 0;
    memset(free_in_page, 0, sizeof free_in_page);
    for (cump_ref ref = chain->first; ref; ref = cump_record_at(ref)->next) {
        free_in_page[cump_ref_index(ref) / CUMP_PAGE_RECORDS]++;
        generation = CUMP_MAX(generation, cump_record_at(ref)->generation);
    }
    for (cump_ref *link = &chain->first, ref; (ref = *link);) {
        if (is_vacant(ref)) {
            *link = cump_record_at(ref)->next;
        } else {
            chain->last = ref;
            chain->length++;
            link = &cump_record_at(ref)->next;
        }
    }
    return generation;
}

static void unback_vacant(enum cump_kind kind)
{
    for (uint32_t page = 0, start = 0; page <= CUMP_MAX_PAGES; page++) {
        if (page < CUMP_MAX_PAGES && free_in_page[page] == CUMP_PAGE_RECORDS)
            continue;
        if (page > start)
            cump_table_unback(kind, start, page - start);
        start = page + 1;
    }
}

/* The keeper takes the whole free list, and sorts it with the lock free while others extend the table. That
 * is safe because its own death ends the domain. Near the table's limit they would fail, so it keeps the
 * lock. */
static void sweep(enum cump_kind kind)
{
    struct cump_table *table = &cump_ledger->tables[kind];
    struct cump_wait patiently = {.deadline = CUMP_FOREVER};
    if (cump_keeper_lock() < 0)
        return;
    struct chain chain = {.first = table->first_free};
    bool unlocks = cump_table_limit(kind) - table->used > FAR_FROM_LIMIT;
    CUMP_SET(table->first_free, 0);
    CUMP_SET(table->set_aside, table->free);
    CUMP_SET(table->free, 0);
    if (unlocks)
        cump_graph_unlock();
    uint32_t generation = sift(&chain);
    unback_vacant(kind);
    if (unlocks && cump_graph_lock(&patiently) < 0)
        return;
    uint32_t vacant = table->vacant;
    for (uint32_t page = 0; page < CUMP_MAX_PAGES; page++)
        if (free_in_page[page] == CUMP_PAGE_RECORDS)
            cump_ledger->vacant_pages[kind][vacant++] = (uint16_t)page;
    CUMP_SET(table->generation, CUMP_MAX(table->generation, generation));
    CUMP_SET(table->vacant, vacant);
    CUMP_SET(table->set_aside, 0);
    if (chain.first) {
        CUMP_SET(cump_record_at(chain.last)->next, table->first_free);
        CUMP_SET(table->first_free, chain.first);
        CUMP_SET(table->free, table->free + chain.length);
    }
    cump_graph_unlock();
    history[kind].left_over = chain.length;
}

void cump_tables_shrink(bool at_once)
{
    for (enum cump_kind kind = CUMP_HOLD; kind < CUMP_KINDS; kind++) {
        uint32_t free = CUMP_LOAD(cump_ledger->tables[kind].free);
        history[kind].left_over = CUMP_MIN(history[kind].left_over, free);
        bool has_spare = free >= history[kind].left_over + history[kind].left_over / 8 + WORTH_A_SWEEP;
        history[kind].looks = has_spare ? history[kind].looks + 1 : 0;
        if (has_spare && (at_once || history[kind].looks >= STEADY_LOOKS)) {
            history[kind].looks = 0;
            sweep(kind);
        }
    }
}
