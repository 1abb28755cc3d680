/* Waiting for all of a GPU's streams without breaking a CUDA graph capture.
 *
 * The driver has two ways to wait for every stream. An event recorded on the whole context is cheap, but
 * breaks any capture that is open, and the driver cannot be asked whether one is. So the frameworks announce
 * their captures, and an event is recorded only between them. Freeing memory, a *drain*, also waits for all
 * the work queued before it and breaks no capture, but other threads' launches wait meanwhile. It serves
 * where an event cannot: during a long capture, and beside a library that captures unannounced, as XLA does.
 */
#include "driver.h"

#include <stdlib.h>
#include <unistd.h>

#define LONGEST_POLL CUMP_MS
#define SPIN_FOR (2 * CUMP_MS)

static struct {
    pthread_mutex_t lock; /* held while an event is recorded, so that no announced capture begins meanwhile */
    uint32_t open;
    bool are_unseen;
} captures = {.lock = PTHREAD_MUTEX_INITIALIZER};

void cump_captures_count(int step)
{
    pthread_mutex_lock(&captures.lock);
    captures.open += step;
    pthread_mutex_unlock(&captures.lock);
}

void cump_captures_expect_unseen(void)
{
    pthread_mutex_lock(&captures.lock);
    captures.are_unseen = true;
    pthread_mutex_unlock(&captures.lock);
}

void cump_captures_resume_child(void)
{
    pthread_mutex_init(&captures.lock, NULL);
}

bool cump_stream_is_capturing(void *stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = cump_cu.cuStreamIsCapturing(stream, &capture);
    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

static bool is_this_thread_capturing(const struct cump_gpu *gpu)
{
    struct cump_current_streams current;
    cump_find_current_streams(gpu->memory.ordinal, &current);
    bool is_capturing = false;
    for (int i = 0; i < current.count; i++)
        is_capturing |= cump_stream_is_capturing(current.handles[i]);
    return is_capturing;
}

bool cump_record_on_context(struct cump_gpu *gpu, CUevent event)
{
    /* Asked first, since it may run Python. That thread's capture is then still open below. */
    bool is_capturing = is_this_thread_capturing(gpu);
    CUresult result = CUDA_ERROR_NOT_PERMITTED;
    pthread_mutex_lock(&captures.lock);
    captures.are_unseen |= is_capturing && captures.open == 0;
    if (captures.open == 0 && !captures.are_unseen)
        result = cump_cu.record_context_event(gpu->context, event);
    captures.are_unseen |= result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    pthread_mutex_unlock(&captures.lock);
    return result == CUDA_SUCCESS;
}

bool cump_record_on_stream(void *stream, CUevent event)
{
    pthread_mutex_lock(&captures.lock);
    /* An announced capture may be about to begin on this very stream, and would swallow the event. */
    bool is_set = captures.open == 0 && !cump_stream_is_capturing(stream) &&
                  cump_cu.cuEventRecord(event, stream) == CUDA_SUCCESS;
    pthread_mutex_unlock(&captures.lock);
    return is_set;
}

/* Unlocking a page waits as freeing does. It takes longer, but needs no room on the GPU. */
static int drain_by_host_page(void)
{
    size_t bytes = (size_t)sysconf(_SC_PAGESIZE);
    void *page = aligned_alloc(bytes, bytes);
    int status = page ? CUMP_CU(cuMemHostRegister, page, bytes, 0) : cump_status_of_errno("aligned_alloc");
    if (status == CUMP_OK && CUMP_CU(cuMemHostUnregister, page) < 0)
        return CUMP_DEVICE; /* NOLINT(clang-analyzer-unix.Malloc): the driver still has the page */
    free(page);
    return status;
}

int cump_gpu_drain(struct cump_gpu *gpu)
{
    struct cump_scope scope;
    CUdeviceptr byte = 0;
    int status = cump_scope_enter(&scope, gpu);
    if (status < 0)
        return status;
    status = CUMP_CU(cuMemAlloc, &byte, 1);
    if (status == CUMP_OK)
        status = CUMP_CU(cuMemFree, byte);
    else if (status == CUMP_NO_MEMORY)
        status = drain_by_host_page();
    cump_scope_leave(&scope);
    return status;
}

static int await_event(CUevent event)
{
    CUresult result;
    for (int64_t since = cump_now(); (result = cump_cu.cuEventQuery(event)) == CUDA_ERROR_NOT_READY;)
        if (cump_now() - since > SPIN_FOR)
            cump_sleep(CUMP_MIN((cump_now() - since) / 32, LONGEST_POLL));
    return cump_driver_check(result, "cuEventQuery");
}

int cump_gpu_await_idle(struct cump_memory *memory)
{
    struct cump_gpu *gpu = cump_gpu_of(memory);
    struct cump_scope scope;
    int status = cump_scope_enter(&scope, gpu);
    if (status < 0)
        return status;
    CUevent event = cump_cu.record_context_event ? cump_gpu_take_event(gpu) : NULL;
    status = event && cump_record_on_context(gpu, event) ? await_event(event) : cump_gpu_drain(gpu);
    if (event)
        cump_gpu_return_event(gpu, event);
    cump_scope_leave(&scope);
    return status;
}
