/* What the devices say of themselves. */
#include "driver.h"

enum { MEMORY_POOLS_SUPPORTED = 115, ATTRIBUTES = 256 };

/* By CUdevice_attribute. The rest are zero. */
static const int attributes[ATTRIBUTES] = {
    [1] = 1024,       /* threads in a block */
    [2] = 1024,       /* a block's x */
    [3] = 1024,       /* y */
    [4] = 64,         /* z */
    [5] = 0x7fffffff, /* a grid's x */
    [6] = 65535,      /* y */
    [7] = 65535,      /* z */
    [8] = 48 << 10,   /* shared memory of a block */
    [10] = 32,        /* threads in a warp */
    [12] = 64 << 10,  /* registers of a block */
    [13] = 1000000,   /* clock, in kHz */
    [16] = 2,         /* multiprocessors */
    [36] = 1000000,   /* memory clock, in kHz */
    [37] = 256,       /* memory bus, in bits */
    [38] = 1 << 20,   /* L2 cache */
    [39] = 2048,      /* threads on a multiprocessor */
    [41] = 1,         /* unified addressing */
    [75] = 8,         /* compute capability, major */
    [81] = 48 << 10,  /* shared memory of a multiprocessor */
    [82] = 64 << 10,  /* registers of a multiprocessor */
    [83] = 1,         /* managed memory */
    [89] = 1,         /* concurrent access to managed memory */
    [97] = 48 << 10,  /* shared memory that a block can ask for */
    [102] = 1,        /* virtual memory management */
    [106] = 32,       /* blocks on a multiprocessor */
};

int cuDeviceGetCount(int *count) {
    STARTED;
    *count = DEVICES;
    return OK;
}

int cuDeviceGet(int *device, int ordinal) {
    STARTED;
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? OK : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int length, int device) {
    snprintf(name, (size_t)length, "Stand-in GPU %d", device);
    return OK;
}

int cuDeviceGetPCIBusId(char *id, int length, int device) {
    snprintf(id, (size_t)length, "ffff:ff:%02x.0", device);
    return OK;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = device_capacity();
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    TRY(attribute >= 0 && attribute < ATTRIBUTES ? OK : INVALID_VALUE);
    *value = attribute == MEMORY_POOLS_SUPPORTED ? !getenv("STAND_IN_OLD") : attributes[attribute];
    return OK;
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = getenv("STAND_IN_PEERS") && device != peer;
    return OK;
}
