// A stand-in for libcuda and cuBLAS, in one library, that checks its caller. It copies and multiplies, but runs no
// kernel. It is stricter than a GPU: work waits in its stream until someone waits for it, and nothing waits implicitly.
#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>

enum { MAX_DEVICES = 8, MAX_PARAMETERS = 512 };

struct CUctx_st {
  int references;
  CUresult sticky;
  size_t allocated;
};

// An allocation of a device or, if pinned, of the host. A device's addresses are not the host's.
typedef struct allocation {
  struct allocation *next;
  CUcontext context;
  unsigned long long address;
  size_t size;
  char *data;
  bool pinned;
  int uses; // by queued work
} allocation;

// One piece of queued work, at the start of a block from malloc.
typedef struct work {
  struct work *next;
  void (*run)(struct work *);
  allocation *uses[MAX_PARAMETERS];
  int count;
} work;

// What a module's one kernel takes.
struct CUfunc_st {
  CUcontext context;
  bool found;
  int architecture;
  bool ptx;
  int count;
  size_t offsets[MAX_PARAMETERS], sizes[MAX_PARAMETERS];
};

// What a test can set, by these names.
extern struct settings {
  long devices, version, architecture, memory;
  long delay; // microseconds that some calls take, so that goroutines change threads and overlap
  long fault; // the sticky error of the next kernel
} settings;

// What must be released in the end.
extern struct live {
  int pushes, streams, events, modules, allocations, pins, handles;
} live;

// One lock guards everything. ENTER holds it to the end of the function, and returns an error that a test has injected.
int lock(void);
void unlock(int *);
int injected(const char *function);
#define LOCK __attribute__((cleanup(unlock), unused)) int locked = lock()
#define ENTER                          \
  LOCK;                                \
  int injection = injected(__func__);  \
  if (injection) return injection

// REQUIRE records a broken rule. Its result is a failure to both libraries.
void violation(const char *function, const char *rule);
#define REQUIRE(rule)           \
  do {                          \
    if (!(rule)) {              \
      violation(__func__, #rule); \
      return 999;               \
    }                           \
  } while (0)

void delay(void);
CUcontext current(void);
bool is_current_stream(CUstream);
void enqueue(CUstream, work *);

// find returns the allocation that has all of a range, and that the current context can use.
allocation *find(unsigned long long address, size_t size, bool pinned);
char *data_at(allocation *, unsigned long long address);

// read_image describes the kernel of a cubin or of PTX. It returns false for anything else.
bool read_image(const void *image, struct CUfunc_st *);
