/* The release fence: events that pass once every kernel that could still read a dropped tensor has run.
 *
 * The context fence covers all of the context's streams with one event, but recording it breaks a graph
 * capture on any thread. The stream fence covers only the streams that it is told of, and breaks none.
 */
#include "driver.h"

#include <stdlib.h>

bool cump_stream_is_capturing(void *stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = cump_cu.cuStreamIsCapturing(stream, &capture);
    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

static int add_streams(struct cump_lease *lease, void *const *streams, int count)
{
    int status = CUMP_OK;
    for (int i = 0; i < count && status == CUMP_OK; i++)
        status = cump_lease_add_stream(lease, streams[i]);
    return status;
}

int cump_gpu_note_streams(struct cump_lease *lease)
{
    CUMP_STORE(lease->is_handed_out, true);
    if (lease->memory->ordinal == CUMP_HOST || cump_cu.record_context_event)
        return CUMP_OK;
    void *streams[CUMP_MAX_CURRENT_STREAMS];
    return add_streams(lease, streams, cump_current_streams(lease->memory->ordinal, streams));
}

static CUevent take_event(struct cump_gpu *gpu)
{
    pthread_mutex_lock(&gpu->events_lock);
    CUevent event = gpu->spare_count > 0 ? gpu->spare_events[--gpu->spare_count] : NULL;
    pthread_mutex_unlock(&gpu->events_lock);
    return event || cump_cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS ? event : NULL;
}

static void return_last_event(struct cump_lease *lease)
{
    struct cump_fence fence = lease->fences[--lease->fence_count];
    struct cump_gpu *gpu = cump_gpu_of(fence.device);
    pthread_mutex_lock(&gpu->events_lock);
    bool has_room = gpu->spare_count < CUMP_SPARE_EVENTS;
    if (has_room)
        gpu->spare_events[gpu->spare_count++] = fence.event;
    pthread_mutex_unlock(&gpu->events_lock);
    if (!has_room)
        cump_cu.cuEventDestroy(fence.event);
}

/* Adds an event behind one stream's work, or the whole context's. */
static bool record(struct cump_gpu *gpu, struct cump_lease *lease, void *stream)
{
    struct cump_fence *fences = realloc(lease->fences, (lease->fence_count + 1) * sizeof *fences);
    lease->fences = fences ? fences : lease->fences;
    CUevent event = fences ? take_event(gpu) : NULL;
    if (!event)
        return false;
    fences[lease->fence_count++] = (struct cump_fence){&gpu->memory, event};
    CUresult result = cump_cu.record_context_event ? cump_cu.record_context_event(gpu->context, event)
                                                   : cump_cu.cuEventRecord(event, stream);
    if (result != CUDA_SUCCESS)
        return_last_event(lease);
    return result == CUDA_SUCCESS;
}

static bool fence_gpu(struct cump_gpu *gpu, struct cump_lease *lease)
{
    void *current[CUMP_MAX_CURRENT_STREAMS];
    uint32_t current_count = (uint32_t)cump_current_streams(gpu->memory.ordinal, current);
    bool covers_context = cump_cu.record_context_event != NULL;
    uint32_t count =
        current_count + (covers_context || lease->memory != &gpu->memory ? 0 : lease->stream_count);
    struct cump_scope scope;
    if (cump_scope_enter(&scope, gpu) < 0)
        return cump_gpu_is_broken(&gpu->memory);

    bool is_capturing = false;
    for (uint32_t i = 0; i < count; i++)
        is_capturing |=
            cump_stream_is_capturing(i < current_count ? current[i] : lease->streams[i - current_count]);
    bool is_set = !is_capturing;
    for (uint32_t i = 0; is_set && i < (covers_context ? 1 : count); i++) {
        void *stream = covers_context      ? NULL
                       : i < current_count ? current[i]
                                           : lease->streams[i - current_count];
        /* Twice, so that a passing failure does not park the lease with a thread that may never call again.
         */
        is_set = record(gpu, lease, stream);
        is_set = is_set || record(gpu, lease, stream);
    }
    cump_scope_leave(&scope);
    /* The streams that are current now may not be when a parked lease is tried again. */
    if (!is_set && !covers_context && lease->memory == &gpu->memory)
        add_streams(lease, current, (int)current_count);
    return is_set || (!is_capturing && cump_gpu_is_broken(&gpu->memory));
}

/* Any GPU may be reading page-locked host memory. One with no context here has never been given any. */
bool cump_fence_set(struct cump_lease *lease)
{
    bool is_set = true;
    for (struct cump_gpu *gpu = cump_gpu_after(NULL); gpu && is_set; gpu = cump_gpu_after(gpu))
        if (CUMP_LOAD(gpu->context) && (lease->memory == &gpu->memory || lease->memory == &cump_host_memory))
            is_set = fence_gpu(gpu, lease);
    return is_set;
}

bool cump_fence_has_passed(struct cump_lease *lease)
{
    while (lease->fence_count > 0) {
        struct cump_fence fence = lease->fences[lease->fence_count - 1];
        struct cump_scope scope;
        CUresult result = CUDA_ERROR_UNKNOWN;
        if (cump_scope_enter(&scope, cump_gpu_of(fence.device)) == CUMP_OK) {
            result = cump_cu.cuEventQuery(fence.event);
            if (result == CUDA_SUCCESS)
                return_last_event(lease);
            cump_scope_leave(&scope);
        }
        if (result == CUDA_SUCCESS)
            continue;
        if (result == CUDA_ERROR_NOT_READY || !cump_gpu_is_broken(fence.device))
            return false;
        lease->fence_count--;
    }
    return true;
}
