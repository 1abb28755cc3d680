/* One core cannot fill the memory bus, so a large copy is shared among short-lived threads. Starting them
 * each time costs little beside such a copy, and leaves nothing to idle or to mend after a fork. */
#include "memory.h"

#include <string.h>

#define CHUNK (1UL << 18)
#define BYTES_PER_THREAD (2UL << 20)
#define MAX_THREADS 8UL

struct job {
    const struct cump_extent *extents;
    size_t count;
    size_t claimed; /* atomic: bytes, counted through all the extents */
};

static void *copy_chunks(void *argument)
{
    struct job *job = argument;
    size_t index = 0;
    size_t extent_start = 0;
    while (index < job->count) {
        size_t end = CUMP_ADD(job->claimed, CHUNK);
        for (size_t at = end - CHUNK; at < end && index < job->count;) {
            const struct cump_extent *extent = &job->extents[index];
            size_t offset = at - extent_start;
            if (offset >= extent->bytes) {
                extent_start += extent->bytes;
                index++;
                continue;
            }
            size_t bytes = CUMP_MIN(extent->bytes - offset, end - at);
            memcpy(extent->to + offset, extent->from + offset, bytes);
            at += bytes;
        }
    }
    return NULL;
}

void cump_host_copy(const struct cump_extent *extents, size_t count)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += extents[i].bytes;
    size_t threads = CUMP_MIN(CUMP_MIN(total / BYTES_PER_THREAD, MAX_THREADS), (size_t)cump_cpu_count());
    if (threads < 2) {
        for (size_t i = 0; i < count; i++)
            if (extents[i].bytes > 0)
                memcpy(extents[i].to, extents[i].from, extents[i].bytes);
        return;
    }
    struct job job = {.extents = extents, .count = count};
    pthread_t helpers[MAX_THREADS];
    size_t started = 0;
    while (started + 1 < threads && cump_thread_start(&helpers[started], copy_chunks, &job) == CUMP_OK)
        started++;
    copy_chunks(&job);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}
