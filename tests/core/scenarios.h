/* What the sweeps interrupt. The test sets a scene, a forked victim acts in it, and the test takes stock. */
#ifndef SCENARIOS_H
#define SCENARIOS_H

#include "harness.h"

struct scenario {
    const char *name;
    int (*act)(void);      /* returns the first error */
    void (*prepare)(void); /* optional */
    void (*check)(void);   /* optional */
    uint32_t queue_flags;
    unsigned messages; /* in the queue beforehand */
    bool needs_keeper;
};

/* Each ends with one that has no name. */
extern const struct scenario scenarios_of_waiters[], scenarios_of_pools[], scenarios_of_weights[];

/* Joins a domain, and maps the memory that small messages use. */
const struct scenario *scenario_open(const char *name);

void scene_set(const struct scenario *scenario);

/* Once the victim has ended, however it did: every message is whole or absent and comes once, the queue
 * still works, and nothing is left. */
void scene_check(const struct scenario *scenario);

/* Makes every kind of call, each with a timeout, beside a victim that is stopped. */
void scene_probe(int64_t grace);

#endif
