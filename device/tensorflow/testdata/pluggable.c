/* A pluggable device of TensorFlow's: two GPUs that are host memory, with a kernel for float32 Neg and no other.
 * libtensorflow does not ship stream_executor.h or kernels.h, so their binary interface is declared here, with the
 * functions of a struct as an array. */
#define _POSIX_C_SOURCE 200112L
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef void (*function)(void);
#define HEADER size_t size; void *extension

typedef struct { HEADER; void *data; uint64_t bytes, payload; } memory;
typedef struct { HEADER; int32_t ordinal; void *handle; const char *hardware, *vendor, *bus; } device;
typedef struct { HEADER; int32_t ordinal; device *out; } device_request;
typedef struct { HEADER; function at[34]; } functions;
typedef struct { HEADER; functions *out; } functions_request;
typedef struct { HEADER; const char *name, *type; unsigned char unified, bfc, grows; } platform;
typedef struct { HEADER; int32_t version[3]; platform *platform; functions *functions; function destroy, destroy_functions; } registration;

/* These ignore the arguments that they are called with. */
static void nothing(void) {}
static unsigned char no(void) { return 0; }
static int complete(void) { return 3; }

static void *allocate_on_host(void *, uint64_t bytes) {
  void *data;
  return posix_memalign(&data, 256, bytes) ? NULL : data;
}
static void free_on_host(void *, void *data) { free(data); }
static void allocate(void *, uint64_t bytes, int64_t, memory *m) { *m = (memory){sizeof *m, NULL, allocate_on_host(NULL, bytes), bytes, 0}; }
static void deallocate(void *, memory *m) { free(m->data); }
static unsigned char usage(void *, int64_t *left, int64_t *total) {
  *left = *total = 1 << 30;
  return 1;
}
static void create(void *, void **object, void *) { *object = malloc(1); }
static void copy_out(void *, void *, void *to, memory *from, uint64_t bytes, void *) { memcpy(to, from->data, bytes); }
static void copy_in(void *, void *, memory *to, void *from, uint64_t bytes, void *) { memcpy(to->data, from, bytes); }
static void copy(void *, void *, memory *to, memory *from, uint64_t bytes, void *) { memcpy(to->data, from->data, bytes); }

void *TF_NewStatus(void);
void TF_DeleteStatus(void *);

static unsigned char call_back(void *, void *, void (*callback)(void *, void *), void *argument) {
  void *status = TF_NewStatus();
  callback(argument, status);
  TF_DeleteStatus(status);
  return 1;
}

static void fill(functions *f, int count) {
  for (int i = 0; i < count; i++) f->at[i] = nothing;
}

static void create_executor(void *, functions_request *request, void *) {
  function *at = request->out->at;
  fill(request->out, 34);
  at[0] = (function)allocate, at[1] = (function)deallocate;
  at[2] = (function)allocate_on_host, at[3] = (function)free_on_host;
  at[6] = (function)no, at[7] = (function)usage;
  at[8] = at[12] = (function)create, at[9] = at[13] = (function)free_on_host; /* streams and events */
  at[14] = (function)complete;
  at[21] = (function)copy_out, at[22] = (function)copy_in, at[23] = (function)copy;
  at[33] = (function)call_back;
}

static void count_devices(void *, int *count, void *) { *count = 2; }
static void create_device(void *, device_request *request, void *) { request->out->ordinal = request->ordinal; }

void SE_InitPlugin(registration *r, void *) {
  r->platform->name = "PRETEND", r->platform->type = "GPU";
  r->destroy = r->destroy_functions = nothing;
  fill(r->functions, 9);
  r->functions->at[0] = (function)count_devices;
  r->functions->at[1] = (function)create_device;
  r->functions->at[5] = (function)create_executor;
}

void *TF_NewKernelBuilder(const char *op, const char *type, void *(*create)(void *), void (*compute)(void *, void *), void (*destroy)(void *));
void TF_KernelBuilder_TypeConstraint(void *builder, const char *attribute, int dtype, void *status);
void TF_RegisterKernelBuilder(const char *name, void *builder, void *status);
void TF_GetInput(void *context, int index, void **tensor, void *status);
void *TF_AllocateOutput(void *context, int index, int dtype, const int64_t *shape, int rank, size_t bytes, void *status);
int TF_NumDims(void *tensor);
int64_t TF_Dim(void *tensor, int axis);
size_t TF_TensorByteSize(void *tensor);
void *TF_TensorData(void *tensor);
void TF_DeleteTensor(void *tensor);

enum { FLOAT32 = 1 };

static void negate(void *, void *context) {
  void *status = TF_NewStatus(), *in;
  int64_t shape[256];
  TF_GetInput(context, 0, &in, status);
  for (int axis = 0; axis < TF_NumDims(in); axis++) shape[axis] = TF_Dim(in, axis);
  void *out = TF_AllocateOutput(context, 0, FLOAT32, shape, TF_NumDims(in), TF_TensorByteSize(in), status);
  float *from = TF_TensorData(in), *to = TF_TensorData(out);
  for (size_t i = 0; i < TF_TensorByteSize(in) / sizeof *to; i++) to[i] = -from[i];
  TF_DeleteTensor(in);
  TF_DeleteTensor(out);
  TF_DeleteStatus(status);
}

void TF_InitKernel(void) {
  void *status = TF_NewStatus(), *builder = TF_NewKernelBuilder("Neg", "GPU", NULL, negate, NULL);
  TF_KernelBuilder_TypeConstraint(builder, "T", FLOAT32, status);
  TF_RegisterKernelBuilder("PretendNeg", builder, status);
  TF_DeleteStatus(status);
}
