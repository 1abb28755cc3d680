#include "mapping.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "ledger/allocator.h"

#define POPULATE_READ 22 /* madvise's, from Linux 5.14 on. A shared file's pages come writable */

struct cump_devices cump_devices;

static uint64_t opened_arenas; /* atomic */
static struct cump_mapping mappings[CUMP_MAX_SEGMENTS];
static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER; /* for writers; held over no other call */
static pthread_mutex_t sweep_lock = PTHREAD_MUTEX_INITIALIZER;

void cump_memory_name(const uint8_t uuid[CUMP_UUID_BYTES], char name[CUMP_DEVICE_NAME_BYTES])
{
    bool is_host = true;
    int length = snprintf(name, CUMP_DEVICE_NAME_BYTES, "GPU");
    for (int i = 0; i < CUMP_UUID_BYTES; i++) {
        bool starts_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        length += snprintf(name + length, CUMP_DEVICE_NAME_BYTES - length, "%s%02x", starts_group ? "-" : "",
                           uuid[i]);
        is_host &= uuid[i] == 0;
    }
    if (is_host)
        (void)snprintf(name, CUMP_DEVICE_NAME_BYTES, "cpu");
}

int cump_memory_of_arena(uint32_t arena, struct cump_memory **memory)
{
    static struct cump_memory *known[CUMP_MAX_ARENAS] = {&cump_host_memory};
    *memory = CUMP_LOAD(known[arena]);
    if (*memory)
        return CUMP_OK;
    int status = cump_devices.find(cump_ledger->arenas[arena].uuid, memory);
    if (status < 0)
        return status;
    CUMP_STORE((*memory)->arena, arena);
    CUMP_STORE(known[arena], *memory);
    return CUMP_OK;
}

int cump_arena_open_here(uint32_t arena)
{
    struct cump_memory *memory = NULL;
    int status = cump_memory_of_arena(arena, &memory);
    if (status == CUMP_OK && memory->ops->open)
        status = memory->ops->open(memory);
    if (status == CUMP_OK)
        __atomic_fetch_or(&opened_arenas, 1ULL << arena, __ATOMIC_SEQ_CST);
    return status;
}

uint64_t cump_arenas_opened(void)
{
    return CUMP_LOAD(opened_arenas);
}

int cump_memory_enrol(struct cump_memory *memory)
{
    if (memory->ordinal == CUMP_HOST || CUMP_LOAD(memory->arena))
        return CUMP_OK;
    uint32_t arena = 0;
    int status = cump_arena_open(memory->uuid, &arena);
    if (status < 0)
        return status;
    cump_ledger_commit();
    CUMP_STORE(memory->arena, arena);
    return CUMP_OK;
}

struct cump_mapping *cump_mapping_find(cump_id segment)
{
    struct cump_mapping *mapping = &mappings[(uint32_t)segment];
    return CUMP_LOAD(mapping->segment) == segment ? mapping : NULL;
}

static void unmap(const struct cump_mapping *mapping)
{
    if (!mapping->segment)
        return;
    /* An address that the driver still takes for the old pages must never be mapped again. */
    if (mapping->pinned_by && !mapping->pinned_by->ops->unpin(mapping->pinned_by, mapping))
        return;
    mapping->memory->ops->unmap(mapping);
}

/* Enters a mapping, unless its segment is gone or another thread was quicker. */
static void enter(struct cump_mapping fresh)
{
    uint32_t index = (uint32_t)fresh.segment;
    struct cump_mapping *slot = &mappings[index];
    struct cump_mapping unwanted = fresh;
    pthread_mutex_lock(&mappings_lock);
    if (slot->segment != fresh.segment && cump_segment_id(index) == fresh.segment) {
        unwanted = *slot;
        CUMP_STORE(slot->segment, 0);
        slot->base = fresh.base;
        slot->size = fresh.size;
        slot->memory = fresh.memory;
        slot->pinned_by = NULL;
        slot->peers = fresh.peers;
        slot->is_sealed = fresh.is_sealed;
        slot->is_populated = fresh.is_populated;
        CUMP_STORE(slot->segment, fresh.segment);
    }
    pthread_mutex_unlock(&mappings_lock);
    unmap(&unwanted);
}

/* Under a limit on address space, the program needs that more than cump needs idle segments to stay mapped.
 * Nobody has a hold in one, and whoever takes one after this finds it unmapped. */
static void unmap_idle_if_limited(struct cump_wait *wait)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY)
        return;
    for (uint32_t index = 0; index < CUMP_LOAD(cump_ledger->segments_used); index++) {
        const struct cump_segment *segment = &cump_ledger->segments[index];
        struct cump_mapping idle = {0};
        if (!CUMP_LOAD(mappings[index].segment) || cump_graph_lock(wait) < 0)
            continue;
        pthread_mutex_lock(&mappings_lock);
        if (segment->first_block && cump_segment_is_idle(index) && segment->size_class != CUMP_CLASS_SMALL &&
            !cump_record_is_live(segment->kept_for)) {
            idle = mappings[index];
            CUMP_STORE(mappings[index].segment, 0);
        }
        pthread_mutex_unlock(&mappings_lock);
        cump_graph_unlock();
        unmap(&idle);
    }
}

