// What a test tells the stand-in, and what it asks.
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

struct settings settings = {.devices = 2, .version = CUDA_VERSION, .architecture = 90, .memory = 1L << 30};
struct live live;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char violations[4096], failing[64];
static int failure;

int lock(void) { return pthread_mutex_lock(&mutex); }

void unlock(int *unused) {
  (void)unused;
  pthread_mutex_unlock(&mutex);
}

void delay(void) {
  if (settings.delay) usleep(settings.delay);
}

void violation(const char *function, const char *rule) {
  size_t length = strlen(violations);
  snprintf(violations + length, sizeof violations - length, "%s requires %s\n", function, rule);
}

int injected(const char *function) {
  if (strcmp(function, failing) != 0) return 0;
  failing[0] = 0;
  return failure;
}

// standin_fail fails the next call of the function with that symbol.
void standin_fail(const char *function, int result) {
  LOCK;
  snprintf(failing, sizeof failing, "%s", function);
  failure = result;
}

void standin_set(const char *name, long value) {
  LOCK;
  if (!strcmp(name, "devices")) settings.devices = value;
  else if (!strcmp(name, "version")) settings.version = value;
  else if (!strcmp(name, "architecture")) settings.architecture = value;
  else if (!strcmp(name, "memory")) settings.memory = value;
  else if (!strcmp(name, "delay")) settings.delay = value;
  else if (!strcmp(name, "fault")) settings.fault = value;
  else violation(__func__, "the name of a setting");
}

// standin_violations returns the rules that were broken since its last call, one a line.
const char *standin_violations(void) {
  LOCK;
  static char text[sizeof violations];
  strcpy(text, violations);
  violations[0] = 0;
  return text;
}

extern struct CUctx_st contexts[MAX_DEVICES];

// standin_leaks returns what has not been released, one kind a line.
const char *standin_leaks(void) {
  LOCK;
  static char text[512];
  int references = 0;
  for (int i = 0; i < MAX_DEVICES; i++) references += contexts[i].references;
  struct {
    const char *name;
    int count;
  } kinds[] = {
      {"references", references}, {"pushes", live.pushes},           {"streams", live.streams}, {"events", live.events},
      {"modules", live.modules},  {"allocations", live.allocations}, {"pins", live.pins},       {"handles", live.handles},
  };
  int length = 0;
  text[0] = 0;
  for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
    if (kinds[i].count) length += snprintf(text + length, sizeof text - length, "%s: %d\n", kinds[i].name, kinds[i].count);
  }
  return text;
}
