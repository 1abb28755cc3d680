/* Error codes. A function that fails returns one, and leaves its explanation with the calling thread. */
#ifndef CUMP_STATUS_H
#define CUMP_STATUS_H

enum cump_status {
    CUMP_OK = 0,
    CUMP_TIMED_OUT = -1,
    CUMP_INTERRUPTED = -2, /* the caller's own callback asked to stop */
    CUMP_SHUT_DOWN = -3,
    CUMP_PRODUCER_DIED = -4,
    CUMP_NO_MEMORY = -5,
    CUMP_LIMIT = -6,
    CUMP_DEVICE = -7,
    CUMP_DOMAIN = -8,
    CUMP_SYSTEM = -9,
    CUMP_INVALID = -10,
    CUMP_GONE = -11, /* the object that an id names has been freed */
    CUMP_UNSUPPORTED = -12,
    CUMP_SOURCE_MOVED = -13, /* a tensor was given other memory while it was being sent */
};

#define CUMP_DETAIL_BYTES 1024

void cump_status_explain(const char *format, ...) __attribute__((format(printf, 1, 2)));
void cump_status_append(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Explains a failure and evaluates to its code. */
#define CUMP_FAIL(status, ...) (cump_status_explain(__VA_ARGS__), (int)(status))

/* The same for the system call that just set errno. */
int cump_status_of_errno(const char *call);

const char *cump_status_detail(void);

/* Copies the explanation, to keep it through a clean-up that may fail too. */
void cump_status_save(char copy[CUMP_DETAIL_BYTES]);
int cump_status_errno(void);

#endif
