/* What the mock's files share. Work is done at once by the calling thread, so streams keep no queue. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <elf.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "counters.h"

#define MAX_CARDS 8
#define MOCK_CUDA_VERSION 12090
#define NEW(type) ((type *)calloc(1, sizeof(type)))

struct CUctx_st {
  int card;
};

struct CUstream_st {
  int card;
  CUgraph capture; /* This is NULL unless the stream is being captured. */
};

struct CUgraph_st {
  long nodes, kernels;
};

struct CUfunc_st {
  char *name;
  int card; /* This is -1 for a kernel of the runtime API, which every card has. */
  bool from_ptx;
  int parameters, registers;
  int static_shared_bytes, max_dynamic_shared_bytes;
  int max_threads, required_threads;
};

#pragma GCC visibility push(hidden)

/* settings.c */
typedef struct {
  int cards, capability;
  size_t card_bytes[MAX_CARDS], move_limit;
  long nccl_timeout_seconds;
  bool trace;
} Settings;
extern Settings settings;

/* logs.c */
void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
int refuse(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* device.c */
CUcontext primary_context(int card);
int current_card(void);
int device_attribute(CUdevice_attribute which);
#define ATTRIBUTE(name) device_attribute(CU_DEVICE_ATTRIBUTE_##name)

/* memory.c */
int card_of(CUdeviceptr address);
CUdeviceptr allocate_global(size_t bytes, int card);

/* graphs.c */
bool capture_node(CUstream stream, int kernels);

/* launch.c */
CUfunction new_function(const char *name, int card);
CUresult check_launch(const char *kind, const CUDA_KERNEL_NODE_PARAMS *launch);
void enqueue_kernel(CUstream stream);

/* cubin.c */
typedef Elf64_Ehdr Cubin;
Cubin *copy_cubin(const Cubin *cubin);
bool read_kernel(const Cubin *cubin, CUfunction function);
bool find_global(const Cubin *cubin, const char *name, size_t *bytes, const void **initial_value);

/* ptxas.c */
Cubin *assemble_ptx(const char *ptx);

#pragma GCC visibility pop
