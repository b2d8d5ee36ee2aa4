/* Streams and events. Host callbacks are the only work that is left to wait for. */
#include "mock.h"

typedef struct Callback {
  CUhostFn function;
  void *data;
  struct Callback *next;
} Callback;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t callback_queued = PTHREAD_COND_INITIALIZER;
static pthread_cond_t callback_finished = PTHREAD_COND_INITIALIZER;
static Callback *first, *last;
static long queued, finished;

/* Callbacks have a thread of their own, since the caller may hold a lock that they take. */
static void *run_callbacks(void *unused) {
  pthread_mutex_lock(&lock);
  for (;;) {
    while (!first) pthread_cond_wait(&callback_queued, &lock);
    Callback *callback = first;
    first = callback->next;
    pthread_mutex_unlock(&lock);
    callback->function(callback->data);
    free(callback);
    pthread_mutex_lock(&lock);
    finished++;
    pthread_cond_broadcast(&callback_finished);
  }
  return NULL;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  COUNT_CALL();
  Callback *callback = NEW(Callback);
  *callback = (Callback){function, data};
  pthread_mutex_lock(&lock);
  if (!queued) {
    pthread_t thread;
    pthread_create(&thread, NULL, run_callbacks, NULL);
  }
  if (first) {
    last->next = callback;
  } else {
    first = callback;
  }
  last = callback;
  queued++;
  pthread_cond_signal(&callback_queued);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

static CUresult synchronize(const char *what) {
  ADD("synchronizations", 1);
  trace("synchronize %s card=%d\n", what, current_card());
  pthread_mutex_lock(&lock);
  long awaited = queued;
  while (finished < awaited) pthread_cond_wait(&callback_finished, &lock);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return synchronize("context"); }

CUresult cuStreamSynchronize(CUstream stream) { return synchronize("stream"); }

CUresult cuEventSynchronize(CUevent event) { return synchronize("event"); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  COUNT_CALL();
  *stream = NEW(struct CUstream_st);
  (*stream)->card = current_card();
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  *context = primary_context(stream->card);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  COUNT_CALL();
  *event = malloc(1);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  free(event);
  return CUDA_SUCCESS;
}

/* Autotuning compares these times, and a constant makes its choice repeatable. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  *milliseconds = 0.01f;
  return CUDA_SUCCESS;
}
