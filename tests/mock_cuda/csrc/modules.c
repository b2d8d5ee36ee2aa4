/* Loads modules, and finds their kernels and globals. */
#include "mock.h"

#define FATBIN_MAGIC 0xba55ed50

typedef struct Global {
  char *name;
  CUdeviceptr address;
  struct Global *next;
} Global;

struct CUmod_st {
  Cubin *cubin; /* This is NULL for a fat binary, whose kernels get the default limits. */
  int card;
  bool from_ptx;
  Global *globals;
};

CUresult cuModuleLoadData(CUmodule *loaded, const void *image) {
  COUNT_CALL();
  CUmodule module = NEW(struct CUmod_st);
  module->card = current_card();
  if (!memcmp(image, ELFMAG, SELFMAG)) {
    module->cubin = copy_cubin(image);
  } else if (*(const uint32_t *)image != FATBIN_MAGIC) {
    ADD("PTX modules", 1);
    module->from_ptx = true;
    module->cubin = assemble_ptx(image);
    if (!module->cubin) return refuse(CUDA_ERROR_INVALID_PTX, "ptxas did not assemble a module");
  }
  *loaded = module;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options,
                            void **values) {
  /* The caller reads the logs' lengths back from these options, and the logs are empty. */
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES) values[i] = 0;
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) values[i] = 0;
  }
  return cuModuleLoadData(module, image);
}

CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) {
  COUNT_CALL();
  CUfunction function = new_function(name, module->card);
  function->from_ptx = module->from_ptx;
  if (module->cubin && !read_kernel(module->cubin, function)) {
    return refuse(CUDA_ERROR_NOT_FOUND, "the kernel %s is not in its module", name);
  }
  *found = function;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) {
  COUNT_CALL();
  size_t size;
  const void *initial_value;
  if (!module->cubin || !find_global(module->cubin, name, &size, &initial_value)) return CUDA_ERROR_NOT_FOUND;

  Global *global = module->globals;
  while (global && strcmp(global->name, name)) global = global->next;
  if (!global) {
    CUdeviceptr start = allocate_global(size, module->card);
    if (!start) return CUDA_ERROR_OUT_OF_MEMORY;
    if (initial_value) memcpy((void *)start, initial_value, size);
    global = NEW(Global);
    *global = (Global){strdup(name), start, module->globals};
    module->globals = global;
  }
  if (address) *address = global->address;
  if (bytes) *bytes = size;
  return CUDA_SUCCESS;
}
