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
    if (lease->memory->ordinal == CUMP_HOST || cump_cu.record_context_event)
        return CUMP_OK;
    void *streams[CUMP_MAX_CURRENT_STREAMS];
    return add_streams(lease, streams, cump_current_streams(lease->memory->ordinal, streams));
}

static bool take_event(struct cump_gpu *gpu, CUevent *event)
{
    pthread_mutex_lock(&gpu->events_lock);
    *event = gpu->spare_count > 0 ? gpu->spare_events[--gpu->spare_count] : NULL;
    pthread_mutex_unlock(&gpu->events_lock);
    return *event || cump_cu.cuEventCreate(event, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS;
}

static void return_last_event(struct cump_gpu *gpu, struct cump_lease *lease)
{
    CUevent event = lease->events[--lease->event_count];
    pthread_mutex_lock(&gpu->events_lock);
    bool has_room = gpu->spare_count < CUMP_SPARE_EVENTS;
    if (has_room)
        gpu->spare_events[gpu->spare_count++] = event;
    pthread_mutex_unlock(&gpu->events_lock);
    if (!has_room)
        cump_cu.cuEventDestroy(event);
}

static bool record_events(struct cump_gpu *gpu, struct cump_lease *lease)
{
    uint32_t count = cump_cu.record_context_event ? 1 : lease->stream_count;
    free((void *)lease->events);
    lease->events = (void **)malloc((count + 1) * sizeof *lease->events);
    bool is_recorded = lease->events != NULL;
    for (uint32_t i = 0; i < count && is_recorded; i++) {
        CUevent event = NULL;
        if (!take_event(gpu, &event))
            is_recorded = false;
        else if (cump_cu.record_context_event)
            is_recorded = cump_cu.record_context_event(gpu->context, event) == CUDA_SUCCESS;
        else
            is_recorded = !cump_stream_is_capturing(lease->streams[i]) &&
                          cump_cu.cuEventRecord(event, lease->streams[i]) == CUDA_SUCCESS;
        if (event)
            lease->events[lease->event_count++] = event;
    }
    while (!is_recorded && lease->events && lease->event_count > 0)
        return_last_event(gpu, lease);
    return is_recorded;
}

bool cump_fence_set(struct cump_lease *lease)
{
    struct cump_gpu *gpu = cump_gpu_of(lease->memory);
    if (!CUMP_LOAD(gpu->context))
        return true; /* the memory was never handed out here */
    void *streams[CUMP_MAX_CURRENT_STREAMS];
    int count = cump_current_streams(lease->memory->ordinal, streams);
    struct cump_scope scope;
    if (cump_scope_enter(&scope, gpu) < 0)
        return cump_gpu_is_broken(lease->memory);
    bool is_capturing = false;
    for (int i = 0; i < count; i++)
        is_capturing |= cump_stream_is_capturing(streams[i]);
    bool can_set = !is_capturing && (cump_cu.record_context_event || add_streams(lease, streams, count) == 0);
    bool is_set = false;
    /* Twice, so that a passing failure does not park the lease with a thread that may never call again. */
    for (int attempt = 0; can_set && !is_set && attempt < 2; attempt++)
        is_set = record_events(gpu, lease);
    cump_scope_leave(&scope);
    return is_set || (!is_capturing && cump_gpu_is_broken(lease->memory));
}

bool cump_fence_has_passed(struct cump_lease *lease)
{
    struct cump_gpu *gpu = cump_gpu_of(lease->memory);
    struct cump_scope scope;
    if (lease->event_count == 0)
        return true;
    if (cump_scope_enter(&scope, gpu) < 0)
        return cump_gpu_is_broken(lease->memory);
    CUresult result = CUDA_SUCCESS;
    while (lease->event_count > 0 && result == CUDA_SUCCESS) {
        result = cump_cu.cuEventQuery(lease->events[lease->event_count - 1]);
        if (result == CUDA_SUCCESS)
            return_last_event(gpu, lease);
    }
    cump_scope_leave(&scope);
    return result == CUDA_SUCCESS || (result != CUDA_ERROR_NOT_READY && cump_gpu_is_broken(lease->memory));
}
