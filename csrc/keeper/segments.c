/* The descriptors that keep a domain's memory alive. */
#include "keeper.h"

#include <fcntl.h>
#include <unistd.h>

#include "ledger/allocator.h"

#define RETIRE_BATCH 64U
#define HOLLOW_BATCH 1024U
#define LOOKS_TO_HOLLOW 12U
#define TIME_TO_INSTALL (3 * CUMP_SECOND)

static int descriptors[CUMP_MAX_SEGMENTS];
static uint32_t vacancies[CUMP_MAX_SEGMENTS], vacancy_count; /* a stack of the retired segments' indices */

static bool is_in_use(uint32_t index)
{
    return cump_ledger->segments[index].generation % 2 == 1;
}

int cump_segments_add(int fd, uint64_t size, uint64_t arena, uint64_t size_class, cump_id *segment)
{
    if (fd < 0 || size == 0 || size > 2 * CUMP_MAX_BLOCK_BYTES || size_class > CUMP_CLASS_DESCRIPTOR ||
        arena >= CUMP_LOAD(cump_ledger->arena_count))
        return CUMP_FAIL(CUMP_INVALID, "the keeper was sent a malformed segment");
    uint32_t index = vacancy_count > 0 ? vacancies[--vacancy_count] : cump_ledger->segments_used;
    if (index == CUMP_MAX_SEGMENTS)
        return CUMP_FAIL(CUMP_LIMIT, "this domain has reached its limit of %u segments", CUMP_MAX_SEGMENTS);

    struct cump_segment *record = &cump_ledger->segments[index];
    record->arena = (uint32_t)arena;
    record->size_class = (uint32_t)size_class;
    record->size = size;
    record->idle_since = cump_now();
    record->kept_for = 0;
    record->paging = CUMP_PAGEABLE;
    descriptors[index] = fd;
    CUMP_STORE(record->generation, record->generation + 1);
    CUMP_STORE(cump_ledger->segments_used, CUMP_MAX(cump_ledger->segments_used, index + 1));
    *segment = cump_segment_id(index);
    return CUMP_OK;
}

int cump_segments_find(cump_id segment)
{
    uint32_t index = (uint32_t)segment;
    if (index >= cump_ledger->segments_used || !is_in_use(index) || cump_segment_id(index) != segment)
        return CUMP_FAIL(CUMP_GONE, "that segment has been retired");
    return descriptors[index];
}

static bool is_due(uint32_t index, int64_t idle_for, bool spares_reserves, int64_t now)
{
    const struct cump_segment *segment = &cump_ledger->segments[index];
    if (!is_in_use(index) || !cump_segment_is_idle(index))
        return false;
    if (!segment->first_block)
        return now - segment->idle_since >= TIME_TO_INSTALL;
    if (spares_reserves && cump_record_is_live(segment->kept_for))
        return false;
    return segment->size_class >= CUMP_CLASS_FOREIGN || now - segment->idle_since >= idle_for;
}

static void let_go(uint32_t index)
{
    const struct cump_segment *segment = &cump_ledger->segments[index];
    /* This frees the pages even where a stopped or forked process still maps them. */
    if (segment->arena == CUMP_HOST_ARENA && segment->size_class < CUMP_CLASS_FOREIGN)
        fallocate(descriptors[index], FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)segment->size);
    close(descriptors[index]);
    vacancies[vacancy_count++] = index;
}

static void tell_members(void)
{
    CUMP_ADD(cump_ledger->retire_epoch, 1);
    for (size_t i = 0; i < cump_client_count; i++)
        if (cump_clients[i].member)
            cump_condition_notify(&CUMP_MEMBER_AT(cump_clients[i].member)->condition);
}

int cump_segments_retire(int64_t idle_for, bool spares_reserves)
{
    for (uint32_t index = 0; index < cump_ledger->segments_used;) {
        int status = cump_keeper_lock();
        if (status < 0)
            return status;
        uint32_t retired[RETIRE_BATCH];
        uint32_t count = 0;
        for (int64_t now = cump_now(); index < cump_ledger->segments_used && count < RETIRE_BATCH; index++) {
            if (!is_due(index, idle_for, spares_reserves, now))
                continue;
            cump_segment_uninstall(index);
            cump_ledger_commit();
            /* Members unmap on seeing this with no lock, so it follows the commit and is never undone. */
            CUMP_ADD(cump_ledger->segments[index].generation, 1);
            retired[count++] = index;
        }
        cump_graph_unlock();
        for (uint32_t i = 0; i < count; i++)
            let_go(retired[i]);
        if (count > 0)
            tell_members();
    }
    return CUMP_OK;
}

static void punch(const struct cump_block *block)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t start = (block->offset + page - 1) / page * page;
    uint64_t end = (block->offset + block->size) / page * page;
    uint32_t *paging = &cump_ledger->segments[block->segment].paging;
    uint32_t pageable = CUMP_PAGEABLE;
    if (start >= end || !__atomic_compare_exchange_n(paging, &pageable, CUMP_BEING_HOLLOWED, false,
                                                     __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        return;
    fallocate(descriptors[block->segment], FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start,
              (off_t)(end - start));
    CUMP_STORE(*paging, CUMP_PAGEABLE);
}

/* The blocks are out of the allocator's reach meanwhile, so that the slow part runs with the lock free. */
void cump_segments_hollow(bool at_once)
{
    struct cump_wait patiently = {.deadline = CUMP_FOREVER};
    cump_ref blocks[HOLLOW_BATCH];
    size_t count = 0;
    for (bool is_first = true; (is_first || count == HOLLOW_BATCH) && cump_keeper_lock() == CUMP_OK;
         is_first = false) {
        count = cump_blocks_set_aside(at_once ? 0 : LOOKS_TO_HOLLOW, is_first, blocks, HOLLOW_BATCH);
        cump_graph_unlock();
        for (size_t i = 0; i < count; i++)
            punch(CUMP_BLOCK_AT(blocks[i]));
        if (count == 0 || cump_graph_lock(&patiently) < 0)
            return;
        for (size_t i = 0; i < count; i++) {
            cump_block_return_hollow(blocks[i]);
            cump_ledger_commit();
        }
        cump_graph_unlock();
    }
}
