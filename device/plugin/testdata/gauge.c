/* The sample with queues, with counters and a check of its thread. The op Gauge fails with the counters as its message, and
 * after Hold a queue's thread stops at an assertion until the next wait. CHANGE alters its table. */
#include <pthread.h>
#include <string.h>

static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t opened_gate = PTHREAD_COND_INITIALIZER;
static int held;

/* The sample checks an assertion with memchr. */
static void *gated_memchr(const void *data, int byte, size_t bytes) {
  pthread_mutex_lock(&gate);
  while (held) pthread_cond_wait(&opened_gate, &gate);
  pthread_mutex_unlock(&gate);
  return memchr(data, byte, bytes);
}

#undef memchr
#define memchr gated_memchr
#define lockstep_plugin_init sample_init
#include "../sample/queued.c"
#undef lockstep_plugin_init

static int compiled, programs, runs, executed, queues;
static lockstep_plugin gauge;

static void hold(int value) {
  pthread_mutex_lock(&gate);
  held = value;
  pthread_cond_broadcast(&opened_gate);
  pthread_mutex_unlock(&gate);
}

static void count(void *device, int *counter, int change) {
  if (gauge.flags & LOCKSTEP_ONE_THREAD && !pthread_equal(*(pthread_t *)device, pthread_self())) abort();
  __sync_fetch_and_add(counter, change);
}

static void *gauge_open(int32_t index, lockstep_status *status) {
  (void)index;
  pthread_t *thread = allocate(sizeof *thread, status);
  *thread = pthread_self();
  return thread;
}

static void gauge_execute(void *device, const lockstep_op *op, lockstep_status *status) {
  if (!strcmp(op->name, "Hold")) {
    hold(1);
  } else if (!strcmp(op->name, "Gauge")) {
    status->code = LOCKSTEP_UNAVAILABLE;
    snprintf(status->message, sizeof status->message, "compiled=%d programs=%d runs=%d executed=%d queues=%d.", compiled, programs, runs, executed, queues);
  } else {
    execute(device, op, status);
    count(device, &executed, !status->code);
  }
}

static void *gauge_compile(void *device, const lockstep_graph *graph, lockstep_status *status) {
  void *p = compile(device, graph, status);
  count(device, &compiled, 1);
  count(device, &programs, p != NULL);
  return p;
}

static void gauge_run(void *device, void *p, const lockstep_op *call, lockstep_failure *failure) {
  count(device, &runs, 1);
  run(device, p, call, failure);
}

/* For a plug-in with graphs and no queues. */
static void run_now(void *device, void *p, const lockstep_op *call, lockstep_failure *failure) {
  lockstep_op queued = *call;
  if (call->queue) abort();
  queued.queue = open_queue(device, &failure->status);
  gauge_run(device, p, &queued, failure);
  wait_for(device, queued.queue, failure);
  close_queue(device, queued.queue);
}

static void gauge_free_program(void *device, void *p) {
  count(device, &programs, -1);
  free_program(device, p);
}

static void *gauge_open_queue(void *device, lockstep_status *status) {
  count(device, &queues, 1);
  return open_queue(device, status);
}

static void gauge_wait(void *device, void *q, lockstep_failure *failure) {
  hold(0);
  count(device, &queues, 0);
  wait_for(device, q, failure);
}

static void gauge_close_queue(void *device, void *q) {
  if (((queue *)q)->first) abort();
  count(device, &queues, -1);
  close_queue(device, q);
}

const lockstep_plugin *lockstep_plugin_init(uint32_t abi_version, lockstep_status *status) {
  gauge = *sample_init(abi_version, status);
  gauge.open = gauge_open, gauge.execute = gauge_execute;
  gauge.compile = gauge_compile, gauge.run = gauge_run, gauge.free_program = gauge_free_program;
  gauge.open_queue = gauge_open_queue, gauge.wait = gauge_wait, gauge.close_queue = gauge_close_queue;
  (void)run_now;
  CHANGE;
  return &gauge;
}
