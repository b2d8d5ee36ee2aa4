/* NCCL within one process. The ranks really meet, and the last to arrive moves the data. */
#include "mock.h"

#include <errno.h>
#include <time.h>

enum { ncclSuccess = 0, ncclInvalidUsage = 5 };
enum { ncclInt32 = 2, ncclFloat32 = 7 };
static const int TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}; /* The index is an ncclDataType_t. */

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST } Kind;
static const char *KIND_NAMES[] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast"};

typedef struct {
  Kind kind;
  const char *send;
  char *receive;
  size_t count;
  int type, op, root;
} Call;

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  int ranks, arrived;
  Call calls[MAX_CARDS];
  long completed;
  bool aborted, refused; /* Either ends the group for good, and releases its ranks. */
} Group;

typedef struct {
  Group *group;
  int rank;
} Communicator;

/* This is passed by value, so it must have the size of an ncclUniqueId. */
typedef struct {
  Group *group;
  char padding[128 - sizeof(Group *)];
} UniqueId;

int ncclGetVersion(int *version) {
  *version = 23007;
  return ncclSuccess;
}

const char *ncclGetErrorString(int code) { return "refused by the mock"; }

int ncclGetUniqueId(UniqueId *id) {
  *id = (UniqueId){NEW(Group)};
  *id->group = (Group){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
  return ncclSuccess;
}

int ncclCommInitRank(Communicator **communicator, int ranks, UniqueId id, int rank) {
  COUNT_CALL();
  if (ranks > MAX_CARDS) return refuse(ncclInvalidUsage, "a communicator has %d ranks", ranks);
  id.group->ranks = ranks;
  *communicator = NEW(Communicator);
  **communicator = (Communicator){id.group, rank};
  return ncclSuccess;
}

int ncclCommInitAll(Communicator **communicators, int ranks, const int *cards) {
  UniqueId id;
  int error = ncclGetUniqueId(&id);
  for (int rank = 0; rank < ranks && !error; rank++) {
    error = ncclCommInitRank(&communicators[rank], ranks, id, rank);
  }
  return error;
}

/* Nothing is freed, since released ranks still use the group as they leave. */
int ncclCommAbort(Communicator *communicator) {
  COUNT_CALL();
  Group *group = communicator->group;
  pthread_mutex_lock(&group->lock);
  group->aborted = true;
  pthread_cond_broadcast(&group->changed);
  pthread_mutex_unlock(&group->lock);
  return ncclSuccess;
}

/* Every reduction is a sum, and only of float32 or int32. Other types keep rank 0's values. */
static void accumulate(void *total, const void *values, size_t bytes, int type) {
  size_t count = bytes / TYPE_BYTES[type];
  if (type == ncclFloat32) {
    for (size_t i = 0; i < count; i++) ((float *)total)[i] += ((const float *)values)[i];
  } else if (type == ncclInt32) {
    for (size_t i = 0; i < count; i++) ((uint32_t *)total)[i] += ((const uint32_t *)values)[i];
  }
}

static void run_collective(const Call *calls, int ranks) {
  Kind kind = calls[0].kind;
  int type = calls[0].type;
  size_t part_bytes = calls[0].count * TYPE_BYTES[type];
  size_t bytes = kind == ALL_GATHER || kind == REDUCE_SCATTER ? part_bytes * ranks : part_bytes;
  ADD("collectives", 1);
  ADD("bytes in collectives", bytes);
  trace("nccl %s type=%d bytes=%zu\n", KIND_NAMES[kind], type, bytes);
  if (bytes > settings.move_limit) return;

  /* The result is built apart, because a rank may receive into the buffer that it sends. */
  char *result = malloc(bytes);
  if (kind == ALL_GATHER) {
    for (int rank = 0; rank < ranks; rank++) memcpy(result + rank * part_bytes, calls[rank].send, part_bytes);
  } else if (kind == BROADCAST) {
    memcpy(result, calls[calls[0].root].send, bytes);
  } else {
    memcpy(result, calls[0].send, bytes);
    for (int rank = 1; rank < ranks; rank++) accumulate(result, calls[rank].send, bytes, type);
  }
  for (int rank = 0; rank < ranks; rank++) {
    if (kind == REDUCE_SCATTER) {
      memcpy(calls[rank].receive, result + rank * part_bytes, part_bytes);
    } else {
      memcpy(calls[rank].receive, result, bytes);
    }
  }
  free(result);
}

static bool same_collective(const Call *a, const Call *b) {
  return a->kind == b->kind && a->count == b->count && a->type == b->type && a->op == b->op &&
         a->root == b->root;
}

static void complete_collective(Group *group) {
  const Call *first = &group->calls[0];
  for (int rank = 1; rank < group->ranks; rank++) {
    const Call *other = &group->calls[rank];
    if (same_collective(first, other)) continue;
    refuse(ncclInvalidUsage, "rank 0 is in %s (count %zu, type %d) and rank %d in %s (count %zu, type %d)",
           KIND_NAMES[first->kind], first->count, first->type, rank, KIND_NAMES[other->kind], other->count,
           other->type);
    group->refused = true;
    return;
  }
  run_collective(group->calls, group->ranks);
  group->arrived = 0;
  group->completed++;
}

static bool has_ended(const Group *group) { return group->aborted || group->refused; }

static void wait_for_ranks(Group *group, Kind kind) {
  long completed = group->completed;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += settings.nccl_timeout_seconds;
  bool timed_out = false;
  while (group->completed == completed && !has_ended(group)) {
    if (timed_out) {
      refuse(ncclInvalidUsage, "only %d of %d ranks came to %s within %ld s", group->arrived, group->ranks,
             KIND_NAMES[kind], settings.nccl_timeout_seconds);
      group->refused = true;
      pthread_cond_broadcast(&group->changed);
      return;
    }
    timed_out = pthread_cond_timedwait(&group->changed, &group->lock, &deadline) == ETIMEDOUT;
  }
}

/* This blocks until every rank has come, so each needs a thread of its own, as TensorFlow gives it.
 * An abort is no error here, because a real call would have returned as soon as its kernel was queued. */
static int join_collective(Communicator *communicator, Call call) {
  Group *group = communicator->group;
  pthread_mutex_lock(&group->lock);
  long completed = group->completed;
  if (!has_ended(group)) {
    group->calls[communicator->rank] = call;
    group->arrived++;
    if (group->arrived < group->ranks) {
      wait_for_ranks(group, call.kind);
    } else {
      complete_collective(group);
      pthread_cond_broadcast(&group->changed);
    }
  }
  bool refused = group->refused && group->completed == completed;
  pthread_mutex_unlock(&group->lock);
  return refused ? ncclInvalidUsage : ncclSuccess;
}

int ncclAllReduce(const void *send, void *receive, size_t count, int type, int op, Communicator *comm) {
  COUNT_CALL();
  return join_collective(comm, (Call){ALL_REDUCE, send, receive, count, type, .op = op});
}

int ncclAllGather(const void *send, void *receive, size_t count, int type, Communicator *comm) {
  COUNT_CALL();
  return join_collective(comm, (Call){ALL_GATHER, send, receive, count, type});
}

int ncclReduceScatter(const void *send, void *receive, size_t count, int type, int op, Communicator *comm) {
  COUNT_CALL();
  return join_collective(comm, (Call){REDUCE_SCATTER, send, receive, count, type, .op = op});
}

int ncclBroadcast(const void *send, void *receive, size_t count, int type, int root, Communicator *comm) {
  COUNT_CALL();
  return join_collective(comm, (Call){BROADCAST, send, receive, count, type, .root = root});
}
