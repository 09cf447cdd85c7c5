// A fake NVIDIA driver, so that numba-cuda and its compilers run where there is no GPU.
// Its memory is the host's. It runs no kernel: it prints each launch, as JSON.
// DEVICES, CAPABILITY, VERSION, MEMORY and LAUNCH_ERROR in the environment set what it reports.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CALL(name, effect, ...) CUresult fake_##name(__VA_ARGS__) { effect; return CUDA_SUCCESS; }
#define MEMORY ((size_t)get_setting("MEMORY", 1 << 30))

static int get_setting(const char *name, int fallback) { return getenv(name) ? atoi(getenv(name)) : fallback; }
static char context, handle;
static __thread int depth;  // of this thread's stack of contexts
static size_t used_bytes;

static int get_attribute(CUdevice_attribute attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return get_setting("CAPABILITY", 90) / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return get_setting("CAPABILITY", 90) % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 3;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH: return 1;
    default: return 0;
    }
}

CUresult fake_cuInit(unsigned flags) { return get_setting("DEVICES", 1) ? 0 : CUDA_ERROR_NO_DEVICE; }
CALL(cuDriverGetVersion, *out = get_setting("VERSION", CUDA_VERSION), int *out)
CALL(cuGetErrorName, *out = "CUDA_ERROR", CUresult error, const char **out)
CALL(cuGetErrorString, *out = "an error", CUresult error, const char **out)
CALL(cuDeviceGetCount, *out = 1, int *out)
CALL(cuDeviceGet, *out = 0, int *out)
CALL(cuDeviceGetName, strcpy(out, "Fake GPU"), char *out)
CALL(cuDeviceGetUuid, memset(out, 1, 16), CUuuid *out)
CALL(cuDeviceGetAttribute, *out = get_attribute(attribute), int *out, CUdevice_attribute attribute)

CALL(cuDevicePrimaryCtxRetain, *out = &context, void **out)
CALL(cuDevicePrimaryCtxRelease, , void)
CALL(cuCtxGetCurrent, *out = depth ? &context : NULL, void **out)
CALL(cuCtxSetCurrent, depth = current ? (depth ? depth : 1) : (depth ? depth - 1 : 0), void *current)
CALL(cuCtxPushCurrent, depth++, void)
CALL(cuCtxPopCurrent, depth--; if (out) *out = &context, void **out)

// The rest fail in a thread that has no context, as the real ones do.
#define BOUND(name, effect, ...) \
    CUresult fake_##name(__VA_ARGS__) { if (!depth) return CUDA_ERROR_INVALID_CONTEXT; effect; return 0; }

BOUND(cuCtxGetDevice, *out = 0, int *out)
BOUND(cuCtxSynchronize, , void)
BOUND(cuStreamGetCtx, *out = &context, void *stream, void **out)
BOUND(cuMemGetInfo, *free_bytes = MEMORY - used_bytes; *total_bytes = MEMORY, size_t *free_bytes, size_t *total_bytes)
BOUND(cuMemAlloc, *out = memalign(256, size); used_bytes += malloc_usable_size(*out), void **out, size_t size)
BOUND(cuMemFree, used_bytes -= malloc_usable_size(address); free(address), void *address)
BOUND(cuMemHostAlloc, *out = malloc(size), void **out, size_t size)
BOUND(cuMemFreeHost, free(address), void *address)
BOUND(cuMemsetD8, memset(target, byte, size), void *target, unsigned char byte, size_t size)
BOUND(cuMemcpyHtoD, memcpy(target, source, size), void *target, void *source, size_t size)
BOUND(cuMemcpyDtoH, memcpy(target, source, size), void *target, void *source, size_t size)
BOUND(cuMemcpyDtoD, memcpy(target, source, size), void *target, void *source, size_t size)

BOUND(cuEventCreate, *out = &handle, void **out)
BOUND(cuEventRecord, , void)
BOUND(cuEventSynchronize, , void)
BOUND(cuEventElapsedTime, *out = 1, float *out)
BOUND(cuEventDestroy, , void)

BOUND(cuLibraryLoadData, *out = malloc(1), void **out)
BOUND(cuLibraryGetKernel, *out = &handle, void **out)
CALL(cuLibraryUnload, , void)
CALL(cuKernelGetAttribute, *out = 0, int *out)
BOUND(cuOccupancyMaxActiveBlocksPerMultiprocessor, *out = 2, int *out)

CUresult fake_cuLaunchKernelEx(const CUlaunchConfig *config, void *function, long **arguments) {
    int cooperative = 0;
    for (unsigned index = 0; index < config->numAttrs; index++)
        if (config->attrs[index].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
            cooperative = config->attrs[index].value.cooperative;
    printf("{\"blocks\": %u, \"threads\": %u, \"cooperative\": %d, \"stages\": %ld}\n",
           config->gridDimX, config->blockDimX, cooperative, *arguments[1]);
    fflush(stdout);
    return depth ? get_setting("LAUNCH_ERROR", 0) : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char own[128];
    snprintf(own, sizeof own, "fake_%s", name);
    *out = dlsym(dlopen("libcuda.so.1", RTLD_NOW), own) ?: (void *)unsupported;
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}
