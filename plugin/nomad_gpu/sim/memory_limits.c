/* The driver's limits on a cgroup's memory, from R615. nvml.c includes this file.
 *
 * The rules are those of nvml.h, of memacct.c and os-interface.c in the open kernel module, and of
 * NVIDIA's page "MPS v3 Memory Partitioning". They have not been compared with a real GPU.
 *
 * A limit is a file, MACHINE/limits/HANDLE-INODE, so a new cgroup at an old path has none. A process
 * locks as many bytes of it as it is charged, and the kernel takes the locks away when it ends. */
#include <inttypes.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#define CGROUPS "/sys/fs/cgroup"
#define NO_LIMIT UINT64_MAX
enum { NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, OPERATING_SYSTEM = 17 };
enum { OFF, MISC, DMEM };
enum { SLOTS = 1024, SLOT_BITS = 44 }; /* each charge is locked in a slot of its own */

struct card { uint64_t handle, backend, total, free; };
struct limits { const char *cgroup; uint64_t soft, hard, used; }; /* to set, there is no `used` */
struct memory_v2 { uint32_t version; uint64_t total, reserved, free, used; };

static struct card card_at(const char *key) {
    struct card card = {0};
    look_up(key, (void *[]){&card}, SIZE_MAX);
    return card;
}

static struct card card_of(void *handle) {
    char key[KEY_SIZE];
    snprintf(key, sizeof key, "card %u", (unsigned)(uintptr_t)handle);
    return card_at(key);
}

static int lists_controller(const char *cgroup, const struct card *card) {
    char path[2 * PATH_MAX], names[256] = "";
    snprintf(path, sizeof path, "%s/cgroup.controllers", cgroup);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    int found = read(fd, names, sizeof names - 1) > 0;
    close(fd);
    return found && strstr(names, card->backend == DMEM ? "dmem" : "misc");
}

/* Where the kernel lacks the controller, it is simulated too, as enabled in every cgroup. */
static int has_controller(const char *cgroup, const struct card *card) {
    return lists_controller(cgroup, card) || !lists_controller(CGROUPS, card);
}

static int is_root(const char *cgroup) { return strlen(cgroup) <= strlen(CGROUPS); }
static void to_parent(char *cgroup) { *strrchr(cgroup, '/') = 0; }

/* The driver charges a process to the nearest cgroup that has the controller (os_cgroup_for_pid). */
static void to_charged(char *cgroup, const struct card *card) {
    while (!is_root(cgroup) && !has_controller(cgroup, card)) to_parent(cgroup);
}

static void own_cgroup(char *cgroup, const struct card *card) {
    char line[PATH_MAX - sizeof CGROUPS];
    FILE *file = fopen("/proc/self/cgroup", "re");
    strcpy(cgroup, CGROUPS);
    while (file && fgets(line, sizeof line, file))
        if (!strncmp(line, "0::/", 4)) strncat(cgroup, line + 3, strcspn(line + 3, "\n"));
    if (file) fclose(file);
    to_charged(cgroup, card);
}

static int open_limit(const char *cgroup, const struct card *card, int flags) {
    char path[2 * PATH_MAX];
    struct stat status;
    if (stat(cgroup, &status)) return -1;
    snprintf(path, sizeof path, "%s/limits/%" PRIu64 "-%ju", machine, card->handle,
             (uintmax_t)status.st_ino);
    int fd = open(path, flags | O_CLOEXEC, 0666);
    if (fd >= 0 && flags & O_CREAT) fchmod(fd, 0666); /* programs of any user are charged */
    return fd;
}

static struct flock slot(off_t number, off_t bytes) {
    return (struct flock){.l_type = F_WRLCK, .l_start = number << SLOT_BITS, .l_len = bytes};
}

/* Whether this very cgroup has a limit, which then goes into `limits`. */
static int read_limit(const char *cgroup, const struct card *card, struct limits *limits) {
    char text[64] = "";
    int fd = open_limit(cgroup, card, O_RDONLY);
    if (fd < 0) return 0;
    int found = read(fd, text, sizeof text - 1) > 0
        && sscanf(text, "%" SCNu64 " %" SCNu64, &limits->soft, &limits->hard) == 2;
    limits->used = 0;
    for (int number = 0; number < SLOTS; number++) {
        struct flock held = slot(number, 1);
        if (!fcntl(fd, F_OFD_GETLK, &held) && held.l_type != F_UNLCK) limits->used += held.l_len;
    }
    close(fd);
    return found;
}

