/* Faults on demand, in the tests and in their keeper: a signal at a numbered step, or a failing call. */
#ifndef FAULTS_H
#define FAULTS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* This process sends itself `signal` at the `step`th CUMP_STEP from now, in any thread. 0 is never. */
void faults_signal_at(int64_t step, int signal);

#define FAULTS_KEEPER (-1)

/* In memory that the keeper maps too. */
struct fault_plan {
    int64_t keeper_dies_in; /* steps */
    pid_t victim;           /* whose calls are counted: a pid, FAULTS_KEEPER, or 0 for nobody's */
    int64_t fails_in;       /* calls */
    bool is_for_good;       /* that function goes on failing */
    char failed[32];        /* its name, once it has */
    char only[32];          /* if set, no call of another name counts */
};
extern struct fault_plan *fault_plan;

/* Makes the plan. Keepers started afterwards find it through the environment. */
int faults_share(void);

/* Basic blocks that this thread has run, in code built with -fsanitize-coverage=trace-pc. */
extern _Thread_local uint64_t blocks_run;

#endif
