/* Loans as the ledger sees them. */
#ifndef CUMP_LOAN_H
#define CUMP_LOAN_H

#include "member/release.h"

extern const struct cump_rules cump_loan_rules;

/* Makes a loan, and an ordinary hold on it. Fills in `release`, which must be begun before that hold is
 * dropped, and becomes due once the loan has no hold but its own. Needs the ledger's lock. */
int cump_loan_create(const struct cump_loan_terms *terms, struct cump_release *release, cump_ref *hold);

#endif
