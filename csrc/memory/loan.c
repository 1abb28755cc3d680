#include "loan.h"

static void count_hold(const struct cump_hold *hold, int step)
{
    struct cump_loan *loan = CUMP_LOAN_AT(hold->target);
    if (cump_ref_kind(hold->owner) == CUMP_MESSAGE || hold->flags & CUMP_HOLD_TICKET)
        CUMP_SET(loan->carriers, loan->carriers + step);
}

static void dispose(cump_ref loan)
{
    CUMP_ADD(CUMP_MEMBER_AT((cump_ref)CUMP_LOAN_AT(loan)->terms.lender)->loans_ended, 1);
}

const struct cump_rules cump_loan_rules = {.count = count_hold, .dispose = dispose};
