/* The allocator alone, on a ledger with no keeper and segments with no memory behind them. */
#include "harness.h"

#include <stdlib.h>

#include "faults.h"
#include "ledger/allocator.h"

#define MODEL_BLOCKS 300U
#define MODEL_SEGMENTS 400U
#define ARENAS 2U

struct place {
    cump_ref hold;
    uint32_t segment;
    uint64_t offset, size;
};

/* The model knows only which ranges are in use, in order of address. */
static struct {
    struct place used[MODEL_BLOCKS];
    uint32_t count;
    struct {
        uint64_t size; /* 0: none */
        uint32_t arena, size_class;
    } segments[MODEL_SEGMENTS];
} model;

static void open_ledger(void)
{
    uint32_t arena = 0;
    MUST(cump_ledger_create());
    MUST(cump_graph_lock(PATIENTLY));
    MUST(cump_arena_open((const uint8_t[CUMP_UUID_BYTES]){1}, &arena));
    cump_ledger_commit();
}

/* As the keeper does. */
static cump_id add_segment(uint32_t arena, uint64_t size, enum cump_size_class size_class)
{
    uint32_t index = 0;
    while (cump_ledger->segments[index].generation % 2)
        index++;
    struct cump_segment *segment = &cump_ledger->segments[index];
    *segment = (struct cump_segment){segment->generation + 1, arena, size_class, size, 0, 0};
    cump_ledger->segments_used = CUMP_MAX(cump_ledger->segments_used, index + 1);
    return cump_segment_id(index);
}

static struct place hold_block(cump_ref ref)
{
    const struct cump_block *block = CUMP_BLOCK_AT(ref);
    struct place place = {0, block->segment, block->offset, block->size};
    MUST(cump_hold_take(CUMP_DOMAIN_MEMBER, ref, 0, &place.hold));
    return place;
}

static void release(cump_ref hold)
{
    cump_hold_drop(hold);
    cump_graph_settle();
}

/* The smallest gap of a pool that holds `size`, or UINT64_MAX. */
static uint64_t model_best_gap(uint32_t arena, uint64_t size)
{
    uint64_t best = UINT64_MAX;
    uint32_t next = 0;
    for (uint32_t index = 0; index < cump_ledger->segments_used; index++) {
        bool is_eligible = model.segments[index].arena == arena &&
                           model.segments[index].size_class == cump_size_class_for(size);
        for (uint64_t start = 0;; next++) {
            bool is_last = next == model.count || model.used[next].segment != index;
            uint64_t gap = (is_last ? model.segments[index].size : model.used[next].offset) - start;
            if (is_eligible && gap >= size)
                best = CUMP_MIN(best, gap);
            if (is_last)
                break;
            start = model.used[next].offset + model.used[next].size;
        }
    }
    return best;
}

static bool lies_before(const struct place *a, const struct place *b)
{
    return a->segment < b->segment || (a->segment == b->segment && a->offset + a->size <= b->offset);
}

static void model_insert(struct place place)
{
    uint32_t at = model.count++;
    for (; at > 0 && !lies_before(&model.used[at - 1], &place); at--) {
        CHECK(lies_before(&place, &model.used[at - 1]));
        model.used[at] = model.used[at - 1];
    }
    model.used[at] = place;
    CHECK(place.offset + place.size <= model.segments[place.segment].size);
}

static void allocate_at_random(uint64_t *random)
{
    uint32_t arena = (uint32_t)random_below(random, ARENAS);
    uint64_t bytes = random_below(random, 1ULL << random_below(random, 28));
    uint64_t size = cump_block_size_for(bytes);
    enum cump_size_class size_class = cump_size_class_for(size);
    CHECK(size >= bytes && size % CUMP_ALIGNMENT == 0 &&
          size - bytes <= CUMP_MAX(bytes / 32, CUMP_ALIGNMENT));

    cump_ref block = 0;
    uint64_t gap = model_best_gap(arena, size);
    uint64_t largest = size_class == CUMP_CLASS_HUGE ? size + size / 2 : UINT64_MAX - 1;
    MUST(cump_block_allocate(arena, size, &block));
    CHECK((block != 0) == (gap <= largest));
    if (random_below(random, 8) == 0) { /* as after a death */
        cump_ledger_roll_back();
        return;
    }
    if (!block) {
        uint64_t growth = cump_arena_growth(arena, size);
        cump_id segment = add_segment(arena, growth, size_class);
        CHECK((uint32_t)segment < MODEL_SEGMENTS);
        model.segments[(uint32_t)segment].size = growth;
        model.segments[(uint32_t)segment].arena = arena;
        model.segments[(uint32_t)segment].size_class = size_class;
        MUST(cump_segment_install(segment, size, &block));
    }
    struct place place = hold_block(block);
    cump_ledger_commit();
    CHECK(place.size == size ||
          (size_class == CUMP_CLASS_HUGE && size < place.size && place.size <= largest));
    CHECK(model.segments[place.segment].arena == arena &&
          model.segments[place.segment].size_class == size_class);
    model_insert(place);
}

