/* The runtime API, which TensorFlow's own kernels use, on top of the mock driver.
 * The two APIs number their errors and attributes alike, so casts convert between them. */
#include "mock.h"

#include <cuda_runtime_api.h>
#include <search.h>

/* The runtime knows a kernel by the address of its stub on the host. */
typedef struct {
  const void *stub;
  const char *name;
  CUfunction function; /* This is made on first use, since TensorFlow registers thousands. */
} Kernel;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *kernels;

static int compare_stubs(const void *left, const void *right) {
  const Kernel *a = left, *b = right;
  return (a->stub > b->stub) - (a->stub < b->stub);
}

void **__cudaRegisterFatBinary(void *binary) { return NEW(void *); }

void __cudaRegisterFunction(void **binary, const char *stub, char *device_function, const char *name) {
  Kernel *kernel = NEW(Kernel);
  *kernel = (Kernel){stub, name};
  pthread_mutex_lock(&lock);
  tsearch(kernel, &kernels, compare_stubs);
  pthread_mutex_unlock(&lock);
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t *function, const void *stub) {
  pthread_mutex_lock(&lock);
  Kernel **found = tfind(&(Kernel){stub}, &kernels, compare_stubs);
  Kernel *kernel = found ? *found : NULL;
  if (kernel && !kernel->function) kernel->function = new_function(kernel->name, -1);
  pthread_mutex_unlock(&lock);
  if (!kernel) return refuse(cudaErrorInvalidDeviceFunction, "a kernel was never registered");
  *function = kernel->function;
  return cudaSuccess;
}

/* nvcc turns <<<...>>> into a push, and the kernel's stub pops it. */
typedef struct {
  dim3 grid, block;
  size_t shared_bytes;
  void *stream;
} CallConfiguration;

static __thread CallConfiguration pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pushed = (CallConfiguration){grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **parameters, size_t shared_bytes,
                             cudaStream_t stream) {
  COUNT_CALL();
  CUfunction function;
  cudaError_t error = cudaGetFuncBySymbol(&function, stub);
  if (error) return error;
  return (cudaError_t)cuLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                     shared_bytes, stream, parameters, NULL);
}

cudaError_t cudaFuncSetAttribute(const void *stub, enum cudaFuncAttribute which, int value) {
  CUfunction function;
  cudaError_t error = cudaGetFuncBySymbol(&function, stub);
  if (error) return error;
  return (cudaError_t)cuFuncSetAttribute(function, (CUfunction_attribute)which, value);
}

/* The struct grows between versions of CUDA, so clearing all of it could overrun the caller's. */
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *stub) {
  attributes->sharedSizeBytes = 0;
  attributes->constSizeBytes = 0;
  attributes->localSizeBytes = 0;
  attributes->numRegs = 32;
  attributes->maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK);
  attributes->maxDynamicSharedSizeBytes = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK);
  attributes->ptxVersion = settings.capability;
  attributes->binaryVersion = settings.capability;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *stub, int threads,
                                                          size_t shared_bytes) {
  return (cudaError_t)cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, NULL, threads, shared_bytes);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, stub, threads, shared_bytes);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int card) {
  *properties = (struct cudaDeviceProp){
      .totalGlobalMem = settings.card_bytes[card],
      .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
      .minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
      .warpSize = ATTRIBUTE(WARP_SIZE),
      .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y), ATTRIBUTE(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
      .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
      .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
      .clockRate = ATTRIBUTE(CLOCK_RATE),
      .memoryClockRate = ATTRIBUTE(MEMORY_CLOCK_RATE),
      .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
  };
  return (cudaError_t)cuDeviceGetName(properties->name, sizeof properties->name, card);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int card) {
  return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)which, card);
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = settings.cards;
  return settings.cards ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int *card) { return (cudaError_t)cuCtxGetDevice(card); }

cudaError_t cudaSetDevice(int card) {
  if (card < 0 || card >= settings.cards) return cudaErrorInvalidDevice;
  return (cudaError_t)cuCtxSetCurrent(primary_context(card));
}

cudaError_t cudaRuntimeGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }

const char *cudaGetErrorString(cudaError_t code) { return code ? "refused by the mock" : "no error"; }

const char *cudaGetErrorName(cudaError_t code) { return cudaGetErrorString(code); }

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  return (cudaError_t)cuMemGetInfo(free_bytes, total_bytes);
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  return (cudaError_t)cuMemAlloc((CUdeviceptr *)address, bytes);
}

cudaError_t cudaFree(void *address) { return (cudaError_t)cuMemFree((CUdeviceptr)address); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return (cudaError_t)cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  return (cudaError_t)cuMemsetD8Async((CUdeviceptr)to, value, bytes, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return (cudaError_t)cuStreamSynchronize(stream); }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return (cudaError_t)cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status);
}
