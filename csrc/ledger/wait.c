#include "wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "status.h"

#define STALL_GRACE (500 * CUMP_MS)
#define YIELD_AFTER (5 * CUMP_US)
#define LONGEST_POLL (4 * CUMP_MS)
#define LONG_YIELD CUMP_MS
#define SPINLESS_TIME (100 * CUMP_MS)

static int64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * CUMP_SECOND + now.tv_nsec;
}

static struct timespec to_timespec(int64_t ns)
{
    return (struct timespec){.tv_sec = ns / CUMP_SECOND, .tv_nsec = ns % CUMP_SECOND};
}

int64_t cump_now(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

void cump_sleep(int64_t duration)
{
    struct timespec span = to_timespec(duration);
    nanosleep(&span, NULL);
}

void cump_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

int cump_cpu_count(void)
{
    static int cached;
    int count = CUMP_LOAD(cached);
    if (count == 0) {
        cpu_set_t allowed;
        count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                    : (int)sysconf(_SC_NPROCESSORS_ONLN);
        CUMP_STORE(cached, count);
    }
    return count;
}

int64_t cump_poll_interval(int64_t waited)
{
    return CUMP_MIN(CUMP_SHORTEST_POLL + waited / 16, LONGEST_POLL);
}

bool cump_wait_is_interrupted(struct cump_wait *wait)
{
    return wait->is_interrupted && wait->is_interrupted(wait);
}

int cump_wait_through_stall(struct cump_wait *wait, int64_t since)
{
    wait->has_waited = true;
    if (cump_wait_is_interrupted(wait))
        return CUMP_INTERRUPTED;
    int64_t now = cump_now();
    if (now < wait->deadline || now - since < (wait->grace ? wait->grace : STALL_GRACE))
        return CUMP_OK;
    return CUMP_FAIL(CUMP_TIMED_OUT, "another process of this domain is stopped or starved of CPU time");
}

int cump_mutex_try_for(pthread_mutex_t *mutex, int64_t duration)
{
    struct timespec until = to_timespec(read_clock(CLOCK_REALTIME) + duration);
    return pthread_mutex_timedlock(mutex, &until);
}

int cump_mutex_lock(pthread_mutex_t *mutex, struct cump_wait *wait)
{
    int64_t since = cump_now();
    int result;
    while ((result = cump_mutex_try_for(mutex, CUMP_RECHECK)) == ETIMEDOUT) {
        int status = cump_wait_through_stall(wait, since);
        if (status < 0)
            return status;
    }
    if (result != 0)
        return CUMP_FAIL(CUMP_INVALID, "a signal handler called cump while cump was waiting for its keeper");
    return CUMP_OK;
}

void cump_mutex_init(pthread_mutex_t *mutex)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

int cump_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result == 0)
        return CUMP_OK;
    errno = result;
    return cump_status_of_errno("pthread_create");
}

/* Reads nothing from the condition, whose record may have been reused since it changed. */
void cump_condition_wake(struct cump_condition *condition, bool everyone)
{
    syscall(SYS_futex, &condition->changes, FUTEX_WAKE, everyone ? INT_MAX : 1, NULL, NULL, 0);
}

/* The notifier adds to `changes` and then reads `sleepers`; a sleeper adds to `sleepers` and then the kernel
 * reads `changes`. All four are sequentially consistent, so one of the two sees the other. */
void cump_condition_notify(struct cump_condition *condition)
{
    CUMP_ADD(condition->changes, 1);
    if (__atomic_load_n(&condition->sleepers, __ATOMIC_SEQ_CST) > 0)
        cump_condition_wake(condition, true);
}

bool cump_condition_sleep(struct cump_condition *condition, uint32_t seen, int64_t duration)
{
    if (duration <= 0)
        return false;
    struct timespec span = to_timespec(duration);
    CUMP_ADD(condition->sleepers, 1);
    bool is_signalled =
        syscall(SYS_futex, &condition->changes, FUTEX_WAIT, seen, &span, NULL, 0) < 0 && errno == EINTR;
    CUMP_ADD(condition->sleepers, -1);
    return is_signalled;
}

/* The peer may be waiting for this very core, so a spinner soon offers it up. If somebody then keeps it, this
 * thread sleeps instead for a while: a sleeper that is woken gets its core back at once. */
enum cump_spin cump_condition_spin(struct cump_condition *condition, uint32_t seen, int64_t duration)
{
    static _Thread_local int64_t spinless_until;
    int64_t now = cump_now();
    int64_t until = now + duration;
    int64_t yield_from = cump_cpu_count() > 1 ? now + YIELD_AFTER : now;
    if (spinless_until > now || CUMP_LOAD(condition->spin_until) > now)
        return CUMP_NOT_SPUN;
    CUMP_STORE(condition->spin_until, until);
    while (CUMP_LOAD(condition->changes) == seen && now < until) {
        int64_t before = now;
        if (now < yield_from)
            cump_cpu_relax();
        else
            sched_yield();
        now = cump_now();
        if (before >= yield_from && now - before > LONG_YIELD)
            spinless_until = now + CUMP_MIN(8 * (now - before), SPINLESS_TIME);
    }
    CUMP_STORE(condition->spin_until, 0);
    return CUMP_LOAD(condition->changes) == seen ? CUMP_SILENT : CUMP_NOTIFIED;
}
