/* A libnvidia-ml.so.1 that reports the GPUs of FAKE_GPUS. See fake_nvml.py for the format. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, GPU_IS_LOST = 15 };
typedef struct { char uuid[96], model[32], trait[32]; unsigned bus, slot; unsigned long long free; } Gpu;
typedef struct { char legacy[16]; unsigned domain, bus, device; } Pci;
typedef struct { unsigned long long total, free, used; } Memory;

static Gpu cards[32], parts[32];
static unsigned card_count, part_count;

static int is(Gpu *gpu, const char *trait) { return !strcmp(gpu->trait, trait); }

int nvmlInitWithFlags(unsigned flags) {
  const char *fault = getenv("FAKE_NVML_INIT"), *text = getenv("FAKE_GPUS");
  if (fault && !strcmp(fault, "hang")) for (;;) pause();
  if (fault && !strcmp(fault, "crash")) raise(SIGKILL);
  if (fault) return atoi(fault);
  Gpu gpu;
  for (int used; sscanf(text, "%95s %31s %31s %u %u %llu%n", gpu.uuid, gpu.model, gpu.trait,
                        &gpu.bus, &gpu.slot, &gpu.free, &used) == 6; text += used) {
    if (is(&gpu, "instance")) parts[part_count++] = gpu;
    else cards[card_count++] = gpu;
  }
  return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = card_count; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
  *gpu = &cards[index];
  return is(*gpu, "forbidden") ? NO_PERMISSION : is(*gpu, "lost") ? GPU_IS_LOST : OK;
}

int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *pci) { pci->bus = gpu->bus; return OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) { strcpy(out, gpu->uuid); return OK; }
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) { strcpy(out, gpu->model); return OK; }

int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
  memory->free = gpu->free;
  if (is(gpu, "failing")) return GPU_IS_LOST;
  return is(gpu, "unified") ? NOT_SUPPORTED : is(gpu, "mig") ? NO_PERMISSION : OK;
}

int nvmlDeviceGetComputeMode(Gpu *gpu, unsigned *mode) {
  *mode = is(gpu, "exclusive") ? 3 : is(gpu, "prohibited") ? 2 : 0;
  return is(gpu, "instance") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
  *current = *pending = 1;
  return is(gpu, "mig") ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) { *count = 7; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *card, unsigned slot, Gpu **gpu) {
  for (*gpu = parts; *gpu < parts + part_count; ++*gpu)
    if ((*gpu)->bus == card->bus && (*gpu)->slot == slot) return OK;
  return NOT_FOUND;
}
