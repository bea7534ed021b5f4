/* Stands in for both libcuda.so.1 and libnvidia-ml.so.1. It is compiled against NVIDIA's cuda.h,
 * which checks the driver's signatures and constants, and it cannot create a context.
 * The file that STANDIN_CARDS names has a line for each card, in PCI order. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* kind: g for a GPU, m for a GPU with one MIG instance, x for one that may not be opened */
typedef struct { char kind, name[64]; int major, minor, sms, cores, busy, is_instance; } Card;
static Card cards[8], instances[8];
static int count, order[8], visible;

static void load(void) {
    FILE *file = fopen(getenv("STANDIN_CARDS"), "r");
    for (count = 0; count < 8; count++) {
        Card *c = &cards[count];
        if (fscanf(file, " %c %d %d %d %d %d %63[^\n]", &c->kind, &c->major, &c->minor, &c->sms,
                   &c->cores, &c->busy, c->name) != 7) break;
        instances[count] = *c;
        instances[count].is_instance = 1;
    }
    fclose(file);
}

static int status(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static int position(Card *c) { return c - (c->is_instance ? instances : cards); }

/* Every byte of a UUID is the same: 0xa0 plus the position, or 0xb0 plus it for an instance. */
static int uuid_byte(Card *c) { return (c->is_instance ? 0xb0 : 0xa0) + position(c); }

static char *uuid_text(Card *c, char *text) {
    char *end = text + sprintf(text, c->is_instance ? "MIG-" : "GPU-");
    for (int at = 0; at < 16; at++)
        end += sprintf(end, at == 4 || at == 6 || at == 8 || at == 10 ? "-%02x" : "%02x",
                       uuid_byte(c));
    return text;
}

static Card *usable(int at) { return cards[at].kind == 'm' ? &instances[at] : &cards[at]; }

/* The CUDA driver */

static int fastest_first(const void *a, const void *b) {
    return cards[*(int *)b].sms - cards[*(int *)a].sms;
}

CUresult cuInit(unsigned flags) {
    int all[8], known = 0;
    char text[64], *mask = getenv("CUDA_VISIBLE_DEVICES"), *by = getenv("CUDA_DEVICE_ORDER");
    if (status("STANDIN_CUDA_STATUS") < 0) pause();
    if (status("STANDIN_CUDA_STATUS")) return status("STANDIN_CUDA_STATUS");
    load();
    for (int at = 0; at < count; at++)
        if (cards[at].kind != 'x') all[known++] = at;
    if (!by || strcmp(by, "PCI_BUS_ID")) qsort(all, known, sizeof(int), fastest_first);
    for (visible = 0; !mask && visible < known; visible++) order[visible] = all[visible];
    for (char *entry = mask ? strtok(strdup(mask), ",") : 0; entry; entry = strtok(0, ","))
        for (int at = 0; at < known; at++)
            if (entry[0] == '0' + at || !strcmp(entry, uuid_text(usable(all[at]), text)))
                order[visible++] = all[at];
    return visible ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *out) { *out = visible; return 0; }
CUresult cuDeviceGet(CUdevice *out, int ordinal) { *out = order[ordinal]; return 0; }

CUresult cuDeviceGetName(char *out, int size, CUdevice at) {
    snprintf(out, size, "%s%s", cards[at].name, cards[at].kind == 'm' ? " MIG 1g.10gb" : "");
    return 0;
}

CUresult cuDeviceGetUuid_v2(CUuuid *out, CUdevice at) {
    memset(out->bytes, uuid_byte(usable(at)), 16);
    return 0;
}

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice at) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *out = cards[at].sms; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *out = cards[at].major; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *out = cards[at].minor; return 0;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

/* NVML */

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef struct { unsigned pid; unsigned long long bytes; unsigned instance[2]; } Process;

int nvmlInitWithFlags(unsigned flags) { load(); return status("STANDIN_NVML_STATUS"); }
const char *nvmlErrorString(int code) { return "an error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return 0; }
int nvmlDeviceGetName(Card *c, char *out, unsigned size) { strcpy(out, c->name); return 0; }
int nvmlDeviceGetUUID(Card *c, char *out, unsigned size) { uuid_text(c, out); return 0; }
int nvmlDeviceGetNumGpuCores(Card *c, unsigned *out) { *out = c->cores; return 0; }
int nvmlDeviceGetMaxMigDeviceCount(Card *c, unsigned *out) { *out = 7; return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned at, Card **out) {
    *out = &cards[at];
    return cards[at].kind == 'x' ? NO_PERMISSION : 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Card **out) {
    char text[64];
    for (int at = 0; at < count; at++) {
        if (cards[at].kind == 'x') return NO_PERMISSION;
        if (!strcmp(uuid, uuid_text(*out = usable(at), text))) return 0;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetCudaComputeCapability(Card *c, int *major, int *minor) {
    *major = c->major, *minor = c->minor;
    return 0;
}

int nvmlDeviceGetMigMode(Card *c, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return c->kind == 'm' ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Card *c, unsigned slot, Card **out) {
    *out = &instances[position(c)];
    return slot == 2 ? 0 : NOT_FOUND;
}

int nvmlDeviceGetAttributes_v2(Card *c, unsigned *out) {
    out[0] = c->sms;
    return c->is_instance ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetUtilizationRates(Card *c, unsigned *out) {
    out[0] = c->busy;
    return c->is_instance ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetMemoryInfo(Card *c, unsigned long long *out) {
    out[0] = 80ULL << 30, out[2] = c->busy ? 5ULL << 30 : 0, out[1] = out[0] - out[2];
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card *c, unsigned *size, Process *out) {
    *size = c->busy ? 2 : 0;
    if (!c->busy || !out) return c->busy ? INSUFFICIENT_SIZE : 0;
    out[0] = (Process){4242, 5ULL << 30}, out[1] = (Process){77, -1ULL};
    return 0;
}
