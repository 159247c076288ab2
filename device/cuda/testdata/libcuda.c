// The stand-in's libcuda. cuda.h gives each function its versioned symbol, and checks its signature.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

struct CUstream_st {
  CUcontext context;
  work *first, *last;
  long queued, finished;
};

struct CUevent_st {
  CUcontext context;
  CUstream stream;
  long place;
};

struct CUmod_st {
  struct CUfunc_st kernel;
};

struct CUctx_st contexts[MAX_DEVICES];
static bool initialized;
static allocation *allocations;
static __thread CUcontext stack[8];
static __thread int depth;

CUcontext current(void) { return depth ? stack[depth - 1] : NULL; }

bool is_current_stream(CUstream s) { return s && s->context == current(); }

// IN_CONTEXT begins a call that needs a context. One that releases something does so even after a sticky error, and
// returns the error then, so that leaks can be counted in either case.
#define RELEASING \
  ENTER;          \
  REQUIRE(current() && current()->references > 0)
#define IN_CONTEXT \
  RELEASING;       \
  if (current()->sticky) return current()->sticky
#define WITH_DEVICE(device) \
  ENTER;                    \
  REQUIRE(initialized && device >= 0 && device < settings.devices)

// Errors

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(error) \
  case error:       \
    *name = #error; \
    return CUDA_SUCCESS
  switch (error) {
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_INVALID_IMAGE);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    NAME(CUDA_ERROR_UNKNOWN);
    default:
      *name = NULL;
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  CUresult result = cuGetErrorName(error, text);
  if (result == CUDA_SUCCESS) *text = "the stand-in's description";
  return result;
}

// Devices

CUresult cuDriverGetVersion(int *version) {
  ENTER;
  *version = settings.version;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  ENTER;
  REQUIRE(flags == 0);
  signal(SIGUSR1, SIG_IGN); // as a library with handlers of its own would
  initialized = settings.devices > 0;
  return initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

// standin_has_signal reports whether what cuInit did to the handlers still stands.
int standin_has_signal(void) {
  struct sigaction action;
  sigaction(SIGUSR1, NULL, &action);
  return action.sa_handler == SIG_IGN;
}

CUresult cuDeviceGetCount(int *count) {
  WITH_DEVICE(0);
  *count = settings.devices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  WITH_DEVICE(index);
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  WITH_DEVICE(device);
  snprintf(name, length, "Stand-in %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  WITH_DEVICE(device);
  *bytes = settings.memory;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  WITH_DEVICE(device);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
    *value = settings.architecture / 10;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) {
    *value = settings.architecture % 10;
  } else {
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    *value = 100 + device;
  }
  return CUDA_SUCCESS;
}

// Contexts

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  WITH_DEVICE(device);
  contexts[device].references++;
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  WITH_DEVICE(device);
  REQUIRE(contexts[device].references > 0);
  contexts[device].references--;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  delay();
  ENTER;
  REQUIRE(context && context->references > 0);
  REQUIRE(depth < 8);
  stack[depth++] = context;
  live.pushes++;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  ENTER;
  REQUIRE(depth > 0);
  *context = stack[--depth];
  live.pushes--;
  return CUDA_SUCCESS;
}

// Memory

allocation *find(unsigned long long address, size_t size, bool pinned) {
  for (allocation *a = allocations; a; a = a->next) {
    bool inside = address >= a->address && size <= a->size && address - a->address <= a->size - size;
    if (inside && a->pinned == pinned && (pinned || a->context == current())) return a;
  }
  return NULL;
}

char *data_at(allocation *a, unsigned long long address) { return a->data + (address - a->address); }

static allocation *allocate(size_t size, bool pinned) {
  static unsigned long long next = 1ULL << 60;
  char *data = calloc(size, 1);
  if (!data) return NULL;
  allocation *a = malloc(sizeof *a);
  *a = (allocation){allocations, current(), pinned ? (uintptr_t)data : next, size, data, pinned, 0};
  next += (size + 511) / 256 * 256;
  allocations = a;
  return a;
}

static void release(allocation *a) {
  allocation **link = &allocations;
  while (*link != a) link = &(*link)->next;
  *link = a->next;
  free(a->data);
  free(a);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  IN_CONTEXT;
  REQUIRE(size > 0);
  if (current()->allocated + size > (size_t)settings.memory) return CUDA_ERROR_OUT_OF_MEMORY;
  allocation *a = allocate(size, false);
  if (!a) return CUDA_ERROR_OUT_OF_MEMORY;
  current()->allocated += size;
  live.allocations++;
  *address = a->address;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  RELEASING;
  allocation *a = find(address, 1, false);
  REQUIRE(a && a->address == address);
  REQUIRE(a->uses == 0);
  current()->allocated -= a->size;
  live.allocations--;
  release(a);
  return current()->sticky;
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(size > 0);
  REQUIRE(flags == CU_MEMHOSTALLOC_PORTABLE);
  allocation *a = allocate(size, true);
  if (!a) return CUDA_ERROR_OUT_OF_MEMORY;
  live.pins++;
  *address = a->data;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
  RELEASING;
  allocation *a = find((uintptr_t)address, 1, true);
  REQUIRE(a && a->data == address);
  REQUIRE(a->uses == 0 || current()->sticky);
  live.pins--;
  if (a->uses == 0) release(a);
  return current()->sticky;
}

// Streams

void enqueue(CUstream s, work *w) {
  for (int i = 0; i < w->count; i++) w->uses[i]->uses++;
  if (s->first) s->last->next = w;
  else s->first = w;
  s->last = w;
  s->queued++;
}

