/* A CUDA driver that has no GPU, and notes each process that starts it. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { NO_DEVICE = 100 };

int cuInit(unsigned flags) {
    FILE *starters = fopen(getenv("FAKE_CUDA_STARTERS"), "a");
    fprintf(starters, "%d\n", getpid());
    fclose(starters);
    return NO_DEVICE;
}
