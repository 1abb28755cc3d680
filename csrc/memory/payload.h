/* The memory of a message that is being written. */
#ifndef CUMP_PAYLOAD_H
#define CUMP_PAYLOAD_H

#include "member/flight.h"

/* A block that a message is to have. */
struct cump_payload {
    struct cump_memory *memory;
    uint64_t bytes;
    cump_ref block; /* these three are filled in */
    struct cump_mapping *mapping;
    char *base;
};

/* Where a message's bytes go. */
struct cump_destination {
    const struct cump_payload *payload;
    uint32_t payload_count;
    struct cump_signal *signal; /* zeroed; is filled in if any come from a GPU */
    bool may_use_team;          /* see cump_host_copy */
};

#endif
