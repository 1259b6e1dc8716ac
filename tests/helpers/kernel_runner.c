/* Calls one kernel where TVM's runtime is not to be had: `runner LIBRARY KERNEL < arrays > result`.
   Each array is its dtype, rank, shape and size in bytes, and then its data. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

enum { THREADS = 3 };
typedef struct { void *barrier; int32_t tasks; } Group;

static int launch(int (*task)(int, Group *, void *), void *closure, int wanted) {
  Group group = {NULL, THREADS};
  for (int id = 0; id < THREADS; id++) if (task(id, &group, closure)) return -1;
  return 0;
}
static void *allocate(int device, int id, uint64_t size, int code, int bits) {
  return aligned_alloc(64, (size + 64) / 64 * 64);
}
static int release(int device, int id, void *memory) { free(memory); return 0; }
static int initialize(void **handle, int (*make)(void **)) { *handle = &launch; return 0; }
static int count_threads(void *function, TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = THREADS};
  return 0;
}

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_LAZY);
  if (!library) return fputs(dlerror(), stderr), 1;
  struct { const char *name; void *function; } runtime[] = {
      {"__TVMBackendParallelLaunch", launch}, {"__TVMBackendAllocWorkspace", allocate},
      {"__TVMBackendFreeWorkspace", release}, {"__TVMFFIHandleInitOnce", initialize},
      {"__TVMFFIFunctionCall", count_threads}};
  for (int i = 0; i < sizeof runtime / sizeof *runtime; i++) {
    void **slot = dlsym(library, runtime[i].name);
    if (slot) *slot = runtime[i].function;
  }
  static DLTensor tensors[64];
  static TVMFFIAny arguments[64], result;
  int count = 0;
  int64_t size = 0;
  for (DLTensor *t = tensors; fread(&t->dtype, 4, 1, stdin); t++) {
    fread(&t->ndim, 4, 1, stdin);
    fread(t->shape = malloc(8 * t->ndim), 8, t->ndim, stdin);
    fread(&size, 8, 1, stdin);
    fread(t->data = allocate(0, 0, size, 0, 0), 1, size, stdin);
    t->device.device_type = kDLCPU;
    arguments[count++] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = t};
  }
  if (((TVMFFISafeCallType)dlsym(library, argv[2]))(NULL, arguments, count, &result)) return 1;
  fwrite(tensors[count - 1].data, 1, size, stdout);
}