// finish does a stream's work up to a place. After a sticky error it drops the work.
static CUresult finish(CUstream s, long place) {
  for (; s->finished < place; s->finished++) {
    work *w = s->first;
    s->first = w->next;
    if (!s->context->sticky) w->run(w);
    for (int i = 0; i < w->count; i++) w->uses[i]->uses--;
    free(w);
  }
  return s->context->sticky;
}

CUresult cuStreamCreate(CUstream *s, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  *s = calloc(1, sizeof **s);
  (*s)->context = current();
  live.streams++;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream s) {
  IN_CONTEXT;
  REQUIRE(is_current_stream(s));
  return s->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream s) {
  RELEASING;
  REQUIRE(is_current_stream(s));
  return finish(s, s->queued);
}

// Streams, events and modules are never freed, so that a use after their end is seen.
CUresult cuStreamDestroy(CUstream s) {
  RELEASING;
  REQUIRE(is_current_stream(s));
  REQUIRE(!s->first);
  s->context = NULL;
  live.streams--;
  return current()->sticky;
}

// Copies

typedef struct {
  work work;
  void *to;
  const void *from;
  size_t size;
} copy;

static void run_copy(work *w) {
  copy *c = (copy *)w;
  memcpy(c->to, c->from, c->size);
}

static CUresult enqueue_copy(CUstream s, CUdeviceptr address, void *host, size_t size, bool to_host) {
  allocation *on_device = find(address, size, false), *pinned = find((uintptr_t)host, size, true);
  REQUIRE(is_current_stream(s));
  REQUIRE(size > 0);
  REQUIRE(on_device);
  REQUIRE(pinned);
  void *data = data_at(on_device, address);
  copy *c = malloc(sizeof *c);
  *c = (copy){{NULL, run_copy, {on_device, pinned}, 2}, to_host ? host : data, to_host ? data : host, size};
  enqueue(s, &c->work);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream s) {
  IN_CONTEXT;
  return enqueue_copy(s, to, (void *)from, size, false);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream s) {
  IN_CONTEXT;
  return enqueue_copy(s, from, to, size, true);
}

// Events

CUresult cuEventCreate(CUevent *e, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == (CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC));
  *e = calloc(1, sizeof **e);
  (*e)->context = current();
  live.events++;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent e, CUstream s) {
  IN_CONTEXT;
  REQUIRE(e->context == current() && is_current_stream(s));
  e->stream = s;
  e->place = s->queued;
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent e) {
  RELEASING;
  REQUIRE(e->context == current() && is_current_stream(e->stream));
  return finish(e->stream, e->place);
}

CUresult cuEventDestroy(CUevent e) {
  RELEASING;
  REQUIRE(e->context == current());
  e->context = NULL;
  live.events--;
  return current()->sticky;
}

// Kernels

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  IN_CONTEXT;
  struct CUfunc_st kernel = {.context = current()};
  if (!read_image(image, &kernel)) return CUDA_ERROR_INVALID_IMAGE;
  REQUIRE(kernel.ptx ? kernel.architecture <= settings.architecture : kernel.architecture == settings.architecture);
  *module = malloc(sizeof **module);
  (*module)->kernel = kernel;
  live.modules++;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) {
  IN_CONTEXT;
  REQUIRE(module->kernel.context == current());
  if (!module->kernel.found || strcmp(name, "run") != 0) return CUDA_ERROR_NOT_FOUND;
  *f = &module->kernel;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  RELEASING;
  REQUIRE(module->kernel.context == current());
  module->kernel.context = NULL;
  live.modules--;
  return current()->sticky;
}

static struct launch {
  size_t groups, threads, size;
  char *parameters;
} *launches;
static size_t launch_count;

// standin_launch returns a launch by its number, or NULL.
struct launch *standin_launch(size_t i) {
  LOCK;
  return i < launch_count ? &launches[i] : NULL;
}

static void run_kernel(work *w) {
  (void)w;
  current()->sticky = settings.fault;
  settings.fault = 0;
}

CUresult cuLaunchKernel(CUfunction f, unsigned groups, unsigned groups_y, unsigned groups_z, unsigned threads, unsigned threads_y,
                        unsigned threads_z, unsigned shared, CUstream s, void **separate, void **extra) {
  delay();
  IN_CONTEXT;
  REQUIRE(f->context == current() && is_current_stream(s));
  REQUIRE(groups > 0 && groups <= INT32_MAX && groups_y == 1 && groups_z == 1);
  REQUIRE(threads > 0 && threads <= 1024 && threads_y == 1 && threads_z == 1);
  REQUIRE(shared == 0 && !separate && extra);
  REQUIRE(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == CU_LAUNCH_PARAM_END);
  const char *parameters = extra[1];
  size_t size = *(size_t *)extra[3];
  int arrays = f->count - 1;
  REQUIRE(arrays >= 0 && f->offsets[arrays] == 8u * arrays);
  REQUIRE(size == f->offsets[arrays] + f->sizes[arrays]);
  work w = {.run = run_kernel, .count = arrays};
  for (int i = 0; i < arrays; i++) {
    CUdeviceptr array;
    REQUIRE(f->sizes[i] == sizeof array);
    memcpy(&array, parameters + f->offsets[i], sizeof array);
    REQUIRE(find(array, 1, false));
    w.uses[i] = find(array, 1, false);
  }
  enqueue(s, memcpy(malloc(sizeof w), &w, sizeof w));
  launches = realloc(launches, (launch_count + 1) * sizeof *launches);
  launches[launch_count++] = (struct launch){groups, threads, size, memcpy(malloc(size), parameters, size)};
  return CUDA_SUCCESS;
}
