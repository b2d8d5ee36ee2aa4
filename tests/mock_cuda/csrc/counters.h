/* Named counters, which cost one atomic addition each so that they do not distort a benchmark. */
#pragma once

typedef struct {
  const char *name;
  long value;
} Counter;

/* The linker gathers this section into one array, so a counter needs no registration or look-up. */
#define ADD(name, amount)                                                                       \
  do {                                                                                          \
    static Counter counter __attribute__((section("counters"), used, aligned(16))) = {name, 0}; \
    __atomic_add_fetch(&counter.value, amount, __ATOMIC_RELAXED);                               \
  } while (0)

#define COUNT_CALL() ADD(__func__, 1)
