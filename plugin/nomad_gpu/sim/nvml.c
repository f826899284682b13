/* A stand-in for libnvidia-ml.so.1 that knows nothing about GPUs.
 *
 * Each call becomes a key such as "nvmlDeviceGetName 256", which is looked up in a table that
 * Python writes (table.py). The row holds the return code, the bytes to copy out, and any
 * misbehaviour. The library finds the table from its own place: MACHINE/lib/THIS-FILE. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, TOO_SMALL = 7, NO_DRIVER = 9, TIMEOUT, LOST = 15 };
enum { UNKNOWN = 999 };
enum { RETURN, HANG, CRASH };
enum { GENERATION, LOADS }; /* the first two counters */
enum { KEY_SIZE = 112, OUTPUTS = 4, MINORS = 254, HANDLES_PER_GPU = 256 };

struct output { uint32_t argument, offset, size; };
struct row {
    char key[KEY_SIZE];
    uint32_t code, fate, stall_us, burn_us, counter;
    struct output outputs[OUTPUTS];
};
struct table { uint32_t count; struct row rows[]; };
struct field { uint32_t id, scope; int64_t time, latency; uint32_t type, code; uint64_t value; };
struct event { uint64_t handle, type, data; uint32_t gpu_instance, compute_instance; };
struct event_record { struct event event; uint64_t recipient; /* whose set gets it */ };
struct event_set { int log; uint64_t wanted[MINORS + 1]; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char machine[PATH_MAX], own_name[NAME_MAX + 1];
static struct table *table;
static size_t table_size;
static uint64_t *counters, generation;
static int inits, driver = -1;

static int open_file(const char *name, int flags) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", machine, name);
    return open(path, flags | O_CLOEXEC);
}