/* The limit that a cgroup reports. Under misc that is the nearest. Under dmem it is the cgroup's
 * own, though an ancestor's binds it too. */
static int reported(char *cgroup, const struct card *card, struct limits *limits) {
    for (; card->backend && !is_root(cgroup); to_parent(cgroup)) {
        if (read_limit(cgroup, card, limits)) return 1;
        if (card->backend == DMEM && has_controller(cgroup, card)) break;
    }
    return 0;
}

static int check_cgroup(const struct limits *limits, const struct card *card, char *cgroup) {
    struct statfs filesystem;
    if (!limits || !limits->cgroup) return INVALID_ARGUMENT;
    if (!realpath(limits->cgroup, cgroup) || statfs(cgroup, &filesystem)) return OPERATING_SYSTEM;
    return card->backend && filesystem.f_type == CGROUP2_SUPER_MAGIC ? OK : NOT_SUPPORTED;
}

int nvmlDeviceSetMemoryLimits_v1(void *handle, struct limits *wanted) {
    char cgroup[PATH_MAX];
    struct card card = card_of(handle);
    struct limits before;
    int code = query(__func__, "n", &handle, 0);
    if (code || (code = geteuid() ? NO_PERMISSION : check_cgroup(wanted, &card, cgroup))) return code;
    uint64_t soft = wanted->soft, hard = wanted->hard;
    if (soft > hard || (soft > card.total && soft != NO_LIMIT) || (hard > card.total && hard != NO_LIMIT))
        return INVALID_ARGUMENT;
    if (is_root(cgroup)) return NOT_SUPPORTED;
    /* Under misc such a limit is stored and can be read back, though no process is charged to it. */
    if (card.backend == DMEM && !has_controller(cgroup, &card)) return NOT_FOUND;
    /* The module refuses this. Which of NVML's codes that becomes is not published. */
    if (card.backend == MISC && read_limit(cgroup, &card, &before) && before.used > hard) return UNKNOWN;
    int fd = open_limit(cgroup, &card, O_WRONLY | O_CREAT);
    if (fd < 0) return UNKNOWN;
    dprintf(fd, "%20" PRIu64 " %20" PRIu64 " %s", soft, hard, cgroup);
    close(fd);
    return OK;
}

int nvmlDeviceGetMemoryLimits_v1(void *handle, struct limits *limits) {
    char cgroup[PATH_MAX];
    struct card card = card_of(handle);
    int code = query(__func__, "n", &handle, 0);
    if (code || (code = check_cgroup(limits, &card, cgroup))) return code;
    return reported(cgroup, &card, limits) ? OK : card.backend == MISC ? NOT_SUPPORTED : NOT_FOUND;
}

/* Whether the calling process has a limit. If so, that becomes the card's size. */
static int shrink_to_limit(struct card *card, uint64_t *used) {
    char cgroup[PATH_MAX];
    struct limits limits;
    if (!card->backend) return 0;
    own_cgroup(cgroup, card);
    if (!reported(cgroup, card, &limits) || limits.hard == NO_LIMIT) return 0;
    uint64_t room = limits.hard > limits.used ? limits.hard - limits.used : 0;
    card->total = limits.hard;
    card->free = room < card->free ? room : card->free;
    *used = limits.used;
    return 1;
}

int nvmlDeviceGetMemoryInfo_v2(void *handle, struct memory_v2 *memory) {
    int code = query(__func__, "nv", (void *[]){handle, memory}, SIZE_MAX);
    struct card card = card_of(handle);
    uint64_t used;
    if (!code && shrink_to_limit(&card, &used))
        *memory = (struct memory_v2){memory->version, card.total, 0, card.free, used};
    return code;
}

/* Whether the calling process may have so many more bytes. They are charged until it ends. */
static int charge(const struct card *card, uint64_t bytes) {
    char cgroup[PATH_MAX];
    struct limits limits;
    if (!card->backend || !bytes) return 1;
    for (int taking = 0; taking < 2; taking++)
        for (own_cgroup(cgroup, card); !is_root(cgroup); to_parent(cgroup)) {
            if (!read_limit(cgroup, card, &limits)) continue;
            if (!taking && limits.used + bytes > limits.hard) return 0;
            int fd = taking ? open_limit(cgroup, card, O_WRONLY) : -1;
            for (int number = 0; taking && number < SLOTS; number++) {
                struct flock wanted = slot(number, bytes);
                if (!fcntl(fd, F_OFD_SETLK, &wanted)) break;
            }
            if (card->backend == MISC) break; /* its limits do not nest */
        }
    return 1;
}
