/* Many small copies as one launch. The table of copies is the kernel's parameter, so nothing is uploaded. */
#include "driver.h"

#define CHUNK 32768U /* bytes for one thread block; the PTX has it too */
#define THREADS 256U
#define TABLE_ENTRIES 168U /* parameters may take 4 KiB */
#define FEWEST_WORTH_A_KERNEL 3U
#define PAUSE_FACTOR 50             /* times a vain wait, before the next */
#define MOST_WITHOUT_A_KERNEL 512U  /* more would fill the driver's queue, and wait for the GPU too */
#define COPY_TAKES (8 * CUMP_US)    /* to queue, without the kernel */
#define TURN_TAKES (500 * CUMP_US)  /* for an idle context's event, while another process has the GPU */
#define LARGEST_ALIGNED (16U << 20) /* above these, a copy of its own is no slower */
#define LARGEST_UNALIGNED 65536U

struct entry {
    uint64_t from, to;
    uint32_t bytes, first_chunk;
};

struct table {
    struct entry entries[TABLE_ENTRIES];
    uint32_t count, chunks;
};

static_assert(sizeof(struct table) == 4040 && sizeof(struct entry) == 24, "the PTX knows these sizes");

/* Each block finds its entry by bisection, moves 16 bytes a thread while both ends are aligned, and
 * finishes byte by byte. */
static const char gather_ptx[] =
    ".version 6.0\n"
    ".target sm_50\n"
    ".address_size 64\n"
    ".visible .entry cump_gather(.param .align 8 .b8 table[4040])\n"
    "{\n"
    "    .reg .pred %stop;\n"
    "    .reg .b32 %block, %thread, %low, %high, %middle, %first, %bytes, %start, %wide, %at, %word<4>;\n"
    "    .reg .b64 %table, %entry, %from, %to, %step, %source, %target;\n"
    "    mov.u64 %table, table;\n"
    "    mov.u32 %block, %ctaid.x;\n"
    "    mov.u32 %thread, %tid.x;\n"
    "    mov.u32 %low, 0;\n"
    "    ld.param.u32 %high, [table+4032];\n"
    "BISECT:\n"
    "    add.u32 %middle, %low, %high;\n"
    "    shr.u32 %middle, %middle, 1;\n"
    "    mad.wide.u32 %entry, %middle, 24, %table;\n"
    "    ld.param.u32 %first, [%entry+20];\n"
    "    setp.eq.u32 %stop, %middle, %low;\n"
    "    @%stop bra FOUND;\n"
    "    setp.gt.u32 %stop, %first, %block;\n"
    "    selp.u32 %high, %middle, %high, %stop;\n"
    "    selp.u32 %low, %low, %middle, %stop;\n"
    "    bra BISECT;\n"
    "FOUND:\n"
    "    ld.param.u64 %from, [%entry];\n"
    "    ld.param.u64 %to, [%entry+8];\n"
    "    ld.param.u32 %bytes, [%entry+16];\n"
    "    sub.u32 %start, %block, %first;\n"
    "    mul.lo.u32 %start, %start, 32768;\n"
    "    sub.u32 %bytes, %bytes, %start;\n"
    "    min.u32 %bytes, %bytes, 32768;\n"
    "    cvt.u64.u32 %step, %start;\n"
    "    add.u64 %from, %from, %step;\n"
    "    add.u64 %to, %to, %step;\n"
    "    or.b64 %step, %from, %to;\n"
    "    and.b64 %step, %step, 15;\n"
    "    setp.ne.u64 %stop, %step, 0;\n"
    "    and.b32 %wide, %bytes, 0xfffffff0;\n"
    "    selp.u32 %wide, 0, %wide, %stop;\n"
    "    shl.b32 %at, %thread, 4;\n"
    "WIDE:\n"
    "    setp.ge.u32 %stop, %at, %wide;\n"
    "    @%stop bra REST;\n"
    "    cvt.u64.u32 %step, %at;\n"
    "    add.u64 %source, %from, %step;\n"
    "    add.u64 %target, %to, %step;\n"
    "    ld.global.v4.u32 {%word0, %word1, %word2, %word3}, [%source];\n"
    "    st.global.v4.u32 [%target], {%word0, %word1, %word2, %word3};\n"
    "    add.u32 %at, %at, 4096;\n"
    "    bra WIDE;\n"
    "REST:\n"
    "    add.u32 %at, %wide, %thread;\n"
    "NARROW:\n"
    "    setp.ge.u32 %stop, %at, %bytes;\n"
    "    @%stop ret;\n"
    "    cvt.u64.u32 %step, %at;\n"
    "    add.u64 %source, %from, %step;\n"
    "    add.u64 %target, %to, %step;\n"
    "    ld.global.u8 %word0, [%source];\n"
    "    st.global.u8 [%target], %word0;\n"
    "    add.u32 %at, %at, 256;\n"
    "    bra NARROW;\n"
    "}\n";

