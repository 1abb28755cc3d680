/* put and get, as far as they are the same for every kind of memory. */
#ifndef CUMP_TRANSPORT_H
#define CUMP_TRANSPORT_H

#include "member/lease.h"

/* A block that a message is to have. */
struct cump_payload {
    struct cump_memory *memory;
    uint64_t bytes;
    cump_ref block; /* these three are filled in */
    struct cump_mapping *mapping;
    char *base;
};

/* A message on its way out. Its slots are its payload, head first, and then its attachments. */
struct cump_outgoing {
    struct cump_lease *queue;
    struct cump_payload *payload;
    struct cump_lease *const *attachments;
    uint32_t payload_count, attachment_count;
    uint64_t bytes; /* what it counts for against max_bytes */
    uint64_t gpus, lane, tag;
    bool has_loan;
    bool may_use_team;       /* see cump_host_copy */
    struct cump_lease *desk; /* optional: cleared as the message is published */

    struct cump_lease *flight; /* the sender's hold. The caller fills in its signal and keepalive */
};

/* Waits for room, and takes it and the blocks. A message that is reserved must be published or abandoned;
 * either way its blocks and keepalive are kept until its signal lands. */
int cump_send_reserve(struct cump_outgoing *outgoing, struct cump_wait *wait);
int cump_send_publish(struct cump_outgoing *outgoing, struct cump_wait *wait);
void cump_send_abandon(struct cump_outgoing *outgoing);

/* Waits until a message of `bytes` would be let in, and takes nothing. */
int cump_send_await_room(struct cump_lease *queue, uint64_t bytes, struct cump_wait *wait);

#define CUMP_INLINE_SLOTS 4

struct cump_receipt {
    struct cump_lease *queue;
    uint64_t lane;
    struct cump_lease *desk; /* optional: given the message's tag as the message is taken */
    bool is_peek;            /* take nothing */
    bool will_move;          /* the caller moves the tensors, so their own GPUs need not be usable here */
    bool is_final;           /* a message that this process cannot take is consumed all the same */
    bool reports_deaths;

    struct cump_lease **slots; /* none for a lost message */
    uint32_t slot_count;
    struct cump_lease *message; /* set if it has a loan */
    cump_ref sender;            /* these three are the message's, for putting it back */
    uint64_t bytes, gpus;
    uint64_t tag; /* set once a message is consumed */
    bool is_subscription;
    uint32_t losses; /* not 0: no message was taken, and this many were lost since the last report */
    struct cump_lease *inline_slots[CUMP_INLINE_SLOTS];
};

int cump_receive(struct cump_receipt *receipt, struct cump_wait *wait);

/* For a message that could not be unpacked here: leave it for another try, or count it as lost. */
int cump_receipt_put_back(struct cump_receipt *receipt, struct cump_wait *wait);
int cump_receipt_write_off(struct cump_receipt *receipt, struct cump_wait *wait);
void cump_receipt_close(struct cump_receipt *receipt);

/* One round of waiting, called with the ledger's lock, which it takes again unless it fails. `since` starts
 * at 0. `is_polling` is for what no notice will announce. */
int cump_await_condition(struct cump_condition *condition, bool is_polling, int64_t *since,
                         struct cump_wait *wait);

#endif
