/* A card's memory is host memory that is mapped lazily, so only the pages that are written cost any. */
#include "mock.h"

#include <search.h>
#include <sys/mman.h>

#define HOST (-1)

typedef struct {
  CUdeviceptr start;
  size_t bytes;
  int card;
} Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *allocations;
static size_t used_bytes[MAX_CARDS];

/* Ranges that overlap compare as equal, so a range of one byte finds the allocation that holds it. */
static int compare_ranges(const void *left, const void *right) {
  const Allocation *a = left, *b = right;
  if (a->start + a->bytes <= b->start) return -1;
  return a->start >= b->start + b->bytes;
}

/* The caller holds the lock. */
static Allocation *find_allocation(CUdeviceptr address) {
  Allocation **found = tfind(&(Allocation){address, 1}, &allocations, compare_ranges);
  return found ? *found : NULL;
}

/* The caller holds the lock. Returns 0 on failure. */
static CUdeviceptr map_pages(size_t bytes, int card) {
  void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return 0;
  Allocation *allocation = NEW(Allocation);
  *allocation = (Allocation){(CUdeviceptr)start, bytes, card};
  tsearch(allocation, &allocations, compare_ranges);
  return allocation->start;
}

/* Returns a negative number for an address that is on no card. */
int card_of(CUdeviceptr address) {
  pthread_mutex_lock(&lock);
  Allocation *allocation = find_allocation(address);
  int card = allocation ? allocation->card : HOST;
  pthread_mutex_unlock(&lock);
  return card;
}

/* A module's constants are never freed, and do not count against the card. */
CUdeviceptr allocate_global(size_t bytes, int card) {
  ADD("bytes of constants", bytes);
  pthread_mutex_lock(&lock);
  CUdeviceptr address = map_pages(bytes ? bytes : 1, card);
  pthread_mutex_unlock(&lock);
  return address;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  COUNT_CALL();
  int card = current_card();
  trace("alloc card=%d bytes=%zu\n", card, bytes);
  pthread_mutex_lock(&lock);
  bool fits = bytes <= settings.card_bytes[card] - used_bytes[card];
  *address = fits ? map_pages(bytes, card) : 0;
  if (*address) used_bytes[card] += bytes;
  pthread_mutex_unlock(&lock);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
  COUNT_CALL();
  trace("pin bytes=%zu\n", bytes);
  pthread_mutex_lock(&lock);
  *address = (void *)map_pages(bytes, HOST);
  pthread_mutex_unlock(&lock);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  COUNT_CALL();
  pthread_mutex_lock(&lock);
  Allocation *allocation = find_allocation(address);
  if (allocation) {
    if (allocation->card != HOST) used_bytes[allocation->card] -= allocation->bytes;
    munmap((void *)allocation->start, allocation->bytes);
    tdelete(allocation, &allocations, compare_ranges);
    free(allocation);
  }
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) { return cuMemFree((CUdeviceptr)address); }

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice card) {
  *bytes = settings.card_bytes[card];
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *total_bytes = settings.card_bytes[current_card()];
  pthread_mutex_lock(&lock);
  *free_bytes = *total_bytes - used_bytes[current_card()];
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
  COUNT_CALL();
  int card = card_of(address);
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *(CUcontext *)value = primary_context(card == HOST ? current_card() : card);
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(int *)value = card == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *(int *)value = card;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

/* In the virtual memory API, reserving addresses does the allocation, so mapping has nothing left to do. */

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return cuMemAlloc(address, bytes);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) { return cuMemFree(address); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  *handle = 1;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}