static void *map_file(const char *name, int writable, size_t *size) {
    int fd = open_file(name, writable ? O_RDWR : O_RDONLY);
    if (fd < 0) return NULL;
    *size = lseek(fd, 0, SEEK_END);
    void *start = mmap(NULL, *size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    close(fd);
    return start == MAP_FAILED ? NULL : start;
}

__attribute__((constructor)) static void find_machine(void) {
    Dl_info self;
    size_t size;
    if (!dladdr(&lock, &self) || !realpath(self.dli_fname, machine)) return;
    snprintf(own_name, sizeof own_name, "%s", strrchr(machine, '/') + 1);
    for (int up = 0; up < 2 && strrchr(machine, '/'); up++) *strrchr(machine, '/') = 0;
    counters = map_file("counters", 1, &size);
    if (counters) __atomic_add_fetch(&counters[LOADS], 1, __ATOMIC_RELAXED);
}

static int compare(const void *key, const void *row) { return strcmp(key, row); }

/* The row for the longest run of the key's leading words. The caller holds the lock. */
static const struct row *find(const char *full_key) {
    uint64_t current = __atomic_load_n(&counters[GENERATION], __ATOMIC_ACQUIRE);
    if (!table || generation != current) {
        if (table) munmap(table, table_size);
        table = map_file("table", 0, &table_size);
        generation = current;
    }
    char key[KEY_SIZE], *space;
    snprintf(key, sizeof key, "%s", full_key);
    while (table) {
        const struct row *row = bsearch(key, table->rows, table->count, sizeof *row, compare);
        if (row || !(space = strrchr(key, ' '))) return row;
        *space = 0;
    }
    return NULL;
}

/* Copies out the answer, with at most `room` bytes to an argument, and returns its row. */
static struct row look_up(const char *key, void **arguments, size_t room) {
    pthread_mutex_lock(&lock);
    const struct row *found = counters ? find(key) : NULL;
    struct row row = found ? *found : (struct row){.code = UNKNOWN};
    for (struct output *out = row.outputs; out < row.outputs + OUTPUTS && !row.code; out++) {
        if (out->argument && out->size > room) row.code = TOO_SMALL;
        else if (out->size && !arguments[out->argument]) row.code = INVALID_ARGUMENT;
        else if (out->size) memcpy(arguments[out->argument], (char *)table + out->offset, out->size);
    }
    pthread_mutex_unlock(&lock);
    return row;
}

static int64_t now_us(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static int answer(const char *key, void **arguments, size_t room) {
    struct row row = look_up(key, arguments, room);
    if (row.counter) __atomic_add_fetch(&counters[row.counter], 1, __ATOMIC_RELAXED);
    for (; row.fate == HANG; row = look_up(key, arguments, room)) usleep(50000);
    if (row.stall_us) {
        static pthread_mutex_t attaching = PTHREAD_MUTEX_INITIALIZER; /* one GPU at a time */
        int attaches = !!strstr(key, "GetHandleByIndex");
        if (attaches) pthread_mutex_lock(&attaching);
        usleep(row.stall_us);
        if (attaches) pthread_mutex_unlock(&attaching);
    }
    if (row.burn_us)
        for (int64_t end = now_us(CLOCK_MONOTONIC) + row.burn_us; now_us(CLOCK_MONOTONIC) < end;) {}
    if (row.fate == CRASH) {
        prctl(PR_SET_DUMPABLE, 0); /* leave no core file behind */
        raise(SIGSEGV);
    }
    return row.code;
}

/* `inputs` has a letter for each leading argument that selects the answer: s for a string,
 * n for a number and v for a struct that begins with its version. Handles are small numbers. */
static int query(const char *name, const char *inputs, void **arguments, size_t room) {
    char key[KEY_SIZE];
    if (!inits) return UNINITIALIZED;
    size_t used = snprintf(key, sizeof key, "%s", name);
    for (int i = 0; inputs[i] && used < sizeof key; i++) {
        if (inputs[i] != 'n' && !arguments[i]) return INVALID_ARGUMENT;
        unsigned number = inputs[i] == 'v' ? *(unsigned *)arguments[i] : (uintptr_t)arguments[i];
        used += inputs[i] == 's'
            ? snprintf(key + used, sizeof key - used, " %s", (char *)arguments[i])
            : snprintf(key + used, sizeof key - used, " %u", number);
    }
    return answer(key, arguments, room);
}

/* The bytes of each entry in the third version of the process lists. */
static size_t process_bytes(void) {
    uint32_t size = 0;
    look_up("process-bytes", (void *[]){&size}, SIZE_MAX);
    return size;
}

#define ARGUMENTS void *a, void *b, void *c, void *d, void *e
#define CALL(name, inputs, room) \
    int name(ARGUMENTS) { return query(#name, inputs, (void *[]){a, b, c, d, e}, room); }
#define QUERY(name, inputs) CALL(name, inputs, SIZE_MAX)
#define TEXT(name) CALL(name, "n", (unsigned)(uintptr_t)c)
#define PROCESSES(name, size) CALL(name, "n", *(unsigned *)b * (size_t)size + sizeof(unsigned))

QUERY(nvmlSystemGetDriverVersion, "")
QUERY(nvmlSystemGetCudaDriverVersion, "")
QUERY(nvmlDeviceGetCount_v2, "")
QUERY(nvmlDeviceGetHandleByIndex_v2, "n")
QUERY(nvmlDeviceGetHandleByUUID, "s")
TEXT(nvmlDeviceGetUUID)
TEXT(nvmlDeviceGetName)
QUERY(nvmlDeviceGetIndex, "n")
QUERY(nvmlDeviceGetMinorNumber, "n")
QUERY(nvmlDeviceGetPciInfo_v3, "n")
QUERY(nvmlDeviceGetMemoryInfo, "n")
QUERY(nvmlDeviceGetBAR1MemoryInfo, "n")
QUERY(nvmlDeviceGetPowerUsage, "n")
QUERY(nvmlDeviceGetPowerManagementLimit, "n")
QUERY(nvmlDeviceGetMaxClockInfo, "nn")
QUERY(nvmlDeviceGetMaxPcieLinkGeneration, "n")
QUERY(nvmlDeviceGetMaxPcieLinkWidth, "n")
QUERY(nvmlDeviceGetDisplayMode, "n")
QUERY(nvmlDeviceGetPersistenceMode, "n")
QUERY(nvmlDeviceGetCudaComputeCapability, "n")
QUERY(nvmlDeviceGetUtilizationRates, "n")
QUERY(nvmlDeviceGetEncoderUtilization, "n")
QUERY(nvmlDeviceGetDecoderUtilization, "n")
QUERY(nvmlDeviceGetTemperature, "n")
QUERY(nvmlDeviceGetTemperatureV, "nv")
QUERY(nvmlDeviceGetGpuFabricInfo, "n")
QUERY(nvmlDeviceGetGpuFabricInfoV, "nv")
QUERY(nvmlDeviceGetNumaNodeId, "n")
QUERY(nvmlDeviceGetMemoryAffinity, "n")
QUERY(nvmlDeviceGetTopologyCommonAncestor, "nn")
QUERY(nvmlDeviceGetNvLinkState, "nn")
QUERY(nvmlDeviceGetNvLinkRemoteDeviceType, "nn")
QUERY(nvmlDeviceGetNvLinkRemotePciInfo_v2, "nn")
QUERY(nvmlDeviceGetMigMode, "n")
QUERY(nvmlDeviceGetMaxMigDeviceCount, "n")
QUERY(nvmlDeviceGetMigDeviceHandleByIndex, "nn")
QUERY(nvmlDeviceGetGpuInstanceId, "n")
QUERY(nvmlDeviceGetComputeInstanceId, "n")
QUERY(nvmlDeviceGetEnforcedPowerLimit, "n")
QUERY(nvmlDeviceGetMaxCustomerBoostClock, "nn")
QUERY(nvmlDeviceGetGpuMaxPcieLinkGeneration, "n")
QUERY(nvmlDeviceGetCurrPcieLinkWidth, "n")
QUERY(nvmlDeviceGetDisplayActive, "n")
QUERY(nvmlDeviceGetComputeMode, "n")
QUERY(nvmlDeviceGetVirtualizationMode, "n")
QUERY(nvmlDeviceGetGridLicensableFeatures_v4, "n")
QUERY(nvmlDeviceGetCurrentClocksEventReasons, "n")
QUERY(nvmlDeviceGetMemoryErrorCounter, "nnnn")
QUERY(nvmlDeviceGetTotalEccErrors, "nnn")
QUERY(nvmlDeviceGetRemappedRows, "n")
QUERY(nvmlDeviceGetRetiredPagesPendingStatus, "n")
QUERY(nvmlDeviceGetSramEccErrorStatus, "nv")
QUERY(nvmlDeviceGetUnrepairableMemoryFlag_v1, "n")
QUERY(nvmlDeviceGetRepairStatus, "nv")
QUERY(nvmlSystemGetConfComputeState, "")
QUERY(nvmlSystemGetConfComputeGpusReadyState, "")
QUERY(nvmlDeviceGetSupportedEventTypes, "n")
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, 24)
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, process_bytes())
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2, 24)
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, process_bytes())
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v2, 24)
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, process_bytes())

