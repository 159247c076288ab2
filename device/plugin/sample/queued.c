/* A plug-in with queues and graphs. Each queue is a thread, which does the work after its call has returned. An op is a
 * program of one instruction. It computes Add, Mul and Neg of float32 without broadcasting, and Assert.
 *
 *     cc -O2 -shared -fPIC -pthread -I.. -o queued.so queued.c
 */
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lockstep_plugin.h"

static void *allocate(uint64_t bytes, lockstep_status *status) {
  void *memory = calloc(bytes ? bytes : 1, 1);
  if (!memory) {
    status->code = LOCKSTEP_RESOURCE_EXHAUSTED;
    snprintf(status->message, sizeof status->message, "cannot allocate %llu bytes", (unsigned long long)bytes);
  }
  return memory;
}

/* Buffers. The host may free one that queued work still needs, so each job holds a reference too. */

typedef struct {
  int64_t references;
  unsigned char data[];
} buffer;

static buffer *new_buffer(uint64_t bytes, lockstep_status *status) {
  buffer *b = allocate(sizeof *b + bytes, status);
  if (b) b->references = 1;
  return b;
}

static buffer *retain(buffer *b) {
  __atomic_add_fetch(&b->references, 1, __ATOMIC_RELAXED);
  return b;
}

static void release(buffer *b) {
  if (b && !__atomic_sub_fetch(&b->references, 1, __ATOMIC_ACQ_REL)) free(b);
}

static void upload(void *device, lockstep_value *value, const void *data, lockstep_status *status) {
  (void)device;
  buffer *b = value->buffer = new_buffer(value->bytes, status);
  if (b && value->bytes) memcpy(b->data, data, value->bytes);
}

static void download(void *device, const lockstep_value *value, void *data, lockstep_status *status) {
  (void)device, (void)status;
  if (value->bytes) memcpy(data, ((buffer *)value->buffer)->data, value->bytes);
}

static void free_buffer(void *device, void *b) {
  (void)device;
  release(b);
}

/* Programs. What the host passes lasts only for the call, so they copy all that they need. */

typedef struct {
  enum { ADD, MUL, NEG, ASSERT } kind;
  int32_t a, b, result; /* numbers of values */
  uint64_t bytes;       /* of each */
} instruction;

typedef struct {
  int32_t value_count, instruction_count;
  int32_t *outputs; /* they follow the instructions */
  instruction instructions[];
} program;

/* Returns 0 for an op that it does not compute. */
static int translate(const lockstep_node *node, instruction *in) {
  static const char *const names[] = {"Add", "Mul", "Neg", "Assert"};
  const lockstep_op *op = node->op;
  int kind = ADD;
  while (kind <= ASSERT && strcmp(op->name, names[kind])) kind++;
  if (kind > ASSERT) return 0;
  int last = op->operand_count - 1;
  *in = (instruction){kind, node->operands[0], node->operands[last], -1, op->operands[0]->bytes};
  if (kind == ASSERT) return 1;
  in->result = node->results[0];
  return op->results[0]->dtype == LOCKSTEP_FLOAT32 && op->results[0]->bytes == in->bytes && op->operands[last]->bytes == in->bytes;
}

static void *compile(void *device, const lockstep_graph *graph, lockstep_status *status) {
  (void)device;
  program *p = allocate(sizeof *p + graph->node_count * sizeof(instruction) + graph->output_count * sizeof(int32_t), status);
  if (!p) return NULL;
  p->value_count = graph->input_count;
  p->instruction_count = graph->node_count;
  p->outputs = (int32_t *)(p->instructions + graph->node_count);
  for (int32_t i = 0; i < graph->output_count; i++) p->outputs[i] = graph->outputs[i];
  for (int32_t i = 0; i < graph->node_count; i++) {
    p->value_count += graph->nodes[i]->op->result_count;
    if (translate(graph->nodes[i], &p->instructions[i])) continue;
    status->code = LOCKSTEP_DECLINED;
    free(p);
    return NULL;
  }
  return p;
}

static void free_program(void *device, void *p) {
  (void)device;
  free(p);
}

/* Jobs. */

typedef struct job {
  struct job *next;
  int64_t id;
  program *program;
  int owns_program;
  buffer *values[];
} job;

static void free_job(job *j) {
  for (int32_t i = 0; i < j->program->value_count; i++) release(j->values[i]);
  if (j->owns_program) free(j->program);
  free(j);
}

static void compute(job *j, const instruction *in, lockstep_status *status) {
  if (in->kind == ASSERT) {
    if (!memchr(j->values[in->a]->data, 0, in->bytes)) return;
    status->code = LOCKSTEP_INVALID_ARGUMENT;
    strcpy(status->message, "an assertion failed");
    return;
  }
  if (!j->values[in->result]) j->values[in->result] = new_buffer(in->bytes, status);
  if (!j->values[in->result]) return;
  const float *a = (float *)j->values[in->a]->data, *b = (float *)j->values[in->b]->data;
  float *c = (float *)j->values[in->result]->data;
  for (uint64_t i = 0; i < in->bytes / sizeof *c; i++) c[i] = in->kind == ADD ? a[i] + b[i] : in->kind == MUL ? a[i] * b[i] : -a[i];
}

/* Queues. */

