/* A plug-in with two devices in host memory. It computes a few float32 ops, and declines the rest.
 *
 *     cc -O2 -shared -fPIC -I.. -o sample.so sample.c
 *     lockstep devices --plugin sample.so
 */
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

/* A real device would hold its driver's context. */
static void *open_device(int32_t index, lockstep_status *status) { return allocate(sizeof index, status); }

static void upload(void *device, lockstep_value *value, const void *data, lockstep_status *status) {
  (void)device;
  value->buffer = allocate(value->bytes, status);
  if (value->buffer && value->bytes) memcpy(value->buffer, data, value->bytes);
}

static void download(void *device, const lockstep_value *value, void *data, lockstep_status *status) {
  (void)device, (void)status;
  if (value->bytes) memcpy(data, value->buffer, value->bytes);
}

static void free_buffer(void *device, void *buffer) {
  (void)device;
  free(buffer);
}

static int64_t integer_attr(const lockstep_op *op, const char *name) {
  for (int32_t i = 0; i < op->attr_count; i++)
    if (!strcmp(op->attrs[i]->name, name)) return op->attrs[i]->integer;
  return 0;
}

static void multiply_matrices(const lockstep_op *op, const float *a, const float *b, float *c) {
  int swap_a = integer_attr(op, "transpose_a") != 0, swap_b = integer_attr(op, "transpose_b") != 0;
  int64_t rows = op->results[0]->shape[0], columns = op->results[0]->shape[1], depth = op->operands[0]->shape[!swap_a];
  for (int64_t i = 0; i < rows; i++)
    for (int64_t k = 0; k < depth; k++)
      for (int64_t j = 0; j < columns; j++)
        c[i * columns + j] += a[swap_a ? k * rows + i : i * depth + k] * b[swap_b ? j * depth + k : k * columns + j];
}

static void execute(void *device, const lockstep_op *op, lockstep_status *status) {
  (void)device;
  int add = !strcmp(op->name, "Add"), mul = !strcmp(op->name, "Mul"), product = !strcmp(op->name, "MatMul");
  if (!(add || mul || product) || op->results[0]->dtype != LOCKSTEP_FLOAT32) {
    status->code = LOCKSTEP_DECLINED;
    return;
  }
  const lockstep_value *left = op->operands[0], *right = op->operands[1];
  lockstep_value *result = op->results[0];
  if (product ? result->rank != 2 : left->bytes != result->bytes || right->bytes != result->bytes) {
    status->code = LOCKSTEP_DECLINED; /* it does not broadcast */
    return;
  }
  const float *a = left->buffer, *b = right->buffer;
  float *c = result->buffer = allocate(result->bytes, status);
  if (c && product) multiply_matrices(op, a, b, c);
  for (uint64_t i = 0; c && !product && i < result->bytes / sizeof *c; i++) c[i] = add ? a[i] + b[i] : a[i] * b[i];
}

const lockstep_plugin *lockstep_plugin_init(uint32_t abi_version, lockstep_status *status) {
  (void)abi_version, (void)status; /* the host compares the versions */
  static const lockstep_plugin plugin = {
      .abi_version = LOCKSTEP_ABI_VERSION,
      .size = sizeof plugin,
      .type = "SAMPLE",
      .device_count = 2,
      .open = open_device,
      .close = free,
      .upload = upload,
      .download = download,
      .free_buffer = free_buffer,
      .execute = execute,
  };
  return &plugin;
}
