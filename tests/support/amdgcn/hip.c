// A libamdhip64.so with as much as Triton's driver and launchers ask for. hip.py does the work.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>

#define HIP_7_0 70000000
#define MAX_THREADS 1024

// hip.py fills this in, and declares the same fields.
struct {
  char arch[32];
  int wave_size, compute_units, lds_bytes;
  char error[1024];
  hipError_t (*load)(hipModule_t *module, const void *image);
  hipError_t (*launch)(hipFunction_t function, const unsigned *sizes, hipStream_t stream,
                       void **arguments);
} standin;

static const char *error_string(hipError_t error) { return standin.error; }

static hipError_t succeed(void) { return hipSuccess; }

static hipError_t device_properties(hipDeviceProp_t *properties, int device) {
  *properties = (hipDeviceProp_t){
      .warpSize = standin.wave_size,
      .multiProcessorCount = standin.compute_units,
      .sharedMemPerBlock = standin.lds_bytes,
  };
  strcpy(properties->gcnArchName, standin.arch);
  return hipSuccess;
}

static hipError_t load_module(hipModule_t *module, const void *image, unsigned option_count,
                              hipJitOption *options, void **values) {
  return standin.load(module, image);
}

// A module of Triton's has one function.
static hipError_t get_function(hipFunction_t *function, hipModule_t module, const char *name) {
  *function = (hipFunction_t)module;
  return hipSuccess;
}

static hipError_t function_attribute(int *value, hipFunction_attribute attribute,
                                     hipFunction_t function) {
  *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
  return hipSuccess;
}

// Triton asks only for the device's address, which is the host's.
static hipError_t pointer_attribute(void **value, hipPointer_attribute attribute, void *pointer) {
  *value = pointer;
  return hipSuccess;
}

static hipError_t launch(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                         hipStream_t stream, void **arguments, void **extra) {
  unsigned sizes[] = {grid_x, grid_y, grid_z, block_x * block_y * block_z, lds_bytes};
  return standin.launch(function, sizes, stream, arguments);
}

static hipError_t unsupported(void) {
  strcpy(standin.error, "the stand-in has no cooperative launch");
  return hipErrorNotSupported;
}

static const struct {
  const char *name;
  void *function;
} SYMBOLS[] = {
    {"hipGetErrorString", error_string},
    {"hipGetLastError", succeed},
    {"hipGetDeviceProperties", device_properties},
    {"hipModuleLoadDataEx", load_module},
    {"hipModuleUnload", succeed},
    {"hipModuleGetFunction", get_function},
    {"hipFuncGetAttribute", function_attribute},
    {"hipPointerGetAttribute", pointer_attribute},
    {"hipModuleLaunchKernel", launch},
    {"hipModuleLaunchCooperativeKernel", unsupported},
};

hipError_t hipDriverGetVersion(int *version) {
  *version = HIP_7_0;
  return hipSuccess;
}

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  *function = NULL;
  for (size_t i = 0; i < sizeof SYMBOLS / sizeof *SYMBOLS; i++)
    if (!strcmp(name, SYMBOLS[i].name))
      *function = SYMBOLS[i].function;
  return *function ? hipSuccess : hipErrorNotFound;
}
