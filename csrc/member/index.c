/* A treap: ordered by address, and balanced by a hash of it. */
#include "index.h"

static struct cump_lease *root;

static uint64_t rank_of(const struct cump_lease *lease)
{
    uint64_t mixed = (uintptr_t)lease->base * 0x9e3779b97f4a7c15ULL;
    return (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ULL;
}

/* The link below `node` on the side where `address` belongs. */
static struct cump_lease **towards(struct cump_lease *node, const char *address)
{
    return (uintptr_t)address < (uintptr_t)node->base ? &node->lower : &node->higher;
}

struct cump_lease *cump_index_find(const char *start, uint64_t bytes)
{
    struct cump_lease *node = root;
    while (node && ((uintptr_t)start + bytes <= (uintptr_t)node->base ||
                    (uintptr_t)start >= (uintptr_t)node->base + node->size))
        node = *towards(node, start);
    return node;
}

void cump_index_add(struct cump_lease *lease)
{
    struct cump_lease **link = &root;
    while (*link && rank_of(*link) > rank_of(lease))
        link = towards(*link, lease->base);
    /* The subtree that it displaces is split between its two sides. */
    struct cump_lease **lower = &lease->lower;
    struct cump_lease **higher = &lease->higher;
    for (struct cump_lease *node = *link; node;) {
        struct cump_lease **inner = towards(node, lease->base);
        struct cump_lease ***side = inner == &node->higher ? &lower : &higher;
        **side = node;
        *side = inner;
        node = *inner;
    }
    *lower = *higher = NULL;
    *link = lease;
    lease->is_indexed = true;
}

void cump_index_remove(struct cump_lease *lease)
{
    if (!lease->is_indexed)
        return;
    struct cump_lease **link = &root;
    while (*link != lease)
        link = towards(*link, lease->base);
    struct cump_lease *lower = lease->lower;
    struct cump_lease *higher = lease->higher;
    while (lower && higher) {
        if (rank_of(lower) > rank_of(higher)) {
            *link = lower;
            link = &lower->higher;
            lower = *link;
        } else {
            *link = higher;
            link = &higher->lower;
            higher = *link;
        }
    }
    *link = lower ? lower : higher;
    lease->is_indexed = false;
}
