/* Cuts segments into blocks, in constant time. Its records live in the ledger, not in the segments, so it
 * serves GPU memory too. Everything here but the first two functions needs the ledger's lock. */
#ifndef CUMP_ALLOCATOR_H
#define CUMP_ALLOCATOR_H

#include "ledger.h"

#define CUMP_ALIGNMENT 256U /* of every block, as of CUDA's own allocations */
#define CUMP_MAX_BLOCK_BYTES (1ULL << 46)

/* The size of the block that serves a request. It is the lower edge of a bin, so that a freed block
 * serves the same request again. */
uint64_t cump_block_size_for(uint64_t bytes);
enum cump_size_class cump_size_class_for(uint64_t block_size);

/* Finds or adds the arena of a GPU. */
int cump_arena_open(const uint8_t uuid[CUMP_UUID_BYTES], uint32_t *arena);

/* How large a segment to add for a block that did not fit. */
uint64_t cump_arena_growth(uint32_t arena, uint64_t block_size);

/* For a block that did not fit: marks for retirement the idle segments that are a little too small for it, as
 * when messages keep growing. Returns how much room to add for the next one, which is 0 if there are none. */
uint64_t cump_arena_outgrow(uint32_t arena, uint64_t block_size);

/* Sets `block` to 0 if no segment has room. The caller holds the block in the same transaction. */
int cump_block_allocate(uint32_t arena, uint64_t block_size, cump_ref *block);
void cump_block_free(cump_ref block);

/* For the keeper: takes up to `most` free host blocks of at least that age out of their bins, committing as
 * it goes, and gives each back once its pages have gone. */
size_t cump_blocks_set_aside(uint32_t age, bool is_new_look, cump_ref *blocks, size_t most);
void cump_block_return_hollow(cump_ref block);

/* Keeps a segment for as long as a queue lives, if the queue's `reserve` has room for it. May commit. */
void cump_segment_keep(uint32_t index, cump_ref queue);

/* Adds a segment that the keeper has taken to its arena, and allocates its first block. */
int cump_segment_install(cump_id segment, uint64_t block_size, cump_ref *block);

/* Whether `ref` is a block with memory behind it. Needs a hold on it, and no lock. */
static inline bool cump_is_mappable(cump_ref ref)
{
    return cump_ref_kind(ref) == CUMP_BLOCK &&
           cump_ledger->segments[CUMP_BLOCK_AT(ref)->segment].size_class != CUMP_CLASS_DESCRIPTOR;
}

cump_id cump_segment_id(uint32_t index);
bool cump_segment_is_idle(uint32_t index);

/* Takes an idle segment out of its arena. */
void cump_segment_uninstall(uint32_t index);

#endif