typedef struct {
  pthread_t thread;
  lockstep_failure failure; /* the thread's while there are jobs */

  pthread_mutex_t mutex; /* guards the rest */
  pthread_cond_t changed;
  job *first, *last; /* the first stays until it is done */
  int closing;
} queue;

static void perform(queue *q, job *j) {
  for (int32_t i = 0; i < j->program->instruction_count && !q->failure.status.code; i++) {
    q->failure.id = j->id;
    q->failure.node = i;
    compute(j, &j->program->instructions[i], &q->failure.status);
  }
}

static void *serve(void *opened) {
  queue *q = opened;
  pthread_mutex_lock(&q->mutex);
  while (!q->closing) {
    job *j = q->first;
    if (!j) {
      pthread_cond_wait(&q->changed, &q->mutex);
      continue;
    }
    pthread_mutex_unlock(&q->mutex);
    perform(q, j);
    pthread_mutex_lock(&q->mutex);
    q->first = j->next;
    free_job(j);
    pthread_cond_broadcast(&q->changed);
  }
  pthread_mutex_unlock(&q->mutex);
  return NULL;
}

static void *open_queue(void *device, lockstep_status *status) {
  (void)device;
  queue *q = allocate(sizeof *q, status);
  if (!q) return NULL;
  pthread_mutex_init(&q->mutex, NULL);
  pthread_cond_init(&q->changed, NULL);
  if (!pthread_create(&q->thread, NULL, serve, q)) return q;
  status->code = LOCKSTEP_RESOURCE_EXHAUSTED;
  strcpy(status->message, "cannot start a thread");
  free(q);
  return NULL;
}

static void wait_for(void *device, void *opened, lockstep_failure *failure) {
  (void)device;
  queue *q = opened;
  pthread_mutex_lock(&q->mutex);
  while (q->first) pthread_cond_wait(&q->changed, &q->mutex);
  if (q->failure.status.code) *failure = q->failure;
  q->failure.status.code = 0;
  pthread_mutex_unlock(&q->mutex);
}

static void close_queue(void *device, void *opened) {
  (void)device;
  queue *q = opened;
  pthread_mutex_lock(&q->mutex);
  q->closing = 1;
  pthread_cond_broadcast(&q->changed);
  pthread_mutex_unlock(&q->mutex);
  pthread_join(q->thread, NULL);
  pthread_cond_destroy(&q->changed);
  pthread_mutex_destroy(&q->mutex);
  free(q);
}

/* Makes the call's results, and leaves the work to its queue. Returns 0 if it fails. */
static int submit(program *p, int owns_program, const lockstep_op *call, lockstep_status *status) {
  for (int32_t i = 0; i < call->result_count; i++) {
    call->results[i]->buffer = new_buffer(call->results[i]->bytes, status);
    if (!call->results[i]->buffer) return 0;
  }
  job *j = allocate(sizeof *j + p->value_count * sizeof *j->values, status);
  if (!j) return 0;
  j->id = call->id;
  j->program = p;
  j->owns_program = owns_program;
  for (int32_t i = 0; i < call->operand_count; i++) j->values[i] = retain(call->operands[i]->buffer);
  for (int32_t i = 0; i < call->result_count; i++) j->values[p->outputs[i]] = retain(call->results[i]->buffer);
  queue *q = call->queue;
  pthread_mutex_lock(&q->mutex);
  *(q->first ? &q->last->next : &q->first) = j;
  q->last = j;
  pthread_cond_broadcast(&q->changed);
  pthread_mutex_unlock(&q->mutex);
  return 1;
}

static void run(void *device, void *p, const lockstep_op *call, lockstep_failure *failure) {
  (void)device;
  submit(p, 0, call, &failure->status);
}

static void execute(void *device, const lockstep_op *op, lockstep_status *status) {
  int has_queue = op->size >= offsetof(lockstep_op, id) + sizeof op->id; /* an older host passes none */
  if (!has_queue || op->operand_count > 2 || op->result_count > 1) {
    status->code = LOCKSTEP_DECLINED;
    return;
  }
  static const int32_t numbers[] = {0, 1, 2};
  const lockstep_node node = {op, numbers, numbers + op->operand_count}, *nodes = &node;
  const lockstep_graph graph = {sizeof graph, op->name, op->operands, &nodes, node.results, op->operand_count, 1, op->result_count};
  program *p = compile(device, &graph, status);
  if (p && !submit(p, 1, op, status)) free(p);
}

static void *open_device(int32_t index, lockstep_status *status) { return allocate(sizeof index, status); }

const lockstep_plugin *lockstep_plugin_init(uint32_t abi_version, lockstep_status *status) {
  (void)abi_version, (void)status; /* the host compares the versions */
  static const lockstep_plugin plugin = {
      .abi_version = LOCKSTEP_ABI_VERSION,
      .size = sizeof plugin,
      .type = "QUEUED",
      .device_count = 2,
      .open = open_device,
      .close = free,
      .upload = upload,
      .download = download,
      .free_buffer = free_buffer,
      .execute = execute,
      .compile = compile,
      .run = run,
      .free_program = free_program,
      .open_queue = open_queue,
      .wait = wait_for,
      .close_queue = close_queue,
  };
  return &plugin;
}