/* It waits about as long as doing without the kernel would take. */
static bool falls_idle(struct cump_gpu *gpu, CUstream stream, size_t count)
{
    CUevent event = cump_gpu_take_event(gpu);
    if (!event)
        return false;
    bool is_set = (cump_cu.record_context_event && cump_record_on_context(gpu, event)) ||
                  cump_record_on_stream(stream, event);
    CUresult result = CUDA_ERROR_NOT_READY;
    for (int64_t give_up = cump_now() + TURN_TAKES + (int64_t)count * COPY_TAKES;
         is_set && result == CUDA_ERROR_NOT_READY && cump_now() < give_up;)
        result = cump_cu.cuEventQuery(event);
    cump_gpu_return_event(gpu, event);
    return result == CUDA_SUCCESS;
}

/* NULL where the driver cannot compile PTX. */
static CUfunction load_kernel(struct cump_gpu *gpu)
{
    pthread_mutex_lock(&gpu->lock);
    if (!gpu->has_tried_gather) {
        CUmodule module = NULL;
        CUMP_STORE(gpu->has_tried_gather, true);
        if (cump_cu.cuModuleLoadData(&module, gather_ptx) != CUDA_SUCCESS ||
            cump_cu.cuModuleGetFunction(&gpu->gather, module, "cump_gather") != CUDA_SUCCESS)
            gpu->gather = NULL;
    }
    pthread_mutex_unlock(&gpu->lock);
    return gpu->gather;
}

static bool suits_kernel(const struct cump_extent *extent)
{
    bool is_aligned = ((uintptr_t)extent->from | (uintptr_t)extent->to) % 16 == 0;
    return extent->bytes <= (is_aligned ? LARGEST_ALIGNED : LARGEST_UNALIGNED);
}

int cump_gather_prepare(struct cump_memory *memory)
{
    struct cump_scope scope;
    int status = cump_scope_enter(&scope, cump_gpu_of(memory));
    if (status == CUMP_OK) {
        load_kernel(cump_gpu_of(memory));
        cump_scope_leave(&scope);
    }
    return status;
}

/* Loading waits for all the GPU's work, so it is put off while there is much of that. */
static CUfunction find_kernel(struct cump_gpu *gpu, CUstream stream, const struct cump_extent *extents,
                              size_t count)
{
    if (CUMP_LOAD(gpu->has_tried_gather))
        return load_kernel(gpu);
    size_t suited = 0;
    for (size_t i = 0; i < count; i++)
        suited += suits_kernel(&extents[i]);
    int64_t start = cump_now();
    if (suited < FEWEST_WORTH_A_KERNEL ||
        (suited <= MOST_WITHOUT_A_KERNEL && start < CUMP_LOAD(gpu->gather_after)))
        return NULL;
    if (suited > MOST_WITHOUT_A_KERNEL || falls_idle(gpu, stream, suited))
        return load_kernel(gpu);
    CUMP_STORE(gpu->gather_after, start + PAUSE_FACTOR * (TURN_TAKES + (int64_t)suited * COPY_TAKES));
    return NULL;
}

static int launch(CUfunction kernel, CUstream stream, struct table *table)
{
    void *parameters[] = {table};
    int status =
        CUMP_CU(cuLaunchKernel, kernel, table->chunks, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL);
    table->count = table->chunks = 0;
    return status;
}

int cump_gather(struct cump_gpu *gpu, const struct cump_scope *scope, CUstream stream,
                const struct cump_extent *extents, size_t count)
{
    /* The kernel is loaded in the primary context. */
    CUfunction kernel = count >= FEWEST_WORTH_A_KERNEL && !scope->is_in_other_context
                            ? find_kernel(gpu, stream, extents, count)
                            : NULL;
    struct table table;
    table.count = table.chunks = 0;
    int status = CUMP_OK;
    for (const struct cump_extent *extent = extents; extent < extents + count && status == CUMP_OK;
         extent++) {
        if (extent->bytes == 0)
            continue;
        CUdeviceptr from = cump_device_pointer(extent->from);
        CUdeviceptr to = cump_device_pointer(extent->to);
        if (!kernel || !suits_kernel(extent)) {
            status = CUMP_CU(cuMemcpyDtoDAsync, to, from, extent->bytes, stream);
            continue;
        }
        table.entries[table.count++] = (struct entry){from, to, (uint32_t)extent->bytes, table.chunks};
        table.chunks += (uint32_t)((extent->bytes + CHUNK - 1) / CHUNK);
        if (table.count == TABLE_ENTRIES)
            status = launch(kernel, stream, &table);
    }
    return status == CUMP_OK && table.count > 0 ? launch(kernel, stream, &table) : status;
}
