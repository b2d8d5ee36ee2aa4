/* ptxas stands in for the driver's own compiler, and a folder for the driver's cache. */
#include "mock.h"

#include <errno.h>
#include <limits.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static uint64_t fnv1a_hash(const char *text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
  return hash;
}

/* PTX for a target such as sm_90a runs on that capability alone. Other PTX is compiled for the card. */
static void choose_architecture(const char *ptx, char *architecture, size_t length) {
  int capability = 0;
  char suffix = 0;
  const char *target = strstr(ptx, ".target sm_");
  if (target) sscanf(target, ".target sm_%d%c", &capability, &suffix);
  bool specific = capability == settings.capability && suffix == 'a';
  snprintf(architecture, length, "sm_%d%s", settings.capability, specific ? "a" : "");
}

static bool run_ptxas(char *architecture, char *source, char *output) {
  char *arguments[] = {getenv("MOCK_CUDA_PTXAS"), "-arch", architecture, source, "-o", output, NULL};
  pid_t child;
  int status;
  if (posix_spawn(&child, arguments[0], NULL, NULL, arguments, environ)) return false;
  return TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

/* Other cards and processes may want the same file at once, so it appears by a rename. */
static void compile_to(const char *path, const char *ptx, char *architecture) {
  ADD("PTX modules compiled", 1);
  char source[PATH_MAX + 32], output[PATH_MAX + 32];
  snprintf(source, sizeof source, "%s.%d.ptx", path, gettid());
  snprintf(output, sizeof output, "%s.%d.partial", path, gettid());
  FILE *file = fopen(source, "we");
  if (!file) {
    perror(source);
    return;
  }
  fputs(ptx, file);
  fclose(file);
  if (run_ptxas(architecture, source, output)) rename(output, path);
  unlink(source);
}

static void *read_file(const char *path) {
  struct stat status;
  if (stat(path, &status)) return NULL;
  FILE *file = fopen(path, "re");
  if (!file) return NULL;
  void *data = malloc(status.st_size);
  bool complete = fread(data, status.st_size, 1, file) == 1;
  fclose(file);
  if (complete) return data;
  free(data);
  return NULL;
}

/* Returns NULL on failure, after ptxas has printed why. */
Cubin *assemble_ptx(const char *ptx) {
  const char *folder = getenv("MOCK_CUDA_CUBINS");
  if (!folder || !getenv("MOCK_CUDA_PTXAS")) return NULL;
  char architecture[16], path[PATH_MAX];
  choose_architecture(ptx, architecture, sizeof architecture);
  snprintf(path, sizeof path, "%s/%s-%016lx.cubin", folder, architecture, fnv1a_hash(ptx));
  if (access(path, R_OK)) compile_to(path, ptx, architecture);
  return read_file(path);
}
