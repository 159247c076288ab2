/* The interface by which a shared library offers devices to lockstep. It is plain C99, and MIT-licensed.
 *
 * Within one LOCKSTEP_ABI_VERSION, structs only grow at their end. Those that can grow begin with their size, or are
 * reached only through pointers. Whatever the host passes is valid until the call returns, and no longer.
 */
#ifndef LOCKSTEP_PLUGIN_H
#define LOCKSTEP_PLUGIN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LOCKSTEP_ABI_VERSION 1

/* A function that fails sets a code of gRPC's and a message. One that succeeds leaves the status alone. */
typedef struct {
  int32_t code;
  char message[508];
} lockstep_status;

enum {
  LOCKSTEP_DECLINED = -1, /* by execute, having done nothing: the host computes the op in another way */
  LOCKSTEP_INVALID_ARGUMENT = 3,
  LOCKSTEP_RESOURCE_EXHAUSTED = 8,
  LOCKSTEP_UNIMPLEMENTED = 12, /* by upload, for a type that the device cannot store */
  LOCKSTEP_INTERNAL = 13,
  LOCKSTEP_UNAVAILABLE = 14
};

enum {
  LOCKSTEP_BOOL = 1, /* one byte, 0 or 1 */
  LOCKSTEP_INT8,
  LOCKSTEP_INT16,
  LOCKSTEP_INT32,
  LOCKSTEP_INT64,
  LOCKSTEP_UINT8,
  LOCKSTEP_UINT16,
  LOCKSTEP_UINT32,
  LOCKSTEP_UINT64,
  LOCKSTEP_FLOAT16,
  LOCKSTEP_BFLOAT16,
  LOCKSTEP_FLOAT32,
  LOCKSTEP_FLOAT64
};

/* A dense, row-major array. A buffer never changes once it is made, and the host may show it in another shape. */
typedef struct {
  int32_t dtype;
  int32_t rank;
  const int64_t *shape;
  uint64_t bytes; /* may be 0 */
  void *buffer;   /* the plug-in's own name for it: not NULL, and unlike that of any other live buffer */
} lockstep_value;

enum {
  LOCKSTEP_ATTR_BOOL = 1, /* in integer */
  LOCKSTEP_ATTR_INT,      /* in integer */
  LOCKSTEP_ATTR_FLOAT,    /* in number */
  LOCKSTEP_ATTR_STRING,   /* data is length chars and a zero */
  LOCKSTEP_ATTR_INTS,     /* data is length int64_t */
  LOCKSTEP_ATTR_DTYPE     /* in integer */
};

typedef struct {
  const char *name;
  int64_t kind;
  int64_t integer;
  double number;
  const void *data;
  int64_t length;
} lockstep_attr;

/* An op that the host has checked. customdevice.Ops says what each name means. Read a field only if it lies within size. */
typedef struct {
  uint64_t size;
  const char *name;
  const lockstep_attr *const *attrs;
  const lockstep_value *const *operands;
  lockstep_value *const *results; /* complete but for their buffers */
  int32_t attr_count, operand_count, result_count;
  int32_t replica, replicas;
  void *queue; /* from open_queue, or NULL if the plug-in has none */
  int64_t id;  /* names the call in a lockstep_failure */
} lockstep_op;

/* One op of a graph. Values are numbered from 0: first the inputs, and then each node's results in turn. */
typedef struct {
  const lockstep_op *op;   /* with no buffers, queue or replica; it may show an operand in another shape than it was made in */
  const int32_t *operands; /* the number of each */
  const int32_t *results;
} lockstep_node;

/* A traced function, or a piece of one between collectives. It has no views, and its constants are among its inputs. */
typedef struct {
  uint64_t size;
  const char *name;
  const lockstep_value *const *inputs; /* with no buffers */
  const lockstep_node *const *nodes;   /* each after those whose results it takes */
  const int32_t *outputs;              /* results of nodes, and no two the same */
  int32_t input_count, node_count, output_count;
} lockstep_graph;

/* Says which work has failed, so that the host can name its op and the user's line. */
typedef struct {
  lockstep_status status;
  int64_t id;   /* of the call, for wait; -1 unless it is set */
  int64_t node; /* its index in the graph, if the call was to run; -1 unless it is set */
} lockstep_failure;

/* Without this flag, calls may overlap and come on any thread. With it, each device has one thread from open on. */
#define LOCKSTEP_ONE_THREAD 1u

/* Each call has done its work, or made its later calls wait for that, when it returns, unless it was given a queue. */
typedef struct {
  uint32_t abi_version; /* LOCKSTEP_ABI_VERSION; the first field in every version */
  uint32_t size;        /* sizeof(lockstep_plugin) */
  const char *type;     /* letters, digits and underscores: "NPU" names the devices NPU:0, NPU:1 and so on */
  int32_t device_count;
  uint32_t flags;

  /* Returns what the other functions get as their device. An index may be opened several times at once. */
  void *(*open)(int32_t index, lockstep_status *status);
  /* The last call. All of the device's buffers, programs and queues have been freed. */
  void (*close)(void *device);
  /* Sets value->buffer to a new copy of the data. */
  void (*upload)(void *device, lockstep_value *value, const void *data, lockstep_status *status);
  void (*download)(void *device, const lockstep_value *value, void *data, lockstep_status *status);
  void (*free_buffer)(void *device, void *buffer);

  /* The rest may be NULL, or past size. */

  /* Sets the buffer of each result to a new one. If it fails or declines, the host frees those that it has set. It must
   * decline ops that it does not know. Views, collectives and whole graphs never come here. */
  void (*execute)(void *device, const lockstep_op *op, lockstep_status *status);

  /* Graphs: set all three, or none. */

  /* Returns the plug-in's own form of a graph, which is not NULL. If it declines, the ops come to execute one by one. */
  void *(*compile)(void *device, const lockstep_graph *graph, lockstep_status *status);
  /* Is execute for a program, with the inputs as the operands and the outputs as the results. Runs of one program may
   * overlap, and be for different replicas. Ops without results, such as Assert, keep their order. */
  void (*run)(void *device, void *program, const lockstep_op *call, lockstep_failure *failure);
  /* Comes once nothing can run the program again, and its queued runs have been waited for: before a later compile or run,
   * at the end of a later step, or before close. With LOCKSTEP_ONE_THREAD that is on the device's thread, like every call. */
  void (*free_program)(void *device, void *program);

  /* Queues: set all three, or none. Then execute and run may return once they have made the results' buffers, and leave the
   * work to the call's queue. That does it in order, and after a failure skips the rest until the next wait.
   *
   * Calls with one queue never overlap. A buffer is downloaded, or used with another queue, only after a wait for the queue
   * that made it. But free_buffer may come while queued work still needs the buffer. Upload and download use no queue. */

  /* Returns a new queue, which is not NULL. The host opens one for each step or replica that runs at once, and reuses them. */
  void *(*open_queue)(void *device, lockstep_status *status);
  /* Returns when the queue is empty, and reports its first failure since the last wait. */
  void (*wait)(void *device, void *queue, lockstep_failure *failure);
  /* The queue has been waited for. */
  void (*close_queue)(void *device, void *queue);
} lockstep_plugin;

/* The entry point. The host calls it once, with its own version, and keeps the result for good. */
#ifdef __GNUC__
__attribute__((visibility("default")))
#endif
const lockstep_plugin *lockstep_plugin_init(uint32_t abi_version, lockstep_status *status);

#ifdef __cplusplus
}
#endif
#endif
