#include "faults.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/ledger.h"

#define PLAN_VARIABLE "CUMP_TEST_PLAN"

struct fault_plan *fault_plan;
_Thread_local uint64_t blocks_run;

static bool is_keeper;
static int64_t steps_left;
static int step_signal;

static int map_plan(int fd)
{
    void *base = mmap(NULL, sizeof *fault_plan, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    fault_plan = base == MAP_FAILED ? NULL : base;
    return fault_plan ? 0 : -1;
}

int faults_share(void)
{
    char path[64];
    int fd = memfd_create("fault-plan", MFD_CLOEXEC);
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
    if (fd < 0 || ftruncate(fd, sizeof *fault_plan) < 0 || setenv(PLAN_VARIABLE, path, 1) < 0)
        return -1;
    return map_plan(fd);
}

__attribute__((constructor)) static void find_plan(void)
{
    const char *path = getenv(PLAN_VARIABLE);
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    is_keeper = map_plan(fd) == 0;
    close(fd);
}

static bool counts_down_to_zero(int64_t *left)
{
    return __atomic_load_n(left, __ATOMIC_RELAXED) > 0 && __atomic_sub_fetch(left, 1, __ATOMIC_RELAXED) == 0;
}

void faults_signal_at(int64_t step, int signal)
{
    step_signal = signal;
    CUMP_STORE(steps_left, step);
}

/* The signal is aimed at this thread, so that it takes not one step more. */
void cump_test_step(void)
{
    if (counts_down_to_zero(&steps_left))
        (void)raise(step_signal);
    if (is_keeper && counts_down_to_zero(&fault_plan->keeper_dies_in))
        (void)raise(SIGKILL);
}

static bool must_fail(const char *name, int error)
{
    pid_t victim = fault_plan ? CUMP_LOAD(fault_plan->victim) : 0;
    if (victim == 0 || victim != (is_keeper ? FAULTS_KEEPER : getpid()))
        return false;
    if (fault_plan->only[0] && strcmp(fault_plan->only, name) != 0)
        return false;
    if (counts_down_to_zero(&fault_plan->fails_in))
        (void)snprintf(fault_plan->failed, sizeof fault_plan->failed, "%s", name);
    else if (!fault_plan->is_for_good || strcmp(fault_plan->failed, name) != 0)
        return false;
    errno = error;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
void __sanitizer_cov_trace_pc(void)
{
    blocks_run++;
}

/* The build passes --wrap for each of these. */
#define WRAP(type, name, failure, error, parameters, arguments)             \
    type __real_##name parameters;                                          \
    type __wrap_##name parameters                                           \
    {                                                                       \
        return must_fail(#name, error) ? failure : __real_##name arguments; \
    }

/* clang-format off */
WRAP(void *, malloc, NULL, ENOMEM, (size_t a), (a))
WRAP(void *, calloc, NULL, ENOMEM, (size_t a, size_t b), (a, b))
WRAP(void *, realloc, NULL, ENOMEM, (void *a, size_t b), (a, b))
WRAP(void *, mmap, MAP_FAILED, ENOMEM, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f))
WRAP(int, memfd_create, -1, EMFILE, (const char *a, unsigned b), (a, b))
WRAP(int, ftruncate, -1, EFBIG, (int a, off_t b), (a, b))
WRAP(int, fallocate, -1, ENOSPC, (int a, int b, off_t c, off_t d), (a, b, c, d))
WRAP(int, open, -1, EMFILE, (const char *a, int b, mode_t c), (a, b, c))
WRAP(FILE *, fopen, NULL, EMFILE, (const char *a, const char *b), (a, b))
WRAP(int, stat, -1, ENOMEM, (const char *a, struct stat *b), (a, b))
WRAP(int, fcntl, -1, EMFILE, (int a, int b, long c), (a, b, c))
WRAP(ssize_t, read, -1, EIO, (int a, void *b, size_t c), (a, b, c))
WRAP(ssize_t, pread, -1, EIO, (int a, void *b, size_t c, off_t d), (a, b, c, d))
WRAP(ssize_t, getrandom, -1, ENOSYS, (void *a, size_t b, unsigned c), (a, b, c))
WRAP(int, socket, -1, EMFILE, (int a, int b, int c), (a, b, c))
WRAP(int, bind, -1, ENOMEM, (int a, const struct sockaddr *b, socklen_t c), (a, b, c))
WRAP(int, listen, -1, ENOBUFS, (int a, int b), (a, b))
WRAP(int, connect, -1, ENOMEM, (int a, const struct sockaddr *b, socklen_t c), (a, b, c))
WRAP(int, accept4, -1, EMFILE, (int a, struct sockaddr *b, socklen_t *c, int d), (a, b, c, d))
WRAP(int, getsockopt, -1, ENOBUFS, (int a, int b, int c, void *d, socklen_t *e), (a, b, c, d, e))
WRAP(ssize_t, sendmsg, -1, ENOBUFS, (int a, const struct msghdr *b, int c), (a, b, c))
WRAP(ssize_t, sendto, -1, ENOBUFS, (int a, const void *b, size_t c, int d, const struct sockaddr *e, socklen_t f),
     (a, b, c, d, e, f))
WRAP(ssize_t, recvmsg, -1, ENOMEM, (int a, struct msghdr *b, int c), (a, b, c))
WRAP(int, poll, -1, ENOMEM, (struct pollfd *a, nfds_t b, int c), (a, b, c))
WRAP(long, syscall, -1, ENOMEM, (long a, long b, long c, long d, long e, long f, long g), (a, b, c, d, e, f, g))
WRAP(int, pthread_create, EAGAIN, EAGAIN, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d),
     (a, b, c, d))
WRAP(int, posix_spawn, EAGAIN, EAGAIN, (pid_t *a, const char *b, const posix_spawn_file_actions_t *c,
     const posix_spawnattr_t *d, char *const *e, char *const *f), (a, b, c, d, e, f))
/* clang-format on */
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */
