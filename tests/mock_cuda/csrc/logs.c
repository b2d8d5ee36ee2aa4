/* What the mock reports: counts, the trace and refusals. */
#include "mock.h"

#include <limits.h>
#include <stdarg.h>
#include <unistd.h>

static FILE *trace_file;

static FILE *open_log(const char *kind) {
  const char *folder = getenv("MOCK_CUDA_LOGS");
  if (!folder || !*folder) return NULL;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s.%d", folder, kind, getpid());
  FILE *file = fopen(path, "we");
  if (!file) perror(path);
  return file;
}

static void write_counts(FILE *file) {
  extern Counter __start_counters[], __stop_counters[];
  for (Counter *counter = __start_counters; counter < __stop_counters; counter++) {
    long value = __atomic_load_n(&counter->value, __ATOMIC_RELAXED);
    if (value) fprintf(file, "%s %ld\n", counter->name, value);
  }
}

/* counters.py calls this. The text lasts until the same thread's next call. */
const char *mock_cuda_counts(void) {
  static __thread char *text;
  free(text);
  size_t length;
  FILE *file = open_memstream(&text, &length);
  write_counts(file);
  fclose(file);
  return text;
}

__attribute__((destructor)) static void save_counts(void) {
  FILE *file = open_log("counts");
  if (!file) return;
  write_counts(file);
  fclose(file);
}

__attribute__((constructor)) static void open_trace(void) {
  if (settings.trace) trace_file = open_log("trace");
  /* The last lines matter most when the process aborts, so none may wait in a buffer. */
  if (trace_file) setlinebuf(trace_file);
}

void trace(const char *format, ...) {
  if (!trace_file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(trace_file, format, arguments);
  va_end(arguments);
}

/* Returns `code`. The reason is printed, since TensorFlow may swallow the error or hide its own log. */
int refuse(int code, const char *format, ...) {
  char reason[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  fprintf(stderr, "MOCK CUDA REFUSES: %s\n", reason);
  trace("refusal %s\n", reason);
  ADD("refusals", 1);
  return code;
}

CUresult cuGetErrorName(CUresult code, const char **text) {
  *text = code == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_FROM_THE_MOCK";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
  *text = code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the mock";
  return CUDA_SUCCESS;
}