const char *nvmlErrorString(int code) { return code ? "Simulated error" : "Success"; }

/* The key holds the library's file name, and so its version: the table knows which one works. */
int nvmlInitWithFlags(unsigned flags) {
    char key[KEY_SIZE + NAME_MAX];
    snprintf(key, sizeof key, "nvmlInitWithFlags %s %u", own_name, flags);
    int code = answer(key, NULL, 0);
    pthread_mutex_lock(&lock);
    if (!code && !inits && (driver = open_file("driver", O_RDONLY)) < 0) code = NO_DRIVER;
    if (!code) inits++;
    pthread_mutex_unlock(&lock);
    return code;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    int code = query(__func__, "", NULL, 0);
    pthread_mutex_lock(&lock);
    if (!code && inits && !--inits) close(driver);
    pthread_mutex_unlock(&lock);
    return code;
}

int nvmlDeviceGetFieldValues(void *handle, int count, struct field *fields) {
    int code = query(__func__, "n", &handle, 0);
    for (struct field *field = fields; !code && field < fields + count; field++) {
        char key[KEY_SIZE];
        snprintf(key, sizeof key, "field %u %u", (unsigned)(uintptr_t)handle, field->id);
        field->code = look_up(key, (void *[]){&field->type, &field->value}, SIZE_MAX).code;
    }
    return code;
}

/* One watch serves all of a process's event sets, as a user may have only so many. */
static pthread_mutex_t news_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;

static void *spread_news(void *changes) {
    char ignored[4096];
    while (read((intptr_t)changes, ignored, sizeof ignored) > 0) {
        pthread_mutex_lock(&news_lock);
        pthread_cond_broadcast(&news);
        pthread_mutex_unlock(&news_lock);
    }
    return NULL;
}

static void watch_events(void) {
    char path[2 * PATH_MAX];
    pthread_t thread;
    intptr_t changes = inotify_init1(IN_CLOEXEC);
    snprintf(path, sizeof path, "%s/events", machine);
    inotify_add_watch(changes, path, IN_MODIFY);
    pthread_create(&thread, NULL, spread_news, (void *)changes);
}

