/* A set of addresses, kept as ranges that do not overlap. The caller locks. */
#ifndef CUMP_RANGES_H
#define CUMP_RANGES_H

#include <stdbool.h>

/* Zeroed, it is empty. */
struct cump_ranges {
    void *tree;
};

/* A failure changes nothing. */
int cump_ranges_add(struct cump_ranges *ranges, const char *start, const char *end);
bool cump_ranges_contain(const struct cump_ranges *ranges, const char *address);
void cump_ranges_clear(struct cump_ranges *ranges);

#endif
