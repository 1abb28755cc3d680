/* Loans as the ledger sees them. */
#ifndef CUMP_LOAN_H
#define CUMP_LOAN_H

#include "ledger/graph.h"

extern const struct cump_rules cump_loan_rules;

#endif