/* CUMP_GONE if the caller has no hold in it, and it was retired meanwhile. */
int cump_mapping_open(cump_id segment, struct cump_wait *wait)
{
    if (cump_mapping_find(segment))
        return CUMP_OK;
    unmap_idle_if_limited(wait);
    int status = cump_graph_lock(wait);
    if (status < 0)
        return status;
    struct cump_segment record = {0};
    if (cump_segment_id((uint32_t)segment) == segment)
        record = cump_ledger->segments[(uint32_t)segment];
    cump_graph_unlock();
    if (record.size == 0)
        return CUMP_FAIL(CUMP_GONE, "that segment has been retired");

    struct cump_mapping mapping = {
        .segment = segment, .size = record.size, .is_sealed = record.size_class == CUMP_CLASS_SEALED};
    struct cump_packet packet = {.code = CUMP_GET_SEGMENT, .values = {segment}};
    int fd = -1;
    status = cump_memory_of_arena(record.arena, &mapping.memory);
    if (status == CUMP_OK)
        status = cump_member_ask(&packet, -1, &fd, wait);
    if (status < 0)
        return status;
    status = mapping.memory->ops->map(&mapping, fd, false);
    close(fd);
    if (status == CUMP_OK)
        enter(mapping);
    return status;
}

void cump_mapping_populate(struct cump_mapping *mapping)
{
    if (!CUMP_LOAD(mapping->is_populated) && !CUMP_EXCHANGE(mapping->is_populated, true) &&
        mapping->memory == &cump_host_memory &&
        cump_ledger->segments[(uint32_t)mapping->segment].size_class == CUMP_CLASS_HUGE)
        madvise(mapping->base, mapping->size, POPULATE_READ);
}

int cump_mapping_create(struct cump_memory *memory, uint64_t size, enum cump_size_class size_class,
                        cump_id *segment, struct cump_wait *wait)
{
    struct cump_mapping mapping = {.memory = memory, .size = size, .is_populated = true};
    unmap_idle_if_limited(wait);
    int fd = memory->ops->create(memory, &mapping.size);
    if (fd < 0)
        return fd;
    int status = memory->ops->map(&mapping, fd, true);
    if (status == CUMP_OK) {
        struct cump_packet packet = {.code = CUMP_ADD_SEGMENT,
                                     .values = {mapping.size, CUMP_LOAD(memory->arena), size_class}};
        status = cump_member_ask(&packet, fd, NULL, wait);
        *segment = mapping.segment = packet.values[0];
        if (status == CUMP_OK)
            enter(mapping);
        else
            memory->ops->unmap(&mapping);
    }
    close(fd);
    return status;
}

int cump_mapping_seal(struct cump_mapping *mapping, struct cump_wait *wait)
{
    struct cump_packet packet = {.code = CUMP_GET_SEGMENT, .values = {mapping->segment}};
    int fd = -1;
    int status = cump_member_ask(&packet, -1, &fd, wait);
    if (status < 0)
        return status;
    mapping->is_sealed = true;
    status = mapping->memory->ops->seal(mapping, fd);
    close(fd);
    return status;
}

/* Nothing here can be using a retired segment, because every use has a hold in it. */
void cump_mappings_sweep(void)
{
    struct cump_member *self = CUMP_MEMBER_AT(cump_self);
    pthread_mutex_lock(&sweep_lock);
    uint32_t epoch = CUMP_LOAD(cump_ledger->retire_epoch);
    bool is_behind = CUMP_LOAD(self->swept_epoch) != epoch;
    for (uint32_t index = 0; is_behind && index < CUMP_LOAD(cump_ledger->segments_used); index++) {
        struct cump_mapping stale = {0};
        pthread_mutex_lock(&mappings_lock);
        if (mappings[index].segment && mappings[index].segment != cump_segment_id(index)) {
            stale = mappings[index];
            CUMP_STORE(mappings[index].segment, 0);
        }
        pthread_mutex_unlock(&mappings_lock);
        unmap(&stale);
    }
    CUMP_STORE(self->swept_epoch, epoch);
    pthread_mutex_unlock(&sweep_lock);
}

/* A child inherits host mappings, but nothing of CUDA's. */
void cump_mappings_resume_child(void)
{
    pthread_mutex_init(&mappings_lock, NULL);
    pthread_mutex_init(&sweep_lock, NULL);
    opened_arenas = 0;
    for (uint32_t index = 0; index < CUMP_LOAD(cump_ledger->segments_used); index++) {
        if (mappings[index].segment && mappings[index].memory != &cump_host_memory)
            mappings[index].segment = 0;
        if (mappings[index].pinned_by)
            mappings[index].pinned_by = NULL;
        if (mappings[index].is_populated) /* a fork copies no page table of a shared mapping */
            mappings[index].is_populated = false;
    }
}
