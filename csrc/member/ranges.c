#include "ranges.h"

#include <search.h>
#include <stdlib.h>

#include "ledger/status.h"
#include "ledger/wait.h"

struct range {
    const char *start, *end;
};

/* Ranges that overlap count as equal. */
static int compare(const void *left, const void *right)
{
    const struct range *one = left;
    const struct range *other = right;
    return one->end <= other->start ? -1 : one->start >= other->end;
}

static struct range *find_overlap(const struct cump_ranges *ranges, struct range wanted)
{
    struct range **node =
        wanted.start < wanted.end ? (struct range **)tfind(&wanted, &ranges->tree, compare) : NULL;
    return node ? *node : NULL;
}

/* `kept` grows to take in `added`, and every other range that it overlaps. */
static void merge(struct cump_ranges *ranges, struct range *kept, struct range added)
{
    for (;;) {
        struct range *other = find_overlap(ranges, (struct range){added.start, kept->start});
        other = other ? other : find_overlap(ranges, (struct range){kept->end, added.end});
        if (!other)
            break;
        added = (struct range){CUMP_MIN(added.start, other->start), CUMP_MAX(added.end, other->end)};
        tdelete(other, &ranges->tree, compare);
        free(other);
    }
    *kept = (struct range){CUMP_MIN(added.start, kept->start), CUMP_MAX(added.end, kept->end)};
}

int cump_ranges_add(struct cump_ranges *ranges, const char *start, const char *end)
{
    struct range added = {start, end};
    struct range *kept = find_overlap(ranges, added);
    if (kept)
        merge(ranges, kept, added);
    if (kept || start == end)
        return CUMP_OK;
    kept = malloc(sizeof *kept);
    if (kept)
        *kept = added;
    if (kept && tsearch(kept, &ranges->tree, compare))
        return CUMP_OK; /* NOLINT(clang-analyzer-unix.Malloc): the tree has it */
    free(kept);
    return CUMP_FAIL(CUMP_NO_MEMORY, "malloc failed");
}

bool cump_ranges_contain(const struct cump_ranges *ranges, const char *address)
{
    return find_overlap(ranges, (struct range){address, address + 1}) != NULL;
}

void cump_ranges_clear(struct cump_ranges *ranges)
{
    tdestroy(ranges->tree, free);
    ranges->tree = NULL;
}