static void free_at_random(uint64_t *random)
{
    uint32_t at = (uint32_t)random_below(random, model.count);
    const struct place *place = &model.used[at];
    cump_id id = cump_record_id(CUMP_HOLD_AT(place->hold)->target);
    const struct cump_block *block = CUMP_BLOCK_AT((cump_ref)id);
    CHECK(block->segment == place->segment && block->offset == place->offset && block->size == place->size);
    release(place->hold);
    CHECK(!cump_record_is_live(id));
    for (model.count--; at < model.count; at++)
        model.used[at] = model.used[at + 1];
}

static void retire_idle_segments(void)
{
    bool is_used[MODEL_SEGMENTS] = {0};
    for (uint32_t at = 0; at < model.count; at++)
        is_used[model.used[at].segment] = true;
    for (uint32_t index = 0; index < cump_ledger->segments_used; index++) {
        CHECK(cump_segment_is_idle(index) == !is_used[index]);
        if (is_used[index] || !model.segments[index].size)
            continue;
        cump_segment_uninstall(index);
        cump_ledger_commit();
        cump_ledger->segments[index].generation++;
        model.segments[index].size = 0;
    }
}

/* As the keeper does, which lets others see the ledger between the two steps. */
static void hollow_free_blocks(void)
{
    cump_ref blocks[MODEL_BLOCKS];
    size_t count = cump_blocks_set_aside(0, true, blocks, MODEL_BLOCKS);
    check_ledger_locked();
    for (size_t i = 0; i < count; i++) {
        cump_block_return_hollow(blocks[i]);
        cump_ledger_commit();
    }
}

/* SEED OPERATIONS */
void test_allocator_model(char **arguments)
{
    uint64_t random = strtoull(arguments[0], NULL, 10);
    uint64_t target = 0;
    open_ledger();
    for (long operation = 0; operation < strtol(arguments[1], NULL, 10); operation++) {
        describe("operation %ld", operation);
        if (operation % 500 == 0) {
            hollow_free_blocks();
            retire_idle_segments();
            target = random_below(&random, MODEL_BLOCKS);
        }
        bool wants_more = random_below(&random, 4) < (model.count < target ? 3 : 1);
        if (model.count == 0 || (wants_more && model.count < MODEL_BLOCKS))
            allocate_at_random(&random);
        else
            free_at_random(&random);
        if (operation % 16 == 0)
            check_ledger_locked();
    }
    while (model.count > 0)
        free_at_random(&random);
    retire_idle_segments();
    check_ledger_locked();
    for (uint32_t arena = 0; arena < ARENAS; arena++)
        CHECK(cump_ledger->arenas[arena].bytes == 0);
    cump_graph_unlock();
}

static cump_ref allocate_small(uint64_t *random)
{
    cump_ref block = 0;
    uint64_t size = cump_block_size_for(random_below(random, 16 * KIB));
    MUST(cump_block_allocate(CUMP_HOST_ARENA, size, &block));
    if (!block)
        MUST(cump_segment_install(add_segment(CUMP_HOST_ARENA, 256 * MIB, CUMP_CLASS_SMALL), size, &block));
    cump_ref hold = hold_block(block).hold;
    cump_ledger_commit();
    return hold;
}

/* LIVE_BLOCKS. Prints the mean and the most basic blocks run by a free and an allocation, amid holes. */
void test_allocator_cost(char **arguments)
{
    const uint64_t rounds = 20000;
    uint64_t live = strtoull(arguments[0], NULL, 10);
    uint64_t random = 1;
    uint64_t total = 0;
    uint64_t most = 0;
    cump_ref *holds = calloc(live + live / 2, sizeof *holds);
    CHECK(holds);
    open_ledger();
    for (uint64_t i = 0; i < live + live / 2; i++)
        holds[i] = allocate_small(&random);
    for (uint64_t count = live + live / 2; count > live;) {
        uint64_t at = random_below(&random, count);
        release(holds[at]);
        holds[at] = holds[--count];
    }
    for (uint64_t round = 0; round < rounds; round++) {
        uint64_t at = random_below(&random, live);
        uint64_t before = blocks_run;
        release(holds[at]);
        holds[at] = allocate_small(&random);
        total += blocks_run - before;
        most = CUMP_MAX(most, blocks_run - before);
    }
    CHECK(cump_ledger->arenas[CUMP_HOST_ARENA].used_blocks == live);
    cump_graph_unlock();
    free(holds);
    printf("%lu %lu\n", total / rounds, most);
}
