/* Copies and memsets, which really happen unless a graph captures them. */
#include "mock.h"

/* TensorFlow and XLA branch on a predicate by copying its one byte to the host. No kernel has computed that
 * byte, and what an earlier tensor left there could keep a loop going for ever, or on one replica alone. So
 * it reads as false. The exception is a byte that the host itself sent, as for tf.constant(True), which can
 * be read back once. */
#define PREDICATE_SLOTS 1024
static CUdeviceptr sent_predicates[PREDICATE_SLOTS];

static CUdeviceptr *predicate_slot(CUdeviceptr address) {
  return &sent_predicates[address / 256 % PREDICATE_SLOTS]; /* Tensors are aligned to 256 bytes. */
}

static void remember_predicate(CUdeviceptr address) {
  __atomic_store_n(predicate_slot(address), address, __ATOMIC_RELAXED);
}

static char read_predicate(CUdeviceptr address) {
  bool was_sent = __sync_bool_compare_and_swap(predicate_slot(address), address, 0);
  if (was_sent) return *(char *)address;
  ADD("predicates read as false", 1);
  return false;
}

static bool should_write(size_t bytes, CUstream stream) {
  return !capture_node(stream, 0) && bytes <= settings.move_limit;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  ADD("copies to card", 1);
  ADD("bytes to card", bytes);
  trace("copy to_card card=%d bytes=%zu\n", current_card(), bytes);
  if (capture_node(stream, 0)) return CUDA_SUCCESS;
  memcpy((void *)to, from, bytes);
  if (bytes == 1) remember_predicate(to);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ADD("copies to host", 1);
  ADD("bytes to host", bytes);
  trace("copy to_host card=%d bytes=%zu\n", current_card(), bytes);
  if (capture_node(stream, 0)) return CUDA_SUCCESS;
  if (bytes == 1) {
    *(char *)to = read_predicate(from);
  } else {
    memcpy(to, (void *)from, bytes);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ADD("copies within cards", 1);
  ADD("bytes within cards", bytes);
  trace("copy within card=%d bytes=%zu\n", current_card(), bytes);
  if (should_write(bytes, stream)) memmove((void *)to, (void *)from, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                           size_t bytes, CUstream stream) {
  ADD("copies between cards", 1);
  ADD("bytes between cards", bytes);
  trace("copy between card=%d bytes=%zu\n", current_card(), bytes);
  if (should_write(bytes, stream)) memmove((void *)to, (void *)from, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  int to_card = card_of(to);
  int from_card = card_of(from);
  if (to_card < 0) return cuMemcpyDtoHAsync((void *)to, from, bytes, stream);
  if (from_card < 0) return cuMemcpyHtoDAsync(to, (void *)from, bytes, stream);
  if (to_card == from_card) return cuMemcpyDtoDAsync(to, from, bytes, stream);
  return cuMemcpyPeerAsync(to, primary_context(to_card), from, primary_context(from_card), bytes, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  ADD("synchronizations", 1);
  return cuMemcpyHtoDAsync(to, from, bytes, NULL);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  ADD("synchronizations", 1);
  return cuMemcpyDtoHAsync(to, from, bytes, NULL);
}

static bool begin_memset(size_t bytes, CUstream stream) {
  ADD("memsets", 1);
  trace("memset card=%d bytes=%zu\n", current_card(), bytes);
  return should_write(bytes, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  if (begin_memset(count, stream)) memset((void *)to, value, count);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  if (!begin_memset(count * sizeof value, stream)) return CUDA_SUCCESS;
  for (size_t i = 0; i < count; i++) ((unsigned *)to)[i] = value;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return cuMemsetD8Async(to, value, count, NULL);
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  return cuMemsetD32Async(to, value, count, NULL);
}