/* Events are records appended to a file. A set starts at its end, so none is replayed. */
int nvmlEventSetCreate(struct event_set **result) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int code = query(__func__, "", NULL, 0);
    if (code) return code;
    struct event_set *set = *result = calloc(1, sizeof *set);
    if (!set) return UNKNOWN;
    pthread_once(&once, watch_events);
    set->log = open_file("events", O_RDONLY);
    lseek(set->log, 0, SEEK_END);
    return OK;
}

int nvmlDeviceRegisterEvents(void *handle, uint64_t types, struct event_set *set) {
    int code = query(__func__, "nn", (void *[]){handle, (void *)(uintptr_t)types}, 0);
    if (!code) set->wanted[(uintptr_t)handle / HANDLES_PER_GPU] |= types;
    return code;
}

/* One lost GPU fails the wait for its whole set (nvml.h). */
static int next_event(struct event_set *set, struct event *event) {
    for (unsigned number = 1; number <= MINORS; number++) {
        char key[KEY_SIZE];
        if (!set->wanted[number]) continue;
        snprintf(key, sizeof key, "reach %u", number * HANDLES_PER_GPU);
        if (look_up(key, NULL, 0).code == LOST) return LOST;
    }
    for (struct event_record record; read(set->log, &record, sizeof record) == sizeof record;) {
        *event = record.event;
        if (set->wanted[record.recipient / HANDLES_PER_GPU] & event->type) return OK;
    }
    return TIMEOUT;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms) {
    int code = query(__func__, "", NULL, 0), late = 0;
    if (code) return code;
    int64_t end = now_us(CLOCK_REALTIME) + timeout_ms * 1000LL;
    struct timespec deadline = {end / 1000000, end % 1000000 * 1000};
    pthread_mutex_lock(&news_lock);
    while ((code = next_event(set, event)) == TIMEOUT && !late)
        late = pthread_cond_timedwait(&news, &news_lock, &deadline);
    pthread_mutex_unlock(&news_lock);
    return code;
}

int nvmlEventSetFree(struct event_set *set) {
    int code = query(__func__, "", NULL, 0);
    if (code) return code;
    close(set->log);
    free(set);
    return OK;
}

#include "memory_limits.c"

/* Just enough of libcuda.so.1, which is this file under another name. It cannot run PTX: every
 * kernel writes each thread's number, squared, to the array that is its one argument. */
enum { WORKS, MISCOUNTS, HANGS };
static uint32_t cuda_fate;

static char *cuda_key(char *key, const char *name) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    snprintf(key, KEY_SIZE, "%s %s", name, visible ? visible : "");
    return key;
}

static int cuda_query(const char *name) {
    return look_up(cuda_key((char[KEY_SIZE]){0}, name), (void *[]){&cuda_fate}, SIZE_MAX).code;
}

static struct card cuda_card(void) { return card_at(cuda_key((char[KEY_SIZE]){0}, "card")); }

int cuInit(unsigned flags) { return cuda_query("cuInit"); }
int cuDeviceGet(int *device, int ordinal) { return (*device = ordinal) ? 101 : OK; }
int cuCtxCreate_v2(void **context, unsigned flags, int device) { return cuda_query("cuCtxCreate"); }
int cuModuleLoadData(void **module, char *ptx) { return strstr(*module = ptx, ".entry") ? OK : 218; }
int cuModuleGetFunction(void **found, char *ptx, char *name) { return strstr(ptx, name) ? OK : 500; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { return !memcpy(to, from, size); }

int cuMemAlloc_v2(void **memory, size_t size) {
    struct card card = cuda_card();
    if ((card.total && size > card.free) || !charge(&card, size)) return 2;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE; /* a GPU may have more than the host */
    return (*memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0)) == MAP_FAILED ? 2 : OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    struct card card = cuda_card();
    shrink_to_limit(&card, &(uint64_t){0});
    *free = card.free;
    *total = card.total;
    return OK;
}

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned y, unsigned z, unsigned shared, void *stream, uint32_t ***arguments) {
    for (uint32_t n = 0; n < threads; n++) (*arguments[0])[n] = n * n + (cuda_fate == MISCOUNTS);
    return OK;
}

int cuCtxSynchronize(void) {
    while (cuda_fate == HANGS) sleep(1);
    return OK;
}
