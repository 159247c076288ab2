/* The sample with counters, a check of its thread, and ops that show what the host passed. CHANGE alters its table. */
#include <pthread.h>
#include <stddef.h>

#define lockstep_plugin_init sample_init
#include "../sample/sample.c"
#undef lockstep_plugin_init

static int inits, buffers, devices;
static lockstep_plugin probe;

static void *probe_open(int32_t index, lockstep_status *status) {
  if (index == 2) {
    status->code = LOCKSTEP_UNAVAILABLE;
    strcpy(status->message, "it is unplugged");
    return NULL;
  }
  pthread_t *thread = malloc(sizeof *thread);
  *thread = pthread_self();
  __sync_fetch_and_add(&devices, 1);
  return thread;
}

static void check_thread(void *device) {
  if (probe.flags & LOCKSTEP_ONE_THREAD && !pthread_equal(*(pthread_t *)device, pthread_self())) abort();
}

static void probe_close(void *device) {
  check_thread(device);
  __sync_fetch_and_add(&devices, -1);
  free(device);
}

static void probe_upload(void *device, lockstep_value *value, const void *data, lockstep_status *status) {
  check_thread(device);
  __sync_fetch_and_add(&buffers, 1);
  upload(device, value, data, status);
}

static void probe_free(void *device, void *buffer) {
  check_thread(device);
  __sync_fetch_and_add(&buffers, -1);
  free(buffer);
}

/* Probe makes its result and then fails, with its attributes in order of name and the counters as the message. */
static void probe_execute(void *device, const lockstep_op *op, lockstep_status *status) {
  check_thread(device);
  if (strcmp(op->name, "Probe")) {
    status->code = LOCKSTEP_DECLINED;
    return;
  }
  const lockstep_attr *const *a = op->attrs;
  status->code = LOCKSTEP_RESOURCE_EXHAUSTED;
  snprintf(status->message, sizeof status->message, "inits=%d devices=%d buffers=%d sized=%d replica=%d/%d %s=%d,%d,%g,%s,%d:%d,%d",
           inits, devices, buffers, op->size == sizeof *op, op->replica, op->replicas, a[0]->name, (int)a[0]->integer, (int)a[1]->integer,
           a[2]->number, (const char *)a[3]->data, (int)a[4]->length, (int)((const int64_t *)a[4]->data)[1],
           a[5]->kind == LOCKSTEP_ATTR_DTYPE && a[5]->integer == LOCKSTEP_BFLOAT16);
  probe_upload(device, op->results[0], &inits, status);
}

const lockstep_plugin *lockstep_plugin_init(uint32_t abi_version, lockstep_status *status) {
  inits++;
  probe = *sample_init(abi_version, status);
  probe.open = probe_open, probe.close = probe_close, probe.upload = probe_upload, probe.free_buffer = probe_free;
  probe.execute = probe_execute;
  CHANGE;
  return &probe;
}
