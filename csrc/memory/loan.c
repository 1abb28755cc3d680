#include "loan.h"

#include "ledger/list.h"

#define IN_ENDED offsetof(struct cump_loan, in_ended)

/* The list that it belongs in, or NULL. */
static struct cump_list *list_of(const struct cump_loan *loan)
{
    return loan->lender && loan->borrowers == 0 ? &CUMP_MEMBER_AT(loan->lender)->ended_loans : NULL;
}

static void count_hold(const struct cump_hold *hold, int step)
{
    struct cump_loan *loan = CUMP_LOAN_AT(hold->target);
    if (list_of(loan))
        cump_list_remove(list_of(loan), hold->target, IN_ENDED);
    if (hold->flags & CUMP_HOLD_LENDER)
        CUMP_SET(loan->lender, step > 0 ? hold->owner : 0);
    else
        CUMP_SET(loan->borrowers, loan->borrowers + step);
    if (cump_ref_kind(hold->owner) == CUMP_MESSAGE || hold->flags & CUMP_HOLD_TICKET)
        CUMP_SET(loan->carriers, loan->carriers + step);
    if (list_of(loan))
        cump_list_append(list_of(loan), hold->target, IN_ENDED);
}

const struct cump_rules cump_loan_rules = {.count = count_hold};

int cump_loan_create(const struct cump_loan_terms *terms, struct cump_release *release, cump_ref *hold)
{
    int status = cump_object_create(CUMP_LOAN, cump_self, hold);
    if (status < 0)
        return status;
    cump_ref loan = CUMP_HOLD_AT(*hold)->target;
    CUMP_LOAN_AT(loan)->terms = *terms;
    CUMP_LOAN_AT(loan)->release = release;
    *release = (struct cump_release){.stage = CUMP_RELEASE_LENT};
    return cump_hold_take(cump_self, loan, CUMP_HOLD_LENDER, &release->hold);
}
