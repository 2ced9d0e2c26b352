/* Stands in for libnvidia-ml.so.1, so that tests go through the real nvidia-ml-py. It has four L40S: 0 and 1 share an
   NVLink, and 2 and 3 are on the other socket. Card 3 is half full and in a narrow slot. FAKE_NVML names a fault. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ULL << 20)
#define NOT_SUPPORTED 3
#define NOT_FOUND 6
#define INDEX(card) ((int)(long)(card) - 1)
typedef void *Card;

static int is(const char *fault) { return getenv("FAKE_NVML") && !strcmp(getenv("FAKE_NVML"), fault); }

int nvmlInitWithFlags(int flags) {
    if (is("hanging")) sleep(600);
    return is("mismatched") ? 18 : 0;
}
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "Driver/library version mismatch"; }
int nvmlSystemGetDriverVersion(char *text, int size) { return strcpy(text, "580.65.06"), 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = is("old") ? 11040 : 99000, 0; }
int nvmlDeviceGetCount_v2(int *count) { return *count = 4, 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, Card *card) { return *card = (Card)(long)(index + 1), 0; }
int nvmlDeviceGetName(Card card, char *text, int size) { return strcpy(text, "NVIDIA L40S"), 0; }
int nvmlDeviceGetCudaComputeCapability(Card card, int *major, int *minor) { return *major = 8, *minor = 9, 0; }
int nvmlDeviceGetUUID(Card card, char *text, int size) {
    return sprintf(text, "%s-ab%d0-ffff", INDEX(card) < 4 ? "GPU" : "MIG", INDEX(card)), 0;
}
int nvmlDeviceGetMaxMigDeviceCount(Card card, int *count) {
    return *count = 7, is("mig") && INDEX(card) == 0 ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Card card, int slot, Card *instance) {
    return *instance = (Card)(long)(5 + slot), slot < 2 ? 0 : NOT_FOUND;
}
int nvmlDeviceGetMemoryInfo(Card card, unsigned long long *memory) {
    return memory[0] = 46068 * MIB, memory[1] = 45468 * MIB, 0;
}
int nvmlDeviceGetMemoryInfo_v2(Card card, unsigned long long *memory) { /* After a version: total, reserved, free. */
    memory[1] = (INDEX(card) < 4 ? 46068 : 10600) * MIB, memory[2] = 600 * MIB;
    memory[3] = (memory[1] - memory[2]) / (INDEX(card) == 3 ? 2 : 1);
    return is("old") ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetMaxPcieLinkGeneration(Card card, int *generation) { return *generation = 4, 0; }
int nvmlDeviceGetMaxPcieLinkWidth(Card card, int *lanes) { return *lanes = 16, 0; }
int nvmlDeviceGetCurrPcieLinkWidth(Card card, int *lanes) { return *lanes = INDEX(card) == 3 ? 4 : 16, 0; }
int nvmlDeviceGetP2PStatus(Card a, Card b, int kind, int *status) {
    return *status = kind == 2 && INDEX(a) + INDEX(b) == 1 ? 0 : 5, 0;
}
int nvmlDeviceGetTopologyCommonAncestor(Card a, Card b, int *level) {
    return *level = INDEX(a) / 2 == INDEX(b) / 2 ? 10 : 50, 0;
}
