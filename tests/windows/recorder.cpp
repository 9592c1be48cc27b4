// Stands in for the CUDA runtime, on Linux and on Windows. It runs nothing, and adds a line for each launch to the file
// `launches` in the current folder: the kernel's name, blocks, threads, shared bytes, stream and parameter bytes.
#include <stddef.h>
#include <stdio.h>

struct Extent {
  unsigned x, y, z;
};

static struct {
  const void* function;
  const char* name;
} kernels[4096];
static int count;

extern "C" {

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 0; }
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  kernels[count++] = {function, name};
}

// The parameter's size is not known here. It lies on the stack, and the test keeps as much as the kernel declares.
int cudaLaunchKernel(const void* function, Extent grid, Extent block, void** arguments, size_t shared, void* stream) {
  int index = 0;
  while (index < count && kernels[index].function != function) ++index;
  if (index == count) return 1;
  FILE* const file = fopen("launches", "a");
  fprintf(file, "%s %u %u %zu %zu ", kernels[index].name, grid.x, block.x, shared, reinterpret_cast<size_t>(stream));
  for (int at = 0; at < 4096; ++at) fprintf(file, "%02x", static_cast<unsigned char*>(arguments[0])[at]);
  fputs("\n", file);
  return fclose(file);
}

int cudaDeviceGetAttribute(int* multiprocessors) { return *multiprocessors = 132, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 2, 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaSetDevice() { return 0; }
int cudaGetLastError() { return 0; }
const char* cudaGetErrorString() { return "the kernel was never registered"; }

// No launch calls these, but the module links them.
int __cudaPopCallConfiguration() { return 1; }
int cudaDriverGetVersion() { return 1; }
int cudaFuncGetAttributes() { return 1; }
}
