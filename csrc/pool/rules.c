/* Every kind's rules. They are gathered here, in the top layer, so that the ledger need know none of them. */
#include "channel/line.h"
#include "channel/queue.h"
#include "channel/watch.h"
#include "dispatch.h"
#include "memory/loan.h"

static const struct cump_rules none = {0};

const struct cump_rules *const cump_rules[CUMP_KINDS] = {
    [CUMP_HOLD] = &none,
    [CUMP_MEMBER] = &none,
    [CUMP_QUEUE] = &cump_queue_rules,
    [CUMP_MESSAGE] = &cump_message_rules,
    [CUMP_BLOCK] = &none,
    [CUMP_LOAN] = &cump_loan_rules,
    [CUMP_FLAG] = &cump_flag_rules,
    [CUMP_PLACE] = &cump_place_rules,
    [CUMP_WATCH] = &cump_watch_rules,
    [CUMP_WAIT_SET] = &cump_wait_set_rules,
    [CUMP_POOL] = &cump_pool_rules,
    [CUMP_MAILBOX] = &cump_mailbox_rules,
    [CUMP_WORKER] = &cump_worker_rules,
    [CUMP_TASK] = &cump_task_rules,
};
