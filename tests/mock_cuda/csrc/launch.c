/* Kernels and their launches. No kernel runs, but a launch is held to the limits of its kernel and card. */
#include "mock.h"

CUfunction new_function(const char *name, int card) {
  CUfunction function = NEW(struct CUfunc_st);
  function->name = strdup(name);
  function->card = card;
  function->registers = 32;
  function->max_threads = ATTRIBUTE(MAX_THREADS_PER_BLOCK);
  function->max_dynamic_shared_bytes = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK);
  return function;
}

static int function_attribute(CUfunction function, CUfunction_attribute which) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return function->registers;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return function->static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function->max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return function->max_threads;
    default: return 0;
  }
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  *value = function_attribute(function, which);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  COUNT_CALL();
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value + function->static_shared_bytes > ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "%s asks for %d bytes of shared memory", function->name, value);
  }
  function->max_dynamic_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  *blocks = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR) / threads;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function, int threads,
                                                              size_t shared_bytes, unsigned flags) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

/* XLA passes nothing but buffers to a kernel that is given as PTX, so each parameter is a pointer. */
static const char *find_pointer_fault(CUfunction function, void **parameters) {
  for (int i = 0; i < function->parameters; i++) {
    CUdeviceptr pointer = parameters[i] ? *(CUdeviceptr *)parameters[i] : 0;
    if (card_of(pointer) != current_card()) return "a pointer that is not into its card";
    if (pointer % 16) return "an unaligned pointer";
  }
  return NULL;
}

static const char *find_fault(const CUDA_KERNEL_NODE_PARAMS *launch) {
  CUfunction function = launch->func;
  long threads = (long)launch->blockDimX * launch->blockDimY * launch->blockDimZ;
  if (!launch->gridDimX || !launch->gridDimY || !launch->gridDimZ) return "an empty grid";
  if (launch->gridDimX > 0x7fffffff || launch->gridDimY > 65535 || launch->gridDimZ > 65535) {
    return "too large a grid";
  }
  if (!threads) return "an empty block";
  if (threads > function->max_threads || launch->blockDimZ > 64) return "too many threads";
  if (function->required_threads && threads != function->required_threads) {
    return "a block that differs from its .reqntid";
  }
  if (threads * function->registers > 65536) return "too many registers";
  if (launch->sharedMemBytes > (unsigned)function->max_dynamic_shared_bytes) {
    return "more dynamic shared memory than its attribute allows";
  }
  if (function->card >= 0 && function->card != current_card()) return "a module of another card";
  if (function->from_ptx && launch->kernelParams) return find_pointer_fault(function, launch->kernelParams);
  return NULL;
}

/* `kind` is the word that opens the line in the trace. */
CUresult check_launch(const char *kind, const CUDA_KERNEL_NODE_PARAMS *launch) {
  CUfunction function = launch->func;
  trace("%s %s card=%d grid=%u,%u,%u block=%u,%u,%u shared=%u parameters=%d registers=%d%s\n", kind,
        function->name, current_card(), launch->gridDimX, launch->gridDimY, launch->gridDimZ,
        launch->blockDimX, launch->blockDimY, launch->blockDimZ, launch->sharedMemBytes, function->parameters,
        function->registers, function->from_ptx ? " ptx" : "");
  const char *fault = find_fault(launch);
  if (fault) return refuse(CUDA_ERROR_INVALID_VALUE, "%s is launched with %s", function->name, fault);
  return CUDA_SUCCESS;
}

void enqueue_kernel(CUstream stream) {
  if (!capture_node(stream, 1)) ADD("kernels launched one by one", 1);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
  COUNT_CALL();
  enqueue_kernel(stream);
  CUDA_KERNEL_NODE_PARAMS launch = {
      function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, parameters,
  };
  return check_launch("launch", &launch);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream,
                        parameters, extra);
}
