/* Just enough of cuBLAS, cuDNN and NVML for TensorFlow to start and to count its matrix products.
 * Their headers are not fetched, so a function declares its parameters only up to the last that it uses. */
#include "mock.h"

enum { SUCCESS = 0, CUDNN_STATUS_NOT_SUPPORTED = 3000 };
enum { CUBLAS_VERSION = 120901, CUDNN_VERSION = 91002, HEURISTIC_RESULT_BYTES = 96 };

typedef struct {
  CUstream stream;
} Handle;

#define DEFINE_CREATE(name)    \
  int name(Handle **created) { \
    *created = NEW(Handle);    \
    return SUCCESS;            \
  }

DEFINE_CREATE(cublasCreate_v2)
DEFINE_CREATE(cublasLtCreate)
DEFINE_CREATE(cublasLtMatmulDescCreate)
DEFINE_CREATE(cublasLtMatmulPreferenceCreate)
DEFINE_CREATE(cublasLtMatrixLayoutCreate)
DEFINE_CREATE(cudnnCreate)

static int answer(int *result, int value) {
  *result = value;
  return SUCCESS;
}

/* `part` is 0 for the major version, 1 for the minor and 2 for the patch level. */
static int version_part(int version, int part) {
  int parts[] = {version / 10000, version / 100 % 100, version % 100};
  return parts[part];
}

/* cuBLAS */

int cublasGetProperty(int part, int *value) { return answer(value, version_part(CUBLAS_VERSION, part)); }
int cublasGetVersion_v2(Handle *handle, int *version) { return answer(version, CUBLAS_VERSION); }
int cublasGetMathMode(Handle *handle, int *mode) { return answer(mode, 0); }
int cublasGetPointerMode_v2(Handle *handle, int *mode) { return answer(mode, 0); }
size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

int cublasSetStream_v2(Handle *handle, CUstream stream) {
  handle->stream = stream;
  return SUCCESS;
}

static int enqueue_gemm(const char *name, CUstream stream) {
  ADD("gemms", 1);
  trace("gemm %s card=%d\n", name, current_card());
  enqueue_kernel(stream);
  return SUCCESS;
}

#define DEFINE_GEMM(name) \
  int name(Handle *handle) { return enqueue_gemm(#name, handle->stream); }

DEFINE_GEMM(cublasGemmEx)
DEFINE_GEMM(cublasGemmBatchedEx)
DEFINE_GEMM(cublasGemmStridedBatchedEx)
DEFINE_GEMM(cublasSgemm_v2)
DEFINE_GEMM(cublasSgemmEx)
DEFINE_GEMM(cublasSgemmBatched)
DEFINE_GEMM(cublasSgemmStridedBatched)
DEFINE_GEMM(cublasSgemv_v2)

/* A result of zeros is one algorithm that needs no workspace. */
int cublasLtMatmulAlgoGetHeuristic(Handle *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int requested, void *results, int *returned) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  return answer(returned, 1);
}

int cublasLtMatmul(Handle *handle, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_bytes, CUstream stream) {
  return enqueue_gemm(__func__, stream);
}

/* cuDNN */

int cudnnGetProperty(int part, int *value) { return answer(value, version_part(CUDNN_VERSION, part)); }
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return MOCK_CUDA_VERSION; }
const char *cudnnGetErrorString(int code) { return "not in the mock"; }

/* Declining makes XLA pass over cuDNN's fusions, whose plans the mock could not describe. */
int cudnnBackendCreateDescriptor(void) { return CUDNN_STATUS_NOT_SUPPORTED; }

/* TensorFlow finds no GPU unless NVML starts. Its other entry points answer "not supported". */

int nvmlInit_v2(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "not in the mock"; }

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
  snprintf(version, length, "575.57.08");
  return SUCCESS;
}
