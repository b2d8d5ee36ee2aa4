/* The cards, their attributes and their contexts. */
#include "mock.h"

typedef struct {
  int capability;
  const char *name;
  int multiprocessors, threads_per_multiprocessor, shared_kib_per_block;
} Model;

/* The last row serves every other capability, with the small shared memory of sm_86, sm_89 and sm_120. */
static const Model MODELS[] = {
    {70, "V100", 80, 2048, 96},   {75, "T4", 40, 1024, 64},      {80, "A100", 108, 2048, 163},
    {90, "H100", 132, 2048, 227}, {100, "B200", 148, 2048, 227}, {0, "card", 108, 1536, 99},
};

static struct CUctx_st contexts[MAX_CARDS] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
static __thread CUcontext current_context;

CUcontext primary_context(int card) { return &contexts[card]; }

int current_card(void) { return current_context ? current_context->card : 0; }

static const Model *card_model(void) {
  const Model *model = MODELS;
  while (model->capability && model->capability != settings.capability) model++;
  return model;
}

int device_attribute(CUdevice_attribute which) {
  const Model *model = card_model();
  int shared_bytes = model->shared_kib_per_block << 10;
  int reserved_bytes = settings.capability >= 80 ? 1024 : 0;
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return settings.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return settings.capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return model->multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return model->threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 0x7fffffff;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_bytes + reserved_bytes;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return reserved_bytes;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    /* The rest only feed XLA's cost model and feature tests, so every card has an H100's. */
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT: return 3;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS: return 1;
    case CU_DEVICE_ATTRIBUTE_ECC_ENABLED: return 1;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

CUresult cuInit(unsigned flags) { return settings.cards ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuDriverGetVersion(int *version) {
  *version = MOCK_CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = settings.cards;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *card, int ordinal) {
  *card = ordinal;
  return ordinal < settings.cards ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* "Mock" keeps whatever is cached or reported under a card's name apart from a real card's. */
CUresult cuDeviceGetName(char *name, int length, CUdevice card) {
  snprintf(name, length, "Mock NVIDIA %s", card_model()->name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice card) {
  snprintf(id, length, "0000:f%d:00.0", card);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice card) {
  *value = device_attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can_access, CUdevice card, CUdevice peer) {
  *can_access = 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned *flags, int *active) {
  *flags = 0;
  *active = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice card) {
  *context = primary_context(card);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = current_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *card) {
  *card = current_card();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}
